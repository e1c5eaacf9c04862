"""Protobuf's framing, for the fields that are too large to pass through its library."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Container, Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

LARGE = 1 << 20  # In bytes.

_SIZED, _FIXED_BYTES = 2, {1: 8, 5: 4}


def field(number: int, size: int) -> bytes:
    """What precedes `size` bytes in a field with a number below 16: a tag, and a base-128 size."""
    encoded = bytearray([number << 3 | _SIZED])
    while size >= 0x80:
        encoded.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*encoded, size])


def without_large_tensors(path: Path, types: Container[int]) -> onnx.ModelProto | None:
    """The model in a file, whose large initializers of those `types` are external data in it.

    None if it is no binary model.
    """

    def initializer(start: int, stop: int) -> bytes:
        raw: list[tuple[int, int]] = []

        def note(begin: int, end: int) -> bytes:
            raw.append((begin, end - begin))
            return b""

        rest = _rewritten(data, start, stop, onnx.TensorProto.RAW_DATA_FIELD_NUMBER, note)
        if not raw or (tensor := onnx.TensorProto.FromString(rest)).data_type not in types:
            return data[start:stop]
        tensor.ClearField("raw_data")
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in zip(("location", "offset", "length"), (path.name, *raw[-1]), strict=True):
            tensor.external_data.add(key=key, value=str(value))
        return tensor.SerializeToString()

    def graph(start: int, stop: int) -> bytes:
        return _rewritten(data, start, stop, onnx.GraphProto.INITIALIZER_FIELD_NUMBER, initializer)

    with open(path, "rb") as file:
        try:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                lighter = _rewritten(data, 0, len(data), onnx.ModelProto.GRAPH_FIELD_NUMBER, graph)
            model = onnx.ModelProto.FromString(lighter)
        except (DecodeError, IndexError, KeyError, ValueError):
            return None
    return model if model.HasField("graph") else None


def _rewritten(
    data: mmap.mmap, start: int, stop: int, number: int, change: Callable[[int, int], bytes]
) -> bytes:
    """A message in which `change` gives the contents of each large field of that number."""
    pieces = []
    for tag, head, begin, end in _fields(data, start, stop):
        if tag == number << 3 | _SIZED and end - begin >= LARGE:
            contents = change(begin, end)
            pieces += [field(number, len(contents)), contents]
        else:
            pieces.append(data[head:end])
    return b"".join(pieces)


def _fields(data: mmap.mmap, at: int, stop: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's tag, where it starts, and where its contents start and end."""
    while at < stop:
        tag, begin = _number(data, at)
        if tag & 7 == _SIZED:
            size, begin = _number(data, begin)
            end = begin + size
        else:
            end = begin + _FIXED_BYTES[tag & 7] if tag & 7 else _number(data, begin)[1]
        if end > stop or tag < 8:
            raise ValueError("a field does not fit in its message")
        yield tag, at, begin, end
        at = end


def _number(data: mmap.mmap, at: int) -> tuple[int, int]:
    """A base-128 number, and where it ends."""
    value = 0
    for length in range(10):
        value |= (data[at + length] & 0x7F) << 7 * length
        if data[at + length] < 0x80:
            return value, at + length + 1
    raise ValueError("a number has no end")
