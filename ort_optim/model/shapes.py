"""What is known of each value before the graph runs: its type, its shape, perhaps its contents.

A size is an integer or a symbol, and equal symbols are equal at run time. The names that a model
gives its dynamic axes promise no such thing, so every input axis gets a symbol of its own. The
broadcast of the sizes "#1" and "#2" is "#1|#2", which absorbs either from then on.
"""

from __future__ import annotations

import copy
import math
import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper

from ort_optim.ir import edges, nodes
from ort_optim.model import folding, layers, storage
from ort_optim.recorder import IR_VERSION, OPSET

Size: TypeAlias = int | str
Dims: TypeAlias = tuple[Size, ...]

_BROADCASTING = frozenset(
    {"Add", "Sub", "Mul", "Div", "Pow", "Mod", "Min", "Max", "Sum", "Mean", "Where"}
    | {"And", "Or", "Xor", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
)
# ORT's operators on blocks of codes, each with the input whose type its result has.
_QUANTIZED = {
    "com.microsoft.MatMulNBits": 0,
    "com.microsoft.MatMulBnb4": 0,
    "com.microsoft.GatherBlockQuantized": 2,
}


def fixed_sizes(dims: Iterable[Size | None]) -> list[int | None]:
    """With None for each symbol."""
    return [size if isinstance(size, int) else None for size in dims]


def broadcast(*shapes: Dims) -> Dims:
    def size(sizes: list[Size]) -> Size:
        symbols = {part for size in sizes if isinstance(size, str) for part in size.split("|")}
        fixed = [size for size in sizes if isinstance(size, int) and size != 1]
        return fixed[0] if fixed else "|".join(sorted(symbols)) or 1

    rank = max(map(len, shapes))
    return tuple(size([s[axis] for s in shapes if len(s) >= -axis]) for axis in range(-rank, 0))


class Shapes:
    """Infers the types, shapes and constant values of a graph.

    Follows a graph at our opset, node by node.

    `hints` are the model's own annotations. They may be stale, so only their types and ranks are
    used, and only where ONNX cannot infer those. `hinted` lists such values. `ranks` are what
    a batch showed; given at all, they mean that one `can_ask` a batch for more. `infer_others`
    gives hints for an operator that is not ONNX's, where the model has none.
    """

    def __init__(
        self,
        inputs: Iterable[onnx.ValueInfoProto],
        hints: Iterable[onnx.ValueInfoProto] = (),
        opset: int = OPSET,
        ranks: Mapping[str, int] | None = None,
    ) -> None:
        self.opset, self._ranks, self.can_ask = opset, ranks or {}, ranks is not None
        self.hinted: list[str] = []
        self.infer_others: Callable[[onnx.NodeProto], dict[str, onnx.TypeProto]] | None = None
        self.types: dict[str, onnx.TypeProto] = {}
        self.origins: dict[str, tuple[str, int]] = {}  # The first value and axis with a symbol.
        self._dims: dict[str, Dims] = {}
        self._unsure: set[str] = set()
        self._values: dict[str, np.ndarray] = {}
        self._hints = {hint.name: hint.type for hint in hints}
        self.declare(inputs)

    def declare(self, inputs: Iterable[onnx.ValueInfoProto]) -> None:
        for value in inputs:
            dims = _read_dims(value.type)
            fixed = None if dims is None else fixed_sizes(dims)
            if fixed is None and value.name in self._ranks:
                fixed = [None] * self._ranks[value.name]
            self._define(value.name, value.type, fixed)

    def described(self, name: str) -> onnx.ValueInfoProto:
        """Its type and rank."""
        kind, dims = self.types[name].tensor_type.elem_type, self.dims(name)
        if not kind:
            return helper.make_value_info(name, self.types[name])
        return helper.make_tensor_value_info(name, kind, dims and [None] * len(dims))

    def assume(self, name: str, dims: Sequence[Size | None]) -> None:
        """Take the shape of `name` from a check that the graph makes when it runs."""
        self._define(name, self.types[name], dims)

    def dims(self, name: str) -> Dims | None:
        """None when not even the rank is known."""
        return self._dims.get(name)

    def rank(self, name: str) -> int | None:
        return len(self._dims[name]) if name in self._dims else None

    def dtype(self, name: str) -> np.dtype | None:
        """None for anything but a numeric tensor of known type."""
        kind = self.types.get(name)
        return None if kind is None else storage.DTYPES.get(kind.tensor_type.elem_type)

    def constant(self, name: str) -> np.ndarray | None:
        """The contents of a small value that is the same in every run."""
        value = self._values.get(name)
        if value is None or not folding.is_known(value):
            return None
        return value.astype(self.dtype(name))

    def add(self, node: onnx.NodeProto) -> None:
        if layers.is_layer(node):
            kind = self.types[node.input[0]]
            for name, dims in zip(node.output, self._dims_of_layer(node), strict=False):
                self._define(name, kind, dims)
            return
        inferred = self._infer(node, self.types) or self._infer_bfloat16(node)
        unknown = {name for name in node.output if name and name not in self._hints}
        if unknown and not inferred and self.infer_others and self._symbolic_dims(node) is None:
            self._hints |= {n: t for n, t in self.infer_others(node).items() if n in unknown}
        for name in filter(None, node.output):
            kind = inferred.get(name) or self._hints.get(name) or onnx.TypeProto()
            dims = _read_dims(kind)
            better = self._symbolic_dims(node)
            if better is None and (name not in inferred or dims is None):
                better = dims = self._told(node, name)
            if nodes.operator(node) in _QUANTIZED:
                kind = self.types[node.input[_QUANTIZED[nodes.operator(node)]]]
            self._define(name, kind, dims if better is None else better)
        dtype = self.dtype(node.output[0])
        if dtype is not None and not node.domain:
            try:
                value = self._evaluate(node, dtype)
            except (IndexError, ValueError) as error:
                raise ValueError(f"{nodes.describe(node)} is invalid: {error}") from error
            if value is not None and np.size(value) <= folding.LARGEST:
                self._values[node.output[0]] = np.asarray(value, object)

    def _told(self, node: onnx.NodeProto, name: str) -> list[Size | None] | None:
        """The rank that a batch showed, or else that the file declares."""
        if name in self._ranks:
            return [None] * self._ranks[name]
        # Without axes, a Squeeze has the declared rank only for some sizes of batch.
        unsure = node.op_type == "Squeeze" and not any(node.input[1:])
        if unsure or not self._unsure.isdisjoint(edges.reads(node)):
            self._unsure.add(name)
            return None
        if name not in self._hints:
            return None
        self.hinted.append(name)
        dims = _read_dims(self._hints[name])
        return dims and [None] * len(dims)

    def _define(self, name: str, kind: onnx.TypeProto, dims: Sequence[Size | None] | None) -> None:
        self.types[name] = kind
        self._dims.pop(name, None)  # Two subgraphs may use the same name.
        self._values.pop(name, None)
        if dims is None:
            return
        sizes: list[Size] = []
        for axis, size in enumerate(dims):
            if not isinstance(size, int):
                if size is None or not all(part in self.origins for part in size.split("|")):
                    size = f"#{len(self.origins)}"
                self.origins.setdefault(size, (name, axis))
            sizes.append(size)
        self._dims[name] = tuple(sizes)
        self.types[name] = helper.make_tensor_type_proto(kind.tensor_type.elem_type, sizes)

    def _infer(
        self, node: onnx.NodeProto, types: Mapping[str, onnx.TypeProto]
    ) -> dict[str, onnx.TypeProto]:
        """ONNX's own inference, for one node."""
        names = edges.reads(node)
        if node.domain or not all(types[name].WhichOneof("value") for name in names):
            return {}
        if node.op_type == "Identity":
            return {node.output[0]: types[names[0]]}
        if node.op_type == "Constant" and (value := node.attribute[0].t).data_type:
            return {node.output[0]: helper.make_tensor_type_proto(value.data_type, value.dims)}
        constants = {name: self.constant(name) for name in names}
        try:
            return onnx.shape_inference.infer_node_outputs(
                onnx.defs.get_schema(node.op_type, self.opset),
                node,
                {"": onnx.TypeProto()} | {name: types[name] for name in names},
                {n: storage.to_proto(n, c) for n, c in constants.items() if c is not None},
                opset_imports=[helper.make_opsetid("", self.opset)],
                ir_version=IR_VERSION,
            )
        except (
            onnx.defs.SchemaError,
            onnx.checker.ValidationError,
            onnx.shape_inference.InferenceError,
            ValueError,  # For an input whose type is not known.
        ):
            return {}  # The runtime is the judge of validity, and has operators of its own.

    def _infer_bfloat16(self, node: onnx.NodeProto) -> dict[str, onnx.TypeProto]:
        """PyTorch also exports that type to operators that take it only from opset 22 on."""
        given = {name: self.types[name] for name in edges.reads(node)}
        narrow, wide = onnx.TensorProto.BFLOAT16, onnx.TensorProto.FLOAT
        if (widened := _retyped(given, narrow, wide)) == given:
            return {}
        return _retyped(self._infer(node, widened), wide, narrow)

    def _symbolic_dims(self, node: onnx.NodeProto) -> Sequence[Size | None] | None:
        """The output's shape, for the operators where ONNX would lose track of symbols."""
        shapes = [dims for name in node.input if (dims := self.dims(name)) is not None]
        complete = len(shapes) == len(list(filter(None, node.input)))
        match nodes.operator(node):
            case op_type if op_type in _BROADCASTING and complete:
                return broadcast(*shapes)
            case "MatMul" if complete and min(map(len, shapes)) >= 2:
                a, b = shapes
                return (*broadcast(a[:-2], b[:-2]), a[-2], b[-1])
            case "Einsum" if complete:
                terms, result = explicit(nodes.attributes(node)["equation"], list(map(len, shapes)))
                pairs = [
                    p for t, s in zip(terms, shapes, strict=True) for p in zip(t, s, strict=True)
                ]
                return [broadcast(*((s,) for c, s in pairs if c == label))[0] for label in result]
            case "MaxPool" | "AveragePool" | "LpPool" if shapes:
                # At the end of an axis, ONNX's inference and the runtimes disagree.
                if nodes.attributes(node).get("ceil_mode"):
                    return [*shapes[0][:2], *[None] * (len(shapes[0]) - 2)]
            case "ConvTranspose" if shapes:  # Likewise, where the padding is not spelled out.
                options = nodes.attributes(node)
                if "output_shape" in options or "SAME" in options.get("auto_pad", ""):
                    return [shapes[0][0], *[None] * (len(shapes[0]) - 1)]
            case "Resize" if any(node.input[3:]) and "axes" not in nodes.attributes(node):
                if nodes.attributes(node).get("keep_aspect_ratio_policy", "stretch") == "stretch":
                    return self.sizes(node.input[3]) or None
            case "com.microsoft.GatherBlockQuantized" if complete:
                options, (*first, last) = nodes.attributes(node), shapes[0]
                if self.dtype(node.input[0]) == np.uint8:
                    last = last * 8 // options.get("bits", 4) if isinstance(last, int) else "?"
                axis, table = options.get("gather_axis", 0) % len(shapes[0]), [*first, last]
                return [*table[:axis], *shapes[1], *table[axis + 1 :]]
            case op_type if op_type in _QUANTIZED and complete:
                options = nodes.attributes(node)
                return [*shapes[0][:-1], options["N" if options.get("transB", 1) else "K"]]
            case "ConstantOfShape":
                return self.sizes(node.input[0])
            case "Reshape" if (sizes := self.sizes(node.input[1])) is not None:
                copies_zeros = not nodes.attributes(node).get("allowzero")
                partial = self._values.get(node.input[1], np.array(sizes, object)).ravel().tolist()
                return _plain(_reshaped(self.dims(node.input[0]), partial, copies_zeros))
            case "Expand" if complete and (sizes := self.sizes(node.input[1])) is not None:
                return broadcast(shapes[0], tuple("?" if s is None else s for s in sizes))
            case "Slice" if complete and not all(
                self.constant(name) is not None for name in node.input[1:] if name
            ):
                axes = self.sliced_axes(node)
                return [None if axes is None or i in axes else s for i, s in enumerate(shapes[0])]
        return None

    def _dims_of_layer(self, node: onnx.NodeProto) -> list[Sequence[Size | None] | None]:
        """The shape of each output of a whole layer."""
        x, *others = (self.dims(name) for name in node.input if name)
        if node.op_type == "BatchNorm":
            return [x, *[(1, x[1] if x else None, 1)] * 2]
        if node.op_type in ("CrossEntropy", "Differentiated"):
            return [others[0] if node.op_type == "CrossEntropy" else ()]
        options = nodes.attributes(node)
        if node.op_type == "NarrowProduct":
            return [x and (*x[:-1], options["rows" if options["transB"] else "columns"])]
        known = [dims for dims in others if dims is not None]
        if x is None or len(known) < len(others):
            return [None] * len(node.output)
        if node.op_type != "Attention":
            return [broadcast(x, *known)]
        batches = [dims[:-2] for dims in (x, *known)]
        if "groups" in options:
            heads = options["shared"] * options["groups"]
            batches[1:3] = [(dims[0], heads) for dims in batches[1:3]]
        return [(*broadcast(*batches), x[-2], known[1][-1])]

    def sliced_axes(self, node: onnx.NodeProto) -> list[int] | None:
        """The axes of a Slice node, counted from the front, if they are known."""
        dims, starts = self.dims(node.input[0]), self.sizes(node.input[1])
        if len(node.input) < 4 or not node.input[3]:
            return None if starts is None else list(range(len(starts)))
        axes = self.constant(node.input[3])
        return None if axes is None or not dims else [int(axis) % len(dims) for axis in axes]

    def sizes(self, name: str) -> list[Size | None] | None:
        """The entries of a vector of sizes."""
        if name in self._values:
            return _plain(self._values[name].flat)
        match self.dims(name):
            case (int(length),):
                return [None] * length
        return None

    def _evaluate(self, node: onnx.NodeProto, dtype: np.dtype) -> Any:
        options = nodes.attributes(node)
        if isinstance(tensor := options.get("value"), onnx.TensorProto):
            if math.prod(tensor.dims) > folding.LARGEST:
                return None
            options["value"] = storage.read(tensor)
        if node.op_type == "Constant":
            [(form, value)] = options.items()
            return None if form == "sparse_value" else np.asarray(value, dtype)
        if node.op_type == "Shape":
            dims = self.dims(node.input[0])
            return dims and np.array(dims[options.get("start") : options.get("end")], object)
        inputs = [self._partial(name) for name in node.input]
        values = [value for value in inputs if value is not None]
        if len(values) < len(inputs):
            return None
        return folding.fold(node.op_type, values, options, dtype)

    def _partial(self, name: str) -> np.ndarray | None:
        if name in self._values:
            return self._values[name]
        if self.dtype(name) == np.int64:
            match self.dims(name):
                case ():
                    return np.full((), None)
                case (int(length),) if length <= folding.LARGEST:
                    return np.full(length, None)
        return None


def _retyped(types: Mapping[str, onnx.TypeProto], old: int, new: int) -> dict[str, onnx.TypeProto]:
    copies = {name: copy.copy(kind) for name, kind in types.items()}
    for kind in (kind for kind in copies.values() if kind.tensor_type.elem_type == old):
        kind.tensor_type.elem_type = new
    return copies


def _read_dims(kind: onnx.TypeProto) -> list[Size | None] | None:
    if not kind.tensor_type.HasField("shape"):
        return None
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in kind.tensor_type.shape.dim
    ]


