"""The scalars of a step, packed so that one copy each way carries them all."""

from __future__ import annotations

import struct
from collections.abc import Sequence

import numpy as np

from ort_optim.devices.base import Device
from ort_optim.devices.buffers import Buffer, HostBuffer

NOT_RUN = -1

_STRIDE = 16  # GPU kernels may read any input with 16-byte loads.
_TYPES = {"status": "q", "loss": "f", "scaler": "2f", "step": "q", "seed": "q", "loss_scale": "f"}
_RESULTS = struct.Struct("=q8xf12x2f")


class Scalars:
    """The scalars' memory, as `buffers` by key. `overrides` has a row for each `Group`.

    `scaler` goes with each step, and comes back as an adaptive one has left it.
    """

    def __init__(self, device: Device, groups: int) -> None:
        types = dict(_TYPES)
        for group in range(groups):
            types |= {f"learning_rate/{group}": "f", f"momentum/{group}": "f"}
        padded = (f"{code}{_STRIDE - struct.calcsize(code)}x" for code in types.values())
        self._layout = struct.Struct("=" + "".join(padded))
        self._packed = device.zeros((self._layout.size,), np.dtype(np.uint8))
        self._remote = not isinstance(self._packed, HostBuffer)
        self.scaler = [1.0, 0.0]
        self._host = self._packed.read()
        self._bytes = self._host.data
        self.buffers: dict[str, Buffer] = {
            role: self._packed.view(
                i * _STRIDE, (2,) * (code == "2f"), np.dtype(np.int64 if code == "q" else "f")
            )
            for i, (role, code) in enumerate(types.items())
        }
        self.overrides = device.zeros((groups, _STRIDE // 4), np.dtype(np.float32))
        for group in range(groups):
            view = self.overrides.view(group * _STRIDE, (2,), self.overrides.dtype)
            self.buffers[f"overrides/{group}"] = view

    def send(self, step: int, seed: int, loss_scale: float, rates: Sequence[float]) -> None:
        """`rates` holds each group's learning rate, then its momentum."""
        self._layout.pack_into(
            self._bytes, 0, NOT_RUN, 0.0, *self.scaler, step, seed, loss_scale, *rates
        )
        if self._remote:
            self._packed.assign(self._host, wait=False)

    def receive(self) -> tuple[int, float]:
        """The status and the loss."""
        source = self._packed.read(0, _RESULTS.size).data if self._remote else self._bytes
        status, loss, *self.scaler = _RESULTS.unpack_from(source)
        return status, loss
