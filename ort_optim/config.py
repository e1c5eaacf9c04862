"""Read JSON configuration files as editors and shells save them."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ort_optim import bounded_json

_STRING = r'"(?:[^"\\\n]|\\.)*"?'
_COMMENT = re.compile(rf"{_STRING}|(//.*|#.*|/\*[\s\S]*?\*/)|/\*[\s\S]*")
_TRAILING_COMMA = re.compile(rf"{_STRING}|[\[{{]\s*,|(,)(?=\s*[\]}}])")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


def read_json(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The JSON object in a UTF-8, UTF-16 or UTF-32 file, with or without a byte-order mark.

    It may have comments and trailing commas, as DeepSpeed's may.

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


def with_numbers(value: Any) -> Any:
    """`value`, with each string in it that spells a number, such as `"1e-3"`, as that number."""
    if isinstance(value, Mapping):
        return {key: with_numbers(member) for key, member in value.items()}
    if isinstance(value, list):
        return [with_numbers(item) for item in value]
    if isinstance(value, str) and _NUMBER.fullmatch(text := value.strip()):
        return int(text) if text.lstrip("+-").isdecimal() else float(text)
    return value


def _blanked(pattern: re.Pattern[str], text: str) -> str:
    """Spaces for what the pattern's group finds, so that errors keep their line and column."""
    return pattern.sub(lambda found: re.sub(".", " ", found[0]) if found[1] else found[0], text)


def _parse(text: str) -> dict[str, Any]:
    text = _blanked(_TRAILING_COMMA, _blanked(_COMMENT, text))
    if not text.strip():
        raise ValueError("the file is empty")
    if not isinstance(bounded_json.parse(text), dict):
        raise ValueError("expected a JSON object, {...}, at the top level")
    # Objects arrive as tuples of pairs, which keeps repeated keys in sight.
    return _without_repeats(json.loads(text, object_pairs_hook=tuple), "")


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
