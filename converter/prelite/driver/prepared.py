"""What the later stages of a conversion need to know about its source."""

from dataclasses import dataclass, field

from prelite.verification.file_source import Reference
from prelite.verification.reference import Source
from prelite.verification.specs import InputSpec
from prelite_passes.ir.module import Stream


@dataclass(frozen=True, kw_only=True)
class Prepared:
    source: Reference
    """The reference that the file is verified against."""
    signatures: dict[str, dict[str, InputSpec]]
    aliases: dict[str, str]
    """This maps each duplicate signature to the signature that it equals."""
    streams: dict[str, Stream] = field(default_factory=dict)
    rewritten: Source | None = None
    """The model after prelite's passes, which is the converter's input."""
    fallback: Source | None = None
    """The reference to use if TensorFlow cannot run the source on this machine."""

    @property
    def distinct_signatures(self) -> dict[str, dict[str, InputSpec]]:
        return {name: specs for name, specs in self.signatures.items() if name not in self.aliases}

    @property
    def has_open_inputs(self) -> bool:
        specs = (spec for each in self.signatures.values() for spec in each.values())
        return any(spec.shape is None or None in spec.shape for spec in specs)
