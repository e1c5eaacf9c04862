"""Warnings that point at the user's own line."""

from __future__ import annotations

import inspect
import warnings

# All but the first call back into us.
_INSIDE = ("ort_optim.", "contextlib", "onnxruntime.training.", "torch.optim.")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Blame the first caller outside this package."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_INSIDE):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


class FirstOnly:
    """Gives the first warning that it is called with, and no other."""

    def __init__(self) -> None:
        self._given = False

    def __call__(self, message: str) -> None:
        if not self._given:
            self._given = True
            warn(message)
