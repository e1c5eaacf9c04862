"""Read an ONNX file without its weights, whether they are inside it or beside it.

`onnx.load` can skip only external data, so this walks the protobuf encoding and seeks past the
values of each initializer: https://protobuf.dev/programming-guides/encoding/
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO, TypeAlias

import onnx
from google.protobuf.message import DecodeError

# By field number: None to drop the field, or what to do inside it. Other fields are kept.
_Plan: TypeAlias = "Mapping[int, _Plan | None]"

_TENSOR: _Plan = {
    getattr(onnx.TensorProto, f"{kind}_DATA_FIELD_NUMBER"): None
    for kind in ("RAW", "FLOAT", "DOUBLE", "INT32", "INT64", "UINT64", "STRING")
}
_MODEL: _Plan = {
    onnx.ModelProto.GRAPH_FIELD_NUMBER: {onnx.GraphProto.INITIALIZER_FIELD_NUMBER: _TENSOR}
}

_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def read_outline(path: Path) -> onnx.ModelProto:
    """The model, whose initializers have names, types and shapes but no values."""
    with path.open("rb") as file:
        try:
            model = onnx.ModelProto.FromString(_skim(file, os.fstat(file.fileno()).st_size, _MODEL))
            if not model.HasField("graph"):
                raise DecodeError
        except DecodeError:
            raise ValueError(f"{str(path)!r} is not an ONNX model, or is truncated") from None
    return model


def _skim(file: BinaryIO, end: int, plan: _Plan) -> bytes:
    """The message from here to `end`, less the fields that `plan` drops."""
    kept = []
    while file.tell() < end:
        tag = _read_varint(file)
        field, encoding = divmod(tag, 8)
        if encoding == _VARINT:
            payload = _varint(_read_varint(file))
        else:
            size = _read_varint(file) if encoding == _SIZED else _FIXED_BYTES.get(encoding)
            if size is None or (stop := file.tell() + size) > end:
                raise DecodeError
            if (inner := plan.get(field, {})) is None:
                file.seek(stop)
                continue
            payload = _skim(file, stop, inner) if inner else file.read(size)
        if not field or file.tell() > end:
            raise DecodeError
        if plan.get(field, {}) is not None:
            kept += [_varint(tag), _varint(len(payload)) if encoding == _SIZED else b"", payload]
    return b"".join(kept)


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 64, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
