"""Where a model reads rows of its tables, and where the ids come from."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx

from ort_optim.ir import edges, nodes
from ort_optim.model import storage
from ort_optim.model.body import Body, View
from ort_optim.model.lookups import reads_rows
from ort_optim.model.lowering import opset_of
from ort_optim.model.recovery import Forward
from ort_optim.model.shapes import Shapes
from ort_optim.recorder import Recorder, Tensor

# These leave the elements of their first input in order, and these only move or repeat them.
_IN_ORDER = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_MOVING = (*_IN_ORDER, "Concat", "Slice", "Split", "Gather", "Transpose", "Expand", "Tile")
_PROBES = np.array([-1, -3, -2, 0, 1, 2, 1000])
_ELEMENTWISE: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add, "Mul": np.multiply, "Less": np.less, "Not": np.logical_not, "Where": np.where
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Site:
    """The lookups of `table` at the ids in the value `indices`, which write `outputs`.

    Attributes:
        rows: A free name, for an input that gives the rows in place of the ids.
        inputs: The data inputs that the ids are taken or computed from, in the model's order.
        moved: Whether each id is an element of one of those.
        is_input: Whether the ids are all the elements of one input, in order.
        padding: The row that gets no gradient.
    """

    table: str
    indices: str
    outputs: tuple[str, ...]
    rows: str
    inputs: tuple[str, ...]
    moved: bool
    is_input: bool
    padding: int | None


class Sites:
    """Finds where a model looks up its tables.

    `tables` holds each table's sites, but for ids that cannot be known before a step.

    `obstacles` says why a table cannot live outside the graph, and those in `unknown` have ids
    that only the step computes. The model reads more than rows of those in `whole`. `data` has the
    place of each data input.
    """

    def __init__(self, forward: Forward) -> None:
        self.forward, training, graph = forward, forward.training, forward.model.graph
        taken = [*nodes.every_name(graph), *nodes.every_name(training.graph), *forward.constants]
        shapes = Shapes(graph.input, graph.value_info, opset_of(forward.model.opset_import))
        self.body = body = Body(Recorder(taken), shapes)
        for node in graph.node:
            body.learn(node)
        self._places = {
            name: place for place, node in enumerate(graph.node) for name in node.output
        }
        self.data = {value.name: place for place, value in enumerate(forward.inputs)}
        self.tables: dict[str, list[Site]] = {}
        self.obstacles: dict[str, str] = {}
        self.unknown: set[str] = set()
        self.whole = {value.name for value in graph.output}
        self._lengths = {array.shape[:1] for array in forward.weights.values()}
        self._needs: dict[Site, set[str]] = {}

        lookups: dict[tuple[str, str], list[str]] = {}
        for node in graph.node:
            table, is_lookup = next(iter(node.input), ""), node.op_type in ("Gather", "GatherND")
            array = forward.weights.get(table)
            is_table = array is not None and array.dtype in storage.FLOATS and array.size
            reads = edges.reads(node)
            if is_lookup and is_table and not node.domain and reads_rows(View(body, node)):
                lookups.setdefault((table, node.input[1]), []).append(node.output[0])
            elif not (node.op_type == "Shape" and nodes.attributes(node).get("start", 0) > 0):
                for name in forward.weights.keys() & reads:
                    self.obstacles.setdefault(name, f"{nodes.describe(node)} reads all of it")
                    self.whole.add(name)
        for node in (n for n in training.graph.node if n.output[0] not in self._places):
            for name in forward.weights.keys() & edges.reads(node):
                self.obstacles.setdefault(name, f"{nodes.describe(node)} reads it in training")
        self.obstacles |= {value.name: "it is an output" for value in graph.output}
        self.obstacles |= dict.fromkeys(forward.roles.dense, "it is in dense=")

        moving = [*forward.trainable, *training.statistics, training.key, *(t for t, _ in lookups)]
        learned = edges.computed_from(training.graph.node, moving)
        padding = dict(training.padding)
        for pooled, bag in training.bags.items():
            gathered = lookups.get((bag.table, bag.indices), ())
            padding |= dict.fromkeys(gathered if pooled in padding else (), padding.get(pooled, 0))
        for (table, indices), outputs in lookups.items():
            sites = self.tables.setdefault(table, [])
            if indices in learned:
                self.unknown.add(table)
                self.obstacles[table] = "its ids depend on trained weights, a table or dropout"
            else:
                rows = {padding.get(output) for output in outputs}
                sites.append(self._site(table, indices, outputs, rows.pop()))
                if rows or len({site.padding for site in sites} - {None}) > 1:
                    self.obstacles[table] = "its lookups have different padding rows"

    def _site(self, table: str, indices: str, outputs: list[str], padding: int | None) -> Site:
        chain, leaves = self.chain(indices)
        moved = all(leaf in self.data for leaf in leaves)
        if not moved:
            leaves = edges.contents_behind(self._behind([indices]), [indices]) & self.data.keys()
        is_input = moved and all(node.op_type in _IN_ORDER for node in chain)
        inputs, rows = tuple(sorted(leaves, key=self.data.__getitem__)), self.claim(f"{table}/rows")
        return Site(table, indices, tuple(outputs), rows, inputs, moved, is_input, padding)

    def _behind(self, names: Iterable[str], given: Container[str] = ()) -> list[onnx.NodeProto]:
        """As `edges.prune`, at a cost that does not grow with the rest of the graph."""
        body, left, found = self.forward.model.graph.node, list(names), set[int]()
        while left:
            if (place := self._places.get(left.pop())) is not None and place not in found:
                found.add(place)
                left += [name for name in edges.reads(body[place]) if name not in given]
        return [body[place] for place in sorted(found)]

    def needs(self, site: Site) -> set[str]:
        """The data inputs without which its ids cannot be found."""
        if site not in self._needs:
            behind = self._behind([site.indices])
            read = {site.indices, *(name for node in behind for name in edges.reads(node))}
            self._needs[site] = {name for name in read if name in self.data}
        return self._needs[site]

    def claim(self, name: str) -> str:
        return self.body.recorder.claim(name)

    def chain(self, name: str) -> tuple[list[onnx.NodeProto], set[str]]:
        """The nodes that only move ids on their way to `name`, in order, and what they start from.

        What counts negative ids from a table's end is such a node, as the lookup does so itself.
        """
        if (plain := self._unwrapped(name)) is not None:
            chain, leaves = self.chain(plain)
            return [*chain, onnx.helper.make_node("Identity", [plain], [name])], leaves
        node = self.body.writer(name, *_MOVING, past=())
        if node is None or (node.proto.op_type == "Cast" and not self._keeps_ids(node)):
            return [], {name}
        parts = [self.chain(item) for item in _moved_inputs(node.proto)]
        earlier = {item.output[0]: item for before, _ in parts for item in before}
        return [*earlier.values(), node.proto], {leaf for _, leaves in parts for leaf in leaves}

    def _keeps_ids(self, cast: View) -> bool:
        """A cast to floats would round. One to narrower integers is left out of the chain."""
        return cast.y.dtype.kind in "iu" or cast.x.dtype == cast.y.dtype

    def _unwrapped(self, name: str) -> str | None:
        """`x`, if `name` is `x + rows` where `x < 0`, and else `x`, as Keras computes its indices.

        Converters write that in several ways, so the nodes are tried on a few ids.
        """
        if not self.body.writer(name, "Where", "Add", past=()):
            return None
        leaves, seen = set[str](), set[str]()
        result = self._tried(name, leaves, seen)
        if "Less" not in seen or len(leaves) != 1 or result.shape != _PROBES.shape:
            return None
        rows = int(result[0]) + 1
        wraps = (rows,) in self._lengths and np.array_equal(result, _PROBES + rows * (_PROBES < 0))
        return leaves.pop() if wraps else None

    def _tried(self, name: str, leaves: set[str], seen: set[str]) -> np.ndarray:
        """Its value if all `leaves` are `_PROBES`. It fills those, and the operators `seen`."""
        if (known := self.body.shapes.constant(name)) is not None and known.size == 1:
            return known.reshape(())
        node = self.body.writer(name, "Cast", "Identity", *_ELEMENTWISE, past=())
        constants = [node.constant(i) for i in range(len(node.inputs))] if node else []
        if node is None or any(known is not None and known.size > 1 for known in constants):
            leaves.add(name)
            return _PROBES.astype(self.body.tensor(name).dtype)
        seen.add(op_type := node.proto.op_type)
        inputs = (self._tried(own, leaves, seen) for own in node.proto.input)
        return _ELEMENTWISE.get(op_type, np.asarray)(*inputs).astype(node.y.dtype)

    def narrowing(self, site: Site) -> onnx.NodeProto | None:
        """A cast that cuts or rounds an int64 input before ids are computed from it."""
        behind = self._behind(self.chain(site.indices)[1])
        for node in (View(self.body, node) for node in behind if node.op_type == "Cast"):
            lossy = node.x.dtype == np.int64 and node.y.dtype not in (np.int64, np.bool_)
            if lossy and self.chain(node.x.name)[1] <= set(site.inputs):
                return node.proto
        return None

    def record(self, site: Site, recorder: Recorder, given: Mapping[str, Tensor]) -> Tensor:
        """The site's ids, moved from `given` values in place of its inputs, or else as int64.

        The nodes read those of the evaluation graph for all else.
        """
        chain, leaves = self.chain(site.indices)
        values = {
            leaf: given[leaf]
            if site.moved
            else recorder.tensor(leaf, self.body.tensor(leaf).dtype).cast(np.int64)
            for leaf in sorted(leaves)
        }
        for node in chain:
            first = values[node.input[0]]
            if node.op_type in ("Identity", "Cast"):
                values[node.output[0]] = first
                continue
            copy, moved = nodes.copy(node), _moved_inputs(node)
            copy.input[: len(moved)] = [values[name].name for name in moved]
            values |= {name: recorder.fresh("ids", first.dtype) for name in node.output}
            copy.output[:], copy.name = [values[name].name for name in node.output], ""
            recorder.nodes.append(copy)
        return values[site.indices]

    def only_naming(self, sites: Sequence[Site], ignored: Collection[str]) -> set[str]:
        """The inputs whose elements go to these sites and nowhere else, so may be of any type.

        They may also be `compared`. `ignored` are the flags of checks that will not be made.
        """
        graph, ends = self.forward.model.graph, {o for site in sites for o in site.outputs}
        moved, tests = self._comparisons
        ends.update(test for test, (inputs, _) in tests.items() if inputs <= self.compared.keys())
        results = [value.name for value in graph.output]
        results += [check.flag for check in self.forward.checks if check.flag not in ignored]
        passed = {name for site in sites if site.moved for name in self._between(site)}
        body = [node for node in edges.prune(graph.node, results) if ends.isdisjoint(node.output)]
        computed = {name for site in sites if not site.moved for name in site.inputs}
        named = {name for site in sites for name in site.inputs} - computed
        ordinary = {name for node in body for name in node.output} - passed - moved
        return named - edges.contents_behind(body, ordinary.union(results))

    @cached_property
    def _comparisons(self) -> tuple[set[str], dict[str, tuple[set[str], int]]]:
        """The values that only hold inputs' elements; and for each test of whether those are some
        row, by its result, the inputs and the row."""
        sources, tests = {name: {name} for name in self.data}, {}
        for proto in self.forward.model.graph.node:
            if not (inputs := set().union(*(sources.get(n, ()) for n in proto.input))):
                continue
            node, op_type = View(self.body, proto), proto.op_type
            if op_type == "Cast" and node.y.dtype == np.bool_:
                tests[node.y.name] = inputs, 0
            elif op_type in _MOVING and (op_type != "Cast" or self._keeps_ids(node)):
                if held := set().union(*(sources.get(n, ()) for n in _moved_inputs(proto))):
                    sources |= dict.fromkeys(proto.output, held)
            elif op_type in ("Equal", "Greater"):
                row = node.constant(int(op_type == "Greater" or proto.input[0] in sources))
                if row is None or row.size != 1 or row.dtype.kind not in "iuf":
                    continue
                if row == 0 or (op_type == "Equal" and row > 0 and row % 1 == 0):
                    tests[node.y.name] = inputs, int(row.item())
        return sources.keys() - self.data.keys(), tests

    @cached_property
    def compared(self) -> dict[str, int]:
        """The inputs that the model compares with just one row, as with its padding."""
        return _unanimous((n, row) for inputs, row in self._comparisons[1].values() for n in inputs)

    @cached_property
    def paddings(self) -> dict[str, int]:
        """For inputs of ids, their tables' padding row; or else 0, if they are compared with it."""
        sites = [site for own in self.tables.values() for site in own if site.moved]
        rows = _unanimous((n, s.padding) for s in sites if s.padding is not None for n in s.inputs)
        return {n: 0 for site in sites for n in site.inputs if self.compared.get(n) == 0} | rows

    def _between(self, site: Site) -> set[str]:
        chain = self.chain(site.indices)[0]
        names = {name for node in chain for name in node.output}
        for node in (node for node in chain if self._unwrapped(node.output[0])):
            inner = self._behind(node.output, node.input)
            names.update(name for item in inner for name in item.output)
        return names


def _unanimous(pairs: Iterable[tuple[str, int]]) -> dict[str, int]:
    """The names that always come with the same number."""
    numbers: dict[str, set[int]] = {}
    for name, number in pairs:
        numbers.setdefault(name, set()).add(number)
    return {name: own.pop() for name, own in numbers.items() if len(own) == 1}


def _moved_inputs(node: onnx.NodeProto) -> Sequence[str]:
    return node.input[: None if node.op_type == "Concat" else 1]
