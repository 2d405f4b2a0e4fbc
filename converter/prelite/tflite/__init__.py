"""Editing, running and verifying .tflite files."""
