"""Where a gradient can flow, whether or not each operator on the way has a rule."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import onnx

from ort_optim.autodiff.derivatives import STOPS
from ort_optim.ir import edges, nodes
from ort_optim.model import storage

# Float inputs that only say how to compute: an operator's inputs from this position on.
_SETTINGS_FROM = {"CastLike": 1, "Dropout": 1, "Resize": 1, "Upsample": 1}


def smooth_inputs(node: onnx.NodeProto) -> list[str]:
    """What the node's results may vary smoothly with."""
    op_type = nodes.operator(node)
    return [] if op_type in STOPS else edges.reads(node)[: _SETTINGS_FROM.get(op_type)]


def is_smooth(node: onnx.NodeProto, dtype: np.dtype | None) -> bool:
    """Whether an output of that type carries a gradient."""
    # Quantized values stand for real ones: refuse them, rather than cut the path in silence.
    return dtype is None or dtype in storage.FLOATS or "Quantize" in node.op_type


def reached(
    body: Sequence[onnx.NodeProto],
    outputs: Iterable[str],
    dtype_of: Callable[[str], np.dtype | None],
) -> set[str]:
    """The values that get a gradient from `outputs`."""
    values = set(outputs)
    for node in reversed(body):
        if any(name in values and is_smooth(node, dtype_of(name)) for name in node.output):
            values.update(smooth_inputs(node))
    return values
