"""The memory and the provider of one device."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from ort_optim.devices.buffers import Buffer
from ort_optim.devices.ort import Provider


class Device(ABC):
    """Where a step runs: it makes buffers there, and takes in the user's arrays.

    `what` names an array in error messages.
    """

    kind: str
    index: int = 0

    @abstractmethod
    def provider(self, capture: bool = False, tf32: bool = False) -> Provider: ...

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
