"""The far end of a `Worker`: answers jobs until the process that started it goes away."""

import importlib
import os
import pkgutil
import sys
import threading
import traceback
from multiprocessing.connection import Connection

from prelite_passes.errors import PreliteError


def _exit_with_parent() -> None:
    # Nothing is ever written to this pipe, so the read ends only when the parent does.
    os.read(0, 1)
    os._exit(0)


def serve(connection: Connection, preload: str) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    importlib.import_module(preload)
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
    serve(Connection(int(sys.argv[1])), sys.argv[2])
