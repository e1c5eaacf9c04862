"""What a gradient rule works with: the forward graph, and one of its nodes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper

from ort_optim.graph.contract import DOMAIN
from ort_optim.ir import edges, nodes
from ort_optim.model import storage
from ort_optim.model.body import Body, View
from ort_optim.model.layers.norms import column_sums
from ort_optim.model.shapes import Dims, Shapes, Size, fixed_sizes
from ort_optim.recorder import Recorder, Tensor, element_type, value_info

# Operators whose derivative can be infinite where their own value is fine.
_STEEP = frozenset({"Sqrt", "Pow", "Log", "Div", "Reciprocal", "ReduceLogSum"})


class Unsupported(Exception):
    """Raised by a rule, with the reason, for a form of its operator that it does not cover."""


class UnknownRank(Unsupported):
    """Raised by a rule that needs a rank which the file does not give.

    A batch could tell what is missing.
    """


class UnknownRankError(ValueError):
    """The refusal for an `UnknownRank`."""


# From outputs, their gradients and the names of some values, to the gradients of those.
Pull: TypeAlias = Callable[
    [Sequence[Tensor], Sequence[Tensor | None], Sequence[str]], Mapping[str, Tensor]
]


class Tape(Body):
    """A forward graph with what is known of its values, and the recorder that extends it."""

    def __init__(
        self,
        graph: onnx.GraphProto,
        outputs: Iterable[str],
        opset: int,
        ranks: Mapping[str, int] | None = None,
    ) -> None:
        shapes = Shapes(graph.input, graph.value_info, opset, ranks)
        super().__init__(Recorder(nodes.every_name(graph)), shapes)
        self.recorder.nodes.extend(edges.prune(graph.node, outputs))
        self.forward: list[onnx.NodeProto] = []
        self.readers: dict[str, list[onnx.NodeProto]] = defaultdict(list)
        self.like: dict[str, str | Dims] = {}  # For each result of `kernel`, see there.
        self.sums: set[str] = set()  # Of two parts of a gradient, which have one shape.
        self.slices: dict[str, tuple[Tensor, range]] = {}  # Gradients that are columns of another.
        self.rows: dict[tuple[str, str], Tensor] = {}  # By table and ids, as a kernel has checked.
        self.negative: dict[str, str] = {}  # The flag for a negative id, by the lookup's output.
        self.straight_through = False  # Whether gradients pass activations quantized on the fly.
        self.outside: Container[str] = ()  # As in `Training`.
        self.fused: Container[str] = ()  # The operators that the host has kernels for.
        self.weights: Container[str] = ()
        self.tables: Container[str] = ()  # Those that are floats.
        self.trained: Sequence[str] = ()  # Those whose gradients will be asked for.
        self.on_gpu = False
        self.in_blocks = False  # Whether a loss may go through its tokens a block at a time.
        self._memos: dict[int, tuple[object, dict[tuple[Any, ...], Tensor]]] = {}
        self.follow()

    def learn(self, node: onnx.NodeProto) -> None:
        super().learn(node)
        for name in edges.reads(node):
            self.readers[name].append(node)

    def follow(self) -> None:
        """Count everything recorded so far as part of the forward graph."""
        for node in self.recorder.nodes[len(self.forward) :]:
            self.forward.append(node)
            self.learn(node)

    def assume(self, x: Tensor, dims: Sequence[Size | None]) -> Tensor:
        """Note what inference cannot tell of a value that has just been recorded."""
        self.shapes.declare([value_info(x, [None] * len(dims))])
        self.shapes.assume(x.name, dims)
        return x

    def adopt(self, outputs: Sequence[str]) -> list[onnx.NodeProto]:
        """Learn of the nodes behind `outputs` that a rule has recorded, and return them."""
        known = {name for node in self.forward for name in node.output}
        body = edges.prune(self.recorder.nodes, [n for n in outputs if n not in known], known)
        for node in body:
            if next(filter(None, node.output)) not in self.shapes.types:
                self.learn(node)
        return body

    def tensor(self, name: str) -> Tensor:
        """A forward value. Floats are widened or narrowed: all gradients are float32."""
        dtype = self.shapes.dtype(name)
        tensor = self.recorder.tensor(name, np.float32 if dtype is None else dtype)
        if tensor.dtype == np.float32 or tensor.dtype not in storage.FLOATS:
            return tensor
        return self.once(("float32", name), lambda: tensor.cast(np.float32))

    def type_of(self, name: str) -> onnx.TypeProto:
        """The type of a value which a kernel makes, since ORT cannot infer it."""
        like = self.like.get(name, name)
        dims, dtype = (
            (self.shapes.dims(like), self.shapes.dtype(name))
            if isinstance(like, str)
            else (like, None)
        )
        kind = element_type(dtype or np.float32)
        return helper.make_tensor_type_proto(kind, None if dims is None else fixed_sizes(dims))

    def kernel(
        self,
        name: str,
        inputs: Sequence[Tensor | None],
        like: Sequence[str | Dims],
        workspace: bool = True,
        **attributes: Any,
    ) -> list[Tensor]:
        """Record a node of our domain, whose float32 results are `like` those values or shapes."""
        models = [*like, ""] if workspace else like
        outputs = [self.recorder.fresh(name.lower(), np.float32) for _ in models]
        self.like.update(zip((output.name for output in outputs), models, strict=True))
        self.recorder.node(name, inputs, outputs, domain=DOMAIN, **attributes)
        return outputs[: len(like)]

    def once(self, key: tuple[Any, ...], record: Callable[[], Tensor]) -> Tensor:
        """What is recorded aside may be dropped, or go into a subgraph, so it serves only there."""
        body = self.recorder.nodes
        memo = self._memos.setdefault(id(body), (body, {}))[1]
        if key not in memo:
            memo[key] = record()
        return memo[key]

    def vector(self, sizes: Sequence[Size]) -> Tensor:
        """`sizes` as an int64 vector.

        A symbol is measured where it first appears, usually on an input. Measuring each value
        itself would keep it in memory, and keep the runtime from fusing the nodes around it.
        """

        def record() -> Tensor:
            if all(isinstance(size, int) for size in sizes):
                return self.recorder.constant(sizes, np.int64)
            if len(sizes) > 1:
                return self.recorder.op("Concat", *(self.vector([s]) for s in sizes), axis=0)
            if sizes[0] not in self.shapes.origins:  # A broadcast, inside a whole layer.
                first, rest = (self.vector([own]) for own in str(sizes[0]).split("|", 1))
                return first.equals(1).where(rest, first)
            name, axis = self.shapes.origins[str(sizes[0])]
            return self.recorder.tensor(name, np.float32).op("Shape", start=axis, end=axis + 1)

        return self.once(("vector", *sizes), record)

    def shape(self, name: str) -> Tensor:
        dims = self.shapes.dims(name)
        if dims is None:
            return self.recorder.tensor(name, np.float32).op("Shape")
        return self.vector(dims)

    def reshape(self, tensor: Tensor, dims: Sequence[Size]) -> Tensor:
        if sum(isinstance(size, str) for size in dims) == 1 and 0 not in dims:
            dims = [-1 if isinstance(size, str) else size for size in dims]
        return tensor.op("Reshape", self.vector(dims), allowzero=int(-1 not in dims))

    def zeros(self, name: str) -> Tensor:
        return self.shape(name).op("ConstantOfShape", dtype=np.float32)

    def scatter_add(
        self, into: Tensor, indices: Tensor, values: Tensor, axis: int, rank: int
    ) -> Tensor:
        """Add the slices of `values` along `axis` at the positions in the vector `indices`."""
        # ScatterND would need no expanded indices, but it loses updates to a repeated position.
        positions = indices.op("Reshape", [-1 if i == axis else 1 for i in range(rank)])
        positions = positions.op("Expand", values.op("Shape"))
        return into.op("ScatterElements", positions, values, axis=axis, reduction="add")


class Node(View):
    """One forward node, as its rule sees it. `varying` holds the values that need a gradient."""

    def __init__(
        self,
        tape: Tape,
        proto: onnx.NodeProto,
        tables: Container[str],
        varying: Container[str],
        pull: Pull,
    ) -> None:
        super().__init__(tape, proto)
        self.tape, self.varying, self.pull = tape, varying, pull
        self.reads_table = proto.input[0] in tables  # If so, `Rows` are a valid gradient for it.
        # What its subgraphs read from outside. Their gradients come after the inputs'.
        self.captured = list(dict.fromkeys(edges.captured(proto)))

    def through(
        self, define: Callable[..., Sequence[Tensor]], upstream: Sequence[Tensor | None]
    ) -> list[Tensor | None]:
        """The inputs' gradients, from a definition of the outputs in operators that have rules."""
        given = [self.optional(index) for index in range(len(self.proto.input))]
        inputs = [None if x is None else x.op("Identity") for x in given]
        pairs = zip(inputs, self.proto.input, strict=True)
        wanted = [x.name for x, name in pairs if x is not None and name in self.varying]
        gradients = self.pull(define(*inputs), upstream, wanted)
        return [None if x is None else gradients.get(x.name) for x in inputs]

    def dims(self, index: int = 0) -> Dims:
        return self.dims_of(self.proto.input[index])

    @property
    def output_dims(self) -> Dims:
        return self.dims_of(self.proto.output[0])

    def dims_of(self, name: str) -> Dims:
        dims = self.tape.shapes.dims(name)
        if dims is None:
            raise UnknownRank(f"the rank of {name!r} is not known before the model runs")
        return dims

    def axis(self, default: int) -> int:
        """The `axis` attribute, counted from the front of the first input."""
        return self.attributes.get("axis", default) % len(self.dims())

    def shape(self, index: int = 0) -> Tensor:
        return self.tape.shape(self.proto.input[index])

    def zeros(self) -> Tensor:
        """Zeros in the shape of the first input."""
        return self.tape.zeros(self.proto.input[0])

    def reshape_to(self, g: Tensor, index: int = 0) -> Tensor:
        dims = self.tape.shapes.dims(self.proto.input[index])
        if dims is None:
            return g.op("Reshape", self.shape(index), allowzero=1)
        return self.tape.reshape(g, dims)

    def sum_to(self, g: Tensor, index: int) -> Tensor:
        """Undo the broadcast of an input, given a gradient in the shape of the output."""
        source = self.tape.shapes.dims(self.proto.output[0])
        target = self.tape.shapes.dims(self.proto.input[index])
        if source is not None and target is not None:
            return self.sum_between(g, source, target)
        extra = g.op("Shape").op("Shape") - self.shape(index).op("Shape")
        padded = _ones(extra, np.int64).op("Concat", self.shape(index), axis=0)
        summed = g.op("ReduceSum", _places(padded.equals(1)), noop_with_empty_axes=1)
        return self.reshape_to(summed, index)

    def sum_between(self, g: Tensor, source: Dims, target: Dims) -> Tensor:
        """Sum `g`, of shape `source`, over the axes along which `target` was broadcast."""
        extra = len(source) - len(target)
        if extra and len(target) == 1 and source[-1] == target[0] != 1:
            return column_sums(g)
        padded = (1,) * extra + target
        differing = [axis for axis, size in enumerate(source) if size not in (1, padded[axis])]
        if any(isinstance(padded[axis], str) for axis in differing):
            sizes = self.tape.vector(padded)
            axes = self.tape.once(("ones", *padded), lambda: _places(sizes.equals(1)))
            g = g.op("ReduceSum", axes, noop_with_empty_axes=1)
        elif fixed := [axis for axis in differing if padded[axis] == 1]:
            g = g.op("ReduceSum", fixed)
        return g.op("Squeeze", list(range(extra))) if extra else g

    def masked(self, g: Tensor, keep: Tensor) -> Tensor:
        """`g` where `keep` is true, else zero.

        Multiplying is several times as fast as `Where`, but makes NaN of an infinite `g`, as in
        `sqrt(relu(x))`. So `Where` stays in front of the operators that give one.
        """
        if self._feeds_steep(self.proto.output[0]):
            return keep.where(g, 0)
        return g * keep.cast(np.float32)

    def _feeds_steep(self, name: str) -> bool:
        return any(
            reader.op_type in _STEEP
            or (reader.op_type in ("Identity", "Cast") and self._feeds_steep(reader.output[0]))
            for reader in self.tape.readers[name]
        )


def _ones(shape: Tensor, dtype: type) -> Tensor:
    one = storage.to_proto("one", np.ones(1, dtype))
    return shape.op("ConstantOfShape", dtype=dtype, value=one)


def _places(flags: Tensor) -> Tensor:
    return flags.op("NonZero", dtype=np.int64).op("Squeeze", [0])
