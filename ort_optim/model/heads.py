"""Put a new linear head on a value of a backbone."""

from __future__ import annotations

import copy
import json
import math
import re
from collections.abc import Collection, Sequence

import numpy as np
import onnx

from ort_optim import arguments
from ort_optim.ir import nodes
from ort_optim.model import notes, storage, writing
from ort_optim.model.axes import feature_axis
from ort_optim.model.lowering import lower, opset_of
from ort_optim.model.shapes import fixed_sizes
from ort_optim.names import listed
from ort_optim.recorder import Recorder, Tensor, value_info

WEIGHT, BIAS = "head.weight", "head.bias"
_KEEPING_MASK = re.compile(r"(attention|input)_?masks?(:0)?$", re.IGNORECASE)
_ANY_MASK = re.compile("mask|pad|length", re.IGNORECASE)


def with_head(
    model: storage.Source,
    value: str,
    outputs: int | None = None,
    *,
    pooling: str | None = "mean",
    mask: str | bool = True,
    normalize: bool = False,
    axis: int | None = None,
    features: int | None = None,
    seed: int = 0,
) -> onnx.ModelProto:
    """A copy of `model` up to `value`, and then a linear layer, whose result is the only output.

    That is called `logits`, and has `outputs` numbers for each sample: classes, or quantities.
    Without `outputs` there is no layer, and the result is the pooled value, called `embedding`.

    pooling: over the positions of a sequence or an image: their `"mean"`, the `"first"`, or None,
        for a result at each.
    mask: the input that is 1 at the positions of the mean, or with a `~` first the one that is 0
        there. By default `attention_mask` or `input_mask`, if there is one. False counts them all.
    normalize: scale each result to a length of 1, so that a product of two is their cosine.
    axis: where the features are; by default, where the layer that makes `value` has them.
    features: how many there are, if the file does not tell.
    """
    outputs = outputs if outputs is None else arguments.integer("outputs", outputs, at_least=1)
    arguments.flag("normalize", normalize)
    arguments.choice("pooling", pooling, ("mean", "first", None))
    model, arrays = storage.load(model)
    graph = model.graph
    value = _dequantized(graph, value)
    made = [name for node in graph.node for name in node.output]
    if value not in made:
        raise ValueError(f"no node makes {value!r}; the last values are {listed(made[::-1], 12)}")
    inputs = {item.name: copy.deepcopy(item) for item in graph.input if item.name not in arrays}
    writing.keep_outputs(model, [value], arrays)
    dims, dtype, found = _described(model, arrays, value)
    rank = len(dims)
    axis = axis if axis is not None else -1 if rank == 2 else found
    if axis is None:
        raise ValueError(
            f"no layer tells which axis of {value!r}, {dims}, has the features; pass axis="
        )
    axis = arguments.integer("axis", axis, at_least=1 - rank, at_most=rank - 1) % rank
    size = dims[axis] if features is None else arguments.integer("features", features, at_least=1)
    if (size is None and outputs) or dims[axis] not in (None, size):
        raise ValueError(f"{value!r} has shape {dims}; pass features=, its size on axis {axis}")
    taken = {*arrays, *nodes.every_name(graph)}
    if outputs and not taken.isdisjoint([WEIGHT, BIAS]):
        raise ValueError(f"{value!r} comes after a layer called 'head'; choose a value before it")

    recorder, opset = Recorder([*taken, WEIGHT, BIAS]), opset_of(model.opset_import)
    x = recorder.tensor(value, dtype).cast(np.float32)
    positions = [other for other in range(1, rank) if other != axis]
    if positions and pooling == "first":
        for other in reversed(positions):
            x = x.op("Gather", np.int64(0), axis=other)
    elif positions and pooling and (name := _mask(mask, inputs, rank)):
        kept_input = inputs[name.removeprefix("~")]
        graph.input.extend([] if kept_input in graph.input else [kept_input])
        kind = storage.DTYPES[kept_input.type.tensor_type.elem_type]
        shares = recorder.tensor(kept_input.name, kind).cast(np.float32).op("Reshape", [0, 1, -1])
        shares = 1 - shares if name.startswith("~") else shares
        count = _reduced(shares, "ReduceSum", [2], opset < 13, keepdims=1)
        x = x if axis == 2 else x.op("Transpose", perm=[0, 2, 1])
        x = (shares / (count + 1e-12)).op("MatMul", x).op("Flatten")
    elif positions and pooling:
        x = _reduced(x, "ReduceMean", positions, opset < 18, keepdims=0)
    elif axis < rank - 1:
        x = x.op("Transpose", perm=[0, *positions, axis])
    kept = [] if pooling else positions
    if outputs and size:
        weight, bias = (recorder.tensor(name, np.float32) for name in (WEIGHT, BIAS))
        if kept:
            x = x.op("MatMul", weight.op("Transpose", perm=[1, 0])) + bias
        else:
            x = x.op("Gemm", weight, bias, transB=1)
        # PyTorch's default for a linear layer.
        random, bound = np.random.default_rng(arguments.integer("seed", seed)), 1 / math.sqrt(size)
        for name, shape in ((WEIGHT, (outputs, size)), (BIAS, (outputs,))):
            arrays[name] = random.uniform(-bound, bound, shape).astype(np.float32)
        entries = {entry.key: entry.value for entry in model.metadata_props}
        onnx.helper.set_model_props(model, entries | {notes.HEAD_KEY: json.dumps([WEIGHT, BIAS])})
    x = x.op("LpNormalization", axis=-1) if normalize else x
    result = recorder.fresh("logits" if outputs else "embedding", np.float32)
    if recorder.nodes:
        recorder.nodes[-1].output[0] = result.name
    else:
        recorder.node("Identity", [x], [result])
    nodes.name_all(recorder.nodes)
    graph.node.extend(recorder.nodes)
    del graph.output[:]
    graph.output.append(value_info(result, [*(dims[i] for i in (0, *kept)), outputs or size]))
    model.ir_version = max(model.ir_version, 4)  # Before that, each initializer was an input too.
    for name in list(arrays):
        graph.initializer.add().CopyFrom(storage.to_proto(name, arrays.pop(name)))
    return model


