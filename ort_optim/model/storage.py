"""Take the weights out of a model and put them back, whatever their size."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import ml_dtypes
import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, helper, numpy_helper

from ort_optim.ir.recorder import element_type

Source: TypeAlias = "onnx.ModelProto | str | os.PathLike[str]"

PROTOBUF_LIMIT = 2**31 - 2**24  # 2 GB, less room for the initializers' names and shapes.
_ALIGNMENT = 2**16  # Lets a runtime map external data into memory on every platform.
_INLINE_BYTES = 1024  # Shape inference cannot read external data, so small tensors stay inside.

FLOATS = tuple(map(np.dtype, (np.float32, np.float16, ml_dtypes.bfloat16, np.float64)))
_INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
DTYPES = {element_type(dtype): dtype for dtype in (*FLOATS, *_INTEGERS, np.dtype(np.bool_))}


def load(source: Source) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """A copy of the model without its numeric initializers, and those as arrays of their own."""
    if isinstance(source, onnx.ModelProto):
        model, directory = source, None
    elif isinstance(source, str | os.PathLike):
        try:
            model, directory = onnx.load(source, load_external_data=False), Path(source).parent
        except DecodeError as error:
            raise ValueError(f"{os.fspath(source)!r} is not an ONNX model") from error
    else:
        raise TypeError(f"model must be an onnx.ModelProto or a path, got {type(source).__name__}")
    if not model.graph.output:
        raise ValueError("the model has no outputs")
    if model.graph.sparse_initializer:
        raise ValueError("the model has sparse initializers; store them as dense tensors")

    skeleton = onnx.ModelProto(**_fields(model, but="graph"))
    skeleton.graph.CopyFrom(onnx.GraphProto(**_fields(model.graph, but="initializer")))
    arrays = {}
    for tensor in model.graph.initializer:
        if tensor.data_type in DTYPES:
            arrays[tensor.name] = read(tensor, directory)
        else:
            skeleton.graph.initializer.append(tensor)
    if directory is not None:
        onnx.load_external_data_for_model(skeleton, str(directory))
    return skeleton, arrays


def _fields(message: Any, *, but: str) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields() if field.name != but}


def read(tensor: onnx.TensorProto, directory: Path | None = None) -> np.ndarray:
    """A new, writable array. External data is read straight into it."""
    array = np.empty(tuple(tensor.dims), DTYPES[tensor.data_type])
    if not external_data_helper.uses_external_data(tensor):
        array[...] = numpy_helper.to_array(tensor).view(array.dtype)
        return array
    if directory is None:
        raise ValueError(f"{tensor.name!r} is stored in an external file; pass the model's path")
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = Path(entries.get("location", ""))
    if location.anchor or ".." in location.parts:
        raise ValueError(f"{tensor.name!r} is stored outside the model's folder, in {location}")
    with open(directory / location, "rb") as file:
        file.seek(int(entries.get("offset", 0)))
        count = file.readinto(_bytes(array))
    if count != array.nbytes or int(entries.get("length", count)) != count:
        raise ValueError(f"{location} does not hold the {array.nbytes} bytes of {tensor.name!r}")
    return array


def _bytes(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def to_proto(name: str, array: np.ndarray) -> onnx.TensorProto:
    return onnx.TensorProto(
        name=name, dims=array.shape, data_type=element_type(array.dtype), raw_data=array.tobytes()
    )


def declare(name: str, array: np.ndarray) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, element_type(array.dtype), array.shape)


def save(
    skeleton: onnx.ModelProto,
    arrays: Mapping[str, np.ndarray],
    path: str | os.PathLike[str],
    external_data: bool | None = None,
) -> None:
    """Write `skeleton` with `arrays` as initializers, in `<path>.data` if they are external."""
    if not external_data:
        size = skeleton.ByteSize() + sum(array.nbytes for array in arrays.values())
        if external_data is not None and size > PROTOBUF_LIMIT:
            raise ValueError(f"a model of {size} bytes needs external data")
        external_data = size > PROTOBUF_LIMIT
    path = Path(path)
    data_path = path.with_name(f"{path.name}.data")
    # Both files are written in full before either replaces an earlier model's.
    drafts = {
        final: final.with_name(f"{final.name}.{os.getpid()}.tmp")
        for final in ([data_path, path] if external_data else [path])
    }
    model = onnx.ModelProto()
    model.CopyFrom(skeleton)
    try:
        if external_data:
            with open(drafts[data_path], "wb") as file:
                for name, array in arrays.items():
                    model.graph.initializer.append(_append(file, data_path.name, name, array))
        else:
            model.graph.initializer.extend(to_proto(*item) for item in arrays.items())
        drafts[path].write_bytes(model.SerializeToString())
        for final, draft in drafts.items():
            draft.replace(final)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def _append(file: BinaryIO, location: str, name: str, array: np.ndarray) -> onnx.TensorProto:
    if array.nbytes <= _INLINE_BYTES:
        return to_proto(name, array)
    file.write(bytes(-file.tell() % (_ALIGNMENT if array.nbytes >= _ALIGNMENT else 64)))
    tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=element_type(array.dtype))
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, "offset": file.tell(), "length": array.nbytes}.items():
        tensor.external_data.add(key=key, value=str(value))
    file.write(_bytes(array))
    return tensor
