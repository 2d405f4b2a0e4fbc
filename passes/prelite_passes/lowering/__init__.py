"""Rewrites of what the TFLite converter cannot take."""
