"""Reading and writing SavedModel folders."""
