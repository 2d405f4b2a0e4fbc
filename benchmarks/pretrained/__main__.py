"""Prints each file's figures, and fails if one misses its target."""

import os
from itertools import chain

from benchmarks.pretrained import language_models, tasks


def main() -> None:
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    misses = 0
    for line, holds in chain(tasks.checks(), language_models.checks()):
        print(line if holds else f"{line}: MISSED", flush=True)
        misses += not holds
    raise SystemExit(bool(misses))


if __name__ == "__main__":
    main()
