"""Reads of a table's rows: keep them sparse, and check their ids."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container
from functools import partial

import numpy as np
import onnx

from ort_optim.graph.coalesce import any_true
from ort_optim.ir import edges, nodes
from ort_optim.model.body import NEGATIVE, Body, Check, View
from ort_optim.recorder import Tensor

_LOOKUPS = ("Gather", "GatherElements", "GatherND", "com.microsoft.GatherBlockQuantized")
_AXES = ("axis", "batch_dims", "gather_axis")
_SAME_ROWS = ("Cast", "Identity", "Max")


def peeled(
    body: Body, name: str, tables: Collection[str]
) -> tuple[str, Callable[[Tensor], Tensor]]:
    """The table that `name` is a cast or a multiple of, and what does the same to its rows."""
    if name in tables or not (node := body.writer(name, *_SAME_ROWS, "Mul", "Div")):
        return name, lambda rows: rows
    if (op_type := node.proto.op_type) == "Max" and not nodes.stops_gradient(node.proto):
        return name, lambda rows: rows
    # In a product, the table is the side with more axes, or else the first.
    ranks = [len(node.known_dims(i) or ()) for i in range(1 + (op_type == "Mul"))]
    side = ranks.index(max(ranks))
    table, inner = peeled(body, node.proto.input[side], tables)
    if table in tables and op_type in _SAME_ROWS:
        return table, lambda rows: node.again(inner(rows))
    if table in tables:
        dims, sizes, factor = node.known_dims(side), node.known_dims(1 - side), node.input(1 - side)
        if dims and sizes is not None and len(sizes) < len(dims):
            return table, lambda rows: inner(rows).op(op_type, factor)
        if dims and sizes and len(sizes) == len(dims) and sizes[0] == 1:
            return table, lambda rows: inner(rows).op(op_type, factor.op("Squeeze", [0]))
    return name, lambda rows: rows


def gather_first(body: Body, tables: Collection[str]) -> None:
    """Cast or scale the rows that a batch reads, and not the whole table."""

    def rule(node: View) -> Tensor | None:
        table, then = peeled(body, node.proto.input[0], tables)
        if table == node.proto.input[0] or not reads_rows(node):
            return None
        rows = body.tensor(table).op(node.proto.op_type, node.input(1), name=node.proto.name)
        if node.proto.output[0] in body.padding:
            body.padding[rows.name] = body.padding.pop(node.proto.output[0])
        return then(rows)

    body.rewrite(["Gather", "GatherND"], rule)


def reads_rows(node: View) -> bool:
    if node.proto.op_type == "GatherElements":
        return False
    if node.proto.op_type == "GatherND":
        return not node.attributes.get("batch_dims") and (node.known_dims(1) or ())[-1:] == (1,)
    return node.attributes.get("axis", 0) in (0, -len(node.known_dims() or ()))


def check_ids(
    body: Body, tables: Collection[str], data: Collection[str], may_wrap: Container[str]
) -> None:
    """Refuse a negative id in each lookup by the batch's values, but for the nodes `may_wrap`."""

    def check(node: View) -> tuple[Tensor, str] | None:
        table = node.proto.input[0]
        is_table = table in tables or node.proto.domain
        if not is_table or not reads_rows(node) or node.proto.name in may_wrap:
            return None
        return node.input(1) < 0, f"an id for {table!r} {NEGATIVE}"

    _check_lookups(body, data, check)


def check_bounds(body: Body, data: Collection[str]) -> None:
    """Refuse an index that is out of range, as ORT does on a CPU. A GPU would read zeros."""

    def check(node: View) -> tuple[Tensor, str]:
        message = f"an id is out of range for {node.proto.input[0]!r}"
        return out_of_range(node, node.input(1).cast(np.int64)), message

    _check_lookups(body, data, check)


def out_of_range(node: View, indices: Tensor) -> Tensor:
    """Which of those indices a lookup cannot take."""
    dims = node.known_dims()
    first = next((node.attributes[name] for name in _AXES if name in node.attributes), 0)
    count = (node.known_dims(1) or ("",))[-1] if node.proto.op_type == "GatherND" else 1
    sizes = dims[first:][:count] if dims and isinstance(count, int) else [""]
    if all(isinstance(size, int) for size in sizes):  # So that a table stays a table.
        size = node.recorder.constant(np.squeeze(sizes), np.int64)
    elif count == 1:
        size = node.x.op("Shape").op("Gather", np.int64(first))
    else:
        size = node.x.op("Shape", start=first).op("Slice", [0], indices.op("Shape", start=-1))
    return (indices < -size) | ~(indices < size)


def _check_lookups(
    body: Body, data: Collection[str], check: Callable[[View], tuple[Tensor, str] | None]
) -> None:
    """`check` gives the indices of a lookup that are at fault, and the message."""

    def record(node: onnx.NodeProto) -> None:
        if found := check(View(body, node)):
            flag = any_true(found[0].op("Reshape", [-1]))
            body.checks.append(Check(flag.name, node.output[0], IndexError, found[1]))

    from_batch, checked = edges.computed_from(body.recorder.nodes, data), []
    for node in body.recorder.nodes:
        checked.append(node)
        if nodes.operator(node) in _LOOKUPS and node.input[1] in from_batch:
            checked += body.recorder.aside(partial(record, node))[0]
    body.recorder.nodes = checked
