"""Tell a model's parameters from its constants. ONNX stores both as initializers."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from functools import partial

import numpy as np
import onnx

from ort_optim.ir import edges, nodes
from ort_optim.model import branches, modes, storage
from ort_optim.model.notes import Notes
from ort_optim.names import matches
from ort_optim.recorder import Recorder

# Float inputs that only say how to compute, and get no gradient.
SETTINGS: dict[str, Container[int]] = {
    "CastLike": (1,),
    "Dropout": (1,),
    "MelWeightMatrix": (3, 4),
    "OneHot": (0, 1),
    "Resize": (1, 2),
    "Upsample": (1,),
    "RotaryEmbedding": (1, 2),
    "com.microsoft.RotaryEmbedding": (2, 3),
    "com.microsoft.GroupQueryAttention": (7, 8),
    # The scales of quantized values.
    **{f"{domain}QuantizeLinear": (1,) for domain in ("", "com.microsoft.")},
    **{f"{domain}DequantizeLinear": (1,) for domain in ("", "com.microsoft.")},
    "QLinearConv": (1, 4, 6),
    "QLinearMatMul": (1, 4, 6),
    "com.microsoft.QGemm": (1, 4, 7),
    "com.microsoft.QAttention": (3, 4),
    "com.microsoft.QLinearAdd": (1, 4, 6),
    "com.microsoft.QLinearMul": (1, 4, 6),
    "com.microsoft.DynamicQuantizeMatMul": (2,),
    "com.microsoft.DynamicQuantizeLSTM": (8, 10),
    "com.microsoft.MatMulIntegerToFloat": (2, 3),
    "com.microsoft.MatMulNBits": (2, 3),
    "com.microsoft.MatMulBnb4": (2,),
    "com.microsoft.GatherBlockQuantized": (2,),
    **{
        f"com.microsoft.QLinear{name}": (1, 3)
        for name in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")
    },
}
# An initializer that reaches a setting through these is still one.
_ON_THE_WAY = (
    *("Cast", "Concat", "Expand", "Gather", "Identity", "Mul"),
    *("Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"),
)

_GENERATED_NAME = re.compile(r"^(onnx::|val_\d|scalar_tensor|/|\d+$)|const", re.IGNORECASE)
_LIFTED_CONSTANT = re.compile(r"/Constant(_\d+)?_output_0$")
_PARAMETER_NAME = re.compile(r"weight|bias", re.IGNORECASE)
_BUFFER_NAME = re.compile(
    r"(^|\.)(\w*inv_freq|running_mean|running_var|cos_cached|sin_cached|forward_basis_buffer)$"
)
_ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Max", "Min", "Pow", "Where", "Clip"}
_KEEPING_INPUTS = ("Cast", "Concat", "Flatten", "Identity", "Log", "Reshape", "Slice", "Transpose")
_LARGEST_MASK = 2**22  # In elements; saves a pass over every embedding table.


def find(model: onnx.ModelProto, arrays: Mapping[str, np.ndarray]) -> set[str]:
    """The initializers that are parameters."""
    return set(arrays) - set(constants(model, arrays))


def constants(model: onnx.ModelProto, arrays: Mapping[str, np.ndarray]) -> dict[str, str]:
    """The other initializers, each with the reason. See docs/models.md for the cases."""
    return by_use(model, arrays) | by_value(model, arrays)


def by_value(model: onnx.ModelProto, arrays: Mapping[str, np.ndarray]) -> dict[str, str]:
    """The constants that their own name, value or marking gives away."""
    notes = Notes(model)
    statistics = _statistics(model.graph)

    def reason(name: str, array: np.ndarray) -> str | None:
        if array.dtype not in storage.FLOATS or array.size == 0:
            return "not floats"
        if name in statistics:
            return "a running statistic"
        if (marked := notes.is_parameter(name)) is not None:
            return None if marked else "no parameter, says the exporter"
        if _LIFTED_CONSTANT.search(name) or (array.size == 1 and _GENERATED_NAME.search(name)):
            return "a generated name"
        if array.ndim == 0 and model.producer_name != "pytorch":
            return None if _PARAMETER_NAME.search(name) else "a scalar"
        return "a mask" if is_mask(array) else None

    return {name: why for name, array in arrays.items() if (why := reason(name, array))}


def _statistics(graph: onnx.GraphProto) -> set[str]:
    return {n for node in modes.normalizations(edges.flattened(graph.node)) for n in node.input[3:]}


def by_use(model: onnx.ModelProto, arrays: Mapping[str, np.ndarray]) -> dict[str, str]:
    """The constants that only their readers, or an exporter's habits, give away."""
    notes, uses, settings = Notes(model), _uses(model.graph), _settings(model.graph)
    has_variables = model.producer_name == "tf2onnx" and any("ReadVariableOp" in n for n in arrays)
    normalizers = _normalizers(model.graph, arrays)

    def reason(name: str) -> str | None:
        if name in settings:
            return f"a setting of {settings[name]}"
        # The converter gives a name like const_fold_opt__7 to a variable that it has reshaped.
        named = "ReadVariableOp" in name or name.startswith("const_fold_opt")
        named |= name in notes.head
        if has_variables and not named and all(op in _ELEMENTWISE for op, _ in uses[name]):
            return "no TensorFlow variable"
        if notes.is_parameter(name) is not None:
            return None
        if _BUFFER_NAME.search(name):
            return "a buffer, by its name"
        if model.producer_name != "pytorch" or _PARAMETER_NAME.search(name):
            return None
        if name in normalizers:
            return "it normalizes an input"
        added = {op for op, _ in uses[name]} <= {"Add", "Slice", "Shape"}
        return "a table of sines and cosines" if added and _is_sinusoid(arrays[name]) else None

    return {name: why for name in arrays if (why := reason(name))}


