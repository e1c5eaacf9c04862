"""Lend a step's gradients to the `Step` kernel, all in one native call."""

from __future__ import annotations

import ctypes
import functools
import itertools
from typing import Any

import numpy as np

from ort_optim import kernels

_NEEDED = ("PyList_GetItem", "PyObject_GetBuffer", "PyBuffer_Release", "PyErr_Clear")
_tickets = itertools.count()


@functools.cache
def _native() -> tuple[Any, Any]:
    """The function, which keeps the interpreter's lock, and those of Python that it calls."""
    address, number = ctypes.c_void_p, ctypes.c_int64
    kind = ctypes.PYFUNCTYPE(number, address, number, ctypes.py_object, number, address, number)
    python = (ctypes.cast(ctypes.pythonapi[name], address) for name in _NEEDED)
    return kind(("ort_optim_lend", kernels.load("cpu").handle)), (address * len(_NEEDED))(*python)


class Lender:
    """Makes the loans of one session, whose input gets `ticket`."""

    def __init__(self) -> None:
        self.ticket, (self._lend, self._python) = next(_tickets), _native()
        self.avoid([], [])

    def avoid(self, starts: list[int], ends: list[int]) -> None:
        """The ranges of addresses that the step writes, in order."""
        self._written = (ctypes.c_uint64 * (2 * len(starts)))(*starts, *ends), len(starts)

    def lend(self, arrays: list[np.ndarray]) -> None:
        """For this thread's next run. Keep the list until then: it gets a copy of any array that is
        not contiguous and aligned, or that the step would write to.
        """
        count = len(arrays)
        while (at := self._lend(self._python, self.ticket, arrays, count, *self._written)) < count:
            if at < 0:
                raise MemoryError("there is no memory left to pass the gradients in")
            arrays[at] = arrays[at].copy()
