"""What is known about each op: its family, shapes, values, effects and domains."""
