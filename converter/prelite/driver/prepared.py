"""What the later stages of a conversion need to know about its source."""

from dataclasses import dataclass, field

from prelite.verification.file_source import Reference
from prelite.verification.reference import Source
from prelite.verification.specs import InputSpec
from prelite_passes.ir.module import Stream


@dataclass(frozen=True, kw_only=True)
class Prepared:
    source: Reference
    """What the file is verified against."""
    signatures: dict[str, dict[str, InputSpec]]
    aliases: dict[str, str]
    """For each signature that only repeats another, that other one."""
    streams: dict[str, Stream] = field(default_factory=dict)
    rewritten: Source | None = None
    """The model as the converter is given it, for TensorFlow to run."""
    fallback: Source | None = None
    """What to verify against if TensorFlow cannot run the source here."""

    @property
    def distinct_signatures(self) -> dict[str, dict[str, InputSpec]]:
        return {name: specs for name, specs in self.signatures.items() if name not in self.aliases}
