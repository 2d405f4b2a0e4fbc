"""Choosing between the device implementations of a function."""
