"""Put a new linear head on a value of a backbone."""

from __future__ import annotations

import copy
import json
import math
from collections.abc import Sequence

import numpy as np
import onnx

from ort_optim import arguments
from ort_optim.ir import nodes
from ort_optim.ir.recorder import Recorder, Tensor, value_info
from ort_optim.model import notes, storage, writing
from ort_optim.model.lowering import lower, opset_of
from ort_optim.model.shapes import fixed_sizes
from ort_optim.names import listed

WEIGHT, BIAS, MASK = "head.weight", "head.bias", "attention_mask"


def with_head(
    model: storage.Source,
    value: str,
    outputs: int,
    *,
    pooling: str | None = "mean",
    axis: int | None = None,
    features: int | None = None,
    seed: int = 0,
) -> onnx.ModelProto:
    """A copy of `model` up to `value`, and then a linear layer, whose result is the only output.

    That is called `logits`, and has `outputs` numbers for each sample: classes, or quantities.

    pooling: over the positions of a sequence or an image: their `"mean"`, without the padding if
        the model has an input `attention_mask`; the `"first"`; or None, for a result at each.
    axis: where the features are. By default the last, but 1 from rank 4 on, as in images.
    features: how many there are, if the file does not tell.
    """
    outputs = arguments.integer("outputs", outputs, at_least=1)
    arguments.choice("pooling", pooling, ("mean", "first", None))
    model, arrays = storage.load(model)
    graph = model.graph
    made = [name for node in graph.node for name in node.output]
    if value not in made:
        raise ValueError(f"no node makes {value!r}; the last values are {listed(made[::-1], 12)}")
    masks = [copy.deepcopy(item) for item in graph.input if item.name == MASK]
    writing.keep_outputs(graph, [value], arrays)
    dims, dtype = _described(model, arrays, value)
    rank = len(dims)
    axis = (1 if rank > 3 else -1) if axis is None else axis
    axis = arguments.integer("axis", axis, at_least=1 - rank, at_most=rank - 1) % rank
    size = dims[axis] if features is None else arguments.integer("features", features, at_least=1)
    if size is None or dims[axis] not in (None, size):
        raise ValueError(f"{value!r} has shape {dims}; pass features=, its size on axis {axis}")
    taken = {*arrays, *nodes.every_name(graph)}
    if not taken.isdisjoint([WEIGHT, BIAS]):
        raise ValueError(f"{value!r} comes after a layer called 'head'; choose a value before it")

    recorder, opset = Recorder([*taken, WEIGHT, BIAS]), opset_of(model.opset_import)
    x = recorder.tensor(value, dtype).cast(np.float32)
    positions = [other for other in range(1, rank) if other != axis]
    if positions and pooling == "first":
        for other in reversed(positions):
            x = x.op("Gather", np.int64(0), axis=other)
    elif pooling and masks and (rank, axis) == (3, 2):
        graph.input.extend(item for item in masks if item not in graph.input)
        mask = recorder.tensor(MASK, np.int64).cast(np.float32).op("Reshape", [0, 1, -1])
        count = _reduced(mask, "ReduceSum", [2], opset < 13, keepdims=1)
        x = (mask / (count + 1e-12)).op("MatMul", x).op("Flatten")
    elif positions and pooling:
        x = _reduced(x, "ReduceMean", positions, opset < 18, keepdims=0)
    elif axis < rank - 1:
        x = x.op("Transpose", perm=[0, *positions, axis])
    logits, weight = recorder.fresh("logits", np.float32), recorder.tensor(WEIGHT, np.float32)
    bias, kept = recorder.tensor(BIAS, np.float32), [] if pooling else positions
    if kept:
        recorder.node("Add", [x.op("MatMul", weight.op("Transpose", perm=[1, 0])), bias], [logits])
    else:
        recorder.node("Gemm", [x, weight, bias], [logits], transB=1)
    nodes.name_all(recorder.nodes)
    graph.node.extend(recorder.nodes)
    del graph.output[:]
    graph.output.append(value_info(logits, [*(dims[i] for i in (0, *kept)), outputs]))

    # PyTorch's default for a linear layer.
    random, bound = np.random.default_rng(arguments.integer("seed", seed)), 1 / math.sqrt(size)
    for name, shape in ((WEIGHT, (outputs, size)), (BIAS, (outputs,))):
        arrays[name] = random.uniform(-bound, bound, shape).astype(np.float32)
    sources = notes.Notes(model).sources
    notes.keep_parameters(graph, {*arrays, *(n for name in arrays for n in sources(name))})
    entries = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(model, entries | {notes.HEAD_KEY: json.dumps([WEIGHT, BIAS])})
    model.ir_version = max(model.ir_version, 4)  # Before that, each initializer was an input too.
    for name in list(arrays):
        graph.initializer.add().CopyFrom(storage.to_proto(name, arrays.pop(name)))
    return model


def _described(
    model: onnx.ModelProto, arrays: dict[str, np.ndarray], value: str
) -> tuple[list[int | None], np.dtype]:
    """The shape and type of the model's only output, as inferred or else as declared."""
    graph, small = model.graph, {n: a for n, a in arrays.items() if a.size <= 64}
    stored = {*arrays, *(tensor.name for tensor in graph.initializer)}
    inputs = [item for item in graph.input if item.name not in stored]
    inputs += [storage.declare(*item) for item in arrays.items() if item[0] not in small]
    constants = [*graph.initializer, *(storage.to_proto(*item) for item in small.items())]
    shapes = lower(model, inputs, constants, {node.op_type for node in graph.node}).shapes
    dims, dtype = shapes.dims(value), shapes.dtype(value)
    declared = [dim.dim_value or None for dim in graph.output[0].type.tensor_type.shape.dim]
    if dtype is None or dtype not in storage.FLOATS or len(dims or declared) < 2:
        raise ValueError(
            f"a head needs floats of shape [batch, ..., features]; {value!r} is {dtype} of "
            f"rank {len(dims or declared) or 'unknown'}"
        )
    sizes = fixed_sizes(dims or declared)
    if len(declared) == len(sizes):
        sizes[1:] = [size or said for size, said in zip(sizes[1:], declared[1:], strict=True)]
    return sizes, dtype


def _reduced(x: Tensor, op_type: str, axes: Sequence[int], old: bool, keepdims: int) -> Tensor:
    return (
        x.op(op_type, axes=axes, keepdims=keepdims)
        if old
        else x.op(op_type, axes, keepdims=keepdims)
    )
