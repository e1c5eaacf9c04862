"""Find out whether a write in place could overtake a read.

ORT does not know that an output is bound onto an input. Only an edge orders two nodes, so every
reader of the old value must be an ancestor of the node that writes, after ORT's rewrites too.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx
from onnx import numpy_helper

from ort_optim.ir import edges

_MEASURES = frozenset({"Shape", "Size"})  # They read no data, and ORT may fold them away.
_RESHAPES = frozenset(
    {"Reshape", "Squeeze", "Unsqueeze", "Expand", "Slice", "Tile", "Pad", "CastLike", "Dropout"}
)
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}


def needs(body: Sequence[onnx.NodeProto], result: str) -> set[str]:
    """The values whose data `result` is computed from, itself too."""
    needed = {result}
    for node in reversed(body):
        if node.op_type not in _MEASURES and not needed.isdisjoint(node.output):
            needed.update(node.output, edges.reads(node))
    return needed


def reads_precede_writes(body: Sequence[onnx.NodeProto], writes: Mapping[str, str]) -> bool:
    """`writes` maps each input to the output that is written onto it."""
    body = edges.prune(body, writes.values())
    fixed: dict[str, object] = {}  # What ORT may compute beforehand, with its value if a number.
    for node in body:
        if node.op_type in _MEASURES or fixed.keys() >= set(edges.reads(node)):
            fixed |= dict.fromkeys(node.output, _number(node))
    for source, result in writes.items():
        before, views = needs(body, result), {source}
        for node in body:
            if node.op_type in _MEASURES or views.isdisjoint(edges.reads(node)):
                continue
            if source != result and before.isdisjoint(node.output):
                return False
            if _may_vanish(node, views, fixed):
                views.update(node.output)
    return True


def _may_vanish(node: onnx.NodeProto, views: set[str], fixed: Mapping[str, object]) -> bool:
    """Whether ORT might hand the node's readers the memory of its input, as it does for `x * 1`."""
    others = [name for name in edges.reads(node) if name not in views]
    if node.op_type in _RESHAPES:
        return True
    if node.op_type == "Where":
        return node.input[0] in fixed
    if node.op_type in _NEUTRAL:
        return any(fixed.get(name, "varies") in (None, _NEUTRAL[node.op_type]) for name in others)
    return all(name in fixed for name in others)


def _number(node: onnx.NodeProto) -> object:
    if node.op_type == "Constant" and node.attribute[0].name == "value":
        value = numpy_helper.to_array(node.attribute[0].t)
        return value.item() if value.size == 1 else None
    return None
