"""Reading the JSON that describes a model."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from prelite.common.files import decode_text, read_file
from prelite.formats.recognition import check_downloaded
from prelite_passes.errors import PreliteError

MAX_JSON_BYTES = 64 << 20
MAX_JSON_DEPTH = 100
_TOO_DEEP = f"the JSON is nested more than {MAX_JSON_DEPTH} levels deep"


def read_json(path: Path) -> Any:
    check_downloaded(path)
    if path.is_file() and (size := path.stat().st_size) > MAX_JSON_BYTES:
        message = f"the file has {size:,} bytes, and a model's JSON may have {MAX_JSON_BYTES:,}"
        raise PreliteError(message, str(path))
    try:
        document = json.loads(decode_text(read_file(path), str(path)))
        if isinstance(document, str):  # This is what `json.dump(model.to_json(), file)` writes.
            document = json.loads(document)
        json.dumps(document, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise PreliteError(
            "not valid JSON: an escape is half a surrogate pair", str(path)
        ) from None
    except json.JSONDecodeError as error:
        place = f"{path}:{error.lineno}:{error.colno}"
        raise PreliteError(f"not valid JSON: {error.msg.removesuffix(' at')}", place) from None
    except ValueError:
        raise PreliteError("not valid JSON: a number has too many digits", str(path)) from None
    except RecursionError:
        raise PreliteError(_TOO_DEEP, str(path)) from None
    level = [document]
    for _ in range(MAX_JSON_DEPTH):
        level = [inner for each in level for inner in _members(each)]
    if any(isinstance(each, dict | list) for each in level):
        raise PreliteError(_TOO_DEEP, str(path))
    return document


def _members(value: Any) -> Any:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def member(holder: Any, key: str, kind: type, default: Any = None) -> Any:
    """Return `holder[key]`, checked to have this type. Without a default, it has to be there."""
    if not isinstance(holder, dict):
        raise PreliteError(f"expected an object with '{key}'")
    value = default if holder.get(key) is None else holder[key]
    if not isinstance(value, kind):
        raise PreliteError(
            f"'{key}' is missing" if value is None else f"'{key}' has the wrong type"
        )
    return value


@contextmanager
def located_in(file: Path) -> Iterator[None]:
    """Name this file in each error that names no place."""
    try:
        yield
    except PreliteError as error:
        raise PreliteError(error.message, error.where or str(file), error.hint) from None
