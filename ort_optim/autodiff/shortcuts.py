"""Put the CPU library's kernels in place of the standard operators that they stand for.

A tape holds the portable forward pass. Each finder here looks at one of its nodes, and may record
another way to the same value. The nodes that nothing then reads are pruned.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ort_optim.autodiff.tape import Tape
from ort_optim.graph.contract import DOMAIN
from ort_optim.ir import nodes
from ort_optim.model.body import Norm, View
from ort_optim.model.lookups import reads_rows
from ort_optim.model.windows import Window

LOOKUP = "Lookup"  # A library with this kernel has them all.
PRODUCT = "MatrixProduct"  # But a session may leave this one out.

_NARROWEST_MATRIX = 32  # Below this, a product is mostly the padding of its tiles.


@dataclass(frozen=True)
class _Context:
    tape: Tape
    tables: Collection[str]
    norms: Mapping[str, Norm]  # By the name of the mean.
    products: bool


# Returns the node whose gradient rule applies to what it has recorded, or None for no shortcut.
_Finder = Callable[[_Context, View], onnx.NodeProto | None]


def take_shortcuts(
    tape: Tape, tables: Collection[str], norms: Sequence[Norm], products: bool
) -> list[onnx.NodeProto]:
    """Change the tape's recorded nodes, and return the forward pass to differentiate."""
    context = _Context(tape, tables, {norm.mean: norm for norm in norms}, products)
    recorded, swept, taken = [], [], set[str]()
    for node in tape.forward:
        if not taken.isdisjoint(node.output):
            continue
        new, whole = [node], node
        finder = _FINDERS.get(nodes.operator(node))
        if finder and tape.shapes.dtype(node.output[0]) is not None:
            own, found = tape.recorder.aside(partial(finder, context, View(tape, node)))
            if found is not None:
                new, whole = own or new, found
                taken.update(found.output)
        recorded += new
        swept.append(whole)
    tape.recorder.nodes[: len(tape.forward)] = recorded
    return swept


def _kernel(
    node: View, name: str, inputs: Sequence[str], outputs: Sequence[str] = (), **attributes: Any
) -> onnx.NodeProto:
    """Record a kernel under the node's name, by default for the node's output."""
    tape, outputs = node.body, outputs or node.proto.output[:1]
    assert isinstance(tape, Tape)
    for output in outputs:
        tape.declare(output, like=output)
    made = helper.make_node(name, inputs, outputs, node.proto.name, domain=DOMAIN, **attributes)
    node.recorder.nodes.append(made)
    return made


def _is_float32(node: View, *names: str) -> bool:
    return all(node.body.shapes.dtype(name) == np.float32 for name in names)


def _works_on_last_axis(node: View) -> bool:
    return node.attributes.get("axis", -1) in (-1, len(node.known_dims() or ()) - 1)


def _lookup(context: _Context, node: View) -> onnx.NodeProto | None:
    table = node.proto.input[0]
    if table not in context.tables or not reads_rows(node) or not node.known_dims(1):
        return None
    _kernel(node, LOOKUP, [table, node.input(1).cast(np.int64).name])
    return node.proto


def _bags(context: _Context, node: View) -> onnx.NodeProto | None:
    bag = context.tape.bags.get(node.y.name)
    if bag is None or bag.table not in context.tables:
        return None
    made = _kernel(node, "LookupBags", [bag.table, bag.indices, bag.offsets])
    made.input.extend(filter(None, [bag.weights]))
    made.name = f"the bags of {bag.table}"
    return node.proto


