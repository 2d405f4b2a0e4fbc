"""How the IR represents a TFLite file, as the `tfl` dialect.

A subgraph is a function, and the first function is the file's main subgraph. An operator is a node
such as `tfl.conv_2d`, with its options as attributes. Nodes run in the order in which they stand.
"""
