"""Read JSON configuration files as editors and shells save them."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any


def read_json(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The JSON object in a UTF-8, UTF-16 or UTF-32 file, with or without a byte-order mark.

    Raises:
        OSError: the file cannot be opened.
        ValueError: anything else, in one line that names the file and the place.
    """
    file = Path(path)
    data = file.read_bytes()
    try:
        return _parse(_decode(data))
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        cause = error.msg.removesuffix(" at").removesuffix(" starting")
        raise ValueError(f"{file}: invalid JSON at {place}: {cause}") from None
    except RecursionError:
        raise ValueError(f"{file}: the JSON is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None


def _decode(data: bytes) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding).count("\n") + 1
        raise ValueError(
            f"line {line} is not {error.encoding.upper()} text; save the file as UTF-8"
        ) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _parse(text: str) -> dict[str, Any]:
    if not text.strip():
        raise ValueError("the file is empty")
    # Objects arrive as tuples of pairs, which keeps repeated keys in sight.
    document = json.loads(text, object_pairs_hook=tuple)
    if not isinstance(document, tuple):
        raise ValueError("expected a JSON object, {...}, at the top level")
    return _without_repeats(document, "")


def _without_repeats(value: Any, place: str) -> Any:
    """Turn tuples of pairs into dictionaries; `place` is the path of keys to `value`."""
    if isinstance(value, list):
        return [_without_repeats(item, f"{place}[{index}]") for index, item in enumerate(value)]
    if not isinstance(value, tuple):
        return value
    members: dict[str, Any] = {}
    for key, member in value:
        path = f"{place}.{key}" if place else key
        if key in members:
            raise ValueError(f"the key {path!r} appears twice")
        members[key] = _without_repeats(member, path)
    return members
