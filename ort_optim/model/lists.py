"""How a model takes a list for each sample: end to end with offsets, or padded to one length."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ort_optim.ir import edges
from ort_optim.model.body import View
from ort_optim.model.recovery import Forward
from ort_optim.model.sites import Sites


class BagInputs(NamedTuple):
    """The inputs that hold the `entries` of some bags, and the `form` of the one that parts them.

    That has the bags' `"starts"`, their `"bounds"` with the last one's end too, or `"lengths"`.
    """

    entries: frozenset[str]
    form: str


def bag_inputs(forward: Forward) -> dict[str, BagInputs]:
    """By the input that has their offsets."""
    body, data = forward.training.graph.node, {value.name for value in forward.inputs}
    found: dict[str, BagInputs] = {}
    for entries, offsets in forward.training.pooled.values():
        behind = edges.contents_behind(body, [offsets])
        held = edges.contents_behind(body, entries) & data
        if len(sources := behind & data) != 1 or not held - sources:
            continue
        [name], operators = sources, {node.op_type for node in body if node.output[0] in behind}
        form = "bounds" if operators.isdisjoint(("Concat", "Pad")) else "starts"
        held |= found[name].entries if name in found else set()
        found[name] = BagInputs(
            frozenset(held - sources), "lengths" if "CumSum" in operators else form
        )
    return found


def reads_the_last(sites: Sites) -> bool:
    """Whether it takes a sequence's last position, or a recurrent layer's last state.

    Padding must then come first.
    """
    graph = sites.forward.model.graph
    read = edges.contents_behind(graph.node, [value.name for value in graph.output])
    from_batch = edges.computed_from(graph.node, sites.data)
    for node in (
        View(sites.body, own) for own in graph.node if from_batch.intersection(own.output)
    ):
        op_type, rank = node.proto.op_type, len(node.known_dims() or ()) if node.has(0) else 0
        if op_type in ("RNN", "GRU", "LSTM"):
            if not node.has(4) and read.intersection(node.proto.output[1:]):
                return True
        elif op_type in ("Gather", "Slice") and rank > 2:
            axes = node.attributes.get("axis", 0) if op_type == "Gather" else 0
            axes = node.constant(3) if node.has(3) else axes
            places = node.constant(1)
            is_known = places is not None and axes is not None
            if is_known and np.any((places == -1) & (np.asarray(axes) % rank < rank - 1)):
                return True
    return False
