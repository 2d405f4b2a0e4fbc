"""Comparing a TFLite file with its source."""
