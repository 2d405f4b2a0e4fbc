"""The `.tflite` format, read into the `tfl` dialect and written from it."""
