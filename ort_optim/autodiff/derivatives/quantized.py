"""Operators on quantized values, whose integers stay frozen."""

from __future__ import annotations

import numpy as np

from ort_optim.autodiff.derivatives.registry import derivative
from ort_optim.autodiff.tape import Node, Unsupported
from ort_optim.recorder import Tensor, count_up_to


def _is_per_tensor(node: Node) -> bool:
    return node.dims(1) in ((), (1,)) and not node.attributes.get("block_size")


def _spread(node: Node, x: Tensor) -> Tensor:
    """A scale or a zero point, as it applies to the elements of the input."""
    if _is_per_tensor(node):
        return x
    if block := node.attributes.get("block_size"):
        places = count_up_to(node.shape().op("Gather", [node.axis(1)])) // block
        return x.op("Gather", places, axis=node.axis(1))
    return x.op("Reshape", [-1] + [1] * (len(node.dims()) - 1 - node.axis(1)))


def _for_scale(node: Node, each: Tensor) -> Tensor | None:
    """From its gradient at each element. With both operators' shares, that is as in LSQ."""
    scale = node.input(1).op("Identity")
    return node.pull([_spread(node, scale) + node.zeros()], [each], [scale.name]).get(scale.name)


@derivative("DequantizeLinear")
def dequantize(node: Node, g: Tensor) -> list[Tensor | None]:
    """A quantized value carries the gradient of the real number that it stands for."""
    if node.proto.input[1] not in node.varying:
        return [g]
    ones = node.input(1) * 0 + 1
    levels = node.recorder.fresh("levels", np.float32)
    inputs = [node.x, ones, node.optional(2)]
    node.recorder.node("DequantizeLinear", inputs[: 2 + node.has(2)], [levels], **node.attributes)
    return [g, _for_scale(node, g * levels)]


@derivative("QuantizeLinear")
def quantize(node: Node, g: Tensor) -> list[Tensor | None]:
    """Straight through where the value is not clamped, as in PyTorch's fake quantization."""
    if node.y.dtype.kind not in "iu":
        raise Unsupported("it quantizes activations to a type other than integers")
    ratio = node.x / _spread(node, node.input(1))
    level = ratio.op("Round")
    if node.has(2):
        level = level + _spread(node, node.input(2).cast(np.float32))
    limits = np.iinfo(node.y.dtype)
    g = node.masked(g, (level >= limits.min) & (level <= limits.max))
    return [g, _for_scale(node, -g * ratio) if node.proto.input[1] in node.varying else None]


def _require_straight_through(node: Node, what: str) -> None:
    if not node.tape.straight_through:
        raise Unsupported(f"it {what}; start from a float or weight-only model, or use lora=")


@derivative("DynamicQuantizeLinear", every_output=True)
def quantize_on_the_fly(node: Node, g: Tensor | None, *_: Tensor | None) -> list[Tensor | None]:
    """The scale counts as a constant. It is chosen so that nothing is clamped."""
    _require_straight_through(node, "quantizes activations")
    return [g]


@derivative("MatMulInteger")
def integer_product(node: Node, g: Tensor) -> Tensor:
    _require_straight_through(node, "reads quantized activations")
    source = node.source(0, "DynamicQuantizeLinear")
    if source is None or node.proto.input[1] in node.varying or len(node.dims(1)) != 2:
        raise Unsupported("it is no product of quantized activations and a frozen matrix")
    levels = node.input(1).cast(np.float32)
    levels = levels - node.input(3).cast(np.float32) if node.has(3) else levels
    dx = g.op("Flatten", axis=-1).op("Gemm", levels, transB=1)
    return node.reshape_to(dx) / node.tape.tensor(source.proto.output[1])
