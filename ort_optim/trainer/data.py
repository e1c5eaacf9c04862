"""Check a batch against what a model declares, and explain what ONNX Runtime finds wrong later."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx

from ort_optim.autodiff import conform_target
from ort_optim.devices import foreign
from ort_optim.devices.base import Device
from ort_optim.model.storage import DTYPES
from ort_optim.names import listed
from ort_optim.runtime.gradients import Array, reshaped
from ort_optim.runtime.progress import PartlyWrittenError


class DataInputs:
    """The inputs that one graph reads, out of the model's `known` ones."""

    def __init__(
        self, needed: Sequence[onnx.ValueInfoProto], known: Collection[str], device: Device
    ) -> None:
        self._known, self._device = known, device
        self._declared = {value.name: (_dtype(value), _sizes(value)) for value in needed}

    def conform(self, inputs: Mapping[str, Any]) -> dict[str, Array]:
        if not isinstance(inputs, Mapping):
            raise TypeError(
                f"inputs must map the names {listed(list(self._declared))} to arrays, "
                f"got {type(inputs).__name__}"
            )
        for name in inputs:
            if name not in self._known:
                raise ValueError(
                    f"the model has no input {name!r}; it has {listed(list(self._known))}"
                )
        arrays = {}
        for name, (dtype, sizes) in self._declared.items():
            if name not in inputs:
                raise ValueError(f"input {name!r} is missing")
            array = arrays[name] = self._device.borrow(f"input {name!r}", inputs[name], dtype)
            if sizes is not None and not _fits(array.shape, sizes):
                wanted = ", ".join("any" if size is None else str(size) for size in sizes)
                raise ValueError(
                    f"input {name!r} must have shape [{wanted}], got {list(array.shape)}"
                )
        return arrays


def target_array(declared: onnx.ValueInfoProto, target: Any, device: Device) -> Array:
    if not foreign.is_on_gpu(target):
        view = foreign.host_view("the target", target)
        return conform_target(declared, target if view is None else view)
    array = device.borrow("the target", target, _dtype(declared))
    return reshaped(array, conform_target(declared, np.empty(array.shape, array.dtype)).shape)


def _dtype(value: onnx.ValueInfoProto) -> np.dtype:
    if (kind := value.type.tensor_type.elem_type) not in DTYPES:
        raise ValueError(f"input {value.name!r} is not a tensor of numbers or booleans")
    return DTYPES[kind]


def _sizes(value: onnx.ValueInfoProto) -> list[int | None] | None:
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return None
    return [dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim]


def _fits(shape: tuple[int, ...], sizes: list[int | None]) -> bool:
    return len(shape) == len(sizes) and all(
        size in (None, given) for size, given in zip(sizes, shape, strict=True)
    )


@contextmanager
def explaining(tables: Mapping[str, str]) -> Iterator[None]:
    """Raise a node's failure as an error of the batch. `tables` maps nodes to the tables they read.

    Every node that can fail on its data runs before the first write, so nothing has changed.
    """
    try:
        yield
    except PartlyWrittenError:
        raise
    except Exception as error:  # ORT's errors share no other base.
        failure = re.search(
            r"running (\w+) node\. Name:'(.*?)' Status Message: (.*)", str(error), re.S
        )
        if failure is None or re.search("allocat|CUDA|CUBLAS|CUDNN", failure[3]):
            raise
        op_type, node, message = failure.groups()
        if index := re.search(
            r"out of data bounds, idx=(-?\d+)|invalid index found, index = (-?\d+)", message
        ):
            where = repr(tables[node]) if node in tables else f"{op_type} node {node!r}"
            raise IndexError(f"index {index[1] or index[2]} is out of range for {where}") from error
        reason = node if " must " in node else f"{op_type} node {node!r} failed: {message.strip()}"
        raise ValueError(f"the batch does not fit the model: {reason}") from error
