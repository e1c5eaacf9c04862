"""The CPU as a device."""

from __future__ import annotations

import functools
import itertools
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from ort_optim.devices import foreign
from ort_optim.devices.base import Device
from ort_optim.devices.buffers import Buffer, HostBuffer, host_zeros
from ort_optim.devices.conversion import converted, host_array
from ort_optim.devices.ort import Provider


class Cpu(Device):
    kind = "cpu"

    def __init__(self) -> None:
        self._page_offsets = itertools.cycle((2048, 1024, 3072))

    def __str__(self) -> str:
        return "cpu"

    def provider(self, capture: bool = False, tf32: bool = False) -> Provider:
        return "CPUExecutionProvider", {}

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> Buffer:
        # Start on a cache line. A large array also starts well inside a page, away from the
        # weights: streams at like offsets in their pages slow one another by a tenth.
        if math.prod(shape) * dtype.itemsize < 1 << 14:
            return host_zeros(shape, dtype)
        return host_zeros(shape, dtype, 4096, next(self._page_offsets))

    def wrap(self, pointer: int, shape: tuple[int, ...], dtype: np.dtype, owner: Any) -> Buffer:
        return HostBuffer(foreign.Memory(pointer, shape, dtype, None, owner).on_host())

    def adopt(self, what: str, array: Any) -> Buffer:
        if isinstance(array, HostBuffer):
            return array
        self._refuse_gpu(what, array)
        foreign.refuse_unwritable(what, array)
        view = host_array(what, array)
        if not view.flags.writeable:
            raise ValueError(
                f"{what} is read-only, or is lent only as a copy, so it cannot be updated in "
                "place; pass array.copy(), or open a memmap with mode 'r+'"
            )
        if not (view.flags.c_contiguous and view.flags.aligned):
            raise ValueError(
                f"{what} is not C-contiguous and aligned, so it cannot be updated in place; "
                "pass np.ascontiguousarray(array) or array.copy(), and keep that array"
            )
        return HostBuffer(view, array)

    def borrow(self, what: str, array: Any, dtype: np.dtype) -> np.ndarray | Buffer:
        if type(array) is np.ndarray and array.dtype == dtype:
            return array
        self._refuse_gpu(what, array)
        return converted(what, array, dtype)

    def bindable(self, array: np.ndarray) -> Buffer | None:
        return HostBuffer(array) if array.flags.c_contiguous and array.flags.aligned else None

    @staticmethod
    def _refuse_gpu(what: str, array: Any) -> None:
        if foreign.is_on_gpu(array):
            raise ValueError(
                f"{what} is on a GPU, and the optimizer on the CPU; pass device='cuda'"
            )


@functools.cache
def core_count() -> int:
    """The cores that this process may use, counting each once however many threads it runs."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    allowed = os.sched_getaffinity(0)
    siblings = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    try:
        return len({Path(siblings.format(cpu)).read_text() for cpu in allowed})
    except OSError:
        return len(allowed)
