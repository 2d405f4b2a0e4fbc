"""An older release of TFLite as a runtime table, worked out from the versions of the ops."""

from functools import cache, partial

from packaging.version import Version

from prelite.formats.tflite import versions
from prelite_passes.ir import Node
from prelite_passes.targets.interpreter import INTERPRETER
from prelite_passes.targets.table import Row, RuntimeTable, Support


@cache
def release_table(name: str) -> RuntimeTable:
    """Return the table of the TFLite release `name`.

    It refuses just the nodes that would raise a file's `min_runtime_version` above `name`.
    """
    oldest, rows = Version(name), list[tuple[Version, Row]]()
    for release in {each for listed in versions.RELEASES.values() for each in listed}:
        ops = frozenset(op for op, listed in versions.RELEASES.items() if release in listed)
        new = frozenset(op for op in ops if versions.RELEASES[op][0] == release)
        reason = f"lacks this version of {{ops}}, which needs {release}"
        rows += [
            (release, Row(Support.REFUSED, new, f"lacks {{ops}}, which needs {release}")),
            (release, Row(Support.REFUSED, ops, reason, when=partial(_needs, release))),
        ]
    for release, holds in versions.UNVERSIONED:
        reason = f"gets this form of {{ops}} wrong, which needs {release}"
        rows.append(
            (release, Row(Support.REFUSED, frozenset(versions.RELEASES), reason, when=holds))
        )
    for op, kernels in versions.LATER_KERNELS.items():
        for release, holds in kernels:
            reason = f"lacks {{ops}} for these types, which needs {release}"
            rows.append((release, Row(Support.REFUSED, frozenset({op}), reason, when=holds)))
    rows.sort(key=lambda pair: pair[0], reverse=True)  # The first row that fits gives the reason.
    has_blocks = oldest >= versions.FIRST_WITH_BLOCKS
    return RuntimeTable(
        name=name,
        label=f"TFLite {name}",
        backend=INTERPRETER.backend,
        has_kernel=lambda op: True,
        custom_ops=INTERPRETER.custom_ops,
        rows=tuple(row for release, row in rows if release > oldest),
        modes=tuple(mode for mode in INTERPRETER.modes if has_blocks or mode != "int4"),
    )


def _needs(release: Version, node: Node) -> bool:
    return release in versions.RELEASES[node.op][: versions.op_version(node)]
