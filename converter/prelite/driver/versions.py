"""The versions of TensorFlow that prelite has been tested with."""

from packaging.version import Version

from prelite_passes.pipeline import Remarks

NEWEST = Version("2.22")


def warn_if_untried(version: str, remarks: Remarks) -> None:
    if Version(version).release[:2] > NEWEST.release:
        remarks.warn(f"TensorFlow {version} is newer than {NEWEST}, the last that was tried")
