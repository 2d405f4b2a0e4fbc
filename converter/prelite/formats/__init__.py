"""Readers and writers between files and the IR."""
