"""Normalization layers."""

from __future__ import annotations

from ort_optim.autodiff.derivatives.registry import derivative
from ort_optim.autodiff.tape import Node, Unsupported
from ort_optim.model.layers.norms import standardized
from ort_optim.recorder import Tensor


def _standardized(node: Node, g: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
    return standardized(node.x, g, axes, node.attributes.get("epsilon", 1e-5))


def _per_channel(node: Node, index: int) -> Tensor:
    return node.input(index).op("Reshape", [-1] + [1] * (len(node.dims()) - 2))


def _channel_sum(node: Node, g: Tensor) -> Tensor:
    return g.op("ReduceSum", [0, *range(2, len(node.dims()))], keepdims=0)


@derivative("LayerNormalization")
def layer_normalization(node: Node, g: Tensor) -> list[Tensor | None]:
    axis = node.attributes.get("axis", -1)
    axes = list(range(axis, 0 if axis < 0 else len(node.dims())))
    z, dx = _standardized(node, g * node.input(1), axes)
    return [dx, node.sum_to(g * z, 1), node.sum_to(g, 2) if node.has(2) else None]


@derivative("InstanceNormalization")
def instance_normalization(node: Node, g: Tensor) -> list[Tensor]:
    z, dx = _standardized(node, g * _per_channel(node, 1), list(range(2, len(node.dims()))))
    return [dx, _channel_sum(node, g * z), _channel_sum(node, g)]


@derivative("BatchNormalization")
def batch_normalization(node: Node, g: Tensor) -> list[Tensor]:
    if node.attributes.get("training_mode"):
        raise Unsupported("it is in training mode inside a branch or a loop")
    scale, mean, variance = (_per_channel(node, index) for index in (1, 3, 4))
    inverse_std = (variance + node.attributes.get("epsilon", 1e-5)).sqrt().op("Reciprocal")
    dx = g * (scale * inverse_std)
    z = (node.x - mean) * inverse_std
    terms = [g * z, g, -dx, dx * z * (-0.5 * inverse_std)]
    return [dx, *(_channel_sum(node, term) for term in terms)]


@derivative("LpNormalization")
def lp_normalization(node: Node, g: Tensor) -> Tensor:
    """A vector of zeros stays so, and gets no gradient."""
    axes, euclidean = [node.attributes.get("axis", -1)], node.attributes.get("p", 2) == 2
    norm = node.x.op("ReduceL2" if euclidean else "ReduceL1", axes)
    slope = node.y if euclidean else node.x.op("Sign")
    return (g - slope * (g * node.y).op("ReduceSum", axes)) * norm.equals(0).where(0, 1 / norm)


@derivative("LRN")
def local_response_normalization(node: Node, g: Tensor) -> list[Tensor | None]:
    size, options = (
        node.attributes["size"],
        {"alpha": 1e-4, "beta": 0.75, "bias": 1.0} | node.attributes,
    )

    def define(x: Tensor) -> list[Tensor]:
        squares = (x * x).op("Reshape", [0, 0, -1]).op("Unsqueeze", [1])
        pads = [(size - 1) // 2, 0, size // 2, 0]
        mean = squares.op("AveragePool", kernel_shape=[size, 1], pads=pads, count_include_pad=1)
        return [
            x
            / (options["bias"] + options["alpha"] * mean.op("Reshape", x.op("Shape")))
            ** options["beta"]
        ]

    return node.through(define, [g])
