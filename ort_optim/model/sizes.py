"""Take each size that a graph computes from where it first appears, and only once.

Exporters measure a value again for each reshape, in several nodes. That is most of some graphs,
and it would keep the parts of a whole layer alive.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Sequence
from functools import cache, reduce

import numpy as np
import onnx

from ort_optim.ir import edges, nodes
from ort_optim.model.body import Body
from ort_optim.model.shapes import Size
from ort_optim.recorder import Tensor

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