def _convolution(context: _Context, node: View) -> onnx.NodeProto | None:
    """A transposed one is the gradient of a convolution from its output to its input."""
    options, dims = node.attributes, node.known_dims(1) or ()
    kernel = [size for size in dims[2:] if isinstance(size, int)]
    if not kernel or len(kernel) != len(dims) - 2 or not _is_float32(node, node.y.name):
        return None
    window, groups = Window(options, kernel), options.get("group", 1)
    x, w, same = node.x, node.input(1), window.auto_pad.startswith("SAME")
    sizes, start = x.op("Shape", start=2), node.recorder.constant(window.pads[: window.rank])
    padding = window.pads[: window.rank] + window.pads[window.rank :]
    if (window.pads < 0).any():
        return None
    if node.proto.op_type == "Conv":
        out = (sizes + (padding + window.strides - window.extent)) // window.strides
        if same:
            out = (sizes + (window.strides - 1)) // window.strides
            start = window.automatic_start(window.covered(out) - sizes)
        shape = x.op("Shape", end=1).op("Concat", w.op("Shape", end=1), out, axis=0)
        name, operands = "Convolution", [x, w, shape]
    elif same or "output_shape" in options:
        return None
    else:
        out = window.covered(sizes) + (np.int64(options.get("output_padding", 0)) - padding)
        shape = x.op("Shape", end=1).op(
            "Concat", w.op("Shape", start=1, end=2) * groups, out, axis=0
        )
        name, operands = "ConvolutionInputGradient", [shape, w, x]
    geometry = node.op("Concat", window.strides, window.dilations, start, axis=0)
    y = context.tape.kernel(name, [geometry, *operands], [node.y.name], group=groups)[0]
    whole = nodes.copy(node.recorder.nodes[-1])
    node.recorder.nodes[-1].name, whole.output[:] = node.proto.name, node.proto.output
    if node.has(2):
        y += node.input(2).op("Reshape", [-1] + [1] * window.rank)
        whole.input.append(node.proto.input[2])
    node.recorder.node("Identity", [y], [node.y])
    return whole


def _linear(context: _Context, node: View) -> onnx.NodeProto | None:
    """With the bias that follows, if nothing else reads the value between."""
    tape, options, y = context.tape, node.attributes, node.y.name
    turned, matrix = options.get("transB", 0), _origin(node, 1)
    if (transpose := node.source(1, "Transpose")) is not None:
        turned, matrix = 1 - turned, _origin(transpose, 0)
    sizes = [size for size in tape.shapes.dims(matrix) or () if isinstance(size, int)]
    plain = (options.get("alpha", 1), options.get("beta", 1), options.get("transA", 0)) == (1, 1, 0)
    if not (context.products and plain and len(sizes) == tape.shapes.rank(matrix) == 2):
        return None
    if min(sizes) < _NARROWEST_MATRIX or not node.known_dims() or not _is_float32(node, y):
        return None
    bias, row = list(filter(None, node.proto.input[2:])), (sizes[1 - turned],)
    if bias and tape.shapes.dims(bias[0]) != row:
        return None
    if not bias and [reader.op_type for reader in tape.readers[y]] == ["Add"]:
        add = View(tape, tape.readers[y][0])
        other = _origin(add, add.proto.input[0] == y)
        if other in context.tables and tape.shapes.dims(other) == row:
            y, bias = add.y.name, [other]
    return _kernel(node, PRODUCT, [node.proto.input[0], matrix, *bias], [y], transB=turned)


def _batch_norm(context: _Context, node: View) -> onnx.NodeProto | None:
    """With the ReLU or the clip that follows, if nothing else reads the value between."""
    tape, norm = context.tape, context.norms.get(node.y.name)
    if norm is None or norm.y not in tape.writers or not _is_float32(node, *norm.inputs):
        return None
    y, limits = norm.y, dict[str, Any]()
    while len(tape.readers[y]) == 1 and not limits:
        after = View(tape, tape.readers[y][0])
        given = {k: _scalar(after, i) for i, k in enumerate(("low", "high"), 1) if after.has(i)}
        if after.proto.op_type == "Relu":
            limits = {"low": 0.0, "open": 1}
        elif after.proto.op_type == "Clip" and None not in given.values():
            limits = given
        elif after.proto.op_type != "Identity":
            break
        y = after.y.name
    outputs = [y, norm.mean, norm.variance]
    return _kernel(node, "BatchNorm", norm.inputs, outputs, epsilon=norm.epsilon, **limits)


def _scalar(node: View, index: int) -> float | None:
    if root := node.source(index, "Sqrt"):
        return (square := _scalar(root, 0)) and math.sqrt(max(square, 0))
    value = node.constant(index)
    is_scalar = value is not None and value.size == 1 and value.ndim <= 1
    return float(value.item()) if value is not None and is_scalar else None


def _is(node: View | None, index: int, value: float) -> bool:
    return node is not None and math.isclose(_scalar(node, index) or 0, value, rel_tol=1e-6)


