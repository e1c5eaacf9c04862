"""The memory and the provider of one device. The CPU is here, and CUDA in `cuda.py`."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from ort_optim.devices import foreign
from ort_optim.devices.buffers import Buffer, HostBuffer
from ort_optim.devices.ort import Provider


class Device(ABC):
    """`what` names an array in error messages."""

    kind: str
    index: int = 0

    @abstractmethod
    def provider(self, capture: bool) -> Provider: ...

    @abstractmethod
    def zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> Buffer: ...

    @abstractmethod
    def wrap(self, pointer: int, shape: tuple[int, ...], dtype: np.dtype, owner: Any) -> Buffer:
        """Memory on this device that `owner` keeps alive."""

    @abstractmethod
    def adopt(self, what: str, array: Any) -> Buffer:
        """An array to be updated in place."""

    @abstractmethod
    def borrow(self, what: str, array: Any, dtype: np.dtype) -> np.ndarray | Buffer:
        """An array to be read as `dtype`: host data as NumPy, this device's own as a buffer."""

    @abstractmethod
    def bindable(self, array: np.ndarray) -> Buffer | None:
        """Host data as a buffer of this device, if that takes no copy."""

    def active(self) -> AbstractContextManager[Any]:
        """Make this the calling thread's device for a while."""
        return nullcontext()

    def wait_for(self, buffers: Iterable[Buffer]) -> None:  # noqa: B027
        """Order what follows after the work that other libraries have queued on `buffers`."""

    def synchronize(self) -> None:  # noqa: B027
        """Wait until every array seen so far, and every copy, is complete."""


class Cpu(Device):
    kind = "cpu"

    def __init__(self) -> None:
        self._page_offsets = itertools.cycle((2048, 1024, 3072))

    def __str__(self) -> str:
        return "cpu"

    def provider(self, capture: bool) -> Provider:
        return "CPUExecutionProvider", {}

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> Buffer:
        # Start on a cache line. A large array also starts well inside a page, away from the
        # weights: streams at like offsets in their pages slow one another by a tenth.
        nbytes = math.prod(shape) * dtype.itemsize
        period, offset = (4096, next(self._page_offsets)) if nbytes >= 1 << 14 else (64, 0)
        raw = np.zeros(nbytes + period, np.uint8)  # Its pages stay untouched.
        return HostBuffer(np.ndarray(shape, dtype, raw, (offset - raw.ctypes.data) % period))

    def wrap(self, pointer: int, shape: tuple[int, ...], dtype: np.dtype, owner: Any) -> Buffer:
        return HostBuffer(foreign.Memory(pointer, shape, dtype, None, owner).on_host())

    def adopt(self, what: str, array: Any) -> Buffer:
        if isinstance(array, HostBuffer):
            return array
        self._refuse_gpu(what, array)
        view = host_array(what, array)
        if not view.flags.writeable:
            raise ValueError(
                f"{what} is read-only, so it cannot be updated in place; "
                "pass array.copy(), or open a memmap with mode 'r+'"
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


def host_array(what: str, array: Any) -> np.ndarray:
    view = foreign.host_view(array)
    if view is None:
        raise TypeError(
            f"{what} must be an array that can be updated in place, got {type(array).__name__}; "
            "pass np.array(values, dtype=np.float32), and keep that array"
        )
    return view


def check_convertible(what: str, given: np.dtype, wanted: np.dtype) -> None:
    if wanted.kind in "iu" and given.kind not in "iu":
        raise TypeError(f"{what} must be integers, got {given}")
    if given.kind not in "fiu" and given.name != "bfloat16" and given != wanted:
        raise TypeError(f"{what} must be real numbers, got {given}")


def converted(what: str, data: Any, dtype: np.dtype) -> np.ndarray:
    """Host data of any library, or a list, as `dtype`."""
    if getattr(data, "is_sparse", False) or hasattr(data, "tocoo"):
        raise TypeError(f"{what} is a sparse matrix; pass SparseGrad(indices, values)")
    array = foreign.host_view(data)
    if array is None:
        try:
            array = np.asarray(data)
        except ValueError as error:
            raise ValueError(f"{what} is not a rectangular array: {error}") from None
    if array.size:  # An empty list has no type of its own.
        if array.dtype == object and all(isinstance(item, int) for item in array.flat):
            fault = IndexError if dtype.kind in "iu" else ValueError
            raise fault(f"{what} holds {max(array.flat, key=abs)}, which is out of range")
        check_convertible(what, array.dtype, dtype)
        if dtype.kind == "i" and not np.can_cast(array.dtype, dtype):
            limits = np.iinfo(dtype)
            for extreme in (int(array.max()), int(array.min())):
                if not limits.min <= extreme <= limits.max:
                    raise IndexError(f"{what} holds {extreme}, which is out of range")
    # A value past float32 becomes infinite, and the step's own check reports it.
    with np.errstate(over="ignore"):
        return np.asarray(array, dtype)
