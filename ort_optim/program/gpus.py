"""The last stage for a GPU: fit a finished graph to what its provider can run."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnx.inliner

from ort_optim.ir import edges, nodes
from ort_optim.model.body import Body
from ort_optim.model.lowering import opset_of
from ort_optim.model.shapes import Shapes
from ort_optim.model.sizes import measured_once
from ort_optim.model.storage import to_proto
from ort_optim.program import forms
from ort_optim.program.crossings import Crossings, with_sound_indices
from ort_optim.recorder import Recorder

_MIXING = ("Add", "Sub", "Mul", "Div", "Concat", "Equal", "Less", "Greater", "Where", "Min", "Max")
_MOST_NAMES = 1400  # ORT takes a list of 8,192 characters. Further nodes just cost copies.


@dataclass(frozen=True)
class Fitted:
    """A graph for one provider.

    Attributes:
        on_data: The names of the nodes that cost copies of tensors if they run on the CPU.
        on_host: The names of those that the provider must leave there.
    """

    model: onnx.ModelProto
    on_data: Collection[str] = ()
    on_host: Sequence[str] = ()


def for_cuda(model: onnx.ModelProto, fixed: Mapping[str, Sequence[int]] | None = None) -> Fitted:
    """With the `fixed` shapes of its inputs it computes no sizes, and so can be captured."""
    graph, table = model.graph, forms.ON_CUDA if fixed is None else forms.CAPTURED
    for value in graph.input:
        if fixed and value.name in fixed:
            kind = value.type.tensor_type.elem_type
            value.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, fixed[value.name]))
    body, inputs = _in_forms(model, table), {value.name for value in graph.input}
    kept = body.pruned([value.name for value in graph.output])
    tensors, recorder = edges.computed_from(kept, inputs), body.recorder
    sizes = {n.output[0] for n in kept if n.op_type != "Constant"} - tensors
    recorder.nodes = []
    for node in kept:
        # ORT leaves a node on the CPU if it reads only sizes and the graph's own inputs.
        if node.op_type in _MIXING and not sizes.isdisjoint(node.input):
            given = [body.tensor(name) for name in node.input]
            node.input[:] = [
                (x.op("Max") if x.name in inputs and x.dtype.kind in "if" else x).name
                for x in given
            ]
        recorder.nodes.append(node)
    _name_apart(recorder.nodes)
    nodes.replace_all(graph, recorder.nodes)
    return Fitted(model, {n.name for n in edges.walk(graph.node) if n.output[0] in tensors})


def for_webgpu(model: onnx.ModelProto, in_place: bool = False) -> Fitted:
    """`in_place` is for a host that binds outputs onto inputs."""
    model = onnx.inliner.inline_local_functions(model)
    graph, body = model.graph, _in_forms(model, forms.ON_WEBGPU)
    inputs, outputs = ([value.name for value in side] for side in (graph.input, graph.output))
    with_sound_indices(body, inputs)
    body.recorder.nodes = measured_once(body, body.pruned(outputs), outputs, inputs)
    for node in body.recorder.nodes:
        if node.output[0] not in body.writers:
            body.learn(node)
    for name in outputs if in_place else ():
        # One shader cannot both read and write a buffer. ScatterND does not read what it writes.
        writer = body.writer(name, "ScatterND")
        if not writer and body.shapes.rank(name) and body.tensor(name).dtype != np.int64:
            _write_through_a_copy(body, name)
    body.recorder.nodes = edges.in_order(body.recorder.nodes)
    _name_apart(body.recorder.nodes)
    crossings = Crossings(body, inputs, outputs)
    placed, on_host = crossings.record(), []
    for number, node in enumerate(crossings.on_host[:_MOST_NAMES]):
        node.name = node.name if " must " in node.name else f"h{number:x}"
        on_host.append(node.name)
    _name_apart(placed)
    nodes.replace_all(graph, placed)
    graph.ClearField("value_info")
    return Fitted(model, crossings.on_data, on_host)


def _in_forms(model: onnx.ModelProto, table: forms.Forms) -> Body:
    graph = model.graph
    shapes = Shapes(graph.input, graph.value_info, opset_of(model.opset_import))
    body, kept = Body(Recorder(nodes.every_name(graph)), shapes), list[onnx.NodeProto]()

    firsts, same = dict[Hashable, str](), dict[str, str]()

    def extend(some: Iterable[onnx.NodeProto]) -> None:
        """Each parameter's update works out the same scalars, which are kept once."""
        for node in some:
            node.input[:] = [same.get(name, name) for name in node.input]
            if len(node.output) == 1 and not (node.domain or node.op_type.startswith("Random")):
                key = (
                    node.op_type,
                    *node.input,
                    *(own.SerializeToString() for own in node.attribute),
                )
                name = node.output[0]
                first = (
                    node.input[0] if node.op_type == "Identity" else firsts.setdefault(key, name)
                )
                if first != name:
                    same[name], node = first, onnx.helper.make_node("Identity", [first], [name])
            if (form := table.get(nodes.operator(node))) and (new := body.replacement(node, form)):
                extend(new)
            else:
                body.learn(node)
                known = shapes.constant(name := node.output[0])
                if known is not None and known.dtype == np.int64 and node.op_type != "Constant":
                    node = onnx.helper.make_node(
                        "Constant", [], [name], value=to_proto(name, known)
                    )
                kept.append(node)

    extend(map(nodes.copy, graph.node))
    body.recorder.nodes = kept
    return body


def _write_through_a_copy(body: Body, name: str) -> None:
    writer = next(node for node in body.recorder.nodes if name in node.output)
    inner = body.recorder.fresh(name, body.tensor(name).dtype)
    writer.output[list(writer.output).index(name)] = inner.name
    body.learn(writer)
    body.learn(body.recorder.node("Concat", [inner], [body.tensor(name)], axis=0))


def _name_apart(body: Iterable[onnx.NodeProto]) -> None:
    names = Recorder()
    for node in body:
        node.name = names.claim(node.name or node.output[0])
