"""Attributes as source text, decoded when a pass asks."""

from collections.abc import Iterable
from typing import Any

from prelite.formats.mlir.text.attribute_parser import Entries, decode
from prelite.formats.mlir.text.dense import Blobs
from prelite.formats.mlir.text.strings import symbols_in
from prelite_passes.ir import Location


class Dictionary:
    """The text of an op's attributes, each of which is decoded on demand.

    `entries` are by the IR's keys. `fields` are those that the IR holds in a node's fields.
    """

    __slots__ = ("_decoded", "_function_keys", "blobs", "entries", "fields", "location")

    def __init__(
        self, entries: Entries, blobs: Blobs, location: Location, fields: Entries | None = None
    ) -> None:
        self.entries = entries
        self.fields = fields or {}
        self.blobs = blobs
        self.location = location
        self._decoded: dict[str, Any] = {}
        self._function_keys: list[str] | None = None

    def keys(self) -> Iterable[str]:
        return self.entries.keys()

    def __contains__(self, key: str) -> bool:
        return key in self.entries

    def decode(self, key: str) -> Any:
        if key in self._decoded:
            return self._decoded[key]
        text = self.entries[key].text
        value = decode(text, self.blobs, str(self.location))
        if "{" not in text:  # A dict could be changed, and many nodes share this source.
            self._decoded[key] = value
        return value

    def function_keys(self) -> Iterable[str]:
        if self._function_keys is None:
            self._function_keys = [k for k, entry in self.entries.items() if symbols_in(entry.text)]
        return self._function_keys


def without_prefix(entries: Entries) -> Entries:
    """A function's, argument's or result's attributes under the names that GraphDef gives them."""
    return {
        key if key.removeprefix("tf.") in entries else key.removeprefix("tf."): entry
        for key, entry in entries.items()
    }
