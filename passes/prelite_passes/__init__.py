"""Graph passes over one IR that knows no file format."""
