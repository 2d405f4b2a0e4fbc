"""Making a recurrent model take its sequence piece by piece."""
