"""Passes that change no op, but make a graph easier to analyze."""
