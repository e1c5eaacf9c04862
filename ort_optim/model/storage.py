"""Read a model, and take its weights out of it, whatever their size."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import onnx
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError
from onnx import external_data_helper, helper, numpy_helper

from ort_optim.atomic import FilePath
from ort_optim.ir.recorder import element_type
from ort_optim.model import validity, wire

Source: TypeAlias = "onnx.ModelProto | bytes | str | os.PathLike[str]"

PROTOBUF_LIMIT = 2**31 - 2**24  # 2 GB, less room for the initializers' names and shapes.
_PARSE_ERRORS = (
    DecodeError,
    UnicodeDecodeError,
    json_format.Error,
    text_format.Error,
    onnx.parser.ParseError,
)

FLOATS = tuple(map(np.dtype, (np.float32, np.float16, ml_dtypes.bfloat16, np.float64)))
_INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
DTYPES = {element_type(dtype): dtype for dtype in (*FLOATS, *_INTEGERS, np.dtype(np.bool_))}


def open_model(path: FilePath) -> onnx.ModelProto:
    """The model in a file, without its external data."""
    # A name such as `model.json` suggests one of ONNX's text formats, and promises none.
    suggested = onnx.serialization.registry.get_format_from_file_extension(Path(path).suffix)
    forms = dict.fromkeys(["protobuf", suggested or "protobuf"])
    return _parsed(Path(path).read_bytes(), forms, repr(os.fspath(path)))


def _parsed(data: bytes, forms: Iterable[str], what: str) -> onnx.ModelProto:
    for form in forms:
        with suppress(*_PARSE_ERRORS):
            if (model := onnx.load_model_from_string(data, form)).HasField("graph"):
                return model
    raise ValueError(f"{what} is not an ONNX model, or is truncated")


def open_outline(path: FilePath) -> onnx.ModelProto:
    """The model in a file, whose initializers keep names, types and shapes but no values."""
    whole = open_model(path)
    model = _without_initializers(whole)
    for t in whole.graph.initializer:
        model.graph.initializer.add(
            name=t.name, dims=t.dims, data_type=t.data_type, external_data=t.external_data
        )
    return model


def _without_initializers(model: onnx.ModelProto) -> onnx.ModelProto:
    skeleton = without(model, "graph")
    skeleton.graph.CopyFrom(without(model.graph, "initializer"))
    return skeleton


def load(source: Source, lazily: bool = False) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """A copy of the model without its numeric initializers, and those as arrays of their own.

    Loaded `lazily`, the large ones of a file are read-only maps of it.
    """
    if isinstance(source, onnx.ModelProto):
        model, directory = source, None
    elif isinstance(source, str | os.PathLike):
        lighter = wire.without_large_tensors(Path(source), DTYPES) if lazily else None
        model, directory = lighter or open_model(source), Path(source).parent
    elif isinstance(source, bytes | bytearray | memoryview):
        model, directory = _parsed(bytes(source), ["protobuf"], "the bytes object"), None
    else:
        raise TypeError(
            f"model must be an onnx.ModelProto, its bytes or a path, got {type(source).__name__}"
        )
    validity.check(model)

    skeleton, arrays = _without_initializers(model), {}
    for tensor in model.graph.initializer:
        if tensor.data_type in DTYPES:
            arrays[tensor.name] = read(tensor, directory, lazily)
        else:
            skeleton.graph.initializer.append(tensor)
    if directory is not None:
        onnx.load_external_data_for_model(skeleton, str(directory))
    return skeleton, arrays


def without(message: Any, name: str) -> Any:
    """A copy of a message that never held the field `name`, which may be large."""
    return type(message)(**{f.name: value for f, value in message.ListFields() if f.name != name})


def read(
    tensor: onnx.TensorProto, directory: Path | None = None, lazily: bool = False
) -> np.ndarray:
    """A new, writable array. External data is read straight into it, or else `lazily` mapped."""
    if not external_data_helper.uses_external_data(tensor):
        try:
            return np.array(numpy_helper.to_array(tensor).view(DTYPES[tensor.data_type]), order="C")
        except ValueError:
            raise ValueError(
                f"the values of {tensor.name!r} do not fill its shape, {list(tensor.dims)}"
            ) from None
    if directory is None:
        raise ValueError(f"{tensor.name!r} is stored in an external file; pass the model's path")
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = Path(entries.get("location", ""))
    if location.anchor or ".." in location.parts:
        raise ValueError(f"{tensor.name!r} is stored outside the model's folder, in {location}")
    dtype, offset = DTYPES[tensor.data_type], int(entries.get("offset", 0))
    nbytes = math.prod(tensor.dims) * dtype.itemsize
    with open(directory / location, "rb") as file:
        if int(entries.get("length", nbytes)) == nbytes <= file.seek(0, os.SEEK_END) - offset:
            if lazily and nbytes >= wire.LARGE:
                return np.memmap(file, dtype, "r", offset, tuple(tensor.dims))
            array = np.empty(tuple(tensor.dims), dtype)
            file.seek(offset)
            if file.readinto(as_bytes(array)) == nbytes:
                return array
    raise ValueError(f"{location} does not hold the {nbytes} bytes of {tensor.name!r}")


def as_bytes(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def to_proto(name: str, array: np.ndarray) -> onnx.TensorProto:
    return onnx.TensorProto(
        name=name, dims=array.shape, data_type=element_type(array.dtype), raw_data=array.tobytes()
    )


def declare(name: str, array: np.ndarray) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, element_type(array.dtype), array.shape)
