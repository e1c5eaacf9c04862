"""Training mode and evaluation mode, for dropout, batch normalization and whole branches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ort_optim.ir import edges, nodes
from ort_optim.model import layers, notes
from ort_optim.model.body import Body, Check, View
from ort_optim.names import listed
from ort_optim.recorder import Recorder, Tensor, count_of, size_of

# A constant that is false. A `Where` on it is a switch, between training's value and evaluation's.
TRAINING = "ort_optim.training"


def switch(training: str, evaluation: str, output: str) -> onnx.NodeProto:
    return helper.make_node("Where", [TRAINING, training, evaluation], [output], f"{output}/mode")


def constant(name: str, value: np.ndarray) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))


def has_switches(graph: onnx.GraphProto) -> bool:
    return any(node.output[0] == TRAINING for node in graph.node)


def switched(body: Iterable[onnx.NodeProto], training: bool) -> list[onnx.NodeProto]:
    """The nodes with each switch set. Those of the other mode are left unread."""
    return [
        helper.make_node("Identity", [node.input[1 if training else 2]], node.output, node.name)
        if node.op_type == "Where" and node.input[0] == TRAINING
        else node
        for node in body
    ]


def restore(model: onnx.ModelProto, arrays: Mapping[str, np.ndarray], choice: str | None) -> None:
    """Make the nodes say, in place, what the file otherwise shows of their modes."""
    graph = model.graph
    names, norms = Recorder([*arrays, *nodes.every_name(graph)]), normalizations(graph.node)
    if choice == "train" and not norms and not model.functions:
        raise ValueError(
            "batch_norm='train' needs a BatchNormalization node, and the model has none. If the "
            "exporter folded them, export with ort_optim.torch.export, or with optimize=False"
        )
    still = [n for n in norms if n.input[3] in arrays and not uses_batch(n, None, arrays)]
    for node in filter(notes.used_batch_statistics, still):
        for item in [item for item in node.attribute if item.name == "training_mode"]:
            node.attribute.remove(item)
        node.attribute.append(helper.make_attribute("training_mode", 1))
        node.output[1:] = [names.claim(f"{name}.next") for name in node.input[3:]]
    fresh = [
        node.name or node.output[0]
        for node in still
        if choice is None and not notes.call_of(node) and not arrays[node.input[3]].any()
        if np.all(arrays.get(node.input[4]) == 1)
    ]
    if fresh:
        raise ValueError(
            f"BatchNorm is in evaluation mode in {listed(fresh, 4)}, with statistics that have "
            "seen no data, so it would not normalize. Pass batch_norm='train' to use batch "
            "statistics, or batch_norm='frozen' to keep these"
        )
    _switch_off_masks(graph, arrays, names)


def _switch_off_masks(
    graph: onnx.GraphProto, arrays: Mapping[str, np.ndarray], names: Recorder
) -> None:
    """`Dropout2d` and stochastic depth multiply by a random mask over its mean, and else by 1."""
    writers, masks = {node.output[0]: node for node in graph.node}, dict[str, int]()

    def made_by(name: str, *op_types: str) -> onnx.NodeProto | None:
        node = writers.get(name)
        return node if node is not None and node.op_type in op_types else None

    for node in graph.node if not has_switches(graph) else ():
        cast = made_by(node.input[0], "Cast") if node.op_type == "Div" else None
        less = cast and made_by(cast.input[0], "Less")
        if cast and less and made_by(less.input[0], "RandomUniformLike", "RandomUniform"):
            rate = node.input[1]
            if rate in arrays or made_by(rate, "Constant", "Cast"):
                masks[node.output[0]] = nodes.attributes(cast)["to"]
    body = [constant(TRAINING, np.array(False))]
    for node in graph.node if masks else ():
        body.append(node)
        if (name := node.output[0]) in masks:
            node.output[0], one = names.claim(f"{name}/training"), names.claim(f"{name}/one")
            dtype = helper.tensor_dtype_to_np_dtype(masks[name])
            body += [constant(one, np.ones((), dtype)), switch(node.output[0], one, name)]
    if masks:
        nodes.replace_all(graph, body)


def normalizations(body: Iterable[onnx.NodeProto]) -> list[onnx.NodeProto]:
    return [node for node in body if nodes.operator(node) == "BatchNormalization"]


def uses_batch(node: onnx.NodeProto, choice: str | None, stored: Collection[str]) -> bool:
    """Whether a normalization is in training mode, under the user's `batch_norm`."""
    if choice is None or node.input[3] not in stored:
        return bool(nodes.attributes(node).get("training_mode") or any(node.output[1:]))
    return choice == "train"


