"""The passes that turn a float TFLite file into a quantized one."""
