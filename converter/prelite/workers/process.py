"""Worker processes, which keep native code's start-up time, log and crashes out of this one."""

import atexit
import contextlib
import logging
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from prelite.common.deadline import TIMED_OUT
from prelite.workers.server import READY
from prelite_passes.errors import PreliteError

log = logging.getLogger("prelite")

_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "-1",
    # Without these, glibc keeps the memory of freed weights, up to 32 MB each.
    "MALLOC_MMAP_THRESHOLD_": str(4 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(32 << 20),
    "KERAS_BACKEND": "tensorflow",
    # oneDNN reorders sums, and its kernels would blur which ops a CPU can run.
    "TF_ENABLE_ONEDNN_OPTS": "0",
}


class JobError(PreliteError):
    """A job raised an exception of its library's; `kind` is that exception's class name."""

    kind = ""


class WorkerCrashError(PreliteError):
    """The process died during a job. The next job starts a new one."""


class WorkerTimeoutError(WorkerCrashError):
    """A job passed its deadline, and so the process ended."""


class Worker:
    """One process, started on first need and reused, that runs jobs."""

    def __init__(self, label: str, preload: str, **environment: str) -> None:
        self._environment = _ENVIRONMENT | environment
        self._label = label
        self._preload = preload
        self._lock = threading.RLock()
        self._running: subprocess.Popen[bytes] | None = None
        self._has_answered = False
        self._scratch = ""
        self.recent_log: deque[str] = deque(maxlen=200)
        atexit.register(self.stop)

    @property
    def pid(self) -> int | None:
        return self._running.pid if self._running else None

    def start(self) -> None:
        """Begin the slow import now, so that it overlaps the caller's own work."""
        with self._lock:
            self._process()

    def jobs(self, module: str) -> Any:
        """Return a stand-in for `module`, whose functions run in the worker.

        The module is not imported in this process.
        """
        return _Jobs(self, module)

    def _call(self, job: str, /, *arguments: Any, **keywords: Any) -> Any:
        with self._lock:
            process = self._process()
            try:
                outcome, result = self._exchange(process, (Path.cwd(), job, arguments, keywords))
            except (EOFError, OSError, pickle.UnpicklingError):
                raise self._crash() from None
            except BaseException:
                # After an interruption, the pending answer would be taken for that of the next job.
                self.stop()
                raise
        if outcome == "returned":
            return result
        if outcome == "refused":
            raise result
        error = JobError(f"{self._label} failed: {result[1]}")
        error.kind = result[0]
        raise error

    def _exchange(self, process: "subprocess.Popen[bytes]", job: object) -> Any:
        assert process.stdin and process.stdout
        pickle.dump(job, process.stdin, pickle.HIGHEST_PROTOCOL)
        process.stdin.flush()
        self._has_answered = self._has_answered or any(x.endswith(READY) for x in process.stdout)
        return pickle.load(process.stdout)

    def stop(self) -> None:
        if process := self._running:
            self._running = None
            process.kill()
            process.wait()
            for pipe in filter(None, (process.stdin, process.stdout)):
                with contextlib.suppress(OSError):  # A job may be half written.
                    pipe.close()
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _process(self) -> "subprocess.Popen[bytes]":
        if self._running and self._running.poll() is not None:
            self.stop()
        if not self._running:
            # A killed process cannot clean up, so its temporary files get a folder that we remove.
            self._scratch = tempfile.mkdtemp(prefix="prelite-worker-")
            folders = dict.fromkeys(("TMPDIR", "TEMP", "TMP"), self._scratch)
            self._has_answered = False
            self._running = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "prelite.workers.server",
                    self._preload,
                    self._scratch,
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=os.environ | self._environment | folders,
                # Only this process is to get Ctrl-C. Windows needs a flag for that.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
            log_pipe = self._running.stderr
            threading.Thread(target=self._relay_log, args=[log_pipe], daemon=True).start()
        return self._running

    def _relay_log(self, stream: IO[bytes]) -> None:
        with stream:
            for raw in stream:
                line = raw.decode(errors="replace").rstrip()
                self.recent_log.append(line)
                log.debug("%s", line)

    def _crash(self) -> WorkerCrashError:
        assert self._running
        status = self._running.wait()
        self.stop()
        if status == TIMED_OUT:
            return WorkerTimeoutError(f"{self._label} did not finish a call in time")
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        return WorkerCrashError(
            f"{self._label} crashed ({cause})", hint="run with --verbose to see its log"
        )


@dataclass(frozen=True)
class _Jobs:
    _worker: Worker
    _module: str

    def __getattr__(self, function: str) -> Callable[..., Any]:
        if function.startswith("_"):
            raise AttributeError(function)
        return partial(self._worker._call, f"{self._module}.{function}")
