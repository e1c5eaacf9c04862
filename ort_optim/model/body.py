"""A list of nodes with what is known of its values, and the way that passes rewrite it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
from onnx import helper

from ort_optim.ir import edges, nodes
from ort_optim.model import storage
from ort_optim.model.shapes import Dims, Shapes
from ort_optim.recorder import Operand, Recorder, Tensor

# What a pass gives for a node: the new values of its outputs, or None to leave it alone.
Replacement: TypeAlias = Tensor | Sequence[Tensor | None] | None
NEGATIVE = "is negative (negative_ids='wrap' counts such an id from the table's end)"


@dataclass(frozen=True)
class Check:
    """A test of a batch, such as that its ids are in range.

    A batch is at fault if the boolean `flag` is true, wherever the value `guarded` is needed.
    """

    flag: str
    guarded: str
    kind: type[Exception]
    message: str

    @property
    def is_for_negative_ids(self) -> bool:
        return self.message.endswith(NEGATIVE)


@dataclass(frozen=True)
class Bag:
    """A sum over bags of `rows`, which are the rows `indices` of `table`, times any `weights`."""

    table: str
    indices: str
    offsets: str
    weights: str | None
    rows: str
    bag_of_index: str


class Pooling(NamedTuple):
    """What an `nn.EmbeddingBag` reads: its ids and any weights, and where each bag starts."""

    entries: tuple[str, ...]
    offsets: str


class Body:
    """A graph under rewriting, and what its passes have found out.

    Attributes:
        padding: The row that gets no gradient, by the output of the `Gather` or the bag.
        dropouts: By the output of each dropout that is on, its input and its factor.
        guarded: By the output of each softmax that masks guard, that of the `Softmax` inside.
        masked: By the latter, its scores, and the value at which a score counts as masked.
    """

    def __init__(self, recorder: Recorder, shapes: Shapes) -> None:
        self.recorder, self.shapes = recorder, shapes
        self.writers: dict[str, onnx.NodeProto] = {}
        self.padding: dict[str, int] = {}
        self.bags: dict[str, Bag] = {}
        self.pooled: dict[str, Pooling] = {}
        self.dropouts: dict[str, tuple[str, str]] = {}
        self.guarded: dict[str, str] = {}
        self.masked: dict[str, tuple[str, float]] = {}
        self.checks: list[Check] = []
        self.parameters: Collection[str] = ()
        self.masks: Collection[str] = ()  # Constants that are too large to be nodes.

    def learn(self, node: onnx.NodeProto) -> None:
        self.shapes.add(node)
        self.writers.update(dict.fromkeys(node.output, node))

    def tensor(self, name: str) -> Tensor:
        dtype = self.shapes.dtype(name)
        return self.recorder.tensor(name, np.float32 if dtype is None else dtype)

    def writer(self, name: str, *op_types: str, past: Sequence[str] = ("Identity",)) -> View | None:
        """The node that makes `name`, behind any of `past`, if it is one of `op_types`."""
        while (node := self.writers.get(name)) is not None and node.op_type not in op_types:
            if node.op_type not in past:
                return None
            name = node.input[0]
        return None if node is None or node.domain else View(self, node)

    def values(self, name: str) -> np.ndarray | None:
        """The contents of a constant of any size."""
        if (small := self.shapes.constant(name)) is not None:
            return small
        value = (node := self.writer(name, "Constant")) and node.attributes.get("value")
        return storage.read(value) if value and value.data_type in storage.DTYPES else None

    def replacement(
        self, node: onnx.NodeProto, rule: Callable[[View], Replacement]
    ) -> list[onnx.NodeProto] | None:
        """What `rule` records in place of `node`, writing the same outputs."""
        recorded, result = self.recorder.aside(partial(rule, View(self, node)))
        if result is None:
            return None
        for new in recorded:  # So that a message can name the user's own node.
            new.name = new.name or self.recorder.claim(
                f"{node.name or node.output[0]}/{new.op_type}"
            )
        results = [result] if isinstance(result, Tensor) else result
        for value, name in zip(results, node.output, strict=False):
            if value is not None and name:
                recorded.append(helper.make_node("Identity", [value.name], [name]))
        return recorded

    def rewrite(self, op_types: Sequence[str], rule: Callable[[View], Replacement]) -> bool:
        """Offer `rule` each node of those operators, in order. Returns whether it took any."""
        rewritten, changed = [], False
        for node in self.recorder.nodes:
            new = self.replacement(node, rule) if nodes.operator(node) in op_types else None
            for item in new or ():
                self.learn(item)
            rewritten += new or [node]
            changed |= bool(new)
        self.recorder.nodes = rewritten
        return changed

    def pruned(
        self, outputs: Sequence[str], body: Sequence[onnx.NodeProto] | None = None
    ) -> list[onnx.NodeProto]:
        """The nodes, or those of `body`, behind `outputs` and behind the checks on those."""
        body = self.recorder.nodes if body is None else body
        checks = checks_of(self.checks, edges.prune(body, outputs))
        return edges.prune(body, [*outputs, *(check.flag for check in checks)])


class View:
    """One node, as a pass or a gradient rule sees it. Methods take the position of an input."""

    def __init__(self, body: Body, proto: onnx.NodeProto) -> None:
        self.body, self.proto, self.recorder = body, proto, body.recorder
        self.attributes = nodes.attributes(proto)

    def input(self, index: int) -> Tensor:
        return self.body.tensor(self.proto.input[index])

    def has(self, index: int) -> bool:
        return index < len(self.proto.input) and bool(self.proto.input[index])

    def optional(self, index: int) -> Tensor | None:
        return self.input(index) if self.has(index) else None

    @property
    def inputs(self) -> list[Tensor]:
        return [self.body.tensor(name) for name in self.proto.input if name]

    @property
    def x(self) -> Tensor:
        return self.input(0)

    @property
    def y(self) -> Tensor:
        return self.body.tensor(self.proto.output[0])

    def constant(self, index: int) -> np.ndarray | None:
        return self.body.shapes.constant(self.proto.input[index])

    def known_dims(self, index: int = 0) -> Dims | None:
        return self.body.shapes.dims(self.proto.input[index])

    def source(self, index: int, *op_types: str, **options: Any) -> View | None:
        return self.body.writer(self.proto.input[index], *op_types, **options)

    def again(self, x: Tensor, output: str | None = None) -> Tensor:
        """The same operator with `x` as its first input: its first result, or that `output`."""
        op_type, copy = self.proto.op_type, nodes.copy(self.proto)
        names = self.proto.output if output else self.proto.output[:1]
        results = [self.recorder.fresh(op_type.lower(), self.y.dtype) for _ in names]
        copy.input[0], copy.output[:] = x.name, [result.name for result in results]
        copy.name = self.recorder.claim(nodes.STOP) if nodes.stops_gradient(copy) else ""
        self.recorder.nodes.append(copy)
        return results[list(names).index(output) if output else 0]

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> Tensor:
        return self.recorder.op(op_type, *inputs, **attributes)


def checks_of(checks: Sequence[Check], body: Sequence[onnx.NodeProto]) -> list[Check]:
    """The checks that concern the nodes of `body`."""
    made = {name for node in body for name in node.output}
    return [check for check in checks if check.guarded in made]
