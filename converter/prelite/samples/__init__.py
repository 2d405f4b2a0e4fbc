"""The user's samples: reading them, checking them, and turning them into calls."""

from prelite.samples.fitting import Data, Samples, Spool, Stored, fit_samples, read_arrays

__all__ = ["Data", "Samples", "Spool", "Stored", "fit_samples", "read_arrays"]
