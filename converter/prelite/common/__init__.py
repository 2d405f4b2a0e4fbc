"""What every layer uses, on both sides of a worker's pipe."""
