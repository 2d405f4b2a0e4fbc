"""Keeping constants as small in the file as they are in the source model."""
