"""Operators that read an image between its pixels, each by its definition as a weighted sum."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ort_optim.autodiff.derivatives.registry import derivative
from ort_optim.autodiff.tape import Node, Unsupported
from ort_optim.model.windows import Window
from ort_optim.recorder import Tensor, count_up_to, split

_CUBIC = -0.75  # The parameter of Keys' kernel, in ONNX and PyTorch.


def _taps(place: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    """The pixels around each place, and their weights, along its last axis, which is of 1."""
    if mode == "nearest":
        return place.op("Round"), place * 0 + 1
    low, steps = place.op("Floor"), np.array([-1, 0, 1, 2] if "cubic" in mode else [0, 1], "f")
    distance = (place - low - steps) * np.where(steps > 0, np.float32(-1), np.float32(1))
    if "cubic" not in mode:
        return low + steps, 1 - distance
    near, far = [_CUBIC + 2, -_CUBIC - 3, 0, 1], [_CUBIC, -5 * _CUBIC, 8 * _CUBIC, -4 * _CUBIC]
    a, b, c, d = np.array([far, near, near, far], "f").T
    return low + steps, ((distance * a + b) * distance + c) * distance + d


def _sampled(
    x: Tensor,
    places: Sequence[Tensor],
    mode: str = "linear",
    padding: str = "zeros",
    corners: int = 0,
) -> Tensor:
    """[batch, channels, points], at `places`: for each spatial axis, [batch, points, 1] pixels."""
    rows, shares = x.recorder.constant(np.zeros((1, 1, 1), np.int64)), None
    for axis, place in enumerate(places, 2):
        (pixels, weights), size = _taps(place, mode), x.op("Shape", start=axis, end=axis + 1)
        pixels = pixels.op("Clip", -1e9, 1e9).cast(np.int64)
        if padding == "reflection":
            period = (2 * (size - corners)).op("Max", 1)
            pixels = (pixels % period).op("Min", period - (1 - corners) - pixels % period)
        inside = pixels.op("Max", 0).op("Min", size - 1)
        weights *= inside.equals(pixels).cast(np.float32) if padding == "zeros" else 1
        rows = _joined((rows * size).op("Unsqueeze", [3]) + inside.op("Unsqueeze", [2]))
        weights = weights.op("Unsqueeze", [2])
        shares = _joined(weights if shares is None else shares.op("Unsqueeze", [3]) * weights)
    assert shares is not None
    planes = x.op("Shape", end=2)
    picks = rows.op("Reshape", [0, 1, -1]).op("Expand", planes.op("Concat", [1], axis=0))
    values = x.op("Reshape", [0, 0, -1]).op("GatherElements", picks, axis=2)
    values = values.op("Reshape", planes.op("Concat", rows.op("Shape", start=1), axis=0))
    return (values * shares.op("Unsqueeze", [1])).sum(3)


def _joined(x: Tensor) -> Tensor:
    return x.op("Reshape", [0, 0, -1])


@derivative("GridSample")
def grid_sample(node: Node, g: Tensor) -> list[Tensor | None]:
    options, rank = node.attributes, len(node.dims()) - 2
    mode, corners = options.get("mode", "linear"), options.get("align_corners", 0)

    def define(x: Tensor, grid: Tensor) -> list[Tensor]:
        points = grid.op("Reshape", [0, -1, rank]).op("Gather", [*range(rank)][::-1], axis=2)
        sizes = x.op("Shape", start=2).cast(np.float32)
        places = split((points * (sizes - corners) + (sizes - 1)) / 2, rank)
        return [_sampled(x, places, mode, options.get("padding_mode", "zeros"), corners)]

    return node.through(define, [_joined(g)])


@derivative("AffineGrid")
def affine_grid(node: Node, g: Tensor) -> Tensor:
    """The identity's grid holds the coordinates that the matrix multiplies."""
    if not isinstance(count := node.dims(1)[0], int):
        raise Unsupported("its number of axes is not known before the model runs")
    rank = count - 2
    one = node.op("Concat", [1], node.input(1).op("Slice", [1], [2 + rank]), axis=0)
    identity = np.eye(rank, rank + 1, dtype=np.float32)[None]
    points = node.op("AffineGrid", identity, one, **node.attributes).op("Reshape", [-1, rank])
    points = points.op("Pad", [0, 0, 0, 1], 1.0)
    return g.op("Reshape", [0, -1, rank]).op("Transpose", perm=[0, 2, 1]).op("MatMul", points)


@derivative("DeformConv")
def deformable_convolution(node: Node, g: Tensor) -> list[Tensor | None]:
    options, (filters, depth, *kernel) = node.attributes, node.dims(1)
    if not all(isinstance(size, int) for size in (filters, depth, *kernel)):
        raise Unsupported("its kernel has no fixed size")
    window, groups = Window(options, [*map(int, kernel)]), options.get("group", 1)
    rank, taps, sets = window.rank, math.prod(window.kernel), options.get("offset_group", 1)
    batch, sizes = g.op("Shape", end=1), g.op("Shape", start=2)

    def shaped(x: Tensor, *rest: Tensor | list[int]) -> Tensor:
        return x.op("Reshape", (batch * sets).op("Concat", *rest, axis=0))

    def define(x: Tensor, w: Tensor, offsets: Tensor, *others: Tensor | None) -> list[Tensor]:
        (bias, mask, *_), places = (*others, None, None), []
        offsets = shaped(offsets, [taps, rank], sizes)
        for axis, steps in enumerate(np.indices(window.kernel.tolist()).reshape(rank, taps)):
            first = steps * window.dilations[axis] - window.pads[axis]
            starts = count_up_to(sizes.op("Gather", [axis])) * window.strides[axis]
            starts = starts.op("Reshape", [-1] + [1] * (rank - 1 - axis))
            place = (starts + first.reshape(-1, *[1] * rank)).cast(np.float32)
            places.append(shaped(place + offsets.op("Gather", np.int64(axis), axis=2), [-1, 1]))
        values = _sampled(shaped(x, [-1], x.op("Shape", start=2)), places)
        values = values if mask is None else values * shaped(mask, [1, -1])
        values = values.op("Reshape", batch.op("Concat", [groups, int(depth) * taps, -1], axis=0))
        y = w.op("Reshape", [groups, -1, int(depth) * taps]).op("MatMul", values)
        y = y.op("Reshape", [0, int(filters), -1])
        return [y if bias is None else y + bias.op("Unsqueeze", [1])]

    return node.through(define, [_joined(g)])
