"""Elements per second through five tf.data stages, with and without fusion."""

import statistics
import time
from pathlib import Path

from benchmarks.measure import Figure

ELEMENTS = 3_000
CASES = {
    "5 maps": ("mmmmm", "fuse-maps"),
    "5 parallel maps": ("ppppp", "fuse-maps"),
    "5 filters": ("fffff", "fuse-filters"),
    "4 maps, 1 filter": ("mmmmf", "fuse-maps,fuse-map-filter"),
}


def measure(folder: Path, rounds: int) -> list[Figure]:
    # Imported late: a large parent process would spoil the other benchmarks' memory figures.
    import tensorflow as tf

    from fixtures import datasets, graphs

    def pipeline(stages: str) -> tf.data.Dataset:
        data = tf.data.Dataset.range(ELEMENTS)
        convert = tf.autograph.experimental.do_not_convert
        for kind in stages:
            if kind == "f":
                data = data.filter(convert(lambda x: x >= 0))
            else:
                data = data.map(convert(lambda x: x + 1), 2 if kind == "p" else None)
        return data

    figures = []
    for label, (stages, passes) in CASES.items():
        plain = datasets.graph_of(lambda stages=stages: pipeline(stages), ELEMENTS)
        fused = graphs.transform(plain, passes, fetches=[datasets.FETCH])
        rates: list[list[float]] = [[], []]
        with datasets.session(fused) as ours, datasets.session(plain) as peer:
            for _ in range(rounds + 1):
                results = []
                for session, side in zip((ours, peer), rates, strict=True):
                    start = time.perf_counter()
                    results.append(session.run(f"{datasets.FETCH}:0"))
                    side.append(ELEMENTS / 1000 / (time.perf_counter() - start))
                if results[0].tolist() != results[1].tolist():
                    raise RuntimeError(f"{label}: fusion changed the elements")
        figures.append(Figure(label, "k/s", *(statistics.median(side[1:]) for side in rates)))
    return figures