def _dequantized(graph: onnx.GraphProto, value: str) -> str:
    """The floats that the next layer sees, if `quantize_static` has made integers of `value`.

    It drops a ReLU where rounding to integers clips as well, so the floats before are not those.
    """

    def readers(name: str) -> list[onnx.NodeProto]:
        return [node for node in graph.node if name in node.input and node.op_type != "Shape"]

    made, found = {name for node in graph.node for name in node.output}, readers(value)
    if found and all(node.op_type == "QuantizeLinear" for node in found):
        after = readers(found[0].output[0])
        return after[0].output[0] if after and after[0].op_type == "DequantizeLinear" else value
    real = value.removesuffix("_quantized")
    name = integers = f"{real}_quantized"
    if real in made or integers not in made:
        return real if real in made else value
    while found := readers(name):  # The first to compute with it is given its scale.
        if found[0].op_type.startswith(("QLinear", "QGemm", "Dequantize")):
            at = list(found[0].input).index(name)
            inputs = found[0].input[at : at + 3]
            graph.node.add(op_type="DequantizeLinear", input=[integers, *inputs[1:]], output=[real])
            return real
        name = found[0].output[0]
    return value


def _mask(mask: str | bool, inputs: Collection[str], rank: int) -> str | None:
    """The choice of `with_head`, as a name."""
    if mask is True:
        found = [name for name in inputs if _KEEPING_MASK.search(name)]
        found = found or [name for name in inputs if _ANY_MASK.search(name)]
        if found and (len(found) > 1 or rank != 3 or not _KEEPING_MASK.search(found[0])):
            raise ValueError(
                f"the mean may have to leave out padding, as {listed(found)} suggests. Pass "
                "mask='name' for an input that is 0 at the padding, mask='~name' for one that is 1 "
                "there, or mask=False"
            )
        return next(iter(found), None)
    if mask is not False and rank != 3:
        raise ValueError(f"mask= is for a sequence, of three axes, and the value has {rank}")
    options = [*inputs, *(f"~{name}" for name in inputs)]
    return None if mask is False else arguments.choice("mask", mask, options)


def _described(
    model: onnx.ModelProto, arrays: dict[str, np.ndarray], value: str
) -> tuple[list[int | None], np.dtype, int | None]:
    """The shape, type and axis of features of the model's only output."""
    graph, small = model.graph, {n: a for n, a in arrays.items() if a.size <= 64}
    stored = {*arrays, *(tensor.name for tensor in graph.initializer)}
    inputs = [item for item in graph.input if item.name not in stored]
    inputs += [storage.declare(*item) for item in arrays.items() if item[0] not in small]
    constants = [*graph.initializer, *(storage.to_proto(*item) for item in small.items())]
    body = lower(model, inputs, constants, {node.op_type for node in graph.node})
    dims, dtype = body.shapes.dims(value), body.shapes.dtype(value)
    declared = [dim.dim_value or None for dim in graph.output[0].type.tensor_type.shape.dim]
    if dtype is None or dtype not in storage.FLOATS or len(dims or declared) < 2:
        raise ValueError(
            f"a head needs floats of shape [batch, ..., features]; {value!r} is {dtype} of "
            f"rank {len(dims or declared) or 'unknown'}"
        )
    sizes = fixed_sizes(dims or declared)
    if len(declared) == len(sizes):
        sizes[1:] = [size or said for size, said in zip(sizes[1:], declared[1:], strict=True)]
    weights = {name for name, array in arrays.items() if array.dtype in storage.FLOATS}
    return sizes, dtype, feature_axis(body, value, weights)


def _reduced(x: Tensor, op_type: str, axes: Sequence[int], old: bool, keepdims: int) -> Tensor:
    return (
        x.op(op_type, axes=axes, keepdims=keepdims)
        if old
        else x.op(op_type, axes, keepdims=keepdims)
    )
