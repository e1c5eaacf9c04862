"""Recover `nn.EmbeddingBag` from the loops that PyTorch's two exporters write for it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx

from ort_optim.graph.coalesce import bag_of_each_index, filled
from ort_optim.ir import edges
from ort_optim.model.body import Bag, Body, Check, Pooling, View
from ort_optim.model.lookups import peeled
from ort_optim.recorder import Tensor, count_up_to

UP_TO_THE_LAST_BAG = "ids up to the last offset"  # In the name of the node that cuts them.
_MODES = {"ReduceMax": "max", "ReduceMean": "mean", "ReduceSum": "sum"}
_LAYOUT = ("Identity", "Cast", "Unsqueeze", "Squeeze", "Reshape", "Expand")


@dataclass(frozen=True)
class _Found:
    table: str
    indices: str
    offsets: str  # With an entry more than there are bags.
    weights: str | None
    mode: str
    padding: int | None = None


def recover_bags(body: Body, weights: Mapping[str, np.ndarray]) -> bool:
    """Replace each such loop with operators on the whole batch. Returns whether there was one."""

    def rule(node: View) -> Tensor | None:
        for graph in edges.subgraphs((node.source(0, "Loop") or node).proto):
            _learn(body, graph)
        bag = _older(node) if node.proto.op_type == "Loop" else _newer(node, weights)
        if bag is None:
            return None
        body.pooled[node.y.name] = Pooling((bag.indices, *filter(None, [bag.weights])), bag.offsets)
        return _pooled(body, bag, weights)

    return body.rewrite(["Loop", "ConcatFromSequence"], rule)


def _learn(body: Body, graph: onnx.GraphProto) -> None:
    """Two loops may use the same names."""
    body.shapes.declare(graph.input)
    for node in graph.node:
        for inner in edges.subgraphs(node):
            _learn(body, inner)
        body.learn(node)


def _inside(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    for graph in edges.subgraphs(node):
        for inner in graph.node:
            yield inner
            yield from _inside(inner)


def _holds(node: View, index: int, value: list[int]) -> bool:
    known = node.constant(index) if node.has(index) else None
    return known is not None and known.ravel().tolist() == value


def _older(loop: View) -> _Found | None:
    """Each turn reduces `table[indices[offsets[i]:offsets[1:][i]]]`, perhaps with weights."""
    body, graph = loop.body, loop.attributes["body"]
    reduce = len(graph.output) == 2 == len(graph.input) and body.writer(
        graph.output[1].name, *_MODES
    )
    if not reduce or not _holds(reduce, 1, [0]) or reduce.attributes.get("keepdims", 1):
        return None

    def bag_of(piece: View | None) -> tuple[str, str] | None:
        """The vector that is sliced, and the offsets."""
        if piece is None or not _holds(piece, 3, [0]):
            return None
        start, end = (piece.source(i, "Gather", past=_LAYOUT) for i in (1, 2))
        if not (
            start and end and start.proto.input[1] == end.proto.input[1] == graph.input[0].name
        ):
            return None
        ends = end.source(0, "Slice")
        if not ends or ends.proto.input[0] != start.proto.input[0] or not _holds(ends, 1, [1]):
            return None
        return piece.proto.input[0], start.proto.input[0]

    product = reduce.source(0, "Mul")
    gather = (product or reduce).source(0, "Gather")
    if (
        not gather
        or gather.attributes.get("axis")
        or not (read := bag_of(gather.source(1, "Slice")))
    ):
        return None
    weighted = product and bag_of(product.source(1, "Slice", past=_LAYOUT))
    if product and (not weighted or weighted[1] != read[1]):
        return None
    weights = weighted[0] if weighted else None
    return _Found(gather.proto.input[0], *read, weights, _MODES[reduce.proto.op_type])


def _newer(joined: View, constants: Mapping[str, np.ndarray]) -> _Found | None:
    """The rows are gathered and weighted first, and each turn appends one bag to a sequence."""
    body, loop = joined.body, joined.source(0, "Loop")
    inside = list(_inside(loop.proto)) if loop else []
    # ONNX Script keeps the names of its variables.
    if not loop or not any("row_result" in node.output[0] for node in inside):
        return None
    outer = set(edges.reads(loop.proto))
    picks = [n.input[0] for n in inside if n.op_type in ("Slice", "Gather") and n.input[0] in outer]
    rows = [name for name in picks if body.tensor(name).dtype.kind not in "iu"]
    product = rows and body.writer(rows[0], "Mul", past=("Identity", "Cast"))
    gather = rows and body.writer(rows[0], "Gather", past=("Identity", "Cast", "Mul"))
    if not gather:
        return None
    op_types = {node.op_type for node in inside}
    mode = next(mode for op_type, mode in _MODES.items() if op_type in op_types)
    if mode == "sum" and "Div" in op_types:
        mode = "mean"
    weights = product.proto.input[1] if product and mode == "sum" else None
    if weights is not None:
        while (step := body.writer(weights, *_LAYOUT)) is not None:
            weights = step.proto.input[0]
        values = constants[weights] if weights in constants else body.values(weights)
        ones = values is not None and (values == 1).all() and weights not in body.parameters
        weights = None if ones or not product else product.proto.input[1]
    padding = None
    for negation in (View(body, node) for node in inside if node.op_type == "Not"):
        if (equal := negation.source(0, "Equal")) and (row := equal.constant(1)) is not None:
            padding = row.item()
    if "Loop" in op_types and padding is None:
        return None
    return _Found(gather.proto.input[0], gather.proto.input[1], picks[0], weights, mode, padding)


def _pooled(body: Body, found: _Found, tables: Collection[str]) -> Tensor:
    """An empty bag gives zeros, and padding counts for nothing, as in PyTorch."""
    table, then = (found.table, None) if found.mode == "max" else peeled(body, found.table, tables)
    stored = body.tensor(table)
    offsets = body.tensor(found.offsets).cast(np.int64).op("Reshape", [-1])
    last = offsets.op("Slice", [-1], [2**62])
    indices = body.tensor(found.indices).cast(np.int64).op("Reshape", [-1])
    indices = indices.op("Slice", [0], last, name=body.recorder.claim(UP_TO_THE_LAST_BAG))
    n, bags = indices.op("Shape"), offsets.op("Shape") - 1
    bag, bad = bag_of_each_index(offsets, n, bags)
    bag = bag.op("Min", bags - 1)
    gathered = stored.op("Gather", indices)
    message = f"the offsets of {table!r} must rise from 0, and not pass the number of ids"
    body.checks.append(Check(bad.name, gathered.name, ValueError, message))

    rows, width = gathered.cast(np.float32), stored.op("Shape", start=1)
    shape, targets = bags.op("Concat", width, axis=0), _across(bag, rows)
    kept = None if found.padding is None else (~indices.equals(found.padding)).cast(np.float32)
    if found.mode == "max":
        pooled, lookup = _largest(rows, kept, bag, targets, shape), gathered
    else:
        factors = kept
        if found.weights is not None:
            given = body.tensor(found.weights).op("Reshape", [-1]).op("Slice", [0], n)
            factors = given.cast(np.float32) if kept is None else given.cast(np.float32) * kept
        terms = rows if factors is None else rows * factors.op("Unsqueeze", [1])
        pooled = lookup = filled(shape, 0.0).op("ScatterElements", targets, terms, reduction="add")
        weights = None if factors is None else factors.name
        body.bags[pooled.name] = Bag(
            table, indices.name, offsets.name, weights, rows.name, bag.name
        )
    if found.padding is not None:
        body.padding[lookup.name] = found.padding
    if found.mode == "mean":
        ones = filled(n, 1.0) if kept is None else kept
        lengths = filled(bags, 0.0).op("ScatterElements", bag, ones, reduction="add")
        pooled = pooled / lengths.op("Max", 1.0).op("Unsqueeze", [1])
    return then(pooled.cast(stored.dtype)) if then else pooled.cast(stored.dtype)


def _across(vector: Tensor, rows: Tensor) -> Tensor:
    return vector.op("Unsqueeze", [1]).op("Expand", rows.op("Shape"))


def _largest(
    rows: Tensor, kept: Tensor | None, bag: Tensor, targets: Tensor, shape: Tensor
) -> Tensor:
    """Each column's first largest value, picked by position so that it alone gets a gradient."""
    n, lowest = rows.op("Shape", end=1), float(np.finfo(np.float32).min)
    real = None if kept is None else (kept > 0).op("Unsqueeze", [1])
    offered = rows if real is None else real.where(rows, lowest)
    best = filled(shape, lowest).op("ScatterElements", targets, offered, reduction="max")
    wins = ~(rows < best.op("Gather", bag))  # A NaN wins, so that it is seen.
    # Positions are floats, since CUDA reduces nothing else. Position `n` is a row of zeros.
    none = n.cast(np.float32)
    places = count_up_to(n).cast(np.float32).op("Unsqueeze", [1])
    places = (wins if real is None else wins & real).where(places, none)
    first = none.op("Expand", shape).op("ScatterElements", targets, places, reduction="min")
    return rows.op("Pad", [0, 0, 1, 0]).op("GatherElements", first.cast(np.int64))
