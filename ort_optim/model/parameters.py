"""Tell a model's parameters from its constants. ONNX stores both as initializers."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping

import numpy as np
import onnx

from ort_optim.ir import edges, nodes
from ort_optim.ir.recorder import Recorder
from ort_optim.model.storage import FLOATS
from ort_optim.names import listed
from ort_optim.notices import warn

# What `torch.onnx.export(dynamo=True)` notes about its graph and its values.
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"

_GENERATED_NAME = re.compile(r"^(onnx::|val_\d|scalar_tensor|/|\d+$)|const", re.IGNORECASE)
_LIFTED_CONSTANT = re.compile(r"/Constant(_\d+)?_output_0$")
_PARAMETER_NAME = re.compile(r"weight|bias", re.IGNORECASE)
_LARGEST_MASK = 2**22  # In elements; saves a pass over every embedding table.


def find(model: onnx.ModelProto, arrays: Mapping[str, np.ndarray]) -> set[str]:
    """The initializers that are parameters. See docs/autodiff.md for the cases."""
    declared = _declared_parameters(model)
    notes = _notes(model)
    statistics = {node.input[index] for node, index in _statistics(model.graph)}

    def is_parameter(name: str, array: np.ndarray) -> bool:
        if array.dtype not in FLOATS or array.size == 0 or name in statistics:
            return False
        note = notes.get(name, {})
        if _KIND in note:
            return note[_KIND] == "PARAMETER"
        if declared and _FOLDED_FROM in note:
            return not set(declared).isdisjoint(_sources(note))
        if _LIFTED_CONSTANT.search(name) or (array.size == 1 and _GENERATED_NAME.search(name)):
            return False
        if array.ndim == 0 and model.producer_name != "pytorch":
            return bool(_PARAMETER_NAME.search(name))
        return array.size > _LARGEST_MASK or not float(array.min()) <= -1e30

    return {name for name, array in arrays.items() if is_parameter(name, array)}


def untie(model: onnx.ModelProto, arrays: dict[str, np.ndarray]) -> None:
    """Undo, in place, the merging of initializers that only happened to be equal.

    1. PyTorch's TorchScript exporter replaces the second of two equal tensors, such as two fresh
       LayerNorm scales, with an Identity. A parameter that is really shared gets no Identity.
    2. Running statistics that share an initializer with anything else get their own.
    """
    graph = model.graph
    if model.producer_name == "pytorch":
        outputs = {output.name for output in graph.output}
        for index, node in reversed(list(enumerate(graph.node))):
            merged = node.op_type == "Identity" and re.fullmatch(r"Identity_\d+", node.name)
            if merged and node.input[0] in arrays and node.output[0] not in outputs:
                arrays[node.output[0]] = arrays[node.input[0]].copy()
                del graph.node[index]

    uses = Counter(name for node in graph.node for name in edges.reads(node))
    recorder = Recorder([*arrays, *nodes.every_name(graph)])
    for node, index in _statistics(graph):
        shared = node.input[index]
        if shared in arrays and uses[shared] > 1:
            uses[shared] -= 1
            node.input[index] = recorder.claim(f"{shared}.statistic")
            arrays[node.input[index]] = arrays[shared].copy()


def warn_of_lost_parameters(model: onnx.ModelProto, arrays: Mapping[str, np.ndarray]) -> None:
    """PyTorch's newer exporter merges equal parameters and drops zero biases, beyond repair."""
    notes = _notes(model)
    kept = {*arrays, *(source for name in arrays for source in _sources(notes.get(name, {})))}
    lost = [name for name in _declared_parameters(model) if name not in kept]
    if lost:
        warn(
            f"the exporter left out the parameters {listed(lost, 20)}. Unless they are unused "
            "or tied on purpose, it merged or dropped them for their values, and training will "
            "differ from PyTorch's: export with torch.onnx.export(..., optimize=False)"
        )


def _statistics(graph: onnx.GraphProto) -> list[tuple[onnx.NodeProto, int]]:
    normalizations = [node for node in graph.node if node.op_type == "BatchNormalization"]
    return [(node, index) for node in normalizations for index in (3, 4)]


def _declared_parameters(model: onnx.ModelProto) -> list[str]:
    signature = "".join(item.value for item in model.graph.metadata_props if item.key == _SIGNATURE)
    return re.findall(r"PARAMETER target='([^']+)'", signature)


def _notes(model: onnx.ModelProto) -> dict[str, dict[str, str]]:
    values = (*model.graph.value_info, *model.graph.input)
    return {value.name: {item.key: item.value for item in value.metadata_props} for value in values}


def _sources(note: Mapping[str, str]) -> list[str]:
    return re.findall(r"'([^']+)'", note.get(_FOLDED_FROM, ""))
