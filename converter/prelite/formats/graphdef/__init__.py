"""Reading and writing GraphDef, both binary and text."""
