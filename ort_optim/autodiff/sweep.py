"""The reverse sweep: from some values' gradients back to those of their sources."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import onnx
from onnx import helper

from ort_optim.autodiff import native
from ort_optim.autodiff.dependence import is_smooth, smooth_inputs
from ort_optim.autodiff.derivatives import DERIVATIVES
from ort_optim.autodiff.derivatives.registry import BAG, EVERY_OUTPUT
from ort_optim.autodiff.rows import Rows, joined
from ort_optim.autodiff.tape import Node, Tape, Unsupported
from ort_optim.ir import nodes
from ort_optim.recorder import Tensor

_KEEPS_ROWS = ("Identity", "Cast", "CastLike")  # A table is still a table behind these.
_REASONS = {
    "Loop": "it is a loop other than EmbeddingBag's; export it unrolled, or as a Scan",
    "ConvInteger": "it reads quantized activations; start from a float or weight-only model",
}


class Blocked(Exception):
    """Why a weight gets no gradient. No gradient passes `node`, which `sources` come before."""

    def __init__(self, node: onnx.NodeProto, reason: Unsupported, sources: Collection[str]) -> None:
        self.node, self.reason, self.sources = node, reason, sources


class Sweep:
    """Records a backward pass, node by node.

    Over `body`, back to `wanted`. Those of them in `sparse` may get their gradient as rows.
    """

    def __init__(
        self,
        tape: Tape,
        body: Sequence[onnx.NodeProto],
        wanted: Sequence[str],
        sparse: Collection[str] = (),
    ) -> None:
        self.tape, self.body, self.wanted, self.sparse = tape, body, wanted, sparse
        self.parts: dict[str, list[Tensor | Rows]] = defaultdict(list)
        # For each value that varies smoothly with those that are wanted, which of them.
        self.sources = {name: frozenset([name]) for name in wanted}
        tables, dtype = set(sparse), tape.shapes.dtype
        for node in body:
            if found := [name for name in smooth_inputs(node) if name in self.sources]:
                types = [dtype(name) for name in found]
                outputs = [n for n in node.output if n and is_smooth(node, dtype(n), types)]
                sources = frozenset().union(*(self.sources[name] for name in found))
                self.sources.update(dict.fromkeys(outputs, sources))
            if nodes.operator(node) in _KEEPS_ROWS and node.input[0] in tables:
                tables.add(node.output[0])
        self.tables = frozenset(tables)

    def run(
        self,
        seeds: Sequence[tuple[str, Tensor]],
        before: Callable[[onnx.NodeProto], None] = lambda _: None,
    ) -> dict[str, Tensor | Rows]:
        """`before` is told of each node that a gradient is about to pass."""
        for name, seed in seeds:
            if name in self.sources:
                self.parts[name].append(seed)
        for node in reversed(self.body):
            reached = [name for name in node.output if name in self.parts]
            if reached and reached[0] not in self.wanted:
                before(node)
                try:
                    self._pull_back(self._as_one_node(node))
                except Unsupported as reason:
                    raise Blocked(node, reason, self.sources[reached[0]]) from None
        return {name: self._total(name) for name in self.wanted if name in self.parts}

    def _as_one_node(self, node: onnx.NodeProto) -> onnx.NodeProto:
        """The sum over bags stands for the nodes that gather and weight its rows."""
        if (bag := self.tape.bags.get(node.output[0])) is None or bag.table not in self.tables:
            return node
        inputs = [
            bag.table,
            bag.weights or "",
            bag.indices,
            bag.offsets,
            bag.rows,
            bag.bag_of_index,
        ]
        return helper.make_node(BAG, inputs, node.output)

    def _pull_back(self, proto: onnx.NodeProto) -> None:
        op_type = nodes.operator(proto)
        if op_type in _KEEPS_ROWS:
            self.parts[proto.input[0]] += self.parts.pop(proto.output[0])
            return
        if op_type not in DERIVATIVES:
            raise Unsupported(_REASONS.get(op_type, "it has no gradient rule"))
        outputs = proto.output if op_type in EVERY_OUTPUT else proto.output[:1]
        if any(name in self.parts for name in proto.output[len(outputs) :]):
            raise Unsupported("only its first output has a gradient rule")
        upstream = [self._dense(name) if name in self.parts else None for name in outputs]
        node = Node(self.tape, proto, self.tables, self.sources, partial(pull, self.tape))
        results = DERIVATIVES[op_type](node, *upstream)
        gradients = results if isinstance(results, Sequence) else [results]
        for name, gradient in zip([*proto.input, *node.captured], gradients, strict=False):
            if gradient is not None and name in self.sources:
                self.parts[name].append(gradient)

    def _total(self, name: str) -> Tensor | Rows:
        rows = [part for part in self.parts[name] if isinstance(part, Rows)]
        return joined(rows) if len(rows) == len(self.parts[name]) else self._dense(name)

    def _dense(self, name: str) -> Tensor:
        parts = self.parts[name]
        dense = [part for part in parts if isinstance(part, Tensor)]
        total = dense[0] if dense else self.tape.zeros(name)
        for part in dense[1:]:
            total += part
            self.tape.sums.add(total.name)
        if rows := [part for part in parts if isinstance(part, Rows)]:
            sparse, rank = joined(rows), len(self.tape.shapes.dims(name) or ())
            total = self.tape.scatter_add(total, sparse.indices, sparse.values, 0, rank)
        return total


def pull(
    tape: Tape,
    outputs: Sequence[Tensor],
    upstream: Sequence[Tensor | None],
    wanted: Sequence[str],
    kernels: bool = False,
) -> Mapping[str, Tensor]:
    """Differentiate nodes that a rule has just recorded."""
    seeds = [(y.name, g) for y, g in zip(outputs, upstream, strict=False) if g is not None]
    body = tape.adopt([name for name, _ in seeds])
    body = native.use_kernels(tape, body) if kernels else body
    try:
        gradients = Sweep(tape, body, wanted).run(seeds)
    except Blocked as inner:
        reason = inner.reason
        raise type(reason)(f"inside it is a {nodes.operator(inner.node)}, and {reason}") from None
    return {name: g for name, g in gradients.items() if isinstance(g, Tensor)}
