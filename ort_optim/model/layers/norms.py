"""Layer, RMS and batch normalization."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ort_optim.graph.coalesce import filled
from ort_optim.model.layers.table import layer
from ort_optim.recorder import Tensor, count_of, size_of


@layer("LayerNorm")
def _layer_norm(x: Tensor, scale: Tensor, bias: Tensor | None = None, *, epsilon: float) -> Tensor:
    """Normalize over the last axis, by the provider's own operator."""
    return x.op("LayerNormalization", scale, *([] if bias is None else [bias]), epsilon=epsilon)


def standardized(x: Tensor, g: Tensor, axes: list[int], epsilon: float) -> tuple[Tensor, Tensor]:
    """z = (x - mean) / std over `axes`, and the gradient of x given that of z.

    The statistics are computed again: the runtime's fused layers do not all return them.
    """
    centered = x - x.op("ReduceMean", axes)
    inverse_std = _inverse_root((centered * centered).op("ReduceMean", axes), epsilon)
    z = centered * inverse_std
    return z, (g - g.op("ReduceMean", axes) - z * (g * z).op("ReduceMean", axes)) * inverse_std


def _inverse_root(square: Tensor, epsilon: float) -> Tensor:
    return (square + epsilon).sqrt().op("Reciprocal")


@layer("LayerNormGradient")
def _layer_norm_gradient(x: Tensor, scale: Tensor, g: Tensor, epsilon: float) -> list[Tensor]:
    z, dx = standardized(x, g * scale, [-1], epsilon)
    return [dx, column_sums(g * z), column_sums(g)]


def column_sums(g: Tensor) -> Tensor:
    """The gradient of a bias. On several threads, this product is much faster than ReduceSum."""
    rows = g.op("Flatten", axis=-1)
    return filled(rows.op("Shape", end=1), 1.0).op("MatMul", rows)


@layer("RMSNorm")
def rms_norm(x: Tensor, scale: Tensor, epsilon: float, axes: Sequence[int] = (-1,)) -> Tensor:
    """Scale each row to a mean square of 1."""
    return x * _inverse_root((x * x).op("ReduceMean", axes), epsilon) * scale


@layer("RMSNormGradient")
def _rms_norm_gradient(x: Tensor, scale: Tensor, g: Tensor, epsilon: float) -> list[Tensor]:
    factor, dz = _inverse_root((x * x).op("ReduceMean", [-1]), epsilon), g * scale
    z = x * factor
    return [(dz - z * (dz * z).op("ReduceMean", [-1])) * factor, column_sums(g * z)]


@layer("BatchNorm")
def _batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, epsilon: float, **limits: Any
) -> list[Tensor]:
    """Normalize by the batch's statistics, which it also gives, as [1, channels, 1].

    It may take in the ReLU or the clip that follows: `low`, `high`, and `open` if a value at `low`
    gets no gradient.
    """
    flat = x.op("Reshape", [0, 0, -1])  # With three axes, the rank need not be known.
    mean = _by_channel(flat, "ReduceMean")
    centered = flat - mean
    variance = _by_channel(centered * centered, "ReduceMean")
    y = _normalized(centered, scale, bias, variance, epsilon)
    if limits:
        low, high = limits.get("low", -np.inf), limits.get("high", np.inf)
        y = y.op("Relu") if limits.get("open") else y.op("Clip", low, high)
    return [y.op("Reshape", x.op("Shape")), mean, variance]


def _by_channel(flat: Tensor, op_type: str) -> Tensor:
    """Along rows and then along columns: a GPU has fast kernels for those, and not for both."""
    return flat.op(op_type, [2]).op(op_type, [0])


def _normalized(
    centered: Tensor, scale: Tensor, bias: Tensor, variance: Tensor, epsilon: float
) -> Tensor:
    factor = scale.op("Reshape", [-1, 1]) * _inverse_root(variance, epsilon)
    return centered * factor + bias.op("Reshape", [-1, 1])


@layer("BatchNormGradient")
def _batch_norm_gradient(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    g: Tensor,
    epsilon: float,
    **limits: Any,
) -> list[Tensor]:
    flat, g = (own.op("Reshape", [0, 0, -1]) for own in (x, g))
    centered, inverse_std = flat - mean, _inverse_root(variance, epsilon)
    y = _normalized(centered, scale, bias, variance, epsilon)
    if "low" in limits:
        g = (y > limits["low"] if limits.get("open") else y >= limits["low"]).where(g, 0)
    if "high" in limits:
        g = (y <= limits["high"]).where(g, 0)
    slope, shift = (_by_channel(own, "ReduceMean") for own in (g * centered, g))
    dx = g - shift - centered * (slope * inverse_std * inverse_std)
    dx *= inverse_std * scale.op("Reshape", [-1, 1])
    count = count_of(size_of(flat.op("Shape").op("Gather", [0, 2])))
    sums = (slope * inverse_std * count, shift * count)
    return [dx.op("Reshape", x.op("Shape")), *(own.op("Reshape", [-1]) for own in sums)]
