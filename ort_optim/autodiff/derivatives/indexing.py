"""Operators that read or write at indices. Only Gather on the rows of a weight is sparse."""

from __future__ import annotations

import numpy as np

from ort_optim.autodiff.derivatives.layout import pad_to_input
from ort_optim.autodiff.derivatives.registry import BAG, derivative
from ort_optim.autodiff.rows import Pooled, Rows
from ort_optim.autodiff.tape import Node, Unsupported
from ort_optim.recorder import Tensor, count_up_to


def _from_zero(indices: Tensor, size: Tensor) -> Tensor:
    """Count negative indices from the front. One that is out of range stays out of range."""
    return indices + (indices < 0).cast(np.int64) * size


def _rows(node: Node, ids: Tensor) -> tuple[Tensor, int | None]:
    """The rows of a lookup's gradient, and the one among them that is to be left out."""
    padding = node.tape.padding.get(node.proto.output[0])
    checked = None if node.axis(0) else node.tape.rows.get((node.proto.input[0], ids.name))
    indices = ids.cast(np.int64) if checked is None else checked
    if node.tape.shapes.rank(ids.name) != 1:
        indices = indices.op("Reshape", [-1])
    if node.proto.input[0] in node.tape.outside:
        return indices if padding is None else indices.equals(padding).where(-1, indices), -1
    if checked is not None:
        return indices, padding
    return _from_zero(indices, node.tape.vector([node.dims()[node.axis(0)]])), padding


@derivative("Gather")
def gather(node: Node, g: Tensor) -> Tensor | Rows:
    dims, axis = node.dims(), node.axis(0)
    indices, padding = _rows(node, node.input(1))
    if node.tape.shapes.rank(node.proto.input[1]) == 1:
        values = g
    elif any(isinstance(size, str) for size in dims[:axis] + dims[axis + 1 :]):
        before, after = node.tape.vector(dims[:axis]), node.tape.vector(dims[axis + 1 :])
        values = g.op(
            "Reshape", before.op("Concat", indices.op("Shape"), after, axis=0), allowzero=1
        )
    else:
        values = node.tape.reshape(g, [*dims[:axis], -1, *dims[axis + 1 :]])
    if padding not in (None, -1):
        real = (~indices.equals(padding)).op("Reshape", [-1] + [1] * (len(dims) - 1))
        values = node.masked(values, real)
    if node.reads_table and axis == 0:
        return Rows(indices, values, padding)
    if node.tape.shapes.dims(node.proto.input[1]) in ((), (1,)):
        return pad_to_input(node, values, indices * np.eye(len(dims), dtype=np.int64)[axis])
    return node.tape.scatter_add(node.zeros(), indices, values, axis, len(dims))


@derivative(BAG)
def bags(node: Node, g: Tensor) -> list[Tensor | Rows | None]:
    """Its inputs are the fields of a `Bag`. Any weights are zero for padding."""
    weights, (indices, offsets, rows, bag) = node.optional(1), map(node.input, range(2, 6))
    (indices, padding), each = _rows(node, indices), g.op("Gather", bag)
    values = each if weights is None else each * weights.op("Unsqueeze", [1])
    table = Rows(indices, values, padding, Pooled(offsets, g, weights))
    return [table, (each * rows).op("ReduceSum", [1], keepdims=0)]


@derivative("GatherElements")
def gather_elements(node: Node, g: Tensor) -> Tensor:
    axis = node.attributes.get("axis", 0)
    return node.zeros().op("ScatterElements", node.input(1), g, axis=axis, reduction="add")


@derivative("TopK")
def top_k(node: Node, g: Tensor) -> Tensor:
    indices = node.tape.tensor(node.proto.output[1])
    return node.zeros().op("ScatterElements", indices, g, axis=node.attributes.get("axis", -1))


