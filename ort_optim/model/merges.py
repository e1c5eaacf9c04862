"""Undo what exporters do to parameters that happen to be equal, or warn if that cannot be done."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping

import numpy as np
import onnx

from ort_optim.ir import edges, nodes
from ort_optim.ir.recorder import Recorder
from ort_optim.model import modes
from ort_optim.model.notes import Notes, used_batch_statistics
from ort_optim.names import listed
from ort_optim.notices import warn


def separate(model: onnx.ModelProto, arrays: dict[str, np.ndarray]) -> dict[str, str]:
    """Undo, in place, the merges that the file shows. Returns the source of each copy of case 1.

    1. PyTorch's TorchScript exporter replaces the second of two equal tensors, such as two fresh
       LayerNorm scales, with an Identity. A parameter that is really shared gets no Identity.
    2. Running statistics that share an initializer with another layer get their own.
    """
    graph, sources = model.graph, {}
    if model.producer_name == "pytorch":
        outputs = {output.name for output in graph.output}
        for index, node in reversed(list(enumerate(graph.node))):
            merged = node.op_type == "Identity" and re.fullmatch(r"Identity_\d+", node.name)
            if merged and node.input[0] in arrays and node.output[0] not in outputs:
                arrays[node.output[0]] = arrays[node.input[0]].copy()
                sources[node.output[0]] = node.input[0]
                del graph.node[index]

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
    return sources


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


def warn_of_losses(
    model: onnx.ModelProto, arrays: Mapping[str, np.ndarray], trained: Collection[str]
) -> None:
    """Of parameters and layers that an exporter may have merged, dropped or folded."""
    notes, graph = Notes(model), model.graph
    kept = {*arrays, *(source for name in arrays for source in notes.sources(name))}
    if lost := [name for name in notes.parameters if name not in kept]:
        warn(
            f"the exporter left out the parameters {listed(lost, 20)}. Unless they are unused or "
            "tied on purpose, it merged, dropped or folded them, and training will differ from "
            "PyTorch's: use ort_optim.torch.export, or torch.onnx.export(..., optimize=False)"
        )

    if model.producer_name == "tf2onnx":
        readers = Counter(name for node in graph.node for name in set(edges.reads(node)))
        shared = [name for name in trained if readers[name] > 1]
        if merged := [n for n in shared if arrays[n].ndim < 2 or np.ptp(arrays[n]) == 0]:
            warn(
                f"several layers read {listed(merged)}, and will train them as one. tf2onnx merges "
                "equal tensors, such as fresh biases and scales, and drops some zero ones. Unless "
                f"they are tied on purpose, pass untie={merged}"
            )
        if folded := [name for name in arrays if re.search(r"batchnorm/(mul|sub)(:0)?$", name)]:
            warn(
                f"the converter folded BatchNorm into the constants {listed(folded)}, so it uses "
                "no batch statistics. To train those constants, name them in trainable="
            )
    elif folded := [name for name in trained if re.fullmatch(r"onnx::Conv_\d+", name)]:
        warn(
            f"the exporter folded BatchNorm or a weight norm into {listed(folded, 4)}, so training "
            "will differ from PyTorch's: use ort_optim.torch.export, or export with "
            "do_constant_folding=False"
        )


def warn_of_idle_normalization(
    model: onnx.ModelProto, arrays: Mapping[str, np.ndarray], choice: str | None
) -> None:
    layers = modes.normalizations(model.graph.node)
    if choice == "train" and not layers and not model.functions:
        warn(
            "batch_norm='train' has no effect: the model has no BatchNormalization node. If the "
            "exporter folded them, use ort_optim.torch.export, or export with optimize=False"
        )

    def is_fresh(node: onnx.NodeProto) -> bool:
        mean, variance = (arrays.get(name) for name in node.input[3:])
        return mean is not None and not mean.any() and bool(np.all(variance == 1))

    still = [
        node for node in layers if node.input[3] in arrays and not modes.uses_batch(node, None, ())
    ]
    idle = [n.name or n.output[0] for n in still if is_fresh(n) or used_batch_statistics(n)]
    if choice is None and idle:
        warn(
            f"BatchNorm is in evaluation mode in {listed(idle, 4)}, with fresh statistics or after "
            "an export in training mode, so it will not normalize as it should. Pass "
            "batch_norm='train' to use batch statistics, or batch_norm='frozen' to keep these"
        )
