"""GELU, gated activations, softmax and cross entropy."""

from __future__ import annotations

import math

import onnx

from ort_optim.model.layers.table import layer, record
from ort_optim.recorder import Tensor

CUBIC, TANH_SCALE = 0.044715, math.sqrt(2 / math.pi)  # Of GELU's approximation.


@layer("Gelu")
def gelu(x: Tensor, approximate: int = 0) -> Tensor:
    return x * (_odd_part(x, approximate) + 1) * 0.5


def _odd_part(x: Tensor, approximate: int) -> Tensor:
    if approximate:
        return (TANH_SCALE * (x + CUBIC * x * x * x)).op("Tanh")
    return (x / math.sqrt(2)).op("Erf")


@layer("GeluGradient")
def _gelu_gradient(x: Tensor, g: Tensor, approximate: int = 0) -> Tensor:
    odd = _odd_part(x, approximate)
    squares = x * x
    slope = (1 - odd * odd) * (squares * (3 * CUBIC) + 1) if approximate else (squares * -0.5).exp()
    return g * ((odd + 1) * 0.5 + x * slope * (TANH_SCALE / 2))


def activated(x: Tensor, activation: str) -> Tensor:
    if activation in ("gelu", "tanh gelu"):
        return record("Gelu", x, approximate=(activation != "gelu") or None)[0]
    return x * x.sigmoid() if activation == "silu" else x.sigmoid()


@layer("GatedActivation")
def _gated_activation(gate: Tensor, value: Tensor, activation: str) -> Tensor:
    """SwiGLU, GeGLU or GLU."""
    return activated(gate, activation) * value


@layer("GatedActivationGradient")
def _gated_gradient(gate: Tensor, value: Tensor, g: Tensor, activation: str) -> list[Tensor]:
    y, dy = activated(gate, activation), g * value
    if "gelu" in activation:
        return [_gelu_gradient(gate, dy, activation != "gelu"), g * y]
    sigmoid = gate.sigmoid()
    return [dy * (y * (1 - sigmoid) + sigmoid if activation == "silu" else y * (1 - y)), g * y]


@layer("SoftmaxGradient")
def softmax_gradient(y: Tensor, g: Tensor) -> Tensor:
    return y * (g - (g * y).op("ReduceSum", [-1]))


def _has_one_class_a_row(node: onnx.NodeProto) -> bool:
    return not node.attribute


@layer("CrossEntropy", kernel=_has_one_class_a_row, fallible="GatherElements")
def _cross_entropy(logits: Tensor, classes: Tensor, axis: int = -1) -> Tensor:
    """The loss at each of `classes`. Without an `axis`, they have a last one of 1."""
    return -logits.op("LogSoftmax", axis=axis).op("GatherElements", classes, axis=axis)


@layer("CrossEntropyGradient", kernel=_has_one_class_a_row, fallible="ScatterElements")
def _cross_entropy_gradient(logits: Tensor, classes: Tensor, g: Tensor, axis: int = -1) -> Tensor:
    """Softmax less one-hot, with no tensor of zeros."""
    dx = logits.op("Softmax", axis=axis) * g.op("ReduceSum", [axis])
    return dx.op("ScatterElements", classes, -g, axis=axis, reduction="add")


@layer("Differentiated")
def _differentiated(value: Tensor, *_: Tensor) -> Tensor:
    """A scalar whose gradients are at hand. After it come what it varies with, and then those."""
    return value.op("Identity")
