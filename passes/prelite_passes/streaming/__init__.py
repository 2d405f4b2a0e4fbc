"""Making a model take its sequence piece by piece."""
