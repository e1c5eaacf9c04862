"""Reductions, whose gradient spreads back over the reduced axes."""

from __future__ import annotations

import math

import numpy as np

from ort_optim.autodiff.derivatives.registry import derivative
from ort_optim.autodiff.tape import Node
from ort_optim.recorder import Tensor, count_of, size_of


def _has_axes(node: Node) -> bool:
    return node.has(1) and node.tape.shapes.dims(node.proto.input[1]) != (0,)


def _kept(node: Node, reduced: Tensor) -> Tensor:
    """A tensor shaped like the output, made to broadcast against the input."""
    if node.attributes.get("keepdims", 1) or not _has_axes(node):
        return reduced
    return reduced.op("Unsqueeze", node.input(1))


def _sum(node: Node, x: Tensor) -> Tensor:
    """Sum over the node's axes, and keep them."""
    return x.op("ReduceSum", *node.inputs[1:], **{**node.attributes, "keepdims": 1})


@derivative("ReduceSum")
def reduce_sum(node: Node, g: Tensor) -> Tensor:
    return _kept(node, g).op("Expand", node.shape())


@derivative("ReduceMean")
def reduce_mean(node: Node, g: Tensor) -> Tensor:
    dims = node.tape.shapes.dims(node.proto.input[0])
    axes = node.constant(1) if _has_axes(node) else None
    if dims is not None and axes is not None:
        sizes = [size for axis in axes if isinstance(size := dims[axis], int)]
        if len(sizes) == len(axes):
            return reduce_sum(node, g / math.prod(sizes))
    count = count_of(node.x.op("Size") // g.op("Size").op("Max", 1))
    return reduce_sum(node, g / count)


@derivative("ReduceSumSquare")
def reduce_sum_square(node: Node, g: Tensor) -> Tensor:
    return _kept(node, 2 * g) * node.x


@derivative("ReduceL1")
def reduce_l1(node: Node, g: Tensor) -> Tensor:
    return _kept(node, g) * node.x.op("Sign")


@derivative("ReduceL2")
def reduce_l2(node: Node, g: Tensor) -> Tensor:
    """A norm of zero has a gradient of zero."""
    return _kept(node, node.y.equals(0).where(0, g / node.y)) * node.x


@derivative("ReduceLogSum")
def reduce_log_sum(node: Node, g: Tensor) -> Tensor:
    return reduce_sum(node, g / node.y.op("Exp"))


@derivative("ReduceLogSumExp")
def reduce_log_sum_exp(node: Node, g: Tensor) -> Tensor:
    return _kept(node, g) * (node.x - _kept(node, node.y)).op("Exp")


@derivative("ReduceMax", "ReduceMin")
def reduce_extreme(node: Node, g: Tensor) -> Tensor:
    """Ties share the gradient equally, as in `torch.amax`."""
    chosen = node.x.equals(_kept(node, node.y)).cast(np.float32)
    return chosen * (_kept(node, g) / _sum(node, chosen))


@derivative("ReduceProd")
def reduce_product(node: Node, g: Tensor) -> Tensor:
    """The product of the other elements, without dividing by a zero."""
    is_zero = node.x.equals(0).cast(np.float32)
    factors = node.x + is_zero
    product = factors.op("ReduceProd", *node.inputs[1:], **node.attributes)
    others_are_nonzero = _sum(node, is_zero).equals(is_zero).cast(np.float32)
    return _kept(node, g * product) / factors * others_are_nonzero


@derivative("CumSum")
def cumulative_sum(node: Node, g: Tensor) -> Tensor:
    exclusive, reverse = (node.attributes.get(name, 0) for name in ("exclusive", "reverse"))
    return g.op("CumSum", node.input(1), exclusive=exclusive, reverse=1 - reverse)


@derivative("GlobalAveragePool")
def global_average_pool(node: Node, g: Tensor) -> Tensor:
    count = count_of(size_of(node.tape.vector(node.dims()[2:])))
    return (g / count).op("Expand", node.shape())
