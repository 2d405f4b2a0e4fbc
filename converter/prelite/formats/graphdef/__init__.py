"""GraphDef, binary and text."""
