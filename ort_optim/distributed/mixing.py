"""Decide from the graph whether the parts of a batch train as the whole does.

The graph's shapes are worked out for two sizes of batch. An axis whose size differs holds samples.
The parts are exact if each value keeps one such axis, no operator works along it, and it goes only
in sums and means that the loss is linear in.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

import numpy as np
import onnx
from onnx import helper

from ort_optim.autodiff import losses
from ort_optim.autodiff.criteria import FUNCTION, OWN
from ort_optim.autodiff.tape import Tape
from ort_optim.ir import edges, nodes
from ort_optim.model import layers
from ort_optim.model.body import View
from ort_optim.model.lowering import opset_of
from ort_optim.model.sites import Site
from ort_optim.program.objective import Objective
from ort_optim.recorder import Recorder

# The operators that work along an axis without changing its size, each with its default axis.
_ALONG = {
    **dict.fromkeys(["Softmax", "LogSoftmax", "Hardmax", "TopK", "LpNormalization"], -1),
    **dict.fromkeys(["Concat", "Split", "Gather", "GatherElements", "ScatterElements"], 0),
}
_ON_IMAGES = ("Conv", "Pool", "Resize", "InstanceNorm", "LRN", "GridSample")
_SUMS = ("ReduceMean", "ReduceSum", "ReduceSumSquare", "ReduceL1")
_MOVES = ("Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Expand")
_LINEAR = (*_MOVES, *_SUMS[:2], "Add", "Sum", "Sub", "Neg")


def why_not_in_parts(
    objective: Objective,
    shapes: Mapping[str, tuple[int, ...]],
    cut: Collection[str],
    admitted: Mapping[Site, bool] | None = None,
) -> str | None:
    """What keeps a batch of these `shapes` whole, if the inputs `cut` have a row a sample.

    The ids at the sites in `admitted` get rows in their order, and True says that they are counted.
    """
    if objective.forward.training.layers()["BatchNorm"]:
        return "BatchNorm takes its statistics from the whole batch"
    if any(criterion.kind == "in_batch_softmax" for criterion in objective.criteria):
        return "in_batch_softmax compares each sample with the others"
    larger = {n: (shape[0] + 1, *shape[1:]) if n in cut else shape for n, shape in shapes.items()}
    try:
        flow = _Flow(objective, shapes, larger, cut)
        return flow.fault() or flow.disorder(admitted or {})
    except ValueError as error:
        return f"the model does not take another size of batch ({error})"


class _Flow:
    """`_each` holds the values with a part for each sample, and `_sums` those over all of them."""

    def __init__(
        self,
        objective: Objective,
        shapes: Mapping[str, tuple[int, ...]],
        larger: Mapping[str, tuple[int, ...]],
        cut: Collection[str],
    ) -> None:
        self._objective, self._training = objective, objective.forward.training
        self._each, self._sums, self._ends = set(cut), set[str](), list[str]()
        self._other, self._tape = self._taped(larger), self._taped(shapes)
        body = self._tape.forward
        self._learned = edges.computed_from(body, objective.forward.trainable)
        ranges = [n.output[0] for n in body if n.op_type == "Range" and self._axes(n.output[0])]
        drawn = edges.computed_from(body, [self._training.key])
        self._positions = edges.computed_from(body, ranges) - drawn

    def _taped(self, shapes: Mapping[str, tuple[int, ...]]) -> Tape:
        objective, graph = self._objective, onnx.GraphProto()
        graph.CopyFrom(self._training.graph)
        nodes.replace_all(graph, layers.expanded(graph.node, Recorder(nodes.every_name(graph))))
        for value in (value for value in graph.input if value.name in shapes):
            kind = value.type.tensor_type.elem_type
            value.CopyFrom(helper.make_tensor_value_info(value.name, kind, shapes[value.name]))
        self._ends = [name for criterion in objective.criteria for name in criterion.outputs]
        tape = Tape(graph, self._ends, opset_of(objective.forward.model.opset_import))
        for criterion in (own for own in objective.criteria if own.kind == FUNCTION):
            loss, labels = losses.record(tape, criterion)
            self._ends.append(loss.name)
            self._each.update(value.name for value in labels.inputs)
        return tape

    def _axes(self, name: str) -> list[int] | None:
        """The axes that hold samples, or None if that is not known."""
        ours, theirs = self._tape.shapes.dims(name), self._other.shapes.dims(name)
        if ours is None or theirs is None or len(ours) != len(theirs):
            return None
        if any(isinstance(size, str) for size in (*ours, *theirs)):
            return None
        return [axis for axis, size in enumerate(ours) if size != theirs[axis]]

    def fault(self) -> str | None:
        bags = {result: own.entries for result, own in self._training.pooled.items()}
        ends = [*self._ends, *(name for entries in bags.values() for name in entries)]
        needed = {id(node) for node in edges.prune(self._tape.forward, ends, given=bags)}
        for node in self._tape.forward:
            if node.output[0] in bags and not self._each.isdisjoint(bags[node.output[0]]):
                self._each.add(node.output[0])
            elif id(node) in needed and not self._follow(View(self._tape, node)):
                return f"{nodes.describe(node)} may mix samples"
        for criterion in (own for own in self._objective.criteria if own.kind != OWN):
            for name in (name for name in criterion.outputs if self._axes(name) != [0]):
                return f"{name!r} may have no row for each sample"
        return None

    def disorder(self, admitted: Mapping[Site, bool]) -> str | None:
        """Why the parts' ids, one after another, would not be those of the batch."""
        for site, counted in admitted.items():
            sources = site.inputs if site.moved else [site.indices]
            is_shared = any(self._axes(name) == [] for name in sources)
            if counted and is_shared:
                return f"each part would count the same ids of {site.table!r}"
            behind = () if site.moved else edges.prune(self._tape.forward, [site.indices])
            if any(any(self._axes(name) or ()) for node in behind for name in node.output):
                return f"the ids of {site.table!r} are not computed a sample after another"
        return None

    def _follow(self, node: View) -> bool:
        """Note what the node's results are. Returns whether that is either kind, or neither."""
        op_type, reads = node.proto.op_type, edges.reads(node.proto)
        results = list(filter(None, node.proto.output))
        each, sums = ([n for n in reads if n in kind] for kind in (self._each, self._sums))
        if op_type in ("Shape", "Size") or not (each or sums):
            return True
        if sums:
            self._sums.update(results)
            return not each and self._is_linear(node, sums)
        if op_type in _SUMS and self._axes(results[0]) == []:
            self._sums.update(results)
            return True
        self._each.update(results)
        if edges.subgraphs(node.proto) or any(len(self._axes(n) or ()) != 1 for n in results):
            return False
        others = [name for name in reads if name not in each]
        if op_type == "GatherND" and reads[0] in each:
            return bool(node.attributes.get("batch_dims")) or self._picks_own_rows(node)
        if op_type != "Concat" and any(map(self._tells_the_batch, others)):
            return False
        return not any(self._works_along(node, name) for name in each)

    def _is_linear(self, node: View, sums: list[str]) -> bool:
        """A count, which no weight decides, may be guarded and divided by."""
        learned, op_type = [name for name in sums if name in self._learned], node.proto.op_type
        scales = op_type == "Mul" and len(sums) == 1
        divides = op_type == "Div" and node.proto.input[1] not in self._learned
        return not learned or op_type in _LINEAR or scales or divides

    def _tells_the_batch(self, name: str) -> bool:
        """Whether it is the samples' places, or a float that follows from their number."""
        ours, theirs = self._tape.shapes.constant(name), self._other.shapes.constant(name)
        if ours is None or theirs is None or ours.dtype.kind != "f" or ours.size != 1:
            return name in self._positions
        return not np.array_equal(ours, theirs, equal_nan=True)

    def _picks_own_rows(self, node: View) -> bool:
        """As `x[torch.arange(len(x)), positions]` does."""
        joined = node.source(1, "Concat", past=_MOVES)
        first = joined and joined.source(0, "Range", past=(*_MOVES, "Slice"))
        if not first or self._axes(node.x.name) != [0] or self._axes(node.y.name) != [0]:
            return False
        return bool(first.constant(0) == 0 and first.constant(2) == 1)

    def _works_along(self, node: View, name: str) -> bool:
        op_type, options = node.proto.op_type, node.attributes
        if len(axes := self._axes(name) or []) != 1:
            return True
        axis, rank = axes[0], self._tape.shapes.rank(name) or 1
        is_first = name == node.proto.input[0]
        if op_type in _ALONG and (is_first or op_type != "Gather"):
            return bool(options.get("axis", _ALONG[op_type]) % rank == axis)
        if op_type in ("Slice", "Pad", "Tile"):
            before, after = (self._tape.shapes.dims(own) or () for own in (name, node.y.name))
            along = node.constant(3) if op_type == "Slice" and node.has(3) else None
            steps = node.constant(4) if op_type == "Slice" and node.has(4) else np.ones(1)
            if (steps is None or steps.min() < 0) and (along is None or axis in along % rank):
                return True
            return before[axis] != after[axis]
        if op_type == "CumSum":
            return (along := node.constant(1)) is None or along.item() % rank == axis
        if op_type in ("LSTM", "GRU", "RNN") and is_first:
            return axis == options.get("layout", 0)
        if op_type == "LayerNormalization":
            return bool(axis >= options.get("axis", -1) % rank)
        if op_type == "Trilu":
            return axis >= rank - 2
        if any(part in op_type for part in _ON_IMAGES) or node.proto.domain:
            return axis != 0
        return op_type in ("ScatterND", "ReverseSequence", "Compress", "Unique")
