"""Inlining, specializing and trimming functions."""
