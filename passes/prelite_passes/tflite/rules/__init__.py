"""The rules on `tfl` ops, one file for each family. The pass `legalize` finds them here."""
