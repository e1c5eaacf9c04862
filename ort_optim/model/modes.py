"""Training mode and evaluation mode, for dropout and batch normalization."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import numpy as np
import onnx
from onnx import helper

from ort_optim.ir import edges, nodes
from ort_optim.ir.recorder import Tensor, size_of
from ort_optim.model.body import Body, Check, Norm, View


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
    for node in body:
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
    nodes.replace_all(owner, for_evaluation(owner.node))


def use_batch_statistics(
    body: Body, choice: str | None, stored: Collection[str], unbiased: bool
) -> dict[str, tuple[str, frozenset[str]]]:
    """Returns each running statistic's value after a step, and the outputs of its layers.

    PyTorch averages the `unbiased` variance, and ONNX's definition the biased one.
    """
    latest: dict[str, tuple[str, frozenset[str]]] = {}

    def rule(node: View) -> list[Tensor] | None:
        options, x = node.attributes, node.x.cast(np.float32)
        epsilon, kept = options.get("epsilon", 1e-5), options.get("momentum", 0.9)
        if not uses_batch(node.proto, choice, stored):
            plain = node.op("BatchNormalization", *node.inputs, epsilon=epsilon)
            return [plain, node.input(3), node.input(4)] if any(node.proto.output[1:]) else None
        # With three axes, the rank need not be known.
        flat = x.op("Reshape", [0, 0, -1])
        mean = flat.op("ReduceMean", [0, 2])
        centered = flat - mean
        variance = (centered * centered).op("ReduceMean", [0, 2])
        scale, bias = (node.input(i).cast(np.float32).op("Reshape", [-1, 1]) for i in (1, 2))
        y = centered * (scale / (variance + epsilon).sqrt()) + bias
        y = y.op("Reshape", x.op("Shape")).cast(node.x.dtype)
        body.norms.append(Norm(node.proto.input[:3], y.name, mean.name, variance.name, epsilon))

        if unbiased:
            count = (size_of(x.op("Shape")) // size_of(mean.op("Shape"))).cast(np.float32)
            variance = variance * (count / (count - 1))
            message = f"{nodes.describe(node.proto)} needs more than one value a channel to train"
            body.checks.append(Check((count < 2).name, mean.name, ValueError, message))
        results = [y]
        for name, now in zip(node.proto.input[3:], (mean, variance), strict=True):
            # A layer that is called twice moves its statistics twice.
            value, layers = latest.get(name, (name, frozenset()))
            old = node.recorder.tensor(value, body.tensor(name).dtype)
            new = kept * old.cast(np.float32) + (1 - kept) * now.op("Reshape", [-1])
            results.append(new.cast(old.dtype))
            if name in stored:
                latest[name] = results[-1].name, layers | {node.y.name}
        return results

    body.rewrite(["BatchNormalization"], rule)
    return latest
