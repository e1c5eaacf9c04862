"""A session with its inputs and outputs bound to buffers. All devices share this path."""

from __future__ import annotations

import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ort_optim.devices import ort
from ort_optim.devices.base import Device
from ort_optim.devices.buffers import Buffer
from ort_optim.devices.webgpu import MirroredArray
from ort_optim.names import listed
from ort_optim.recorder import element_type

# Copying this much into a buffer that is already bound costs less than binding the original.
STAGED_BYTES = 1 << 15


def _nothing() -> None:
    return None


@dataclass(slots=True)
class _Feed:
    """What an input is bound to. It is `direct` if that is the caller's own memory."""

    pointer: int = 0
    shape: tuple[int, ...] | None = None
    direct: bool = False
    last: Callable[[], np.ndarray | None] = _nothing
    room: Buffer | None = None
    staged: Buffer | None = None


def _read_on_host(session: Any, device: Device, captured: bool) -> Collection[str]:
    """The inputs that ORT copies from a GPU to the host, since nodes on the CPU read them.

    It does so when they are bound, and not when it runs. An older ORT does not say which they are.
    """
    if device.kind != "cuda":
        return ()
    names = [value.name for value in session.get_inputs()]
    if not hasattr(session, "get_input_memory_infos"):
        return () if captured else set(names)
    places = zip(names, session.get_input_memory_infos(), strict=True)
    on_host = [name for name, place in places if place is not None and place.name != "Cuda"]
    if captured and on_host:
        raise ValueError(
            f"cuda_graph=True cannot capture this step: nodes on the CPU read {listed(on_host)}"
        )
    return set(on_host)


class Binding:
    """Gives a session its inputs at the least cost. `is_updated` says whether a buffer
    overlaps memory that a run writes.

    With `fixed_addresses`, which a captured CUDA graph needs, every feed is copied.
    """

    def __init__(
        self,
        session: Any,
        device: Device,
        is_updated: Callable[[Buffer], bool] = lambda _: False,
        fixed_addresses: bool = False,
    ) -> None:
        self.session = session
        self._binding = session.io_binding()
        self._device, self._is_updated, self._fixed = device, is_updated, fixed_addresses
        self._feeds: defaultdict[str, _Feed] = defaultdict(_Feed)
        self._borrowed: list[np.ndarray | Buffer] = []
        self._fetching = threading.Lock()
        self._read_on_host = _read_on_host(session, device, fixed_addresses)
        self._bound_late: dict[str, tuple[Any, ...]] = {}

    def bind_input(self, name: str, buffer: Buffer) -> None:
        if name in self._read_on_host:
            self._bound_late[name] = self._location(buffer)
        else:
            self._binding.bind_input(name, *self._location(buffer))

    def bind_output(self, name: str, buffer: Buffer) -> None:
        self._binding.bind_output(name, *self._location(buffer))

    def _location(self, buffer: Buffer) -> tuple[Any, ...]:
        dtype = buffer.dtype
        kind = element_type(dtype) if dtype.kind == "V" else dtype
        return self._device.kind, self._device.index, kind, buffer.shape, buffer.pointer

    def feed(self, names: Mapping[str, str], values: Mapping[str, np.ndarray | Buffer]) -> None:
        """Give `values[key]` to the input `names[key]` for the next run, at the least cost.

        An array is bound where it lies. A small one is copied to memory that is bound already,
        unless it comes twice in a row, as a buffer that the caller fills again and again does.
        """
        feeds = self._feeds
        for key, name in names.items():
            feed, value = feeds[name], values[key]
            # While there is a weak reference to an array, NumPy will not move its data.
            if not (feed.last() is value and feed.direct and feed.shape == value.shape):
                self._place(name, feed, value)

    def _place(
        self, name: str, feed: _Feed, value: np.ndarray | Buffer, copy: bool = False
    ) -> None:
        # An interrupt may come at any line, so a feed claims nothing until it is true.
        feed.direct = False
        self._borrowed.append(value)
        buffer: Buffer | None
        if isinstance(value, Buffer):
            feed.last, buffer = _nothing, value
        elif copy:
            feed.last, buffer = _nothing, None
        elif feed.last() is not value:
            feed.last = weakref.ref(value)
            buffer = self._device.bindable(value) if value.nbytes > STAGED_BYTES else None
        else:
            buffer = self._device.bindable(value)

        direct = not (buffer is None or self._fixed or not buffer.size or self._is_updated(buffer))
        if buffer is None or not direct:
            buffer = self._staging(feed, value.shape, value.dtype)
            buffer.assign(value, False)
        if feed.pointer != buffer.pointer or feed.shape != buffer.shape:
            feed.pointer = 0
            self.bind_input(name, buffer)
            feed.shape, feed.pointer = buffer.shape, buffer.pointer
        feed.direct = direct

    def feed_batch(self, arrays: Mapping[str, np.ndarray | Buffer]) -> None:
        """Give inputs by their names.

        Integers from the host are copied: ORT checks an index, and then reads it again.
        """
        for name, array in arrays.items():
            indices = isinstance(array, np.ndarray) and array.dtype.kind in "iu"
            self._place(name, self._feeds[name], array, copy=indices)

    def _staging(self, feed: _Feed, shape: tuple[int, ...], dtype: np.dtype) -> Buffer:
        if feed.staged is None or feed.staged.shape != shape:
            nbytes = math.prod(shape) * dtype.itemsize
            if feed.room is None or feed.room.nbytes < nbytes:
                # A batch that has grown once will vary again.
                spare = 1 if feed.room is None else nbytes // 4
                feed.room = self._device.zeros((nbytes + spare,), np.dtype(np.uint8))
            feed.staged = feed.room.view(0, shape, dtype)
        return feed.staged

    def run(self) -> None:
        if self._bound_late:
            self._device.synchronize()
            for name, location in self._bound_late.items():
                self._binding.bind_input(name, *location)
        self.session.run_with_iobinding(self._binding)

    def release(self) -> None:
        """Let go of the caller's arrays. Each input must be fed again before the next run."""
        self._borrowed.clear()

    def fetch(
        self, inputs: Mapping[str, np.ndarray | Buffer], outputs: Mapping[str, bool]
    ) -> list[np.ndarray | Buffer]:
        """Run a session that has no bound outputs. Each is marked if it is to stay on a GPU."""
        if self._fetching.locked():
            raise RuntimeError("a signal handler cannot predict in the middle of a prediction")
        device, binding = self._device, self._binding
        with self._fetching:
            try:
                self.feed_batch(inputs)
                with device.active():
                    binding.clear_binding_outputs()
                    for name, stays in outputs.items():
                        binding.bind_output(
                            name, *(device.kind, device.index) if stays else ["cpu"]
                        )
                    self.run()
                    results = [
                        device.wrap(*ort.location_of(value), value)
                        if stays
                        else ort.array_of(value)
                        for value, stays in zip(
                            binding.get_outputs(), outputs.values(), strict=True
                        )
                    ]
                    binding.clear_binding_outputs()
                    return results
            finally:
                self.release()


