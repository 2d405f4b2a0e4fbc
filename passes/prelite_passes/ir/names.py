"""Unique names."""

from collections.abc import Iterable


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._last_suffix: dict[str, int] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._taken

    def reserve(self, name: str) -> None:
        self._taken.add(name)

    def fresh(self, base: str) -> str:
        """Return `base` if it is free, and otherwise `base_1`, `base_2` and so on."""
        name = base
        while name in self._taken:
            suffix = self._last_suffix[base] = self._last_suffix.get(base, 0) + 1
            name = f"{base}_{suffix}"
        self._taken.add(name)
        return name
