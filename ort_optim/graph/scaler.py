"""A loss scale that adapts, as PyTorch's `GradScaler` does.

A scaler is the float32 pair of the scale, and the number of steps that have stood since it changed.
"""

from __future__ import annotations

import numpy as np

from ort_optim.graph.contract import STATUS_BASE, Cause
from ort_optim.recorder import Tensor

FIRST_SCALE, GROWTH_INTERVAL = 2.0**16, 2000
_LARGEST = 2.0**64


def adapted(scaler: Tensor, status: Tensor, loss: Tensor | None, is_a_step: bool = True) -> Tensor:
    """The scaler after a step or a micro-batch. Its scale falls just if the gradients overflowed.

    A loss that is not finite is no fault of the scale's, and nor is a gradient at a scale of 1.
    """
    scale, streak = (scaler.op("Slice", [i], [i + 1]) for i in (0, 1))
    overflowed = (status % STATUS_BASE >= int(Cause.NONFINITE)) & (scale > 1)
    if loss is not None:
        overflowed &= (loss - loss).equals(0)
    streak += status.equals(0).cast(np.float32) * float(is_a_step)
    grows = streak >= GROWTH_INTERVAL
    scale = overflowed.where(scale / 2, grows.where((scale * 2).op("Min", _LARGEST), scale))
    return scale.op("Concat", (overflowed | grows).where(0.0, streak), axis=0)
