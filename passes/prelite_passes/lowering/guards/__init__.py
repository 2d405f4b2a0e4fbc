"""Keeping the TFLite converter from the rewrites that it gets wrong."""
