"""`Trainer`'s losses as blocks of ORT's generator, with the input names of ORT's own.

Those count a label of -100, check no label, broadcast a target, and give NaN for a logit of 20.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import helper

from ort_optim.autodiff.classes import IGNORE_INDEX
from ort_optim.autodiff.probabilities import before_sigmoid, before_softmax, checked_class_axis
from ort_optim.ir import nodes
from ort_optim.model.axes import feature_axis, studied
from ort_optim.model.body import Body
from ort_optim.model.lowering import opset_of
from ort_optim.recorder import Recorder, Tensor
from ort_optim.training.package import training_module

ORT_NAMES = {
    "mse": "MSELoss",
    "cross_entropy": "CrossEntropyLoss",
    "bce_with_logits": "BCEWithLogitsLoss",
}


def loss_block(loss: str, class_axis: int | None) -> Any:
    """When it goes, a block deletes any `temp.onnx` in the folder where it was made."""
    onnxblock = training_module("onnxblock")

    def build(block: Any, output: str, target: str | None = None) -> str:
        graph = block.base.graph
        body = studied(graph, opset_of(block.base.opset_import))
        recorder = body.recorder
        known = (*graph.output, *graph.value_info)
        declared = next((value for value in known if value.name == output), None)
        if declared is None:
            raise ValueError(f"the model has no output {output!r}")
        if loss == "cross_entropy":
            return _cross_entropy(graph, body, declared, target or "labels", class_axis)
        logits = None if loss == "mse" else before_sigmoid(body, output)
        prediction = recorder.tensor(output, np.float32) if logits is None else logits
        wanted = _target(graph, recorder, target or "target", declared.type)
        shape = prediction.op("Shape")
        wanted = wanted.op("Reshape", wanted.op("Shape").equals(shape).where(shape, -2))
        recorder.nodes[-1].name = "the target's shape must fit the prediction's"
        terms = _squared(prediction - wanted) if loss == "mse" else _bce(prediction, wanted)
        graph.node.extend(recorder.nodes)
        nodes.name_all(graph.node)
        return onnxblock.blocks.ReduceMean(keepdims=False)(terms.name)

    return type(ORT_NAMES[loss], (onnxblock.Block,), {"build": build})()


def _squared(error: Tensor) -> Tensor:
    return error * error


def _bce(logits: Tensor, target: Tensor) -> Tensor:
    """ORT has no gradient for `Softplus`. With `Relu`, the slope at 0 would be wrong."""
    size = abs(logits)
    return (size + logits) * 0.5 - logits * target + (1 + (-size).op("Exp")).op("Log")


def _cross_entropy(
    graph: onnx.GraphProto,
    body: Body,
    scores: onnx.ValueInfoProto,
    labels: str,
    class_axis: int | None,
) -> str:
    kind, recorder = onnx.TypeProto(), body.recorder
    kind.CopyFrom(scores.type)
    dims = kind.tensor_type.shape.dim
    if class_axis is None and len(dims) > 2:
        class_axis = feature_axis(body, scores.name, {t.name for t in graph.initializer})
    logits = recorder.tensor(scores.name, np.float32)
    if kind.tensor_type.HasField("shape") or class_axis not in (None, 1):
        sizes = [dim.dim_value or "any" for dim in dims] or None
        axis = checked_class_axis(scores.name, sizes, class_axis)
        if (found := before_softmax(body, scores.name, axis)) is not None:
            logits = found
        others = [other for other in range(len(dims)) if other != axis]
        if axis != 1:
            logits = logits.op("Transpose", perm=[*others[:1], axis, *others[1:]])
        del dims[axis]
    kind.tensor_type.elem_type = onnx.TensorProto.INT64
    given = _target(graph, recorder, labels, kind).cast(np.int64)
    # ORT's loss does not check its labels. This reads out of range for a bad one.
    count = logits.op("Shape").op("Gather", np.int64(1))
    bad = ((given < 0) | ~(given < count)) & ~given.equals(IGNORE_INDEX)
    zero = recorder.op(
        "Gather",
        np.zeros(1, np.int64),
        bad.cast(np.int64),
        name="each label must be a class or -100",
    )
    classes = given + zero
    graph.node.extend(recorder.nodes)
    nodes.name_all(graph.node)
    block = training_module("onnxblock").loss.CrossEntropyLoss(ignore_index=IGNORE_INDEX)
    return block(logits.name, classes.name)


def _target(graph: onnx.GraphProto, recorder: Recorder, name: str, kind: onnx.TypeProto) -> Tensor:
    """The value of that name, which becomes an input if the model has none."""
    if name not in set(nodes.every_name(graph)):
        graph.input.append(helper.make_value_info(name, kind))
    return recorder.tensor(name, np.float32)