def _settings(graph: onnx.GraphProto) -> dict[str, str]:
    """The values that end up only in settings, each with an operator that it is one of.

    `quantize_dynamic` writes the scales of an integer product as a factor after it.
    """
    body = list(edges.flattened(graph.node))
    products = {n.output[0]: n.op_type for n in body if n.op_type.endswith("Integer")}
    for node in body:
        if node.op_type == "Cast" and node.input[0] in products:
            products[node.output[0]] = products[node.input[0]]
    found, ordinary = dict[str, str](), {value.name for value in graph.output}
    for node in reversed(body):
        op_type, result = nodes.operator(node), node.output[0]
        reader = found.get(result) if op_type in _ON_THE_WAY and result not in ordinary else None
        if op_type == "Mul" and node.input[0] in products:
            reader = products[node.input[0]]
        for index, name in enumerate([*node.input, *edges.captured(node)]):
            if reader or index in SETTINGS.get(op_type, ()):
                found[name] = reader or op_type
            elif op_type not in ("Shape", "Size"):
                ordinary.add(name)
    return {name: reader for name, reader in found.items() if name not in ordinary}


def _normalizers(graph: onnx.GraphProto, stored: Collection[str]) -> set[str]:
    """The values that an input is shifted by, or divided by, before any layer has read it."""
    plain = {value.name for value in graph.input if value.name not in stored}
    from_data, found, shifted = edges.computed_from(graph.node, plain), set[str](), set[str]()
    for node in graph.node:
        data = [name for name in node.input if name in from_data]
        if not data or not plain.issuperset(data):
            continue
        others = [name for name in node.input if name and name not in from_data]
        if node.op_type in _KEEPING_INPUTS:
            plain.update(node.output)
        elif node.op_type in ("Sub", "Div") and node.input[0] in plain:
            found.update(others)
            plain.update(node.output)
            shifted.update(node.output if node.op_type == "Sub" and others else ())
        elif node.op_type == "Mul" and shifted.issuperset(data):  # By the deviation's reciprocal.
            found.update(others)
        elif node.op_type == "Mul" and not edges.contents_behind(graph.node, others) & {*stored}:
            plain.update(node.output)
    return edges.contents_behind(graph.node, found)


def _is_sinusoid(array: np.ndarray) -> bool:
    """Whether it holds the positional encodings of Vaswani et al., in either of their layouts."""
    if array.dtype not in storage.FLOATS or array.ndim < 2 or array.shape[-1] % 2 or not array.size:
        return False
    squares = array.reshape(-1, array.shape[-1])[-2:].astype(np.float32) ** 2
    layouts = (squares[:, ::2], squares[:, 1::2]), np.split(squares, 2, axis=1)
    return any(np.allclose(a + b, 1, atol=1e-2) for a, b in layouts) and bool(np.ptp(squares))


def is_mask(array: np.ndarray) -> bool:
    return array.size <= _LARGEST_MASK and float(array.min()) <= -1e30


def _uses(graph: onnx.GraphProto) -> dict[str, list[tuple[str, int]]]:
    """Each value's readers, as the operator and the position among its inputs."""
    uses = defaultdict(list)
    for node in edges.flattened(graph.node):
        for index, name in enumerate([*node.input, *edges.captured(node)]):
            uses[name].append((nodes.operator(node), index))
    return uses


def lift_constants(
    model: onnx.ModelProto, arrays: dict[str, np.ndarray], trainable: Sequence[str]
) -> set[str]:
    """Make initializers of the `Constant` nodes that are weights, and return their names.

    They are those that `trainable` names, or the likely ones if there is no float initializer.
    """
    read: dict[str, Callable[[], np.ndarray]] = {}
    graphs = [*branches.inner_graphs(model.graph), model.graph]
    for node in (node for graph in graphs for node in graph.node):
        if nodes.operator(node) == "Constant" and node.attribute:
            [form, *_] = node.attribute
            if form.name == "value_floats":
                read[node.output[0]] = partial(np.array, form.floats, np.float32)
            elif form.name == "value_float":
                read[node.output[0]] = partial(np.array, form.f, np.float32)
            elif storage.DTYPES.get(form.t.data_type, np.dtype(bool)) in storage.FLOATS:
                read[node.output[0]] = partial(storage.read, form.t)
    texts = [pattern for pattern in trainable if isinstance(pattern, str)]
    weights = {name for pattern in texts for name in matches(pattern, read, arrays)}
    lifted = set(weights)
    if not any(array.dtype in storage.FLOATS for array in arrays.values()):
        uses, settings = _uses(model.graph), _settings(model.graph)
        for name, values in ((name, reader()) for name, reader in read.items()):
            as_weights = [] if name in settings else [op for op, _ in uses[name]]
            is_bias = values.ndim and (not _GENERATED_NAME.search(name) or "Gemm" in as_weights)
            if (
                as_weights
                and (values.size > 1 or (values.size and is_bias))
                and not is_mask(values)
            ):
                lifted.add(name)
        weights |= lifted - _statistics(model.graph) - {n for n in lifted if _BUFFER_NAME.search(n)}
    arrays.update({name: reader() for name, reader in read.items() if name in lifted})
    names = Recorder([*arrays, *nodes.every_name(model.graph)] if lifted else ())
    for graph in graphs if lifted else ():
        for index in reversed(range(len(graph.node))):
            if graph.node[index].output[0] in lifted:
                del graph.node[index]
        if graph is not graphs[-1]:
            branches.keep_own_outputs(graph, names)
    return weights
