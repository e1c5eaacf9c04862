"""The two small languages of the command line: `NAME:SHAPE` and `HEAD,option=value`."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

from ort_optim.graph.params import Param

_DTYPE = re.compile(r":((?:b?float|u?int)\d+)$")
_NEXT_OPTION = re.compile(r",\s*(?=[\w-]+\s*=)")


def parse_parameter(text: str) -> tuple[str, Param]:
    """Read `NAME:SHAPE[:DTYPE]` from the right, since a name may hold colons."""
    dtype = _DTYPE.search(text)
    name, _, shape = text[: dtype.start() if dtype else None].rpartition(":")
    try:
        if not name:
            raise ValueError("expected NAME:SHAPE, such as items:1000,64")
        # `rowsx64`, `onnx::MatMul_12` and `w:8,4:half` would each pass for a vector.
        if shape.isidentifier() and ("x" in shape or ":" in name):
            raise ValueError(
                "expected NAME:SHAPE[:DTYPE], with commas between the sizes; "
                f"for one symbolic size, write {shape + ','!r}"
            )
        return name, Param(_parse_shape(shape), dtype=dtype[1] if dtype else "float32")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{text!r}: {error}") from None


def _parse_shape(text: str) -> list[int | str]:
    if not text:
        return []
    separator = "x" if re.fullmatch(r"\d+(x\d+)+", text) else ","
    shape: list[int | str] = []
    for size in map(str.strip, text.removesuffix(",").split(separator)):
        if not (size.isdecimal() or size.isidentifier()):
            raise ValueError(f"a size must be a whole number or a name such as rows, got {size!r}")
        shape.append(int(size) if size.isdecimal() else size)
    return shape


def parse_options(text: str) -> tuple[str, dict[str, Any]]:
    """Read `HEAD,option=value,...`. A value with commas of its own is a list."""
    head, *assignments = _NEXT_OPTION.split(text)
    options: dict[str, Any] = {}
    for assignment in assignments:
        key, _, value = assignment.partition("=")
        key = key.strip().replace("-", "_")
        if key in options:
            raise ValueError(f"{text!r} sets {key} twice")
        items = [_parse_value(item.strip()) for item in value.strip(" []()").split(",")]
        options[key] = items if len(items) > 1 else items[0]
    return head, options


def _parse_value(text: str) -> Any:
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return {"true": True, "false": False}.get(text.lower(), text)
