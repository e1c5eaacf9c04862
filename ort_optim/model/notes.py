"""What exporters write in a file's metadata."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import onnx

from ort_optim import bounded_json
from ort_optim.ir import edges, nodes

# Ours, from `ort_optim.torch.export`: the parameters that do not require a gradient.
FROZEN_KEY = "ort_optim.frozen"
# Ours, from `with_head`: the parameters of the new layer.
HEAD_KEY = "ort_optim.head"
# Ours, from `lora=`: the `alpha / rank` that the graph has for each tensor of an adapter.
_SCALES_KEY = "ort_optim.lora_scales"

# What `torch.onnx.export(dynamo=True)` notes about its graph, its values and its nodes.
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_CALL = "pkg.torch.onnx.fx_node"
_SCOPES = "pkg.torch.onnx.name_scopes"
_STACK_TRACE = "pkg.torch.onnx.stack_trace"

# A line of the signature: the traced program's name for a value, its kind, and the module's name.
_DECLARED = re.compile(r"^(\w+): ([A-Z_]+)(?: target='([^']+)')?", re.MULTILINE)
_PADDING = re.compile(r"aten\.embedding\.default\]\(args = \(%\w+, %\w+, (\d+)")
_BATCH_STATISTICS = re.compile(
    r"batch_norm(?!_legit_no_training)\w*\.\w+\]\(args = \([^)]*\bTrue\b"
)


def _entries(entries: Iterable[onnx.StringStringEntryProto]) -> dict[str, str]:
    return {entry.key: entry.value for entry in entries}


def _names(model: onnx.ModelProto, key: str) -> set[str]:
    names = bounded_json.parse(_entries(model.metadata_props).get(key, "[]"))
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"the model's metadata {key!r} must be a list of names")
    return set(names)


def lora_scales(model: onnx.ModelProto) -> dict[str, float]:
    scales = bounded_json.parse(_entries(model.metadata_props).get(_SCALES_KEY, "{}"))
    if not isinstance(scales, dict) or not all(type(x) in (int, float) for x in scales.values()):
        raise ValueError(f"the model's metadata {_SCALES_KEY!r} must map names to numbers")
    return scales


def set_lora_scales(model: onnx.ModelProto, scales: Mapping[str, float]) -> None:
    entries = _entries(model.metadata_props) | {_SCALES_KEY: json.dumps(scales)}
    if not scales:
        del entries[_SCALES_KEY]
    onnx.helper.set_model_props(model, entries)


class Notes:
    """What a file says of its tensors.

    Attributes:
        stored: The module's name for each of its tensors, by the name that calls know it by.
        parameters, updated: The module's parameters, and the buffers that its forward pass wrote.
        results: The calls that gave its outputs.
        is_ours: Whether `ort_optim.torch.export` wrote it.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        graph = model.graph
        declared = _DECLARED.findall(_entries(graph.metadata_props).get(_SIGNATURE, ""))
        stored = ("PARAMETER", "BUFFER", "CONSTANT_TENSOR")
        self.stored = {own: name for own, kind, name in declared if kind in stored}
        self.parameters = {name for _, kind, name in declared if kind == "PARAMETER"}
        self.updated = [name for _, kind, name in declared if kind == "BUFFER_MUTATION"]
        self.results = [own for own, kind, _ in declared if kind == "USER_OUTPUT"]
        self.is_ours = FROZEN_KEY in _entries(model.metadata_props)
        self._values = {
            v.name: _entries(v.metadata_props) for v in (*graph.value_info, *graph.input)
        }
        self.inputs = {
            v.name for v in graph.input if _entries(v.metadata_props).get(_KIND) == "USER_INPUT"
        }
        self.frozen, self.head = (_names(model, key) for key in (FROZEN_KEY, HEAD_KEY))

    def is_parameter(self, name: str) -> bool | None:
        """None if the exporter does not say."""
        if name in self.head:
            return True
        if (kind := self._values.get(name, {}).get(_KIND)) is not None:
            return kind == "PARAMETER"
        if self.parameters and _FOLDED_FROM in self._values.get(name, {}):
            return not self.parameters.isdisjoint(self.sources(name))
        return None

    def is_marked(self, name: str) -> bool:
        """Whether its kind is noted, as it is not for what the exporter has computed."""
        return _KIND in self._values.get(name, {})

    def sources(self, name: str) -> list[str]:
        """What the exporter computed an initializer from."""
        return re.findall(r"'([^']+)'", self._values.get(name, {}).get(_FOLDED_FROM, ""))


class Call(NamedTuple):
    """The call of the traced program that a node is part of, and the module that made it."""

    name: str
    operator: str
    arguments: tuple[str, ...]
    module: str


