"""Write ONNX nodes as arithmetic. Every graph in the package is emitted through `Recorder`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from ort_optim.ir import edges

T = TypeVar("T")

# The newest that ONNX Runtime 1.19.2 loads everywhere; `onnx` would stamp its own.
IR_VERSION = 9
OPSET = 18

Operand: TypeAlias = "Tensor | float | Sequence[int] | np.ndarray | np.generic | None"
Shape: TypeAlias = Sequence[int | str | None]

_PREDICATES = frozenset(
    {"And", "Equal", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less", "LessOrEqual"}
    | {"Not", "Or", "Xor"}
)


def _binary(op_type: str, *, swapped: bool = False) -> Callable[[Tensor, Operand], Tensor]:
    def method(self: Tensor, other: Operand) -> Tensor:
        operands = (other, self) if swapped else (self, other)
        return self.recorder.op(op_type, *operands)

    return method


@dataclass(frozen=True, eq=False)
class Tensor:
    """A named value in a graph. Its operators append nodes to its recorder."""

    recorder: Recorder
    name: str
    dtype: np.dtype

    __array_ufunc__ = None  # Makes `numpy_scalar * tensor` call `__rmul__`.

    __add__, __radd__ = _binary("Add"), _binary("Add", swapped=True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", swapped=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", swapped=True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", swapped=True)
    __pow__, __rpow__ = _binary("Pow"), _binary("Pow", swapped=True)
    __floordiv__ = _binary("Div")  # For integers that are not negative: ONNX truncates.
    __mod__ = _binary("Mod")
    __lt__, __le__ = _binary("Less"), _binary("LessOrEqual")
    __gt__, __ge__ = _binary("Greater"), _binary("GreaterOrEqual")
    __and__, __or__ = _binary("And"), _binary("Or")
    equals = _binary("Equal")

    def __neg__(self) -> Tensor:
        return self.op("Neg")

    def __invert__(self) -> Tensor:
        return self.op("Not")

    def __abs__(self) -> Tensor:
        return self.op("Abs")

    def __bool__(self) -> bool:
        raise TypeError(f"{self.name!r} has no value while the graph is built; use where()")

    def op(self, op_type: str, *others: Operand, **attributes: Any) -> Tensor:
        """Apply an operator with this tensor as its first input."""
        return self.recorder.op(op_type, self, *others, **attributes)

    def sqrt(self) -> Tensor:
        return self.op("Sqrt")

    def exp(self) -> Tensor:
        return self.op("Exp")

    def log(self) -> Tensor:
        return self.op("Log")

    def sigmoid(self) -> Tensor:
        return self.op("Sigmoid")

    def sum(self, axis: int | None = None) -> Tensor:
        return self._reduced("ReduceSum", axis)

    def mean(self, axis: int | None = None) -> Tensor:
        return self._reduced("ReduceMean", axis)

    def _reduced(self, op_type: str, axis: int | None) -> Tensor:
        return self.op(op_type, *([] if axis is None else [[axis]]), keepdims=0)

    def cast(self, dtype: DTypeLike) -> Tensor:
        if np.dtype(dtype) == self.dtype:
            return self
        return self.op("Cast", dtype=dtype, to=element_type(dtype))

    def where(self, chosen: Operand, otherwise: Operand) -> Tensor:
        """`chosen` where this boolean tensor is true, else `otherwise`."""
        return self.op("Where", chosen, otherwise)


class Recorder:
    """Collects the nodes of one graph or function body, under names that never collide."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._names = set(reserved)
        self._suffixes: dict[str, int] = {}
        self._constants: dict[tuple[np.dtype, tuple[int, ...], bytes], Tensor] = {}

    def claim(self, name: str) -> str:
        """Reserve `name`, or `name_2`, `name_3`, ... if it is taken."""
        claimed = name
        while claimed in self._names:
            self._suffixes[name] = self._suffixes.get(name, 1) + 1
            claimed = f"{name}_{self._suffixes[name]}"
        self._names.add(claimed)
        return claimed

    def tensor(self, name: str, dtype: DTypeLike) -> Tensor:
        """Refer to a value by its exact name: an input, or an output still to be written."""
        self._names.add(name)
        return Tensor(self, name, np.dtype(dtype))

    def fresh(self, hint: str, dtype: DTypeLike) -> Tensor:
        """A new value named after `hint`."""
        return Tensor(self, self.claim(hint), np.dtype(dtype))

    def constant(self, value: Any, dtype: DTypeLike | None = None) -> Tensor:
        array = np.asarray(value, dtype)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            proto = numpy_helper.from_array(array)
            self._constants[key] = self.op("Constant", dtype=array.dtype, value=proto)
        return self._constants[key]

    def op(
        self, op_type: str, *inputs: Operand, dtype: DTypeLike | None = None, **attributes: Any
    ) -> Tensor:
        """Append a node with one output, whose type is `dtype` or follows from the operator."""
        if dtype is None:
            if op_type in _PREDICATES:
                dtype = np.bool_
            elif op_type in ("Shape", "Size"):
                dtype = np.int64
            else:
                dtype = _operand_type(op_type, inputs)
        output = self.fresh(op_type.lower(), dtype)
        self.node(op_type, inputs, [output], **attributes)
        return output

    def node(
        self, op_type: str, inputs: Sequence[Operand], outputs: Sequence[Tensor], **attributes: Any
    ) -> onnx.NodeProto:
        """Append a node that writes `outputs`.

        Among the inputs, a Python number takes the type of the tensors beside it, a list or
        tuple is int64 (axes, a shape), NumPy values keep their type, and None is left out.
        """

        def name(operand: Operand) -> str:
            if operand is None:
                return ""
            if isinstance(operand, Tensor):
                return operand.name
            if isinstance(operand, np.ndarray | np.generic):
                return self.constant(operand).name
            if isinstance(operand, Sequence):
                return self.constant(operand, np.int64).name
            return self.constant(operand, _operand_type(op_type, inputs)).name

        names = [name(operand) for operand in inputs]
        node = helper.make_node(op_type, names, [output.name for output in outputs], **attributes)
        self.nodes.append(node)
        return node

    def branch(
        self,
        condition: Tensor,
        then: Callable[[], Sequence[Tensor]],
        otherwise: Callable[[], Sequence[Tensor]],
    ) -> list[Tensor]:
        """An `If` whose branches are whatever the two functions record."""
        then_graph, results = self.subgraph("then", then)
        else_graph, _ = self.subgraph("else", otherwise)
        outputs = [self.fresh("if", result.dtype) for result in results]
        self.node("If", [condition], outputs, then_branch=then_graph, else_branch=else_graph)
        return outputs

    def aside(self, record: Callable[[], T]) -> tuple[list[onnx.NodeProto], T]:
        """The nodes that `record` appends, kept out of this graph, and what it returns."""
        outer = self.nodes, self._constants
        self.nodes, self._constants = [], {}
        try:
            result = record()
            return self.nodes, result
        finally:
            self.nodes, self._constants = outer

    def subgraph(
        self, name: str, record: Callable[[], Sequence[Tensor]], inputs: Sequence[Tensor] = ()
    ) -> tuple[onnx.GraphProto, list[Tensor]]:
        """A graph of what the results of `record` need, and those results."""
        body, results = self.aside(lambda: self.own(record()))
        given, made = ([value_info(tensor, None) for tensor in side] for side in (inputs, results))
        body = edges.prune(body, [result.name for result in results])
        return helper.make_graph(body, self.claim(name), given, made), results

    def own(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """`tensors` as outputs of the current graph: each written once, by one of its nodes."""
        unclaimed = {name for node in self.nodes for name in node.output}
        outputs = []
        for tensor in tensors:
            outputs.append(tensor if tensor.name in unclaimed else tensor.op("Identity"))
            unclaimed.discard(tensor.name)
        return outputs


def _operand_type(op_type: str, inputs: Sequence[Operand]) -> np.dtype:
    for operand in inputs[1:] if op_type == "Where" else inputs:
        if isinstance(operand, Tensor | np.ndarray | np.generic):
            return operand.dtype
    return np.dtype(np.float32)


def size_of(shape: Tensor) -> Tensor:
    """The number of elements in a tensor of that shape. `Size` has no bfloat16 kernel."""
    return shape.op("Concat", [1], axis=0).op("ReduceProd", keepdims=0)  # The 1 is for a scalar.


def count_of(size: Tensor) -> Tensor:
    """A size as a float32 scalar. A GPU gets it as the argument of a kernel, and needs no copy."""
    count = size.cast(np.float32)
    return count.op("Range", count * 2 + 1, count * 2 + 2).op("Reshape", [])


def exactly(tensor: Tensor, shape: Tensor) -> Tensor:
    """`tensor`, or a failed run if it has another shape, which later operators might broadcast."""
    return tensor.op("Reshape", tensor.op("Shape").equals(shape).where(shape, -2), allowzero=1)


def count_up_to(size: Tensor) -> Tensor:
    """0, 1, ..., `size` - 1, where `size` has one element."""
    return size.recorder.op("Range", 0, size.op("Reshape", []), 1)


def split(x: Tensor, count: int, sizes: Operand = None) -> list[Tensor]:
    """Cut the last axis into so many parts: equal ones, or of those sizes."""
    parts = [x.recorder.fresh("part", x.dtype) for _ in range(count)]
    equal = count if sizes is None else None
    x.recorder.node("Split", [x] if equal else [x, sizes], parts, axis=-1, num_outputs=equal)
    return parts


def element_type(dtype: DTypeLike) -> int:
    """The `onnx.TensorProto` code of a NumPy type."""
    if np.dtype(dtype).name == "bfloat16":
        return onnx.TensorProto.BFLOAT16
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def value_info(tensor: Tensor, shape: Shape | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(tensor.name, element_type(tensor.dtype), shape)


def make_model(
    graph: onnx.GraphProto, functions: Sequence[onnx.FunctionProto] = ()
) -> onnx.ModelProto:
    """Wrap `graph` at the pinned IR version and opset; other domains are at version 1."""
    domains = sorted({node.domain for node in edges.walk(graph.node)} - {""})
    opsets = [helper.make_opsetid("", OPSET), *(helper.make_opsetid(name, 1) for name in domains)]
    return helper.make_model(
        graph,
        ir_version=IR_VERSION,
        opset_imports=opsets,
        functions=functions,
        producer_name="ort-optim",
    )
