"""Loops, branches and the lists that they carry."""
