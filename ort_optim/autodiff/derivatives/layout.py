"""Operators that rearrange, repeat or cut a tensor by position alone."""

from __future__ import annotations

import math

import numpy as np

from ort_optim.autodiff.derivatives.registry import derivative
from ort_optim.autodiff.tape import Node
from ort_optim.model.shapes import fixed_sizes
from ort_optim.recorder import Tensor


@derivative("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(node: Node, g: Tensor) -> Tensor:
    return node.reshape_to(g)


@derivative("Transpose")
def transpose(node: Node, g: Tensor) -> Tensor:
    if "perm" not in node.attributes:
        return g.op("Transpose")
    return g.op("Transpose", perm=np.argsort(node.attributes["perm"]).tolist())


@derivative("Expand")
def expand(node: Node, g: Tensor) -> Tensor:
    return node.sum_to(g, 0)


@derivative("Tile")
def tile(node: Node, g: Tensor) -> Tensor:
    """Split each axis into (copy, position), and sum over the copies."""
    pairs = [vector.op("Unsqueeze", [1]) for vector in (node.input(1), node.shape())]
    split = g.op("Reshape", node.op("Concat", *pairs, axis=1).op("Reshape", [-1]), allowzero=1)
    return split.op("ReduceSum", list(range(0, 2 * len(node.dims()), 2)), keepdims=0)


@derivative("Concat")
def concat(node: Node, g: Tensor) -> list[Tensor]:
    axis = node.attributes["axis"]
    if all(node.tape.shapes.rank(name) for name in node.proto.input):
        sizes = node.tape.vector([node.dims(index)[axis] for index in range(len(node.inputs))])
    else:
        sizes = node.op(
            "Concat", *(x.op("Shape").op("Gather", [axis]) for x in node.inputs), axis=0
        )
    parts = [node.recorder.fresh("split", np.float32) for _ in node.proto.input]
    node.recorder.node("Split", [g, sizes], parts, axis=axis)
    shapes = [node.tape.shapes.dims(name) or () for name in node.proto.input]
    if all(dims and axis % len(dims) == 1 and None not in fixed_sizes(dims[1:]) for dims in shapes):
        ends = np.cumsum([0, *(math.prod(map(int, dims[1:])) for dims in shapes)]).tolist()
        node.tape.slices |= {x.name: (g, range(*ends[i : i + 2])) for i, x in enumerate(parts)}
    return parts


@derivative("Split", every_output=True)
def split(node: Node, *given: Tensor | None) -> Tensor:
    pairs = zip(given, node.proto.output, strict=True)
    parts = [node.tape.zeros(name) if g is None else g for g, name in pairs]
    return node.op("Concat", *parts, axis=node.attributes.get("axis", 0))


@derivative("Trilu")
def triangle(node: Node, g: Tensor) -> Tensor:
    return g.op("Trilu", *node.inputs[1:], **node.attributes)


@derivative("ReverseSequence")
def reverse_sequence(node: Node, g: Tensor) -> Tensor:
    return node.again(g)


@derivative("Compress")
def compress(node: Node, g: Tensor) -> Tensor:
    return _by_position(node, g)


@derivative("Slice")
def slice_(node: Node, g: Tensor) -> Tensor:
    axes = node.tape.shapes.sliced_axes(node.proto)
    steps = node.constant(4) if node.has(4) else np.ones(1)
    if axes is None or steps is None or (steps != 1).any():
        return _by_position(node, g)
    sizes = node.tape.vector([node.dims()[axis] for axis in axes])
    starts = node.input(1).cast(np.int64)
    starts = (starts < 0).where(starts + sizes, starts)
    starts = (starts < 0).where(0, (starts > sizes).where(sizes, starts))
    before = node.op("ScatterElements", np.zeros(len(node.dims()), np.int64), axes, starts)
    return pad_to_input(node, g, before)


def pad_to_input(node: Node, g: Tensor, before: Tensor) -> Tensor:
    """Surround `g` with zeros, `before` of them at the start of each axis."""
    after = node.shape() - before - g.op("Shape")
    return g.op("Pad", before.op("Concat", after, axis=0))


@derivative("Pad")
def pad(node: Node, g: Tensor) -> list[Tensor | None]:
    if node.attributes.get("mode", "constant") != "constant":
        return [_by_position(node, g)]
    dx = g.op("Pad", 0 - node.input(1), None, node.input(3) if node.has(3) else None)
    if not node.has(2):
        return [dx]
    return [dx, None, node.reshape_to(g.op("ReduceSum") - dx.op("ReduceSum"), 2)]


def _by_position(node: Node, g: Tensor) -> Tensor:
    """Apply the operator to the elements' positions, to learn where each output came from."""
    count = node.x.op("Size")
    positions = node.op("Range", 0, count, 1).op("Reshape", node.shape(), allowzero=1)
    options = [
        node.input(index) if node.has(index) and (node.proto.op_type, index) != ("Pad", 2) else None
        for index in range(1, len(node.proto.input))
    ]
    sources = positions.op(node.proto.op_type, *options, **node.attributes)
    zeros, sources, g = (tensor.op("Reshape", [-1]) for tensor in (node.zeros(), sources, g))
    return node.reshape_to(zeros.op("ScatterElements", sources, g, reduction="add"))
