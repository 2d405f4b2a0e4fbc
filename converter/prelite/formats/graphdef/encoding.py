"""Converting between bytes and protobuf messages."""

import re
from typing import Any

from google.protobuf.message import DecodeError, EncodeError

from prelite.common.files import decode_text
from prelite.formats import schema
from prelite_passes.errors import PreliteError


def parse_binary(kind: str, content: bytes, file: str) -> Any:
    try:
        return schema.message(kind).FromString(content)
    except DecodeError:
        raise PreliteError(
            f"not a binary {kind}: the file is cut off, damaged or of another format", file
        ) from None


def parse_text(kind: str, content: bytes, file: str) -> Any:
    from google.protobuf import text_format

    try:
        message = text_format.Parse(decode_text(content, file), schema.message(kind)())
        # Only the binary decoder limits the nesting in every version of protobuf.
        return schema.message(kind).FromString(message.SerializeToString())
    except (RecursionError, DecodeError, EncodeError):
        raise PreliteError(f"not a text {kind}: it is nested too deep", file) from None
    except text_format.ParseError as error:
        place = f"{file}:{error.GetLine()}:{error.GetColumn()}" if error.GetLine() else file
        cause = re.sub(r"^\d+:\d+ : ('.*': )?", "", str(error))
        raise PreliteError(f"not a text {kind}: {cause[:200]}", place) from None


def to_binary(message: Any) -> bytes:
    content: bytes = message.SerializeToString(deterministic=True)
    return content


def to_text(message: Any) -> bytes:
    from google.protobuf import text_format

    content: bytes = text_format.MessageToBytes(message, as_utf8=False)
    return content
