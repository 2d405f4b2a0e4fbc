"""What rewrites are made of: the rule driver, the typed builder, splicing and copying."""