class _MirroredBinding(Binding):
    """For WebGPU, whose memory has no addresses. Each run binds the side that its nodes use."""

    def __init__(self, session: Any, *others: Any) -> None:
        super().__init__(session, *others)
        self._inputs, self._outputs = dict[str, Buffer](), dict[str, Buffer]()
        values = (*session.get_inputs(), *session.get_outputs())
        places = (*session.get_input_memory_infos(), *session.get_output_memory_infos())
        pairs = zip(values, places, strict=True)
        self._on_device = {own.name for own, place in pairs if place and "WebGPU" in place.name}

    def bind_input(self, name: str, buffer: Buffer) -> None:
        self._inputs[name] = buffer

    def bind_output(self, name: str, buffer: Buffer) -> None:
        self._outputs[name] = buffer

    def _place(
        self, name: str, feed: _Feed, value: np.ndarray | Buffer, copy: bool = False
    ) -> None:
        feed.pointer = 0  # Another array may have come to the same address.
        super()._place(name, feed, value, copy)

    def _value(self, name: str, buffer: Any, writing: bool) -> Any:
        if not isinstance(buffer, MirroredArray):
            return ort.value_of(buffer.array)
        if name in self._on_device:
            return buffer.on_device(writing)
        return ort.value_of(buffer.on_host(writing).array)

    def run(self) -> None:
        for name, buffer in self._inputs.items():
            self._binding.bind_ortvalue_input(name, self._value(name, buffer, False))
        values = {name: self._value(name, buffer, True) for name, buffer in self._outputs.items()}
        for name, value in values.items():
            self._binding.bind_ortvalue_output(name, value)
        super().run()


def binding_of(session: Any, device: Device, *options: Any) -> Binding:
    """`options` are those of `Binding`."""
    return (_MirroredBinding if device.kind == "webgpu" else Binding)(session, device, *options)
