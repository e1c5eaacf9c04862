"""Operators on quantized values, whose scales and integers stay frozen."""

from __future__ import annotations

import numpy as np

from ort_optim.autodiff.derivatives.registry import derivative
from ort_optim.autodiff.tape import Node, Unsupported
from ort_optim.recorder import Tensor


@derivative("DequantizeLinear")
def dequantize(node: Node, g: Tensor) -> Tensor:
    """A quantized value carries the gradient of the real number that it stands for."""
    return g


@derivative("QuantizeLinear")
def quantize(node: Node, g: Tensor) -> Tensor:
    """Straight through where the value is not clamped, as in PyTorch's fake quantization."""
    if node.y.dtype.kind not in "iu" or node.attributes.get("block_size"):
        raise Unsupported("it quantizes activations to blocks, or to a type other than integers")

    def along_axis(x: Tensor) -> Tensor:
        if node.dims(1) in ((), (1,)):
            return x
        return x.op("Reshape", [-1] + [1] * (len(node.dims()) - 1 - node.axis(1)))

    level = (node.x / along_axis(node.input(1))).op("Round")
    if node.has(2):
        level = level + along_axis(node.input(2).cast(np.float32))
    limits = np.iinfo(node.y.dtype)
    return node.masked(g, (level >= limits.min) & (level <= limits.max))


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
