"""The few calls of the CUDA driver that the runtime needs. Every NVIDIA driver ships it."""

from __future__ import annotations

import ctypes
import functools
import sys
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_void_p
from typing import Any

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorString": (c_int, POINTER(c_char_p)),
    "cuDeviceGetCount": (POINTER(c_int),),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetName": (c_char_p, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (POINTER(c_void_p),),
    "cuStreamCreate": (POINTER(c_void_p), c_uint),
    "cuStreamDestroy_v2": (c_void_p,),
    "cuStreamSynchronize": (c_void_p,),
    "cuStreamWaitEvent": (c_void_p, c_void_p, c_uint),
    "cuEventCreate": (POINTER(c_void_p), c_uint),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuEventDestroy_v2": (c_void_p,),
    "cuMemAlloc_v2": (POINTER(c_void_p), c_size_t),
    "cuMemFree_v2": (c_void_p,),
    "cuMemsetD8Async": (c_void_p, c_ubyte, c_size_t, c_void_p),
    "cuMemcpyAsync": (c_void_p, c_void_p, c_size_t, c_void_p),
    "cuPointerGetAttribute": (POINTER(c_int), c_int, c_void_p),
}

STREAM_NON_BLOCKING = 1
EVENT_DISABLE_TIMING = 2
POINTER_DEVICE_ORDINAL = 9
_OUT_OF_MEMORY = 2


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise RuntimeError(f"device='cuda' needs a GPU and NVIDIA's driver: {error}") from error
    for name, arguments in _SIGNATURES.items():
        getattr(library, name).argtypes = arguments
    return library


def call(name: str, *arguments: Any) -> None:
    code = getattr(_library(), name)(*arguments)
    if code:
        text = c_char_p()
        _library().cuGetErrorString(code, ctypes.byref(text))
        message = f"CUDA's {name} failed: {(text.value or b'unknown error').decode()}"
        raise MemoryError(message) if code == _OUT_OF_MEMORY else RuntimeError(message)


def get(name: str, *arguments: Any) -> int:
    """Call a function that returns a number or a handle through its first argument."""
    result = _SIGNATURES[name][0]._type_()
    call(name, ctypes.byref(result), *arguments)
    return int(result.value or 0)
