"""The passes on a TFLite file, in the `tfl` dialect."""
