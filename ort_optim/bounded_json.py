"""Parse JSON from a file that may be anything, within limits that a message can state."""

from __future__ import annotations

import json
from typing import Any

DEEPEST = 32
LONGEST = 1 << 24

# What we write takes more than this for each value, and a parsed value takes about ten times it.
_BYTES_A_VALUE = 6


def parse(text: str, longest: int = LONGEST, **options: Any) -> Any:
    """`json.loads`, or a `ValueError` if `text` is too long, too dense or too deep."""
    if len(text) > longest:
        raise ValueError(f"the JSON has {len(text):,} characters, and the limit is {longest:,}")
    if sum(map(text.count, ",[{")) > (most := longest // _BYTES_A_VALUE):
        raise ValueError(f"the JSON has more than {most:,} values")
    too_deep = ValueError(f"the JSON is nested too deeply: the limit is {DEEPEST} levels")
    try:
        document = json.loads(text, **options)
    except RecursionError:
        raise too_deep from None
    level = [document]
    for _ in range(DEEPEST):
        level = [inner for item in level for inner in _members(item) if _members(inner)]
    if level:
        raise too_deep
    return document


def _members(item: Any) -> Any:
    return item.values() if isinstance(item, dict) else item if isinstance(item, list) else ()
