"""Tensors that lie in files, of which only the pages in use take memory."""

from __future__ import annotations

import errno
import math
import mmap
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ort_optim import sharing
from ort_optim.devices.buffers import Buffer, HostBuffer


class FileBuffer(HostBuffer):
    """`array` maps `file` from byte `offset`. Bulk reads and writes go around the map.

    So they bring no pages into this process, and a full disk is an error and not a crash.
    """

    def __init__(self, array: np.ndarray, file: _Open, offset: int = 0) -> None:
        super().__init__(array)
        self._file, self._offset = file, offset

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        if stop is None or not hasattr(os, "preadv"):
            return super().read(start, stop)
        values = np.empty(stop - start, self.dtype)
        left, at = values.view(np.uint8).data, self._byte(start)
        while len(left):
            if not (done := os.preadv(self._file.number, [left], at)):
                raise OSError(f"{self._file.name!r} has been truncated")
            left, at = left[done:], at + done
        return values

    def write(self, values: np.ndarray, start: int = 0) -> None:
        if not hasattr(os, "pwrite"):
            return super().write(values, start)
        left, at = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data, self._byte(start)
        if self._is_hole(start, start + values.size) and not np.any(left):
            return
        while len(left):
            done = os.pwrite(self._file.number, left, at)
            left, at = left[done:], at + done

    def occupied(self) -> Iterator[tuple[int, int]]:
        return (chunk for chunk in self.chunks() if not self._is_hole(*chunk))

    def view(self, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> Buffer:
        array = np.ndarray(shape, dtype, self._flat.view(np.uint8), offset)
        return FileBuffer(array, self._file, self._offset + offset)

    def enlarged(self, rows: int) -> Buffer:
        return _mapped(self._file, (rows, *self.shape[1:]), self.dtype)

    def _byte(self, element: int) -> int:
        return self._offset + element * self.dtype.itemsize

    def _is_hole(self, start: int, stop: int) -> bool:
        if not hasattr(os, "SEEK_DATA"):
            return False
        try:
            return os.lseek(self._file.number, self._byte(start), os.SEEK_DATA) >= self._byte(stop)
        except OSError as error:
            return error.errno == errno.ENXIO


class _Open:
    """A file that stays open as long as a buffer needs it."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.number, self.name = file, file.fileno(), file.name

    def __del__(self) -> None:
        self._file.close()


def _mapped(file: _Open, shape: tuple[int, ...], dtype: np.dtype) -> FileBuffer:
    nbytes = math.prod(shape) * dtype.itemsize
    if sys.platform != "win32":  # There it would write zeros, and a map extends its file anyway.
        os.ftruncate(file.number, nbytes)
    memory = mmap.mmap(file.number, nbytes)
    if hasattr(mmap, "MADV_RANDOM"):  # Else each row would bring in its neighbours.
        memory.madvise(mmap.MADV_RANDOM)
    return FileBuffer(np.ndarray(shape, dtype, memory), file)


def readable(array: np.ndarray) -> Buffer:
    """A model's array, which may be all of a `numpy.memmap`, to copy from."""
    if isinstance(array, np.memmap) and array.filename:
        return FileBuffer(array, _Open(sharing.reading(array.filename)), array.offset)
    return HostBuffer(array)


def zeros_in(folder: Path, shape: tuple[int, ...], dtype: np.dtype) -> Buffer:
    """In a sparse file without a name, so that nobody takes it for storage. It ends with us."""
    folder.mkdir(parents=True, exist_ok=True)
    return _mapped(_Open(tempfile.TemporaryFile(dir=folder)), shape, dtype)
