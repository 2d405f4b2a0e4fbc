"""Rewrites that make a TFLite file faster, and keep its numbers."""
