"""Processes that keep native code, with its start-up time, its log and its crashes, out of ours."""

import atexit
import logging
import os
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
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO, Any

from prelite_passes.errors import PreliteError

log = logging.getLogger("prelite")

_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "-1",
    "KERAS_BACKEND": "tensorflow",
    # oneDNN reorders sums, and its kernels would blur which ops a CPU can run.
    "TF_ENABLE_ONEDNN_OPTS": "0",
}


class JobError(PreliteError):
    """A job raised an exception of its library's; `kind` is that exception's class name."""

    kind = ""


class WorkerCrashError(PreliteError):
    """The process died under a job. The next job starts a new one."""


class Worker:
    """One process, started on first need and reused, that runs jobs."""

    def __init__(self, label: str, preload: str, **environment: str) -> None:
        self._environment = _ENVIRONMENT | environment
        self._label = label
        self._preload = preload
        self._lock = threading.RLock()
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._scratch = ""
        self.recent_log: deque[str] = deque(maxlen=200)
        atexit.register(self.stop)

    @property
    def pid(self) -> int | None:
        return self._running[0].pid if self._running else None

    def start(self) -> None:
        """Begin the slow import now, so that it overlaps the caller's own work."""
        with self._lock:
            self._connection()

    def jobs(self, module: str) -> Any:
        """Stands for `module`, which is not imported here: its functions run in the worker."""
        return _Jobs(self, module)

    def _call(self, job: str, /, *arguments: Any, **keywords: Any) -> Any:
        with self._lock:
            connection = self._connection()
            try:
                connection.send((Path.cwd(), job, arguments, keywords))
                outcome, result = connection.recv()
            except (EOFError, OSError):
                raise self._crash() from None
            except BaseException:
                self.stop()  # Interrupted: the answer still to come would be taken for the next.
                raise
        if outcome == "returned":
            return result
        if outcome == "refused":
            raise result
        error = JobError(f"{self._label} failed: {result[1]}")
        error.kind = result[0]
        raise error

    def stop(self) -> None:
        if self._running:
            process, connection = self._running
            self._running = None
            connection.close()
            process.kill()
            process.wait()
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _connection(self) -> Connection:
        if self._running and self._running[0].poll() is not None:
            self.stop()
        if not self._running:
            # A killed process cannot clean up, so its temporary files get a folder that we remove.
            self._scratch = tempfile.mkdtemp(prefix="prelite-worker-")
            ours, theirs = Pipe()
            with theirs:
                server = ["-P", "-m", "prelite.workers.server", str(theirs.fileno()), self._preload]
                process = subprocess.Popen(
                    [sys.executable, *server, self._scratch],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    pass_fds=[theirs.fileno()],
                    env=os.environ | self._environment | {"TMPDIR": self._scratch},
                    start_new_session=True,  # Ctrl-C is ours to handle.
                )
            self._running = process, ours
            threading.Thread(target=self._relay_log, args=[process.stdout], daemon=True).start()
        return self._running[1]

    def _relay_log(self, stream: IO[bytes]) -> None:
        with stream:
            for raw in stream:
                line = raw.decode(errors="replace").rstrip()
                self.recent_log.append(line)
                log.debug("%s", line)

    def _crash(self) -> WorkerCrashError:
        assert self._running
        status = self._running[0].wait()
        self.stop()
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
