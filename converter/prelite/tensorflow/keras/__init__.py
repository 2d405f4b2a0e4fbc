"""Loading Keras files of every version."""
