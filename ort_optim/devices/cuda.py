"""One CUDA card: its memory, and the stream that the optimizer's sessions share."""

from __future__ import annotations

import ctypes
import functools
import math
import os
import sys
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

from ort_optim.devices import cuda_driver as driver
from ort_optim.devices import foreign
from ort_optim.devices.base import Device
from ort_optim.devices.buffers import Buffer
from ort_optim.devices.conversion import check_convertible, converted, fetched, host_array
from ort_optim.devices.ort import Provider, onnxruntime

PROVIDER = "CUDAExecutionProvider"


class _Context:
    """A card's primary context, which ORT, PyTorch and CuPy share. Leaving restores the last."""

    def __init__(self, card: int) -> None:
        self._handle = driver.get("cuDevicePrimaryCtxRetain", card)
        self._thread, self._process = threading.local(), os.getpid()

    def __enter__(self) -> None:
        depth = getattr(self._thread, "depth", 0)
        if not depth:
            if os.getpid() != self._process:
                raise RuntimeError(
                    "a forked child cannot use its parent's GPU; start the process with 'spawn'"
                )
            driver.call("cuCtxPushCurrent_v2", self._handle)
        self._thread.depth = depth + 1

    def __exit__(self, *exception: object) -> None:
        self._thread.depth -= 1
        if not self._thread.depth:
            driver.get("cuCtxPopCurrent_v2")

    def release_with(self, owner: object, function: str, handle: int) -> None:
        def release() -> None:
            if os.getpid() == self._process:
                with self:
                    driver.call(function, handle)

        weakref.finalize(owner, release).atexit = False


@functools.cache
def _require_provider() -> None:
    module = onnxruntime()
    if PROVIDER not in module.get_available_providers():
        raise RuntimeError(
            "device='cuda' needs ONNX Runtime's CUDA provider, and this package has only "
            f"{', '.join(module.get_available_providers())}. Uninstall it, then install "
            "onnxruntime-gpu (the 'cuda' extra)"
        )
    if hasattr(module, "preload_dlls") and "torch" not in sys.modules:
        module.preload_dlls()  # Finds the CUDA libraries that pip installed.


class Cuda(Device):
    kind = "cuda"

    def __init__(self, index: int) -> None:
        _require_provider()
        driver.call("cuInit", 0)
        count = driver.get("cuDeviceGetCount")
        if index >= count:
            raise ValueError(f"there is no device 'cuda:{index}': CUDA sees {count} in all")
        self.index = index
        self._card = driver.get("cuDeviceGet", index)
        self._context = _Context(self._card)
        with self._context:
            self.stream = driver.get("cuStreamCreate", driver.STREAM_NON_BLOCKING)
            self._event = driver.get("cuEventCreate", driver.EVENT_DISABLE_TIMING)
        self._context.release_with(self, "cuStreamDestroy_v2", self.stream)
        self._context.release_with(self, "cuEventDestroy_v2", self._event)
        self._writers: set[foreign.Stream] = set()

    def __str__(self) -> str:
        return f"cuda:{self.index}"

    @property
    def name(self) -> str:
        text = ctypes.create_string_buffer(256)
        driver.call("cuDeviceGetName", text, len(text), self._card)
        return text.value.decode()

    def active(self) -> _Context:
        return self._context

    def provider(self, capture: bool = False, tf32: bool = False) -> Provider:
        return PROVIDER, {
            # Newer releases log a warning when given the default.
            **({"device_id": str(self.index)} if self.index else {}),
            "user_compute_stream": str(self.stream),
            "enable_cuda_graph": str(int(capture)),
            "use_tf32": str(int(tf32)),  # ORT's own default is to round.
        }

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> Buffer:
        nbytes = max(math.prod(shape) * dtype.itemsize, 1)
        allocation = _Allocation()
        with self._context:
            pointer = driver.get("cuMemAlloc_v2", nbytes)
            self._context.release_with(allocation, "cuMemFree_v2", pointer)
            driver.call("cuMemsetD8Async", pointer, 0, nbytes, self.stream)
            driver.call("cuStreamSynchronize", self.stream)
        return self.wrap(pointer, shape, dtype, allocation)

    def wrap(self, pointer: int, shape: tuple[int, ...], dtype: np.dtype, owner: Any) -> Buffer:
        return DeviceArray(self, pointer, shape, dtype, owner)

    def copy(self, target: int, source: int, nbytes: int, *, wait: bool = True) -> None:
        if nbytes:
            with self._context:
                if self._writers:
                    self._catch_up()
                driver.call("cuMemcpyAsync", target, source, nbytes, self.stream)
                if wait:
                    driver.call("cuStreamSynchronize", self.stream)

    def adopt(self, what: str, array: Any) -> Buffer:
        if not foreign.is_on_gpu(array):
            values = host_array(what, array)
            buffer = self.zeros(values.shape, values.dtype)
            buffer.assign(values)
            return buffer
        foreign.refuse_unwritable(what, array)
        memory = self._memory(what, array)
        if not (memory.writable and memory.contiguous):
            raise ValueError(
                f"{what} is {'not contiguous' if memory.writable else 'read-only'}, so it cannot "
                "be updated in place; pass a writable, contiguous copy, and keep that array"
            )
        buffer = self.wrap(memory.pointer, memory.shape, memory.dtype, memory)
        buffer.exposed = array
        return buffer

    def borrow(self, what: str, array: Any, dtype: np.dtype) -> np.ndarray | Buffer:
        if not foreign.is_on_gpu(array):
            return converted(what, array, dtype)
        array = foreign.resolved(array)
        memory = self._memory(what, array)
        if 0 in memory.shape:
            return np.empty(memory.shape, dtype)
        if memory.dtype != dtype or not memory.contiguous:
            check_convertible(what, memory.dtype, dtype)
            memory = self._memory(what, foreign.packed_copy(array, dtype))
        return self.wrap(memory.pointer, memory.shape, dtype, memory)

    def bindable(self, array: np.ndarray) -> None:
        return None

    def wait_for(self, buffers: Iterable[Buffer]) -> None:
        # A library has one current stream, so one array of each type stands for all.
        for array in {type(b.exposed): b.exposed for b in buffers}.values():
            if not isinstance(array, DeviceArray):
                self._memory("a parameter", array)
        self._catch_up()

    def synchronize(self) -> None:
        with self._context:
            self._catch_up()
            driver.call("cuStreamSynchronize", self.stream)

    def _catch_up(self) -> None:
        """Make this stream wait for those that may be writing the arrays seen since last time."""
        with self._context:
            while self._writers:
                stream = self._writers.pop()
                handle = stream(self.index) if callable(stream) else stream
                driver.call("cuEventRecord", self._event, handle)
                driver.call("cuStreamWaitEvent", self.stream, self._event, 0)

    def _memory(self, what: str, array: Any) -> foreign.Memory:
        if isinstance(array, DeviceArray):
            memory = foreign.Memory(array.pointer, array.shape, array.dtype, None, array)
            memory.card = array.device.index
        else:
            memory = foreign.gpu_memory(array, self.stream)
        if memory.card is None and memory.pointer:
            with self._context:
                attribute = driver.POINTER_DEVICE_ORDINAL
                memory.card = driver.get("cuPointerGetAttribute", attribute, memory.pointer)
        if memory.card not in (None, self.index):
            raise ValueError(f"{what} is on cuda:{memory.card}, and the optimizer on {self}")
        if memory.stream is not None:
            self._writers.add(memory.stream)
        return memory


