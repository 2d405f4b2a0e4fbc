"""Convert TensorFlow models to TFLite."""
