"""Import ONNX Runtime's training package, or say what to install."""

from __future__ import annotations

import importlib
from typing import Any

_NEEDS_PACKAGE = (
    "this needs ONNX Runtime's training package. The ONNX Runtime packages overwrite one another, "
    "so use an environment with no other: pip install 'ort-optim[training]' torch. That brings "
    "onnxruntime-training-cpu, and PyTorch, which it imports without declaring"
)
_NEEDS_TORCH = (
    "onnxruntime.training imports PyTorch without declaring it, and ort-optim does not depend on "
    "it: pip install torch (its CPU build will do)"
)


def training_module(name: str) -> Any:
    """`onnxruntime.training.<name>`."""
    try:
        # A failed import of the package leaves some of its modules behind.
        importlib.import_module("onnxruntime.training")
        return importlib.import_module(f"onnxruntime.training.{name}")
    except ModuleNotFoundError as error:
        advice = {"onnxruntime": _NEEDS_PACKAGE, "torch": _NEEDS_TORCH}
        missing = (error.name or "").partition(".")[0]
        if missing not in advice:
            raise
        raise ModuleNotFoundError(advice[missing], name=error.name) from None
