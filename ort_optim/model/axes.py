"""Find the axis that holds a value's features or classes, from the layer that made it."""

from __future__ import annotations

from collections.abc import Container, Iterable

import numpy as np
import onnx

from ort_optim.ir import nodes
from ort_optim.model.body import Body, View
from ort_optim.model.shapes import Shapes
from ort_optim.recorder import Recorder

_CHANNELS_FIRST = ("Conv", "BatchNorm", "InstanceNorm", "GroupNorm", "Pool", "DepthToSpace")
_FEATURES_LAST = ("MatMul", "Gemm", "LayerNorm", "RMSNorm", "LSTM", "GRU", "RNN")
_RESHAPING = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Gather", "Reduce", "Einsum")


def studied(graph: onnx.GraphProto, opset: int) -> Body:
    """What is known of a graph's values, with a recorder for further nodes."""
    stored = [
        onnx.helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in graph.initializer
    ]
    shapes = Shapes([*graph.input, *stored], [*graph.value_info, *graph.output], opset)
    body = Body(Recorder(nodes.every_name(graph)), shapes)
    for node in graph.node:
        body.learn(node)
    return body


def feature_axis(body: Body, name: str, weights: Container[str]) -> int | None:
    """None if no layer tells. It is counted from the end if the rank is not known."""
    return feature_axes(body, {id(n): n for n in body.writers.values()}.values(), weights).get(name)


def feature_axes(
    body: Body, graph: Iterable[onnx.NodeProto], weights: Container[str]
) -> dict[str, int | None]:
    """The axis of features, where a layer tells it, for every value of those nodes."""
    found: dict[str, int | None] = {}
    for node in (node for node in graph if body.tensor(node.output[0]).dtype != np.int64):
        axis = _axis_of(View(body, node), found, weights)
        for name in node.output:  # A recurrent layer's states have a lower rank.
            rank = body.shapes.rank(name)
            found[name] = axis % rank if rank and axis is not None else axis
    return found


def _axis_of(node: View, found: dict[str, int | None], weights: Container[str]) -> int | None:
    op_type, shapes, inputs = node.proto.op_type, node.body.shapes, node.proto.input
    dims = shapes.dims(node.y.name)
    if op_type in ("Softmax", "LogSoftmax"):
        return int(node.attributes.get("axis", -1 if shapes.opset >= 13 else 1))
    if any(part in op_type for part in _CHANNELS_FIRST):
        return 1
    if op_type == "MatMul" and inputs[0] in weights:
        return -2
    if any(part in op_type for part in _FEATURES_LAST):
        return -1
    if op_type == "Gather" and inputs[0] in weights:
        return -1 if shapes.rank(inputs[0]) == 2 and not node.attributes.get("axis") else None

    axis, given = (found.get(inputs[0]), shapes.dims(inputs[0])) if inputs else (None, None)
    if op_type == "Transpose":
        order = list(node.attributes.get("perm", range(len(given or ()))[::-1]))
        return order.index(axis % len(order)) if order and axis is not None else None
    if op_type.startswith(_RESHAPING):
        if axis is None or not dims or not given or op_type == "Einsum":
            return None
        size, last = given[axis], dims[-1]
        if axis == len(given) - 1 and isinstance(size, int) and isinstance(last, int):
            return -1 if last % size == 0 else None  # Heads, or directions, may have been joined.
        places = [axis, axis + len(dims) - len(given)]
        return next((at for at in places if 0 <= at < len(dims) and dims[at] == size), None)
    for name in inputs:  # Any other operator keeps axes, as broadcasting lines them up.
        axis, given = found.get(name), shapes.dims(name)
        if axis is not None:
            return axis - len(given) if given else axis
    for given in (shapes.dims(name) or () for name in inputs if name in weights):
        if len(long := [at - len(given) for at, size in enumerate(given) if size != 1]) == 1:
            return long[0]  # A bias or a scale for each feature.
    return None
