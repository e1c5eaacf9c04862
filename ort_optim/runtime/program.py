"""A session with its inputs and outputs bound to buffers. CPU and CUDA share this path."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ort_optim.recorder import element_type
from ort_optim.runtime.buffers import Buffer
from ort_optim.runtime.devices import Device

# Copying this much into a buffer that is already bound costs less than binding the original.
STAGED_BYTES = 1 << 15


class Program:
    """`is_updated` says whether a buffer overlaps memory that a run writes.

    With `fixed_addresses`, which a captured CUDA graph needs, every feed is copied.
    """

    def __init__(
        self,
        session: Any,
        device: Device,
        is_updated: Callable[[Buffer], bool],
        fixed_addresses: bool = False,
    ) -> None:
        self.session = session
        self._binding = session.io_binding()
        self._device, self._is_updated, self._fixed = device, is_updated, fixed_addresses
        self._room: dict[str, Buffer] = {}
        self._staged: dict[str, Buffer] = {}
        self._borrowed: list[Buffer] = []

    def bind_input(self, name: str, buffer: Buffer) -> None:
        self._binding.bind_input(name, *self._location(buffer))

    def bind_output(self, name: str, buffer: Buffer) -> None:
        self._binding.bind_output(name, *self._location(buffer))

    def _location(self, buffer: Buffer) -> tuple[Any, ...]:
        dtype = buffer.dtype
        kind = element_type(dtype) if dtype.kind == "V" else dtype
        return self._device.kind, self._device.index, kind, buffer.shape, buffer.pointer

    def feed(self, name: str, value: np.ndarray | Buffer) -> None:
        """Give an input for the next run."""
        staged = self._staged.get(name)
        if (
            staged is not None
            and staged.shape == value.shape
            and (self._fixed or isinstance(value, np.ndarray))
        ):
            staged.assign(value)
            return
        buffer = None
        if isinstance(value, Buffer):
            buffer = value
        elif value.nbytes > STAGED_BYTES:
            buffer = self._device.bindable(value)
        if buffer is None or self._fixed or not buffer.size or self._is_updated(buffer):
            buffer = self._staged[name] = self._staging(name, value.shape, value.dtype)
            buffer.assign(value)
        else:
            self._staged.pop(name, None)
            self._borrowed.append(buffer)
        self.bind_input(name, buffer)

    def _staging(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> Buffer:
        nbytes = math.prod(shape) * dtype.itemsize
        room = self._room.get(name)
        if room is None or room.nbytes < nbytes:
            # A batch that has grown once will vary again.
            spare = 1 if room is None else nbytes // 4
            room = self._room[name] = self._device.zeros((nbytes + spare,), np.dtype(np.uint8))
        return room.view(0, shape, dtype)

    def run(self) -> None:
        self.session.run_with_iobinding(self._binding)

    def release(self) -> None:
        """Let go of the caller's arrays. Each input must be fed again before the next run."""
        self._borrowed.clear()

    def fetch(self, names: list[str]) -> list[np.ndarray]:
        """Run a program that has no bound outputs, and return those named, on the host."""
        self._binding.clear_binding_outputs()
        for name in names:
            self._binding.bind_output(name, "cpu")
        self.run()
        outputs: list[np.ndarray] = self._binding.copy_outputs_to_cpu()
        return outputs
