"""TensorFlow.js models: their weights, and the graph of a graph model."""