def _origin(node: View, index: int) -> str:
    name = node.proto.input[index]
    while (writer := node.body.writers.get(name)) is not None and writer.op_type == "Identity":
        name = writer.input[0]
    return name


def _gelu(context: _Context, node: View) -> onnx.NodeProto | None:
    """The product of x, 0.5 and 1 + Erf(x / sqrt(2)), in any order."""
    for side in (0, 1):
        inner = node.source(side, "Mul")
        factors = [(inner, 0), (inner, 1), (node, 1 - side)] if inner else []
        rest = [(view, i) for view, i in factors if not _is(view, i, 0.5)]
        for (view, i), (other, j) in (rest, rest[::-1]) if len(rest) == 2 else ():
            add, x = view.source(i, "Add", "Sum"), _origin(other, j)
            add = add if add and len(add.proto.input) == 2 else None
            erf = add and next((add.source(k, "Erf") for k in (0, 1) if _is(add, 1 - k, 1)), None)
            scaled = erf and erf.source(0, "Div", "Mul")
            if not scaled or _origin(scaled, 0) != x or not node.body.shapes.dims(x):
                continue
            power = 0.5 if scaled.proto.op_type == "Div" else -0.5
            if _is(scaled, 1, 2**power) and _is_float32(node, x):
                return _kernel(node, "Gelu", [x])
    return None


def _layer_norm(node: View, x: str, scale: str, bias: str, epsilon: float) -> onnx.NodeProto | None:
    dims = node.body.shapes.dims
    row = (dims(x) or ())[-1:]
    if not row or not dims(scale) == dims(bias) == row or not _is_float32(node, x, scale, bias):
        return None
    return _kernel(node, "LayerNorm", [x, scale, bias], epsilon=epsilon)


def _whole_layer_norm(context: _Context, node: View) -> onnx.NodeProto | None:
    if (
        not _works_on_last_axis(node)
        or not node.has(2)
        or any(context.tape.readers[n] for n in node.proto.output[1:] if n)
    ):
        return None
    x, scale, bias = node.proto.input
    return _layer_norm(node, x, scale, bias, node.attributes.get("epsilon", 1e-5))


def _spelled_layer_norm(context: _Context, node: View) -> onnx.NodeProto | None:
    """As exporters write it below opset 17."""

    def mean(view: View | None, index: int) -> View | None:
        found = view and view.source(index, "ReduceMean")
        axes = found.constant(1) if found and found.has(1) else None
        is_last = axes is not None and axes.tolist() == [-1]
        return found if found and is_last and found.attributes.get("keepdims", 1) else None

    scaled = node.source(0, "Mul")
    ratio = scaled and scaled.source(0, "Div")
    centered, root = (ratio and ratio.source(i, op) for i, op in enumerate(("Sub", "Sqrt")))
    padded = root and root.source(0, "Add")
    center, variance = mean(centered, 1), mean(padded, 0)
    square = variance and variance.source(0, "Pow")
    if not (scaled and centered and center and padded and square and _is(square, 1, 2)):
        return None
    x, epsilon = _origin(centered, 0), _scalar(padded, 1)
    if _origin(center, 0) != x or _origin(square, 0) != centered.y.name or epsilon is None:
        return None
    return _layer_norm(node, x, scaled.proto.input[1], node.proto.input[1], epsilon)


def _relu(context: _Context, node: View) -> onnx.NodeProto | None:
    """Only its gradient has a kernel."""
    if not _is_float32(node, node.y.name):
        return None
    return helper.make_node("Relu", node.proto.input, node.proto.output, domain=DOMAIN)


def _softmax(context: _Context, node: View) -> onnx.NodeProto | None:
    """Likewise."""
    if not _works_on_last_axis(node) or not _is_float32(node, node.y.name):
        return None
    return helper.make_node("Softmax", node.proto.input, node.proto.output, domain=DOMAIN)


_FINDERS: dict[str, _Finder] = {
    "Gather": _lookup,
    "ScatterElements": _bags,
    "Conv": _convolution,
    "ConvTranspose": _convolution,
    "MatMul": _linear,
    "Gemm": _linear,
    "ReduceMean": _batch_norm,
    "Mul": _gelu,
    "LayerNormalization": _whole_layer_norm,
    "Add": _spelled_layer_norm,
    "Relu": _relu,
    "Softmax": _softmax,
}
