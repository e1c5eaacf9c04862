"""A GPU of any make, through ORT's WebGPU provider."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import numpy as np
import onnx

from ort_optim.devices import foreign, ort
from ort_optim.devices.base import Device
from ort_optim.devices.buffers import Buffer, HostBuffer
from ort_optim.devices.conversion import converted, fetched, host_array
from ort_optim.recorder import element_type

PROVIDER = "WebGpuExecutionProvider"


@functools.cache
def _plugin() -> Any:
    """ORT's description of the device, once a session has shown that there is an adapter."""
    module = ort.onnxruntime()
    try:
        package = importlib.import_module("onnxruntime_ep_webgpu")
    except ModuleNotFoundError:
        raise ModuleNotFoundError(
            "device='webgpu' needs the package onnxruntime-ep-webgpu (the 'webgpu' extra)"
        ) from None
    if not hasattr(module.InferenceSession, "create_ortvalue_from_shape_and_type"):
        raise ImportError(f"device='webgpu' needs a newer ONNX Runtime than {module.__version__}")
    module.register_execution_provider_library("ort_optim webgpu", package.get_library_path())
    plugin = next((own for own in module.get_ep_devices() if own.ep_name == PROVIDER), None)
    advice = "It needs a GPU with its driver, and on Linux the Vulkan loader, libvulkan.so.1"
    if plugin is None:
        raise RuntimeError(f"device='webgpu' finds no adapter. {advice}")
    try:  # An allocation without an adapter would end the process.
        empty = onnx.parser.parse_model(
            '<ir_version: 9, opset_import: ["": 18]> g (float[1] x) => (float[1] y) { y = Neg(x) }'
        )
        ort.open_session(empty, (plugin, {}), None, 1)
    except Exception as error:  # ORT's errors share no other base.
        raise RuntimeError(f"device='webgpu' finds no adapter that works. {advice}") from error
    return plugin


class WebGpu(Device):
    kind = "webgpu"

    def __init__(self) -> None:
        self._plugin = _plugin()
        self._memory = self._plugin.memory_info(ort.onnxruntime().OrtDeviceMemoryType.DEFAULT)

    def __str__(self) -> str:
        return self.kind

    def provider(self, capture: bool = False, tf32: bool = False) -> ort.Provider:
        return self._plugin, {"preferredLayout": "NCHW"}

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype) -> Any:
        values = ort.onnxruntime().OrtValue
        kind = element_type(dtype)
        return values.ortvalue_from_shape_and_type(shape, kind, memory_info=self._memory)

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> Buffer:
        return MirroredArray(self, np.zeros(shape, dtype))

    def wrap(self, pointer: int, shape: tuple[int, ...], dtype: np.dtype, owner: Any) -> Buffer:
        """`owner` is an `OrtValue`, whose memory has no address."""
        return MirroredArray(self, np.empty(shape, dtype), owner)

    def adopt(self, what: str, array: Any) -> Buffer:
        values = host_array(what, self._on_host(what, array))
        return MirroredArray(self, np.array(values, order="C"))

    def borrow(self, what: str, array: Any, dtype: np.dtype) -> np.ndarray | Buffer:
        if isinstance(array, MirroredArray) and array.dtype == dtype:
            return array
        return converted(what, self._on_host(what, array), dtype)

    def bindable(self, array: np.ndarray) -> Buffer | None:
        return HostBuffer(array) if array.flags.c_contiguous and array.flags.aligned else None

    @staticmethod
    def _on_host(what: str, array: Any) -> Any:
        if foreign.is_on_gpu(array):
            raise ValueError(f"{what} is in CUDA's memory, which WebGPU cannot read")
        return np.asarray(array) if isinstance(array, MirroredArray) else array


class MirroredArray(Buffer):
    """An array in WebGPU's memory. `np.asarray(x)` gives a copy.

    That memory can only be copied whole. So the host has a mirror, which catches up when it is read
    after a step, and is sent again when a step follows a write.
    """

    def __init__(self, device: WebGpu, mirror: np.ndarray, value: Any = None) -> None:
        if mirror.dtype.name == "bfloat16":
            raise ValueError("WebGPU has no bfloat16; use float32 or float16 weights and state")
        self._device, self._mirror, self._value = device, HostBuffer(mirror), value
        self.shape, self.dtype, self.pointer = mirror.shape, mirror.dtype, self._mirror.pointer
        self._newer = "host" if value is None else "device"

    @property
    def exposed(self) -> MirroredArray:
        return self

    def __repr__(self) -> str:
        return f"MirroredArray(shape={self.shape}, dtype={self.dtype}, device='webgpu')"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("an array on the GPU cannot be seen from NumPy without a copy")
        return fetched(self.on_host().array.copy(), dtype, copy)

    def on_host(self, writing: bool = False) -> HostBuffer:
        if self._newer == "device" and self.size:
            ort.onnxruntime().copy_tensors([self._value], [ort.value_of(self._mirror.array)])
        self._newer = "host" if writing or self._newer == "host" else ""
        return self._mirror

    def on_device(self, writing: bool = False) -> Any:
        """Its `OrtValue`."""
        if self._value is None:
            self._value = self._device.allocate(self.shape, self.dtype)
        if self._newer == "host" and self.size:
            ort.onnxruntime().copy_tensors([ort.value_of(self._mirror.array)], [self._value])
        self._newer = "device" if writing or self._newer == "device" else ""
        return self._value

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        return self.on_host().read(start, stop)

    def write(self, values: np.ndarray, start: int = 0) -> None:
        self.on_host(True).write(values, start)

    def assign(self, source: np.ndarray | Buffer, wait: bool = True) -> None:
        self.on_host(True).assign(source)

    def take(self, rows: np.ndarray) -> np.ndarray:
        return self.on_host().take(rows)

    def put(self, rows: np.ndarray, values: np.ndarray) -> None:
        self.on_host(True).put(rows, values)

    def view(self, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> Buffer:
        """Of the mirror. A session copies it in and out at each run."""
        return self.on_host(True).view(offset, shape, dtype)

    def enlarged(self, rows: int) -> Buffer:
        return self.resized(rows)

    def resized(self, rows: int) -> Buffer:
        """It has no room: each change of size is a copy."""
        other = self._device.zeros((rows, *self.shape[1:]), self.dtype)
        other.write(self.read(0, min(self.size, other.size)))
        return other
