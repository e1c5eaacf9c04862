"""Separate the parameters that an exporter merged for being equal."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import onnx

from ort_optim.ir import edges, nodes
from ort_optim.model import branches, modes
from ort_optim.recorder import Recorder


class Defect(NamedTuple):
    """What an exporter has done to a tensor for good, and the `option` that accepts it."""

    reason: str
    option: str


def separate_identities(model: onnx.ModelProto, arrays: dict[str, np.ndarray]) -> list[str]:
    """Make a copy, in place, of each `Identity` that stands for one. Returns their names.

    PyTorch's older exporter writes the second of two equal tensors so, such as two fresh LayerNorm
    scales. A parameter that is really shared gets no `Identity`.
    """
    copies = []
    for graph in (model.graph, *branches.inner_graphs(model.graph)):
        outputs = {output.name for output in graph.output}
        for index, node in reversed(list(enumerate(graph.node))):
            merged = node.op_type == "Identity" and re.fullmatch(r"Identity_\d+", node.name)
            merged = merged and model.producer_name == "pytorch"
            if merged and node.input[0] in arrays and node.output[0] not in outputs:
                arrays[node.output[0]] = arrays[node.input[0]].copy()
                copies.append(node.output[0])
                del graph.node[index]
    return copies


def separate_statistics(model: onnx.ModelProto, arrays: dict[str, np.ndarray]) -> None:
    """Give running statistics that share an initializer with another layer their own, in place."""
    graph = model.graph
    uses = Counter(name for node in graph.node for name in edges.reads(node))
    recorder = Recorder([*arrays, *nodes.every_name(graph)])
    layers: dict[tuple[object, ...], list[onnx.NodeProto]] = {}
    for node in modes.normalizations(graph.node):
        # The calls of one layer share its statistics. Only a merge can make two layers look so.
        apart = model.producer_name != "pytorch" and id(node)
        layers.setdefault((*node.input[1:], apart), []).append(node)
    for calls in layers.values():
        for index in (3, 4):
            shared = calls[0].input[index]
            if shared in arrays and uses[shared] > len(calls):
                uses[shared] -= len(calls)
                own = recorder.claim(f"{shared}.statistic")
                arrays[own] = arrays[shared].copy()
                for node in calls:
                    node.input[index] = own


def untie(
    model: onnx.ModelProto, arrays: dict[str, np.ndarray], names: Collection[str]
) -> dict[str, str]:
    """Give each reader of `names` but the first a copy, as `name_2`. Returns their sources."""
    recorder, seen, sources = Recorder([*arrays, *nodes.every_name(model.graph)]), set(), {}
    for node in model.graph.node:
        for index, name in enumerate(node.input):
            if name in names and node.op_type != "Shape":
                if name in seen:
                    node.input[index] = copy = recorder.claim(name)
                    arrays[copy], sources[copy] = arrays[name].copy(), name
                seen.add(name)
    return sources


def defects_of_keras(model: onnx.ModelProto, arrays: Mapping[str, np.ndarray]) -> dict[str, Defect]:
    """What tf2onnx may have done to each tensor of a fresh model. Its file does not tell."""
    body = model.graph.node if model.producer_name == "tf2onnx" else ()
    layers: dict[str, set[str]] = {}
    for node in body:
        for name in (name for name in node.input if name in arrays and arrays[name].ndim):
            layers.setdefault(name, set()).add(node.name.rpartition("/")[0])
    found = {
        name: Defect(
            "is read by several layers, perhaps only because their tensors were equal; if so, "
            "untie= gives each its own",
            "trainable",
        )
        for name, own in layers.items()
        if len(own) > 1 and (arrays[name] == arrays[name].flat[:1]).all()
    }
    products = [n for n in body if n.op_type in ("MatMul", "Gemm", "Conv") and n.input[1] in arrays]
    biases = [name for node in products for name in node.input[2:]]
    biases += [name for node in body if "BiasAdd" in node.name for name in node.input]
    is_biased = any(arrays[name].any() for name in biases if name in arrays)
    if not is_biased and all(_is_fresh(arrays[node.input[1]]) for node in products):
        added = {name for node in body if node.op_type == "Add" for name in node.input}
        found |= dict.fromkeys(
            (n.input[1] for n in products if len(n.input) < 3 and n.output[0] not in added),
            Defect("is untrained and has no bias, perhaps only as that was zero", "trainable"),
        )
    return found


def _is_fresh(kernel: np.ndarray) -> bool:
    """Whether it is within the bounds of Keras's default, Glorot's uniform initializer."""
    fans = sum(kernel.shape[:2]) * np.prod(kernel.shape[2:])
    return bool(kernel.size) and float(np.abs(kernel).max()) ** 2 * int(fans) <= 6