def call_of(node: onnx.NodeProto) -> Call | None:
    if not (found := re.match(r"%(\w+) .*?target=(?:torch\.ops\.\w+\.)?(\w+)(.*)", _call(node))):
        return None
    scopes = re.findall(r"'([^']*)'", _entries(node.metadata_props).get(_SCOPES, ""))
    arguments = tuple(re.findall(r"%(\w+)", found[3]))
    if found[2] == "addmm":  # In the order of `linear`, and of the node's inputs.
        arguments = (*arguments[1:], *arguments[:1])
    return Call(found[1], found[2], arguments, scopes[-2] if len(scopes) > 1 else "")


def mark(graph: onnx.GraphProto, value: onnx.ValueInfoProto, parameter: bool, source: str) -> None:
    """Note of a new initializer whether it is a parameter, and the tensor that it stands for."""
    value.metadata_props.add(key=_KIND, value="PARAMETER" if parameter else "BUFFER")
    if source != value.name:
        value.metadata_props.add(key=_FOLDED_FROM, value=repr([source]))
    graph.value_info.append(value)


def settle(model: onnx.ModelProto, stored: Collection[str], parameters: Collection[str]) -> None:
    """Put the newer exporter's list of tensors on each of them, so that graphs can be joined."""
    graph, notes = model.graph, Notes(model)
    declared = {value.name: value for value in (*graph.value_info, *graph.input)}
    for name in (name for name in stored if notes.parameters and not notes.is_marked(name)):
        value = declared.get(name) or graph.value_info.add(name=name)
        value.metadata_props.add(key=_KIND, value="PARAMETER" if name in parameters else "BUFFER")
    del graph.metadata_props[:]


def put_inside(owner: onnx.NodeProto | onnx.ValueInfoProto, prefix: str) -> None:
    """Have its notes name each module as a part of another."""
    for entry in owner.metadata_props if prefix else ():
        if entry.key in (_SCOPES, _FOLDED_FROM):
            entry.value = re.sub(r"([\[ ]')(?=[^'])", rf"\g<1>{prefix}", entry.value)


def place_in_source(node: onnx.NodeProto) -> tuple[str, str]:
    """The module and the lines that a node comes from."""
    call = call_of(node)
    return call.module if call else "", _entries(node.metadata_props).get(_STACK_TRACE, "")


def strip_stack_traces(model: onnx.ModelProto) -> None:
    """They hold the author's paths and source lines. The older exporter's are doc strings."""

    def strip(body: Iterable[onnx.NodeProto]) -> None:
        for node in body:
            for entry in [entry for entry in node.metadata_props if entry.key == _STACK_TRACE]:
                node.metadata_props.remove(entry)
            if model.producer_name == "pytorch":
                node.ClearField("doc_string")
            for graph in edges.subgraphs(node):
                strip(graph.node)

    for owner in (model.graph, *model.functions):
        strip(owner.node)


def _call(node: onnx.NodeProto) -> str:
    return _entries(node.metadata_props).get(_CALL, "")


def padding_rows(graph: onnx.GraphProto) -> dict[str, int]:
    """The `padding_idx` of each `nn.Embedding`, by its output."""
    found = ((n, _PADDING.search(_call(n))) for n in graph.node if n.op_type == "Gather")
    return {node.output[0]: int(row[1]) for node, row in found if row}


def indexings(graph: onnx.GraphProto) -> set[str]:
    """The names of the nodes of `tensor[indices]`, in which PyTorch too counts from the end."""
    return {node.name for node in graph.node if "aten.index.Tensor" in _call(node)}


def attention_dropouts(graph: onnx.GraphProto) -> set[str]:
    """The exporter leaves these off, whatever rate attention was given."""
    dropouts = (node for node in graph.node if node.op_type == "Dropout")
    return {node.output[0] for node in dropouts if "scaled_dot_product" in _call(node)}


def is_detached(node: onnx.NodeProto) -> bool:
    """Whether the node is PyTorch's `detach`, or TensorFlow's `stop_gradient`."""
    if node.op_type != "Identity":
        return False
    return "[target=torch.ops.aten.detach." in _call(node) or nodes.STOP in node.name


def used_batch_statistics(node: onnx.NodeProto) -> bool:
    """Whether the node stands for a batch normalization that was in training mode."""
    return bool(_BATCH_STATISTICS.search(_call(node)))


def mentioned(model: onnx.ModelProto, stored: Iterable[str]) -> set[str]:
    """The module's tensors that the model's nodes, or the initializers `stored`, give a sign of."""
    notes, calls = Notes(model), filter(None, map(call_of, model.graph.node))
    given = {notes.stored.get(name, "") for call in calls for name in call.arguments}
    return given.union(*([name, *notes.sources(name)] for name in stored))


def strike(graph: onnx.GraphProto, names: Collection[str]) -> None:
    """Take these tensors off the exporter's list, so that nobody misses them."""
    for entry in graph.metadata_props:
        if entry.key == _SIGNATURE:
            lines = [(line, _DECLARED.match(line)) for line in entry.value.split("\n")]
            entry.value = "\n".join(line for line, own in lines if not (own and own[3] in names))
