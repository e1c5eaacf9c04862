"""Read a model, and take its weights out of it, whatever their size."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import onnx
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError
from onnx import external_data_helper, helper, numpy_helper

from ort_optim import sharing
from ort_optim.atomic import FilePath
from ort_optim.ir import edges
from ort_optim.model import notes, validity, wire
from ort_optim.recorder import element_type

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
FLOAT_TYPES = frozenset(map(element_type, FLOATS))
_BYTES, _CACHE_LINE = np.dtype(np.uint8), 64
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
    model = without_initializers(whole)
    for t in whole.graph.initializer:
        model.graph.initializer.add(
            name=t.name, dims=t.dims, data_type=t.data_type, external_data=t.external_data
        )
    return model


def without_initializers(model: onnx.ModelProto) -> onnx.ModelProto:
    skeleton = without(model, "graph")
    skeleton.graph.CopyFrom(without(model.graph, "initializer"))
    return skeleton


def load(source: Source, lazily: bool = False) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """A copy of the model without its numeric initializers, and those as arrays of their own.

    Loaded `lazily`, the large ones of a file are read-only maps of it.
    """
    if isinstance(source, onnx.ModelProto):
        model, path = source, None
    elif isinstance(source, str | os.PathLike):
        lighter = wire.without_large_tensors(Path(source), DTYPES)
        model, path = lighter or open_model(source), Path(source)
    elif isinstance(source, bytes | bytearray | memoryview):
        model, path = _parsed(bytes(source), ["protobuf"], "the bytes object"), None
    else:
        raise TypeError(
            f"model must be an onnx.ModelProto, its bytes or a path, got {type(source).__name__}"
        )
    skeleton, arrays = without_initializers(model), {}
    notes.strip_stack_traces(skeleton)
    for own in (skeleton, *skeleton.functions):
        _keep_last_imports(own)
    validity.sort_and_check(skeleton, (tensor.name for tensor in model.graph.initializer))
    for tensor in model.graph.initializer:
        if tensor.data_type in DTYPES:
            arrays[tensor.name] = read(tensor, path, lazily)
        else:
            skeleton.graph.initializer.append(tensor)
    for owner in (skeleton.graph, *skeleton.functions):
        for tensor in filter(external_data_helper.uses_external_data, _tensors_in(owner)):
            tensor.raw_data = _external(tensor, path).tobytes()
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    return skeleton, arrays


def _keep_last_imports(owner: onnx.ModelProto | onnx.FunctionProto) -> None:
    """Of a domain that is imported twice, ORT takes the last version."""
    versions = {"" if o.domain == "ai.onnx" else o.domain: o.version for o in owner.opset_import}
    if len(versions) < len(owner.opset_import):
        owner.ClearField("opset_import")
        owner.opset_import.extend(helper.make_opsetid(*item) for item in versions.items())


def _tensors_in(owner: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.TensorProto]:
    yield from getattr(owner, "initializer", ())
    for node in owner.node:
        yield from (tensor for item in node.attribute for tensor in (item.t, *item.tensors))
        for graph in edges.subgraphs(node):
            yield from _tensors_in(graph)


def without(message: Any, name: str) -> Any:
    """A copy of a message that never held the field `name`, which may be large."""
    return type(message)(**{f.name: value for f, value in message.ListFields() if f.name != name})


def read(tensor: onnx.TensorProto, path: Path | None = None, lazily: bool = False) -> np.ndarray:
    """A new, writable array. External data is read straight into it, or else `lazily` mapped.

    `path` is the model's.
    """
    dtype = DTYPES[tensor.data_type]
    if external_data_helper.uses_external_data(tensor):
        return _external(tensor, path, dtype, tuple(tensor.dims), lazily)
    try:
        return aligned_copy(numpy_helper.to_array(tensor).view(dtype))
    except ValueError:
        raise ValueError(
            f"the values of {tensor.name!r} do not fill its shape, {list(tensor.dims)}"
        ) from None


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """It starts on a cache line. Otherwise each row of a table would reach into one more."""
    raw = np.empty(math.prod(shape) * dtype.itemsize + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % _CACHE_LINE)


def aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = _aligned(array.shape, array.dtype)
    copy[...] = array
    return copy


def _external(
    tensor: onnx.TensorProto,
    path: Path | None,
    dtype: np.dtype = _BYTES,
    shape: tuple[int, ...] | None = None,
    lazily: bool = False,
) -> np.ndarray:
    """A tensor's values from its file: by default, their bytes."""
    if path is None:
        raise ValueError(f"{tensor.name!r} is stored in an external file; pass the model's path")
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset = entries.get("location", ""), int(entries.get("offset", 0))
    shape = (_packed_bytes(tensor),) if shape is None else shape
    nbytes = math.prod(shape) * dtype.itemsize
    with sharing.reading(_beside(path, location, tensor.name)) as file:
        if (
            (int(entries.get("length", 0)) or nbytes)
            == nbytes
            <= file.seek(0, os.SEEK_END) - offset
        ):
            if lazily and nbytes >= wire.LARGE:
                return np.memmap(file, dtype, "r", offset, shape)
            array = _aligned(shape, dtype)
            file.seek(offset)
            if file.readinto(as_bytes(array)) == nbytes:
                return array
    raise ValueError(f"{location} does not hold the {nbytes} bytes of {tensor.name!r}")


def _beside(model: Path, location: str, name: str) -> Path:
    """An external file, which must lie where ORT lets it, once links have been followed.

    That is in the model's folder, or in the one that the model is a link into, as the Hugging Face
    cache links both files into `blobs/`.
    """
    file = (model.parent / location).resolve()
    folders = model.parent.resolve(), model.resolve().parent
    if Path(location).anchor or not any(map(file.is_relative_to, folders)):
        raise ValueError(f"{name!r} is stored outside the model's folder, in {file}")
    return file


def _packed_bytes(tensor: onnx.TensorProto) -> int:
    """Types of fewer than 8 bits share their bytes."""
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    packed = re.search(r"(?:int|float)([246])(?!\d)", dtype.name)
    return -(-math.prod(tensor.dims) * (int(packed[1]) if packed else 8 * dtype.itemsize) // 8)


def as_bytes(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def to_proto(name: str, array: np.ndarray) -> onnx.TensorProto:
    return onnx.TensorProto(
        name=name, dims=array.shape, data_type=element_type(array.dtype), raw_data=array.tobytes()
    )


def declare(name: str, array: np.ndarray) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, element_type(array.dtype), array.shape)


def declaration(value: onnx.ValueInfoProto) -> tuple[np.dtype, list[int | None] | None]:
    """An input's type, and its sizes as far as they are fixed."""
    tensor = value.type.tensor_type
    if tensor.elem_type not in DTYPES:
        raise ValueError(f"input {value.name!r} is not a tensor of numbers or booleans")
    sizes = [dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim]
    return DTYPES[tensor.elem_type], sizes if tensor.HasField("shape") else None
