"""Gradients as people pass them, brought to the form that a graph takes."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from ort_optim import arguments
from ort_optim.devices.base import Device
from ort_optim.devices.buffers import Buffer
from ort_optim.graph.params import GradientKind, Param

FLOAT32, INT64 = np.dtype(np.float32), np.dtype(np.int64)

Array: TypeAlias = np.ndarray | Buffer


@dataclass(frozen=True, eq=False)
class SparseGrad:
    """The gradient of the rows that `indices` names. Repeated rows are summed first.

    `indices` may have any shape, and `values` is that shape followed by a row's. With `offsets`
    [bags + 1], bag `b` is `indices[offsets[b]:offsets[b + 1]]` and `values` has one row a bag,
    which each of its indices gets: times its entry of `weights` with `pooling="sum"`, the
    default, or divided by the bag's length with `"mean"`. With `pooling` and no offsets,
    `indices` is [bags, length]. Entries equal to `padding_idx`, which may be -1, are dropped.
    """

    indices: Any
    values: Any
    _: KW_ONLY
    offsets: Any = None
    weights: Any = None
    pooling: Literal["sum", "mean"] | None = None
    padding_idx: int | None = None


@dataclass(frozen=True, eq=False)
class RowsGrad:
    """A dense gradient of which only the rows in `indices` count, each once."""

    indices: Any
    values: Any


class IndexedGradient(NamedTuple):
    """A sparse gradient, checked and ready to bind. `arrays` holds the graph's inputs by role."""

    param: Param
    arrays: dict[str, Array]

    def signature(self, with_shapes: bool) -> Hashable:
        """Equal for gradients that one session can take."""
        return (self.param, *(a.shape for a in self.arrays.values())) if with_shapes else self.param


def dense_values(name: str, grad: Any, weights: Buffer, device: Device) -> Array:
    what = f"the gradient of {name!r}"
    if isinstance(grad, tuple) and len(grad) == 2 and np.ndim(grad[0]) != np.ndim(grad[1]):
        raise TypeError(f"{what} is a pair; pass SparseGrad(indices, values)")
    values = device.borrow(what, grad, FLOAT32)
    if values.shape != weights.shape:
        raise ValueError(f"{what} has shape {values.shape}, and the parameter {weights.shape}")
    return values


def as_it_stands(grad: SparseGrad, weights: Buffer | None) -> IndexedGradient | None:
    """A short way for the usual gradient, of NumPy arrays that need no conversion."""
    indices, values, offsets = grad.indices, grad.values, grad.offsets
    is_usual = grad.weights is None and grad.pooling is None and grad.padding_idx is None
    if weights is None or not is_usual:
        return None
    arrays = {"indices": indices, "values": values}
    for vector in (indices,) if offsets is None else (indices, offsets):
        if type(vector) is not np.ndarray or vector.dtype is not INT64 or vector.ndim != 1:
            return None
    kind, rows, shape = "sparse", len(indices), weights.shape
    if offsets is not None:
        kind, rows, arrays["offsets"] = "pooled", len(offsets) - 1, offsets
    is_plain = type(values) is np.ndarray and values.dtype is FLOAT32
    if not (is_plain and shape and values.shape == (rows, *shape[1:])):
        return None
    return IndexedGradient(_cached_param(shape, weights.dtype, kind, "sum", False, None), arrays)


def indexed_gradient(
    name: str, grad: SparseGrad | RowsGrad, weights: Buffer, device: Device
) -> IndexedGradient:
    indices = device.borrow(f"the indices of {name!r}", grad.indices, INT64)
    arrays = {"indices": reshaped(indices, (indices.size,))}
    if isinstance(grad, RowsGrad):
        arrays["values"] = dense_values(name, grad.values, weights, device)
        return IndexedGradient(_param(name, weights, "rows", None, False, None), arrays)

    pooled = grad.offsets is not None or grad.pooling is not None
    kind: GradientKind = "pooled" if pooled else "sparse"
    param = _param(name, weights, kind, grad.pooling, grad.weights is not None, grad.padding_idx)
    values = device.borrow(f"the gradient values of {name!r}", grad.values, FLOAT32)
    leading, each = indices.shape, "index"
    if pooled:
        arrays["offsets"], leading = _offsets(name, grad, indices, device)
        each = "bag (offsets has one entry more than there are bags)"
    row = weights.shape[1:]
    flat = (math.prod(leading), *row)
    if values.shape not in ((*leading, *row), flat) and (values.size or flat[0]):
        raise ValueError(
            f"the gradient values of {name!r} have shape {values.shape}, "
            f"but need {(*leading, *row)}: a row for each {each}"
        )
    arrays["values"] = reshaped(values, flat)
    if grad.weights is not None:
        factors = device.borrow(f"the per-index weights of {name!r}", grad.weights, FLOAT32)
        if factors.shape not in (indices.shape, (indices.size,)):
            raise ValueError(
                f"the per-index weights of {name!r} have shape {factors.shape}, "
                f"and its indices {indices.shape}"
            )
        arrays["weights"] = reshaped(factors, (indices.size,))
    return IndexedGradient(param, arrays)


def _offsets(
    name: str, grad: SparseGrad, indices: Array, device: Device
) -> tuple[Array, tuple[int, ...]]:
    """The offsets, and the shape of the bags."""
    if grad.offsets is None:
        if len(indices.shape) < 2:
            raise ValueError(f"pooling for {name!r} needs offsets, or indices [bags, length]")
        bags = indices.shape[:-1]
        return np.arange(math.prod(bags) + 1, dtype=INT64) * indices.shape[-1], bags
    offsets = device.borrow(f"the offsets of {name!r}", grad.offsets, INT64)
    if len(offsets.shape) != 1 or not offsets.size:
        raise ValueError(f"the offsets of {name!r} must have shape [bags + 1], got {offsets.shape}")
    return offsets, (offsets.size - 1,)


def on_host(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.read().reshape(array.shape)


def reshaped(array: Array, shape: tuple[int, ...]) -> Array:
    if array.shape == shape:
        return array
    if isinstance(array, np.ndarray):
        return array.reshape(shape)
    return array.view(0, shape, array.dtype)


def _param(
    name: str, weights: Buffer, kind: GradientKind, pooling: Any, weighted: bool, padding_idx: Any
) -> Param:
    try:
        pooling = "sum" if pooling is None else pooling
        if padding_idx is not None and type(padding_idx) is not int:  # A tensor is no cache key.
            padding_idx = arguments.integer("padding_idx", padding_idx, at_least=-1)
        return _cached_param(weights.shape, weights.dtype, kind, pooling, weighted, padding_idx)
    except (TypeError, ValueError) as error:
        raise type(error)(f"the gradient of {name!r}: {error}") from None


@functools.lru_cache(maxsize=1024)
def _cached_param(
    shape: tuple[int, ...],
    dtype: np.dtype,
    kind: GradientKind,
    pooling: Any,
    weighted: bool,
    padding_idx: Any,
) -> Param:
    return Param(
        shape, kind, dtype=dtype, pooling=pooling, weighted=weighted, padding_idx=padding_idx
    )