class _Allocation:
    """Its memory is freed when the last array that refers to it goes."""


class DeviceArray(Buffer):
    """An array in GPU memory.

    `np.asarray(x)` downloads a copy; `torch.as_tensor(x, device="cuda")` and `cupy.asarray(x)`
    see it in place.
    """

    def __init__(
        self, device: Cuda, pointer: int, shape: tuple[int, ...], dtype: np.dtype, owner: Any
    ) -> None:
        self.device, self.pointer, self.shape, self.dtype = device, pointer, shape, dtype
        self._owner = owner
        self._exposed = None

    @property
    def exposed(self) -> Any:
        return self if self._exposed is None else self._exposed

    @exposed.setter
    def exposed(self, array: Any) -> None:
        self._exposed = array

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device='{self.device}')"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("an array on the GPU cannot be seen from NumPy without a copy")
        return fetched(self.read().reshape(self.shape), dtype, copy)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        # No stream: every call of the optimizer returns with its work done.
        return {
            "version": 3,
            "data": (self.pointer, False),
            "shape": self.shape,
            "typestr": self.dtype.str,
            "strides": None,
            "stream": None,
        }

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        values = np.empty((self.size if stop is None else stop) - start, self.dtype)
        source = self.pointer + start * self.dtype.itemsize
        self.device.copy(values.ctypes.data, source, values.nbytes)
        return values

    def write(self, values: np.ndarray, start: int = 0) -> None:
        values = np.ascontiguousarray(values)
        target = self.pointer + start * self.dtype.itemsize
        self.device.copy(target, values.ctypes.data, values.nbytes)

    def assign(self, source: np.ndarray | Buffer, wait: bool = True) -> None:
        if isinstance(source, Buffer):
            self.device.copy(self.pointer, source.pointer, self.nbytes, wait=wait)
        else:
            # The driver has read ordinary host memory by the time that the call returns.
            values = np.ascontiguousarray(source)
            self.device.copy(self.pointer, values.ctypes.data, self.nbytes, wait=wait)

    def view(self, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> Buffer:
        return DeviceArray(self.device, self.pointer + offset, shape, dtype, self._owner)

    def enlarged(self, rows: int) -> Buffer:
        larger = self.device.zeros((rows, *self.shape[1:]), self.dtype)
        self.device.copy(larger.pointer, self.pointer, self.nbytes)
        return larger
