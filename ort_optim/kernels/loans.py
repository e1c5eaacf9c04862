"""Lend a step's gradients to the `Step` kernel, all in one native call."""

from __future__ import annotations

import ctypes
import itertools

import numpy as np

from ort_optim import kernels

_tickets = itertools.count()


class Lender:
    """Makes the loans of one session, whose input gets `ticket`."""

    def __init__(self) -> None:
        self.ticket, self._lend = next(_tickets), kernels.load("cpu").function("lend", "*ioiai")
        self.avoid([], [])

    def avoid(self, starts: list[int], ends: list[int]) -> None:
        """The ranges of addresses that the step writes, in order."""
        self._written = (ctypes.c_uint64 * (2 * len(starts)))(*starts, *ends), len(starts)

    def lend(self, arrays: list[np.ndarray]) -> None:
        """For this thread's next run. Keep the list until then: it gets a copy of any array that is
        not contiguous and aligned, or that the step would write to.
        """
        count = len(arrays)
        while (at := self._lend(self.ticket, arrays, count, *self._written)) < count:
            if at < 0:
                raise MemoryError("there is no memory left to pass the gradients in")
            arrays[at] = arrays[at].copy()
            arrays[at:] = [own if own.flags.c_contiguous else own.copy() for own in arrays[at:]]
