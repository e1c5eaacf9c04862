"""The weights and state of an optimizer, and the mappings through which users reach them."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import pairwise
from typing import Any

import numpy as np

from ort_optim.devices import ort
from ort_optim.devices.base import Device
from ort_optim.devices.buffers import Buffer
from ort_optim.graph.groups import Group, listed
from ort_optim.graph.params import WEIGHT_TYPES
from ort_optim.rules import Slot


def adopt_weights(params: Mapping[str, Any], device: Device) -> dict[str, Buffer]:
    if not isinstance(params, Mapping):
        raise TypeError(f"params must map names to arrays, got {type(params).__name__}")
    weights = {}
    for name, array in params.items():
        what = f"parameter {name!r}"
        buffer = weights[name] = device.adopt(what, array)
        if buffer.dtype.name not in WEIGHT_TYPES or not buffer.dtype.isnative:
            raise TypeError(
                f"{what} is {buffer.dtype}, and only {', '.join(WEIGHT_TYPES)} can be updated in "
                "place; pass array.astype(np.float32), and keep that array"
            )
        if not buffer.size:
            raise ValueError(f"{what} has no elements: its shape is {buffer.shape}")
        if buffer.dtype.name == "bfloat16":
            ort.require_bfloat16(what)
    return weights


def create_state(
    weights: Mapping[str, Buffer],
    groups: Sequence[Group],
    device: Device,
    given: Mapping[str, Mapping[str, Any]],
) -> dict[str, dict[str, Buffer]]:
    """Fresh state, but for the arrays in `given`, which are used as they are."""
    slots = {name: group.rule.slots() for group in groups for name in group.names}
    for name, arrays in given.items():
        known = [slot.name for slot in slots.get(name, ())]
        for key in arrays:
            if key not in known:
                raise ValueError(f"{name!r} has no state {key!r}; it has {listed(known) or 'none'}")
    return {
        name: {
            slot.name: _slot(name, slot, buffer, device, given.get(name, {}).get(slot.name))
            for slot in slots[name]
        }
        for name, buffer in weights.items()
    }


def _slot(name: str, slot: Slot, weights: Buffer, device: Device, given: Any) -> Buffer:
    what = f"state {slot.name!r} of {name!r}"
    shape, dtype = weights.shape[:1] if slot.per_row else weights.shape, np.dtype(slot.dtype)
    if slot.dtype == "bfloat16":
        ort.require_bfloat16(what)
    if given is not None:
        buffer = device.adopt(what, given)
        if (buffer.shape, buffer.dtype) != (shape, dtype):
            raise ValueError(f"{what} must be {dtype} {shape}, got {buffer.dtype} {buffer.shape}")
        return buffer
    buffer = device.zeros(shape, dtype)
    if isinstance(slot.initial, str):
        buffer.convert_from(weights)
    elif slot.initial:
        buffer.fill(slot.initial)
    return buffer


class Extents:
    """The address ranges that a step writes, which must not overlap."""

    def __init__(self, buffers: Mapping[str, Buffer]) -> None:
        ranges = sorted((b.pointer, b.pointer + b.nbytes, name) for name, b in buffers.items())
        for (_, end, first), (start, _, second) in pairwise(ranges):
            if start < end:
                raise ValueError(
                    f"{first!r} and {second!r} share memory; pass a tied weight once, "
                    "with its gradients added up"
                )
        self._starts = [start for start, _, _ in ranges]
        self._ends = [end for _, end, _ in ranges]

    def overlap(self, buffer: Buffer) -> bool:
        before = bisect_left(self._starts, buffer.pointer + buffer.nbytes)
        return before > 0 and self._ends[before - 1] > buffer.pointer


class Arrays(Mapping[str, Any]):
    """Live arrays by name. Assigning to a name copies into the array that is there."""

    def __init__(
        self,
        label: str,
        buffers: Mapping[str, Buffer],
        device: Device,
        lock: AbstractContextManager[Any],
    ) -> None:
        self._label, self._buffers, self._device, self._lock = label, buffers, device, lock

    def __getitem__(self, name: str) -> Any:
        return self._buffers[name].exposed

    def __setitem__(self, name: str, values: Any) -> None:
        what = f"{self._label}[{name!r}]"
        if name not in self._buffers:
            raise ValueError(f"there is no {what}; the names are {listed(list(self._buffers))}")
        buffer = self._buffers[name]
        with self._lock:
            source = self._device.borrow(what, values, buffer.dtype)
            if source.shape != buffer.shape:
                raise ValueError(f"{what} has shape {buffer.shape}, got {source.shape}")
            self._device.wait_for([buffer])
            buffer.assign(source)

    def __iter__(self) -> Iterator[str]:
        return iter(self._buffers)

    def __len__(self) -> int:
        return len(self._buffers)

    def __repr__(self) -> str:
        return repr({name: f"{b.dtype}{list(b.shape)}" for name, b in self._buffers.items()})
