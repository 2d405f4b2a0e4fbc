"""From a float file and samples to one that computes in integers."""
