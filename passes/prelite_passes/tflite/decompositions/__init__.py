"""Rules that write a float `tfl` op with more basic ops. The pass that uses one says when."""
