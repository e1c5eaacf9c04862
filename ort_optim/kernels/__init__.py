"""Find the native libraries of fused operators. Their sources are in `src/`."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any

_COMPILERS = {"cpu": "a C++17 compiler (GCC or Clang)", "cuda": "nvcc 11.8 or newer"}
_PYTHON = (
    *("PyList_GetItem", "PyObject_GetBuffer", "PyBuffer_Release", "PyErr_Clear"),
    *("PyUnicode_AsUTF8AndSize", "PyUnicode_Compare"),
)
# An address, an int64, a float or a Python object, for each argument of a function.
_TYPES: dict[str, Any] = {
    "a": ctypes.c_void_p, "i": ctypes.c_int64, "f": ctypes.c_float, "o": ctypes.py_object
}  # fmt: skip


class MissingKernelsError(RuntimeError):
    """A native library was not built, or does not load."""


@dataclass(frozen=True)
class Library:
    path: Path
    handle: ctypes.CDLL

    @property
    def variant(self) -> str:
        """The instruction set that a new session would use, such as `avx2`, or `cuda`."""
        self.handle.ort_optim_variant.restype = ctypes.c_char_p
        return str(self.handle.ort_optim_variant().decode())

    @functools.cached_property
    def operators(self) -> frozenset[str]:
        """The names of the operators that it has kernels for."""
        self.handle.ort_optim_operators.restype = ctypes.c_char_p
        return frozenset(self.handle.ort_optim_operators().decode().split())

    def function(self, name: str, signature: str) -> Callable[..., int]:
        """With a `*` first, it keeps the interpreter's lock, and is given Python's functions."""
        types, own = map(_TYPES.__getitem__, signature.replace("*", "a")), f"ort_optim_{name}"
        if not signature.startswith("*"):
            return ctypes.CFUNCTYPE(ctypes.c_int64, *types)((own, self.handle))
        needed = [ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p) for name in _PYTHON]
        function = ctypes.PYFUNCTYPE(ctypes.c_int64, *types)((own, self.handle))
        return functools.partial(function, (ctypes.c_void_p * len(needed))(*needed))


def library_path(device: str = "cpu") -> Path:
    """The fused operators for `"cpu"` or `"cuda"`, for a host to register with ONNX Runtime."""
    if device == "webgpu":
        raise MissingKernelsError("WebGPU runs ONNX Runtime's own operators")
    if device not in _COMPILERS:
        raise ValueError(f"device must be 'cpu' or 'cuda', got {device!r}")
    for folder in _folders():
        for suffix in ("so", "dylib", "dll"):
            if (path := folder / f"libort_optim_{device}.{suffix}").is_file():
                return path
    raise MissingKernelsError(
        f"ort-optim was installed without its fused {device.upper()} kernels; "
        f"install it again with {_COMPILERS[device]} on the PATH"
    )


def _folders() -> list[Path]:
    # In a checkout or an editable install, the built files are not beside this one.
    installed = islice(metadata.distributions(name="ort-optim"), 1)
    return [
        Path(__file__).parent,
        *(Path(str(package.locate_file("ort_optim/kernels"))) for package in installed),
    ]


@functools.cache
def load(device: str) -> Library:
    """Open a library for good, so that its operators outlive every session."""
    path = library_path(device)
    try:
        return Library(path, ctypes.CDLL(str(path)))
    except OSError as error:
        raise MissingKernelsError(f"the fused kernels in {path} do not load: {error}") from error