def _plain(sizes: Iterable[Any]) -> list[Size | None]:
    return [None if isinstance(size, folding.Derived) else size for size in sizes]


def _reshaped(old: Dims | None, sizes: list[Any], copies_zeros: bool) -> list[Any]:
    """Resolve the 0 and the -1 of a Reshape."""
    if old is None:
        return [None if size in (0, -1) else size for size in sizes]
    new = [old[axis] if copies_zeros and size == 0 else size for axis, size in enumerate(sizes)]
    if -1 not in new:
        return new
    left = [size for size in old if isinstance(size, str)]
    missing: Size | None = None
    factors = [own for size in new for own in folding.factors(size)]
    for size in factors:
        if not isinstance(size, int):
            if size not in left:
                break
            left.remove(size)
    else:
        total = math.prod(size for size in old if isinstance(size, int))
        given = math.prod(size for size in factors if isinstance(size, int) and size != -1)
        if not left and given:
            missing = total // given
        elif len(left) == 1 and total == given:
            missing = left[0]
    return [missing if size == -1 else size for size in new]


def explicit(equation: str, ranks: list[int]) -> tuple[list[str], str]:
    """The labels of an Einsum's operands and result, with nothing left implied."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        once = (label for label in left if label.isalpha() and left.count(label) == 1)
        result = "..." + "".join(sorted(once))
    terms = left.split(",")
    widths = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    spare = "".join(label for label in string.ascii_letters if label not in left)[: max(widths)]
    terms = [t.replace("...", spare[len(spare) - w :]) for t, w in zip(terms, widths, strict=True)]
    return terms, result.replace("...", spare)
