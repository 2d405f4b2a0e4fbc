"""The process behind a `Worker`, which answers jobs until the process that started it ends.

Jobs arrive pickled on stdin and answers leave on stdout, since every operating system passes those
two pipes on to a child.
"""

import gc
import importlib
import os
import pickle
import pkgutil
import shutil
import sys
import threading
import traceback
from io import BufferedReader
from typing import IO, Any

from prelite_passes.errors import PreliteError

READY = b"prelite worker ready\n"
"""The line after which answers follow. Python's own start-up may print something before it."""


def serve(preload: str, scratch: str) -> None:
    jobs, answers = _take_pipes()
    arrived, taken = threading.Semaphore(0), threading.Semaphore(0)

    def exit_with_parent() -> None:
        while jobs.peek(1):  # This also waits while a job runs, and ends only with the parent.
            arrived.release()
            taken.acquire()
        shutil.rmtree(scratch, ignore_errors=True)
        os._exit(0)

    threading.Thread(target=exit_with_parent, daemon=True).start()
    gc.disable()  # An import leaves many objects and little garbage.
    importlib.import_module(preload)
    gc.freeze()
    gc.enable()
    while arrived.acquire():
        job = pickle.load(jobs)
        taken.release()
        pickle.dump(_outcome(*job), answers, pickle.HIGHEST_PROTOCOL)
        answers.flush()
        del job


def _take_pipes() -> tuple[BufferedReader, IO[bytes]]:
    """Return private copies of stdin and stdout, for the jobs and the answers.

    From here on, whatever reads stdin gets nothing, and whatever prints goes to the log.
    """
    jobs, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    answers.write(READY)
    return jobs, answers


def _outcome(directory: str, job: str, arguments: Any, keywords: Any) -> tuple[str, Any]:
    try:
        os.chdir(directory)
        return "returned", pkgutil.resolve_name(job)(*arguments, **keywords)
    except PreliteError as error:
        return "refused", error
    except Exception as error:
        traceback.print_exc()
        return "raised", (type(error).__name__, str(error))


if __name__ == "__main__":
    try:
        serve(*sys.argv[1:])
    except BaseException:
        traceback.print_exc()
    shutil.rmtree(sys.argv[2], ignore_errors=True)
    os._exit(1)  # An ordinary exit would wait for the thread that holds the pipe.
