"""The far end of a `Worker`: answers jobs until the process that started it goes away."""

import gc
import importlib
import os
import pkgutil
import shutil
import sys
import threading
import traceback
from multiprocessing.connection import Connection

from prelite_passes.errors import PreliteError


def _exit_with_parent(scratch: str) -> None:
    # Nothing is ever written to this pipe, so the read ends only when the parent does.
    os.read(0, 1)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def serve(connection: Connection, preload: str, scratch: str) -> None:
    threading.Thread(target=_exit_with_parent, args=[scratch], daemon=True).start()
    gc.disable()  # An import leaves many objects and little garbage.
    importlib.import_module(preload)
    gc.freeze()
    gc.enable()
    while True:
        directory, job, arguments, keywords = connection.recv()
        try:
            os.chdir(directory)
            connection.send(("returned", pkgutil.resolve_name(job)(*arguments, **keywords)))
        except PreliteError as error:
            connection.send(("refused", error))
        except Exception as error:
            traceback.print_exc()
            connection.send(("raised", (type(error).__name__, str(error))))


if __name__ == "__main__":
    try:
        serve(Connection(int(sys.argv[1])), sys.argv[2], sys.argv[3])
    finally:  # The connection can close before the other thread sees that the parent is gone.
        shutil.rmtree(sys.argv[3], ignore_errors=True)
