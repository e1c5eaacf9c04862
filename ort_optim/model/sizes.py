"""Take each size that a graph computes from where it first appears, and only once.

Exporters measure a value again for each reshape, in several nodes. That is most of some graphs,
and it would keep the parts of a whole layer alive.
"""

from __future__ import annotations

import copy
from collections.abc import Container, Hashable, Mapping, Sequence
from functools import cache, reduce

import numpy as np
import onnx

from ort_optim.ir import edges, nodes
from ort_optim.model.body import Body
from ort_optim.model.lowering import opset_of
from ort_optim.model.shapes import Shapes, Size
from ort_optim.recorder import Recorder, Tensor

_REPEATED = ("Constant", "Range", "Cast", "Add", "Sub", "Gather", "Reshape", "Unsqueeze", "Concat")


def measured_once(
    body: Body, kept: Sequence[onnx.NodeProto], results: Sequence[str], inputs: Container[str]
) -> list[onnx.NodeProto]:
    """The nodes `kept`, reading sizes from `inputs` and from what the `results` need anyway."""
    shapes, recorder, needed = body.shapes, body.recorder, edges.contents_behind(kept, results)

    def is_at_hand(size: Size | None) -> bool:
        parts = size.split("|") if isinstance(size, str) else []
        origins = [shapes.origins[part][0] for part in parts]
        return size is not None and all(name in inputs or name in needed for name in origins)

    @cache
    def vector(*sizes: Size) -> Tensor:
        if all(isinstance(size, int) for size in sizes):
            return recorder.constant(sizes, np.int64)
        if len(sizes) > 1:
            return recorder.op("Concat", *map(vector, sizes), axis=0)
        first, _, rest = str(sizes[0]).partition("|")
        if rest:
            return vector(first).equals(1).where(vector(rest), vector(first))
        name, axis = shapes.origins[first]
        if concat := body.writer(name, "Concat", past=()):  # As of a cache and the new keys.
            parts = [(shapes.dims(own) or [None] * (axis + 1))[axis] for own in concat.proto.input]
            is_along = concat.attributes["axis"] % len(shapes.dims(name) or [0]) == axis
            if is_along and all(map(is_at_hand, parts)):
                return reduce(Tensor.__add__, map(vector, parts))
        return body.tensor(name).op("Shape", start=axis, end=axis + 1)

    @cache
    def scalar(size: Size) -> Tensor:
        return vector(size).op("Squeeze")

    def measured(name: str, reader: onnx.NodeProto) -> str:
        sizes = shapes.sizes(name) if shapes.dtype(name) == np.int64 else None
        if not sizes or shapes.rank(name) not in (0, 1) or not all(map(is_at_hand, sizes)):
            return name
        is_fixed = all(isinstance(size, int) for size in sizes)
        # A loss that divides by a fixed size of batch must still be seen to depend on the batch.
        if is_fixed and (reader.op_type == "Cast" or not shapes.rank(name)):
            return name
        return (vector(*sizes) if shapes.rank(name) else scalar(*sizes)).name

    learned = edges.computed_from(kept, body.parameters)
    firsts: dict[Hashable, str] = {}
    originals: dict[str, str] = {}

    def once(node: onnx.NodeProto) -> onnx.NodeProto:
        """Each layer may work out the same positions, and ORT does not merge a `Range`."""
        name, given = node.output[0], [originals.get(own, own) for own in node.input]
        if node.op_type == "Identity":
            originals[name] = given[0]
        elif node.op_type in _REPEATED and name not in learned and not node.domain:
            key = node.op_type, *given, *(own.SerializeToString() for own in node.attribute)
            originals[name] = firsts.setdefault(key, name)
            if originals[name] != name and node.op_type != "Constant":
                return onnx.helper.make_node("Identity", [originals[name]], [name])
        return node

    def rewrite() -> None:
        for node in kept:
            is_arithmetic = None not in (shapes.sizes(node.output[0]) or [None])
            if (
                names := [n if is_arithmetic else measured(n, node) for n in node.input]
            ) != node.input:
                node = nodes.copy(node)
                node.input[: len(names)] = names
            recorder.nodes.append(once(node))

    rewritten = recorder.aside(rewrite)[0]
    return edges.prune(rewritten, results)


def on_their_own(
    model: onnx.ModelProto,
    outputs: Sequence[str],
    data: Sequence[onnx.ValueInfoProto],
    found_from: Mapping[str, Sequence[str]],
) -> onnx.ModelProto | None:
    """A copy in which `outputs` need fewer of the `data` inputs, if there is one.

    Of the other tower's input, a tower may read just the size of the batch. One of its own inputs
    then has an axis of the same name. `found_from` is as in `Training`.
    """
    graph, kept = model.graph, edges.prune(model.graph.node, outputs)
    needed = edges.contents_behind(kept, outputs)
    needed.update(name for rows in needed & found_from.keys() for name in found_from[rows])
    spare = _inputs_read(kept, data) - needed
    if not spare:
        return None
    body = Body(
        Recorder(nodes.every_name(graph)),
        Shapes(graph.input, graph.value_info, opset_of(model.opset_import)),
    )
    for node in graph.node:
        body.learn(node)
    labels = {
        (value.name, axis): dim.dim_param or (value.name, axis)
        for value in data
        for axis, dim in enumerate(value.type.tensor_type.shape.dim)
    }
    own = {label: place for place, label in labels.items() if place[0] in needed}

    def measured(size: Size | None) -> Tensor | None:
        if not isinstance(size, str):
            return None if size is None else body.recorder.constant([size], np.int64)
        found = {own.get(labels.get(body.shapes.origins[part], "")) for part in size.split("|")}
        if len(found) > 1 or (place := found.pop()) is None:
            return None
        return body.tensor(place[0]).op("Shape", start=place[1], end=place[1] + 1)

    tainted = set(spare)
    for node in graph.node:
        name, rank = node.output[0], body.shapes.rank(node.output[0])
        if not tainted.isdisjoint(edges.reads(node)):
            sizes = body.shapes.sizes(name) if body.shapes.dtype(name) == np.int64 else None
            parts = list(map(measured, sizes or [None]))
            if rank in (0, 1) and len(node.output) == 1 and None not in parts:
                value = body.recorder.op("Concat", *parts, axis=0)
                value = value if rank else value.op("Squeeze")
                body.recorder.node("Identity", [value], [body.tensor(name)])
                continue
            tainted.update(node.output)
        body.recorder.nodes.append(node)
    if spare <= _inputs_read(edges.prune(body.recorder.nodes, outputs), data):
        return None
    result = copy.deepcopy(model)
    nodes.replace_all(result.graph, body.recorder.nodes)
    nodes.name_all(result.graph.node)
    return result


def _inputs_read(body: Sequence[onnx.NodeProto], data: Sequence[onnx.ValueInfoProto]) -> set[str]:
    return {value.name for value in data} & {name for node in body for name in edges.reads(node)}
