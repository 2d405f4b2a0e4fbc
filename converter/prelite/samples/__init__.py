"""The user's samples: reading them, checking them, and turning them into calls."""

from prelite.samples.fitting import Samples, WildValue, fit_samples
from prelite.samples.reading import Data, read_arrays
from prelite.samples.tables import Stored

__all__ = ["Data", "Samples", "Stored", "WildValue", "fit_samples", "read_arrays"]
