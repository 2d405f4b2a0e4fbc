"""The one form that every kind of data takes: numbered samples, each with its named arrays."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from prelite.common.calls import Tensors
from prelite.verification.specs import InputSpec
from prelite_passes.errors import PreliteError

Specs = Mapping[str, InputSpec]
UNNAMED = "arr_0"
"""`np.savez` gives this name to the first unnamed array."""
FORMAT_HINT = "save arrays with np.savez, one per input, whose first axis counts samples"


def numbered(number: int) -> str:
    return f"sample {number}"


@dataclass(frozen=True)
class Table:
    """The samples of one signature, by the names of its inputs."""

    samples: Sequence[Tensors]
    place: Callable[[int], str] = numbered
    """Where the user finds the sample with this index."""
    fills_batches: bool = True
    """Whether a fixed batch takes successive samples. If not, each sample is one call."""
    is_pictures: bool = False


class Stored(ABC):
    """Data that has been opened, but not yet matched to a model."""

    @abstractmethod
    def table(self, names: Sequence[str], specs: Specs, sample_rate: int | None) -> Table:
        """The samples for the signature that has these names and these inputs."""

    def ignored(self, signatures: Mapping[str, Specs]) -> list[str]:
        """Return warnings about the parts of the data that no signature takes."""
        return []

    def scalars(self) -> Collection[str]:
        """The names under which each sample is a single value."""
        return ()


def label(name: str) -> str:
    return "an unnamed array" if name == UNNAMED else f"'{name}'"


def keys_for(given: Collection[str], wanted: Sequence[str]) -> dict[str, str]:
    """The array for each input, by name or else by position. Raises unless each has one."""
    if set(wanted) <= set(given):
        return {name: name for name in wanted}
    positions = [f"arr_{position}" for position in range(len(wanted))]
    if set(positions) <= set(given):
        return dict(zip(wanted, positions, strict=True))
    raise PreliteError(
        f"the data does not name the inputs: it has {', '.join(map(label, given))}",
        hint=f"expected one array for each input: {', '.join(wanted)}",
    )


def unused(keys: Collection[str], signatures: Mapping[str, Specs]) -> list[str]:
    """Return the warning about the arrays that no input takes, if there are any."""
    taken = {
        key
        for signature, specs in signatures.items()
        for position, name in enumerate(specs)
        for own in (name, f"arr_{position}")
        for key in (own, f"{signature}/{own}")
    }
    listed = ", ".join(f"'{key}'" for key in keys if key not in taken)
    return [f"the model has no input for the data's {listed}, which is ignored"] if listed else []


def no_samples_for(signature: str, given: Collection[str]) -> PreliteError:
    return PreliteError(
        f"the data has no samples for the signature '{signature}', only for {', '.join(given)}",
        hint="add some, or choose the others with --signature",
    )
