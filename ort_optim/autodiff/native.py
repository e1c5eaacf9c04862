"""Put our kernels in place of ONNX's lookups, convolutions and linear layers.

Those are one node each already, so a host without the kernels runs them as they are. Each finder
looks at a node of a tape, and may record another way to the same value.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ort_optim.autodiff.tape import Tape
from ort_optim.graph.contract import DOMAIN
from ort_optim.ir import nodes
from ort_optim.model.body import View
from ort_optim.model.lookups import reads_rows
from ort_optim.model.windows import Window

LOOKUP, BAGS = "Lookup", "LookupBags"  # The CPU's library has all kernels, and CUDA's the latter.
PRODUCT = "MatrixProduct"  # A session may leave this one out.
PRODUCTS = (PRODUCT, "NarrowProduct")


# Returns the node whose gradient rule applies to what it has recorded, or None for no kernel.
_Finder = Callable[[Tape, View], onnx.NodeProto | None]


def use_kernels(tape: Tape, body: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Change the recorded nodes of `body`, and return the forward pass to differentiate."""
    finders = {op: finder for op, (kernel, finder) in _FINDERS.items() if kernel in tape.fused}
    if not finders:
        return list(body)
    swept, taken, replaced = [], set[str](), dict[int, list[onnx.NodeProto]]()
    for node in body:
        if not taken.isdisjoint(node.output):
            replaced[id(node)] = []
            continue
        finder, found = finders.get(nodes.operator(node)), None
        if finder and tape.shapes.dtype(node.output[0]) is not None:
            own, found = tape.recorder.aside(partial(finder, tape, View(tape, node)))
            if found is not None:
                replaced[id(node)] = own or [node]
                taken.update(found.output, *(new.output for new in own))
        swept.append(node if found is None else found)
    recorded = tape.recorder.nodes
    recorded[:] = [new for node in recorded for new in replaced.get(id(node), [node])]
    return swept


def _kernel(
    node: View, name: str, inputs: Sequence[str], outputs: Sequence[str] = (), **attributes: Any
) -> onnx.NodeProto:
    """Record a kernel under the node's name, by default for the node's output."""
    outputs = outputs or node.proto.output[:1]
    made = helper.make_node(name, inputs, outputs, node.proto.name, domain=DOMAIN, **attributes)
    node.recorder.nodes.append(made)
    return made


def _is_float32(node: View, *names: str) -> bool:
    return all(node.body.shapes.dtype(name) == np.float32 for name in names)


def _works_on_last_axis(node: View) -> bool:
    return node.attributes.get("axis", -1) in (-1, len(node.known_dims() or ()) - 1)


def _lookup(tape: Tape, node: View) -> onnx.NodeProto | None:
    table = node.proto.input[0]
    if table not in tape.tables or not reads_rows(node) or not node.known_dims(1):
        return None
    ids = node.input(1).cast(np.int64)
    if table in tape.outside:
        _kernel(node, LOOKUP, [table, ids.name])
        return node.proto
    rows, negative = (node.recorder.fresh("rows", dtype) for dtype in (np.int64, np.float32))
    _kernel(node, "Rows", [table, ids.name], [rows.name, negative.name])
    tape.rows[table, node.proto.input[1]] = tape.assume(rows, node.known_dims(1) or ())
    tape.like[negative.name] = ()
    if flag := tape.negative.get(node.y.name):
        node.recorder.node("Cast", [negative], [tape.tensor(flag)], to=onnx.TensorProto.BOOL)
    _kernel(node, LOOKUP, [table, rows.name]).name = ""
    return node.proto


def _bags(tape: Tape, node: View) -> onnx.NodeProto | None:
    bag = tape.bags.get(node.y.name)
    if bag is None or bag.table not in tape.tables:
        return None
    rows = tape.rows.get((bag.table, bag.indices), tape.tensor(bag.indices))
    made = _kernel(node, BAGS, [bag.table, rows.name, bag.offsets])
    made.input.extend(filter(None, [bag.weights]))
    made.name = f"the bags of {bag.table}"
    return node.proto


def _convolution(tape: Tape, node: View) -> onnx.NodeProto | None:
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
    y = tape.kernel(name, [geometry, *operands], [node.y.name], group=groups)[0]
    differentiated = nodes.copy(node.recorder.nodes[-1])
    node.recorder.nodes[-1].name, differentiated.output[:] = node.proto.name, node.proto.output
    if node.has(2):
        y += node.input(2).op("Reshape", [-1] + [1] * window.rank)
        differentiated.input.append(node.proto.input[2])
    node.recorder.node("Identity", [y], [node.y])
    return differentiated


def _linear(tape: Tape, node: View) -> onnx.NodeProto | None:
    """With the bias that follows, if nothing else reads the value between."""
    options, y = node.attributes, node.y.name
    turned, matrix = options.get("transB", 0), _origin(node, 1)
    if (transpose := node.source(1, "Transpose")) is not None:
        turned, matrix = 1 - turned, _origin(transpose, 0)
    sizes = [size for size in tape.shapes.dims(matrix) or () if isinstance(size, int)]
    plain = (options.get("alpha", 1), options.get("beta", 1), options.get("transA", 0)) == (1, 1, 0)
    if not (plain and len(sizes) == tape.shapes.rank(matrix) == 2):
        return None
    if not min(sizes) or not node.known_dims() or not _is_float32(node, y):
        return None
    bias, row = list(filter(None, node.proto.input[2:])), (sizes[1 - turned],)
    if bias and tape.shapes.dims(bias[0]) != row:
        return None
    if not bias and [reader.op_type for reader in tape.readers[y]] == ["Add"]:
        add = View(tape, tape.readers[y][0])
        other = _origin(add, add.proto.input[0] == y)
        if other in tape.tables and tape.shapes.dims(other) == row:
            y, bias = add.y.name, [other]
    return _kernel(node, PRODUCT, [node.proto.input[0], matrix, *bias], [y], transB=turned)


def _origin(node: View, index: int) -> str:
    name = node.proto.input[index]
    while (writer := node.body.writers.get(name)) is not None and writer.op_type == "Identity":
        name = writer.input[0]
    return name


def _relu(tape: Tape, node: View) -> onnx.NodeProto | None:
    """Only its gradient has a kernel."""
    if not _is_float32(node, node.y.name):
        return None
    return helper.make_node("Relu", node.proto.input, node.proto.output, domain=DOMAIN)


def _softmax(tape: Tape, node: View) -> onnx.NodeProto | None:
    """Likewise."""
    if not _works_on_last_axis(node) or not _is_float32(node, node.y.name):
        return None
    return helper.make_node("Softmax", node.proto.input, node.proto.output, domain=DOMAIN)


# By operator, the kernel that a host must have, and what finds a use for it.
_FINDERS: dict[str, tuple[str, _Finder]] = {
    "Gather": (LOOKUP, _lookup),
    "ScatterElements": (BAGS, _bags),
    **dict.fromkeys(("Conv", "ConvTranspose"), ("Convolution", _convolution)),
    **dict.fromkeys(("MatMul", "Gemm"), (PRODUCT, _linear)),
    "Relu": ("ReluGradient", _relu),
    "Softmax": ("SoftmaxGradient", _softmax),
}
