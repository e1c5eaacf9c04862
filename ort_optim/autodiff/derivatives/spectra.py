"""Fourier transforms. A complex value has its two parts on the last axis."""

from __future__ import annotations

import numpy as np

from ort_optim.autodiff.derivatives.registry import derivative
from ort_optim.autodiff.tape import Node, Unsupported
from ort_optim.recorder import Tensor, count_up_to


def _transform(node: Node, x: Tensor, axis: int, length: Tensor, **options: int) -> Tensor:
    """`x` is cut to that `length`, or filled up with zeros."""
    length = length.op("Reshape", [])
    if node.tape.shapes.opset < 20:
        return x.op("DFT", length, axis=axis, **options)
    return x.op("DFT", length, np.int64(axis), **options)


@derivative("DFT")
def dft(node: Node, g: Tensor) -> Tensor:
    """The adjoint of a transform is its inverse, but for a factor."""
    options, dims = node.attributes, node.dims()
    given = (
        node.constant(2)
        if node.has(2)
        else options.get("axis", 1 if node.tape.shapes.opset < 20 else -2)
    )
    if given is None:
        raise Unsupported("its axis is not a constant")
    axis, inverse = int(np.asarray(given).item()) % len(dims), options.get("inverse", 0)
    size = node.tape.vector([dims[axis]])
    length = node.input(1).cast(np.int64) if node.has(1) else size
    if inverse:
        length = g.op("Shape", start=axis, end=axis + 1)
    dx = _transform(node, g, axis, length, inverse=1 - inverse)
    dx *= length.cast(np.float32) ** (-1 if inverse else 1)
    if inverse and options.get("onesided"):
        # Most of its inputs also stand for their mirror images.
        twice = (2 * count_up_to(length)).op("Reshape", [-1] + [1] * (len(dims) - 1 - axis))
        dx *= (twice <= length).cast(np.float32) + ((twice > 0) & (twice < length)).cast(np.float32)
    return dx.op("Pad", node.op("Concat", [0] * len(dims), node.shape() - dx.op("Shape"), axis=0))


@derivative("STFT")
def stft(node: Node, g: Tensor) -> list[Tensor | None]:
    def define(signal: Tensor, step: Tensor, *others: Tensor | None) -> list[Tensor]:
        window, given, *_ = (*others, None, None)
        whole = signal.op("Shape", start=1, end=2)
        length = whole if given is None else given.cast(np.int64)
        length = length if window is None else window.op("Shape")
        step = step.cast(np.int64).op("Reshape", [1])
        starts = count_up_to((whole - length) // step + 1) * step
        if len(node.dims()) == 2:
            signal = signal.op("Unsqueeze", [2])
        frames = signal.op("Gather", starts.op("Unsqueeze", [1]) + count_up_to(length), axis=1)
        frames = frames if window is None else frames * window.op("Unsqueeze", [1])
        return [_transform(node, frames, 2, length, onesided=node.attributes.get("onesided", 1))]

    return node.through(define, [g])