@derivative("GatherND")
def gather_nd(node: Node, g: Tensor) -> Tensor | Rows:
    """Merge the indexed axes into one, which makes this a Gather of rows."""
    tape, dims, index_dims = node.tape, node.dims(), node.dims(1)
    batch, depth = node.attributes.get("batch_dims", 0), index_dims[-1]
    if not isinstance(depth, int):
        raise Unsupported("the last axis of its indices has no fixed size")

    def size(axis: int) -> Tensor:
        return tape.vector([dims[axis]]).op("Squeeze")

    rows = node.recorder.constant(0, np.int64)
    for axis in range(batch):
        trailing = [1] * (len(index_dims) - 2 - axis)
        rows = rows * size(axis) + node.op("Range", 0, size(axis), 1).op("Reshape", [-1, *trailing])
    for position, axis in enumerate(range(batch, batch + depth)):
        coordinate = node.input(1).op("Gather", np.int64(position), axis=-1)
        rows = rows * size(axis) + _from_zero(coordinate, size(axis))

    rows, row_dims = rows.op("Reshape", [-1]), dims[batch + depth :]
    values, zeros = (x.op("Reshape", tape.vector([-1, *row_dims])) for x in (g, node.zeros()))
    if node.reads_table and (batch, depth) == (0, 1):
        return Rows(rows, values)
    return node.reshape_to(tape.scatter_add(zeros, rows, values, 0, 1 + len(row_dims)))


@derivative("ScatterND", "ScatterElements")
def scatter(node: Node, g: Tensor) -> list[Tensor | None]:
    """Values that tie for a maximum or a minimum share its gradient, as in PyTorch."""
    options, op_type = dict(node.attributes), node.proto.op_type
    reduction, (data, indices, updates) = options.pop("reduction", "none"), node.inputs

    def picked(x: Tensor) -> Tensor:
        return x.op(op_type.replace("Scatter", "Gather"), indices, **options)

    def scattered(x: Tensor, values: Tensor, how: str) -> Tensor:
        return x.op(op_type, indices, values, reduction=how, **options)

    if reduction == "add":
        return [g, None, picked(g)]
    if reduction == "none":
        return [scattered(g, node.tape.zeros(node.proto.input[2]), "none"), None, picked(g)]
    if reduction == "mul":
        is_zero = updates.equals(0).cast(np.float32)
        factors, zeros = updates + is_zero, picked(scattered(node.zeros(), is_zero, "add"))
        others = picked(scattered(g * data, factors, "mul")) / factors
        return [scattered(g, updates, "mul"), None, zeros.equals(is_zero).where(others, 0)]
    kept, won = (x.cast(np.float32) for x in (data.equals(node.y), updates.equals(picked(node.y))))
    share = g / scattered(kept, won, "add")
    return [share * kept, None, picked(share) * won]


@derivative("TensorScatter")
def tensor_scatter(node: Node, g: Tensor) -> list[Tensor]:
    rank, axis, shape = len(node.dims()), node.axis(-2), node.shape(1)
    places = count_up_to(shape.op("Gather", [axis])).op("Reshape", [-1] + [1] * (rank - 1 - axis))
    if node.has(2):
        places += node.input(2).op("Reshape", [-1] + [1] * (rank - 1))
    if node.attributes.get("mode") == "circular":
        places %= node.shape().op("Gather", [axis])
    places, zeros = places.op("Expand", shape), node.tape.zeros(node.proto.input[1])
    kept = g.op("ScatterElements", places, zeros, axis=axis)
    return [kept, g.op("GatherElements", places, axis=axis)]


@derivative("OneHot")
def one_hot(node: Node, g: Tensor) -> list[Tensor | None]:
    off, on = (
        (g * node.x.op("OneHot", node.input(1), unit, dtype=np.float32, **node.attributes)).op(
            "ReduceSum", keepdims=0
        )
        for unit in np.eye(2, dtype=np.float32)
    )
    return [None, None, off.op("Reshape", [1]).op("Concat", on.op("Reshape", [1]), axis=0)]