def for_evaluation(body: Iterable[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """The nodes, which may be of any opset, with every such layer in evaluation mode."""
    result = []
    for node in switched(body, training=False):
        result.append(node)
        if not (edges.subgraphs(node) or node.op_type in ("Dropout", "BatchNormalization")):
            continue
        result[-1] = onnx.NodeProto()
        result[-1].CopyFrom(node)
        node = result[-1]
        for graph in edges.subgraphs(node):
            set_evaluation(graph)
        if nodes.operator(node) == "Dropout":
            del node.input[2:]
        elif nodes.operator(node) == "BatchNormalization":
            running = zip(node.input[3:], node.output[1:3], strict=False)
            result += [helper.make_node("Identity", [old], [new]) for old, new in running if new]
            del node.output[1:]
            for item in node.attribute:
                if item.name == "training_mode":
                    item.CopyFrom(helper.make_attribute(item.name, 0))
    return result


def set_evaluation(owner: onnx.GraphProto | onnx.FunctionProto) -> None:
    body = for_evaluation(owner.node)
    if isinstance(owner, onnx.GraphProto) and has_switches(owner):
        body = edges.prune(body, [value.name for value in owner.output])
        made = {name for node in body for name in (*node.input, *node.output)}
        kept = onnx.GraphProto(value_info=[v for v in owner.value_info if v.name in made])
        owner.ClearField("value_info")
        owner.MergeFrom(kept)
    nodes.replace_all(owner, body)


def use_batch_statistics(
    body: Body,
    choice: str | None,
    stored: Collection[str],
    unbiased: bool,
    outputs: Collection[str],
) -> dict[str, tuple[str, frozenset[str]]]:
    """Returns each running statistic's value after a step, and the outputs of its layers.

    PyTorch averages the `unbiased` variance, and ONNX's definition the biased one.
    """
    latest: dict[str, tuple[str, frozenset[str]]] = {}
    readers, taken_in = defaultdict[str, list[onnx.NodeProto]](list), set[str]()
    for reader in body.recorder.nodes:
        for name in edges.reads(reader):
            readers[name].append(reader)

    def rule(node: View) -> list[Tensor] | None:
        options, x = node.attributes, node.x.cast(np.float32)
        epsilon, kept = options.get("epsilon", 1e-5), options.get("momentum", 0.9)
        if not uses_batch(node.proto, choice, stored):
            plain = node.op("BatchNormalization", *node.inputs, epsilon=epsilon)
            return [plain, node.input(3), node.input(4)] if any(node.proto.output[1:]) else None
        limits, activation = _activation_after(body, node, readers, outputs)
        scale, bias = (node.input(i).cast(np.float32) for i in (1, 2))
        y, mean, variance = layers.record(
            "BatchNorm", x, scale, bias, outputs=3, epsilon=epsilon, **limits
        )
        y = y.cast(node.x.dtype)
        taken_in.add(activation)

        if unbiased:
            count = count_of(size_of(x.op("Shape")) // size_of(mean.op("Shape")))
            variance = variance * (count / (count - 1))
            message = f"{nodes.describe(node.proto)} needs more than one value a channel to train"
            body.checks.append(Check((count < 2).name, mean.name, ValueError, message))
        results = [y]
        for name, now in zip(node.proto.input[3:], (mean, variance), strict=True):
            # A layer that is called twice moves its statistics twice.
            value, calls = latest.get(name, (name, frozenset()))
            old = node.recorder.tensor(value, body.tensor(name).dtype)
            new = kept * old.cast(np.float32) + (1 - kept) * now.op("Reshape", [-1])
            results.append(new.cast(old.dtype))
            if name in stored:
                latest[name] = results[-1].name, calls | {node.y.name}
        return results

    if body.rewrite(["BatchNormalization"], rule):
        body.rewrite(["Relu", "Clip"], lambda node: node.x if node.y.name in taken_in else None)
    return latest


def _activation_after(
    body: Body,
    norm: View,
    readers: Mapping[str, Sequence[onnx.NodeProto]],
    outputs: Collection[str],
) -> tuple[dict[str, Any], str]:
    """The limits and the output of a ReLU or a clip that alone reads a normalization's result."""
    name = norm.y.name
    while name not in outputs and len(readers[name]) == 1:
        node = View(body, readers[name][0])
        given = {k: node.constant(i) for i, k in enumerate(("low", "high"), 1) if node.has(i)}
        limits = {key: float(x.item()) for key, x in given.items() if x is not None and x.size == 1}
        if node.proto.op_type == "Relu":
            return {"low": 0.0, "open": 1}, node.y.name
        if node.proto.op_type == "Clip" and len(limits) == len(given):
            return limits, node.y.name
        if node.proto.op_type != "Identity":
            break
        name = node.y.name
    return {}, ""
