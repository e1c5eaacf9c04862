"""Where a gradient can flow, whether or not each operator on the way has a rule."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import onnx

from ort_optim.autodiff.derivatives import STOPS
from ort_optim.ir import edges, nodes
from ort_optim.model import storage
from ort_optim.model.parameters import SETTINGS

_WITH_A_SCALE = ("QuantizeLinear", "DequantizeLinear")  # It trains if the user names it.


def smooth_inputs(node: onnx.NodeProto) -> list[str]:
    """What the node's results may vary smoothly with."""
    op_type = nodes.operator(node)
    if op_type in SETTINGS and op_type not in _WITH_A_SCALE:
        return [name for i, name in enumerate(node.input) if name and i not in SETTINGS[op_type]]
    return [] if op_type in STOPS or nodes.stops_gradient(node) else edges.reads(node)


def is_smooth(
    node: onnx.NodeProto, dtype: np.dtype | None, varying: Sequence[np.dtype | None] = ()
) -> bool:
    """Whether an output of that type carries a gradient, from inputs of the types `varying`."""
    if dtype is None or dtype in storage.FLOATS:
        return True
    # Quantized values stand for real ones: follow them, rather than cut the path in silence.
    quantized = any(kind is not None and kind not in storage.FLOATS for kind in varying)
    return "Quantize" in node.op_type or (quantized and dtype.kind != "b" and dtype.itemsize < 8)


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
