"""Contiguous memory that a session can bind, on the host or on a GPU."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

CHUNK_BYTES = 1 << 24


class Buffer(ABC):
    """`exposed` is what the user sees: their own array, if they gave one."""

    shape: tuple[int, ...]
    dtype: np.dtype
    pointer: int
    exposed: Any

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @abstractmethod
    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """A range of the flat elements, on the host. It may be a view: do not keep it."""

    @abstractmethod
    def write(self, values: np.ndarray, start: int = 0) -> None:
        """Overwrite flat elements from `start` with `values`, which have this buffer's type."""

    @abstractmethod
    def assign(self, source: np.ndarray | Buffer, wait: bool = True) -> None:
        """Overwrite everything with a source of the same shape and type.

        Without `wait`, the source must last until the device's next run has ended.
        """

    @abstractmethod
    def view(self, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> Buffer:
        """The same memory from byte `offset`, as another shape and type."""

    def chunks(self) -> Iterator[tuple[int, int]]:
        """(start, stop) of pieces small enough to pass through the host one at a time."""
        length = CHUNK_BYTES // self.dtype.itemsize
        for start in range(0, self.size, length):
            yield start, min(start + length, self.size)

    def fill(self, value: float) -> None:
        for start, stop in self.chunks():
            self.write(np.full(stop - start, value, self.dtype), start)

    def convert_from(self, source: Buffer) -> None:
        """Copy a buffer of the same shape and any type, in bounded memory."""
        for start, stop in self.chunks():
            self.write(source.read(start, stop).astype(self.dtype, copy=False), start)


class HostBuffer(Buffer):
    """A C-contiguous NumPy array."""

    def __init__(self, array: np.ndarray, exposed: Any = None) -> None:
        self.array = np.asarray(array).view()
        self.shape, self.dtype = array.shape, array.dtype
        self.pointer = array.ctypes.data
        self.exposed = array if exposed is None else exposed
        self._flat = self.array.reshape(-1)

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        return self._flat[start:stop]

    def write(self, values: np.ndarray, start: int = 0) -> None:
        self._flat[start : start + values.size] = values.reshape(-1)

    def assign(self, source: np.ndarray | Buffer, wait: bool = True) -> None:
        if isinstance(source, np.ndarray):
            self.array[...] = source
        else:
            self.convert_from(source)

    def view(self, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> Buffer:
        return HostBuffer(np.ndarray(shape, dtype, self._flat.view(np.uint8), offset))
