"""Normalization layers."""

from __future__ import annotations

from ort_optim.autodiff.derivatives.registry import derivative
from ort_optim.autodiff.tape import Node, Unsupported
from ort_optim.ir.recorder import Tensor


def _standardized(node: Node, g: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
    """z = (x - mean) / std over `axes`, and the gradient of x given that of z.

    The statistics are computed again: the runtime's fused layers do not all return them.
    """

    def mean(tensor: Tensor) -> Tensor:
        return tensor.op("ReduceMean", axes)

    centered = node.x - mean(node.x)
    variance = mean(centered * centered)
    inverse_std = (variance + node.attributes.get("epsilon", 1e-5)).sqrt().op("Reciprocal")
    z = centered * inverse_std
    return z, (g - mean(g) - z * mean(g * z)) * inverse_std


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
    if node.attributes.get("training_mode") or any(node.proto.output[1:]):
        raise Unsupported("it is in training mode; export the model in evaluation mode")
    scale, mean, variance = (_per_channel(node, index) for index in (1, 3, 4))
    inverse_std = (variance + node.attributes.get("epsilon", 1e-5)).sqrt().op("Reciprocal")
    dx = g * (scale * inverse_std)
    z = (node.x - mean) * inverse_std
    terms = [g * z, g, -dx, dx * z * (-0.5 * inverse_std)]
    return [dx, *(_channel_sum(node, term) for term in terms)]
