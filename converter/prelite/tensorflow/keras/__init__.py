"""Loading Keras files of every age."""
