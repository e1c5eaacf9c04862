"""The weights and state of an optimizer."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from ort_optim.devices import foreign, ort
from ort_optim.devices.anchors import Anchor, anchor, mark_written
from ort_optim.devices.base import Device
from ort_optim.devices.buffers import Buffer, HostBuffer
from ort_optim.devices.cpu import Cpu
from ort_optim.devices.files import readable
from ort_optim.graph.params import WEIGHT_TYPES
from ort_optim.names import listed
from ort_optim.rules import Slot

# Makes zeros of a shape and type, somewhere off the device, for a table's weights or for a slot.
Home: TypeAlias = Callable[[str | None, tuple[int, ...], np.dtype], Buffer]


def _label(name: str, slot: str | None = None) -> str:
    return f"parameter {name!r}" if slot is None else f"state {slot!r} of {name!r}"


def moved_to(home: Home, array: np.ndarray) -> Buffer:
    buffer = home(None, array.shape, array.dtype)
    buffer.start_as(readable(array))
    return buffer


def adopt_weights(
    params: Mapping[str, Any], device: Device, homes: Mapping[str, Home]
) -> dict[str, Buffer]:
    if not isinstance(params, Mapping):
        raise TypeError(f"params must map names to arrays, got {type(params).__name__}")
    weights = {}
    for name, array in params.items():
        what = _label(name)
        buffer = moved_to(homes[name], array) if name in homes else device.adopt(what, array)
        weights[name] = buffer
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
    slots: Mapping[str, Sequence[Slot]],
    device: Device,
    given: Mapping[str, Mapping[str, Any]],
    homes: Mapping[str, Home],
) -> dict[str, dict[str, Buffer]]:
    """Fresh state, but for the arrays in `given`, which are used as they are."""
    for name, arrays in given.items():
        known = [slot.name for slot in slots.get(name, ())]
        for key in arrays:
            if key not in known:
                raise ValueError(f"{name!r} has no state {key!r}; it has {listed(known) or 'none'}")
    return {
        name: {
            slot.name: _slot(
                name, slot, buffer, device, given.get(name, {}).get(slot.name), homes.get(name)
            )
            for slot in slots[name]
        }
        for name, buffer in weights.items()
    }


def _slot(
    name: str, slot: Slot, weights: Buffer, device: Device, given: Any, home: Home | None
) -> Buffer:
    what = _label(name, slot.name)
    shape, dtype = weights.shape[:1] if slot.per_row else weights.shape, np.dtype(slot.dtype)
    if slot.dtype == "bfloat16":
        ort.require_bfloat16(what)
    if given is not None:
        buffer = (Cpu() if home else device).adopt(what, given)
        if (buffer.shape, buffer.dtype) != (shape, dtype):
            raise ValueError(f"{what} must be {dtype} {shape}, got {buffer.dtype} {buffer.shape}")
        return buffer
    buffer = home(slot.name, shape, dtype) if home else device.zeros(shape, dtype)
    if isinstance(slot.initial, str):
        buffer.start_as(weights)
    elif slot.initial:
        buffer.fill(slot.initial)
    return buffer


class Extents:
    """The address ranges that a step writes, which must not overlap."""

    def __init__(self, buffers: Mapping[str, Buffer]) -> None:
        here = {name: b.room or b for name, b in buffers.items() if b.pointer}
        ranges = sorted((b.pointer, b.pointer + b.nbytes, name) for name, b in here.items())
        for (_, end, first), (start, _, second) in pairwise(ranges):
            if start < end:
                raise ValueError(
                    f"{first} and {second} share memory; pass a tied weight once, "
                    "with its gradients added up"
                )
        self.starts = [start for start, _, _ in ranges]
        self.ends = [end for _, end, _ in ranges]

    def overlap(self, buffer: Buffer) -> bool:
        before = bisect_left(self.starts, buffer.pointer + buffer.nbytes)
        return before > 0 and self.ends[before - 1] > buffer.pointer


class Tensors:
    """The weights and the state, wherever their owners have put them.

    `extents` is a new object after any has moved. `versioned` holds PyTorch's, by parameter.
    Graphs do not fix the number of rows of those in `elastic`, which is replaced and never edited.
    """

    def __init__(
        self, weights: dict[str, Buffer], state: dict[str, dict[str, Buffer]], device: Device
    ) -> None:
        self.weights, self.state, self._device = weights, state, device
        self.elastic = frozenset[str]()
        self._places = {_label(name): (weights, name) for name in weights} | {
            _label(name, slot): (slots, slot) for name, slots in state.items() for slot in slots
        }
        self.versioned = {
            name: tensors
            for name in weights
            if (tensors := _pytorchs([weights[name], *state[name].values()]))
        }
        self._take(self._buffers())

    def _buffers(self) -> dict[str, Buffer]:
        return {what: holder[key] for what, (holder, key) in self._places.items()}

    def _take(self, buffers: Mapping[str, Buffer]) -> None:
        extents = Extents(buffers)
        for what, (holder, key) in self._places.items():
            holder[key] = buffers[what]
        self._moved()
        self.extents = extents
        self._ties = {what: anchor(buffer.exposed) for what, buffer in buffers.items()}
        # Last, so that after an interrupt above the move is noticed again.
        self.anchors = {what: tie for what, tie in self._ties.items() if isinstance(tie, Anchor)}

    def _moved(self) -> None:
        """These two are found again when they are needed: once, though many tables have grown."""
        for name in ("extents", "written"):
            vars(self).pop(name, None)

    @cached_property
    def extents(self) -> Extents:
        return Extents(self._buffers())

    @cached_property
    def written(self) -> list[Buffer]:
        """The buffers on the device that a step writes."""
        on_host = self._device.kind == "cpu"
        return [b for b in self._buffers().values() if on_host or not isinstance(b, HostBuffer)]

    def follow(self) -> None:
        """Take up any array that has moved, or raise a `ValueError` if that cannot be done."""
        moved = {what: tie for what, tie in self.anchors.items() if not tie.holds()}
        if not moved:
            return
        buffers = self._buffers()
        for what, tie in moved.items():
            old = buffers[what]
            if tie.loss:
                raise ValueError(f"{what} {tie.loss}")
            if foreign.is_on_gpu(old.exposed) != (self._device.kind != "cpu"):
                raise ValueError(f"{what} has left {self._device}; make a new optimizer")
            new = buffers[what] = self._device.adopt(what, old.exposed)
            if (new.shape, new.dtype) != (old.shape, old.dtype):
                raise ValueError(
                    f"{what} was {old.dtype} {old.shape}, and has become {new.dtype} {new.shape}; "
                    "make a new optimizer"
                )
        self._take(buffers)

    def resize(self, name: str, rows: int) -> None:
        """Safe to repeat. Nothing changes if memory runs out."""
        places = [(self.weights, name), *((self.state[name], slot) for slot in self.state[name])]
        buffers = [holder[key].resized(rows) for holder, key in places]
        if name not in self.elastic:
            self.elastic |= {name}
        self.versioned.pop(name, None)
        if any(
            new.room is not holder[key].room
            for (holder, key), new in zip(places, buffers, strict=True)
        ):
            self._moved()
            for what in (_label(name), *(_label(name, slot) for slot in self.state[name])):
                self.anchors.pop(what, None)  # They are now in memory of our own.
                self._ties.pop(what, None)
        for (holder, key), buffer in zip(places, buffers, strict=True):
            holder[key] = buffer

    def ready(self) -> None:
        """Follow them all, and wait for what other libraries are writing to them."""
        self.follow()
        self._device.wait_for(self.written)

    def mark_written(self, names: Iterable[str]) -> None:
        mark_written([tensor for name in names for tensor in self.versioned.get(name, ())])


def _pytorchs(buffers: Iterable[Buffer]) -> list[Any]:
    return [buffer.exposed for buffer in buffers if foreign.is_tensor(buffer.exposed)]
