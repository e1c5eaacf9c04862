"""Turn a graph's `status` into an error that names the parameter and the cause."""

from __future__ import annotations

import numpy as np

from ort_optim.graph.contract import Cause
from ort_optim.runtime.gradients import Array, IndexedGradient

_UNCHANGED = "; the step was not applied"


def gradient_fault(
    cause: Cause, name: str, rows: int, gradient: IndexedGradient | None
) -> Exception:
    """`gradient` is None if it is dense, or if the graph computed it."""
    if cause is Cause.INDEX:
        found = "an index"
        if gradient is not None:
            indices = _on_host(gradient.arrays["indices"])
            bad = ((indices < 0) | (indices >= rows)) & (indices != gradient.param.padding_idx)
            found = f"index {indices[bad.argmax()]}, at position {bad.argmax()},"
            if not bad.any():
                found = "an index, which has since been overwritten,"
        return IndexError(f"{found} is out of range for the {rows} rows of {name!r}{_UNCHANGED}")
    if cause is Cause.OFFSETS:
        assert gradient is not None
        problem = _offsets_problem(
            _on_host(gradient.arrays["offsets"]), gradient.arrays["indices"].size
        )
        return ValueError(f"the offsets of {name!r} {problem}{_UNCHANGED}")
    if cause is Cause.NONFINITE:
        return ValueError(f"the gradient of {name!r} is not finite (NaN or inf){_UNCHANGED}")
    return ValueError(
        f"the gradient of {name!r} is too large: its square overflows float32{_UNCHANGED}"
    )


def rate_fault(pattern: str, step: int, lr: float) -> Exception:
    return ValueError(
        f"the learning rate of group {pattern!r} at step {step} is {lr}, "
        f"which is not finite in float32{_UNCHANGED}"
    )


def batch_fault(message: str) -> Exception:
    """For a check that a model's graph makes. As elsewhere, a bad id is an `IndexError`."""
    return (IndexError if message.startswith("an id ") else ValueError)(message + _UNCHANGED)


def norm_fault() -> Exception:
    return ValueError(f"the square of the gradients' global norm overflows float32{_UNCHANGED}")


def loss_fault() -> Exception:
    return ValueError(
        f"the loss is not finite (NaN or inf), or it or a running statistic overflows{_UNCHANGED}"
    )


def _offsets_problem(offsets: np.ndarray, entries: int) -> str:
    if offsets[0] != 0:
        return f"must start at 0, not {offsets[0]}"
    if offsets[-1] != entries:
        return f"must end at the number of indices, {entries}, not {offsets[-1]}"
    falls = offsets[1:] < offsets[:-1]
    if not falls.any():
        return "were bad, and have since been overwritten"
    at = int(falls.argmax())
    return f"must not decrease, but go from {offsets[at]} to {offsets[at + 1]} at position {at}"


def _on_host(array: Array) -> np.ndarray:
    return array.copy() if isinstance(array, np.ndarray) else array.read()
