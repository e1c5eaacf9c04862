"""Fit a graph to a runtime that copies each input and output, and has no bfloat16 tensors."""

from __future__ import annotations

import copy
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ort_optim.graph.contract import DOMAIN
from ort_optim.ir import edges, nodes
from ort_optim.model import storage, writing
from ort_optim.program import gpus
from ort_optim.program.accumulation import parse_key
from ort_optim.program.graphs import GraphBuilder, KeyedGraph, data_key, match_opsets, tensor_key
from ort_optim.recorder import Recorder, make_model
from ort_optim.tables.placement import Placement

FROZEN = "frozen.bin"
LARGEST_ON_GPU = 1 << 26  # In bytes, of a table. It is half of what every adapter can bind.
_SIXTEEN_BITS = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)


@dataclass
class WebGraph(KeyedGraph):
    """A graph with the work that its host does around it, as `docs/bundle.md` describes that."""

    tables: dict[str, Any] = field(default_factory=dict)
    ids: KeyedGraph | None = None
    then: list[KeyedGraph] = field(default_factory=list)
    on_host: Sequence[str] = ()


def for_the_web(
    graph: KeyedGraph, placement: Placement, trained: Container[str], frozen: Mapping[str, int]
) -> WebGraph:
    """`frozen` has the offset in `FROZEN` of each key that no step writes."""
    keyed = WebGraph(**vars(graph))
    _find_rows(keyed, placement, trained)
    _defer_dense_updates(keyed)
    outside = {tensor_key(name, trained) for name in placement.outside}
    for own in filter(None, (keyed, keyed.ids, *keyed.then)):
        _embed(own, {key: offset for key, offset in frozen.items() if key not in outside})
        _widen_edges(own)
    return keyed


def for_webgpu(graph: KeyedGraph, placement: Placement, trained: Container[str]) -> WebGraph:
    """Its host keeps weights and state on the device, but for the tables outside the graph."""
    keyed = WebGraph(**vars(graph))
    _find_rows(keyed, placement, trained)
    fitted = gpus.for_webgpu(keyed.model)
    return replace(keyed, model=fitted.model, on_host=fitted.on_host)


def in_float32(schedule: KeyedGraph) -> KeyedGraph:
    """The build of `onnxruntime-web` that has WebGPU has no float64."""
    schedule = copy.deepcopy(schedule)
    for item in (item for node in schedule.model.graph.node for item in node.attribute):
        if item.name == "to" and item.i == onnx.TensorProto.DOUBLE:
            item.i = onnx.TensorProto.FLOAT
        elif item.t.data_type == onnx.TensorProto.DOUBLE:
            item.t.CopyFrom(storage.to_proto("", storage.read(item.t).astype(np.float32)))
    return schedule


def _find_rows(keyed: WebGraph, placement: Placement, trained: Container[str]) -> None:
    sites, read, computed = placement.sites, set(keyed.inputs.values()), False
    builder = GraphBuilder(sites.forward, trained)
    builder.include_model()
    pending = sorted(key for key in read if key.startswith("pending/"))
    for name in placement.outside:
        rows = {key: key for key in pending if parse_key(key)[1:] == ("indices", name)}
        padding = None
        if own := [site for site in sites.tables[name] if site.rows in keyed.inputs]:
            rows, padding = {}, placement.padding[name]
        for site in own:
            given = {n: builder.recorder.tensor(n, sites.body.tensor(n).dtype) for n in site.inputs}
            if site.is_input and given[site.inputs[0]].dtype == np.int64:
                rows[data_key(site.rows)] = data_key(site.inputs[0])
                continue
            given = {n: tensor.cast(np.int64) for n, tensor in given.items()}
            builder.output(key := f"ids/{site.rows}", sites.record(site, builder.recorder, given))
            rows[data_key(site.rows)], computed = key, True
        if tensor_key(name, trained) in read:
            keyed.tables[name] = {"padding": padding, "rows": rows}
    keyed.ids = builder.finish() if computed else None


def _defer_dense_updates(keyed: WebGraph) -> None:
    """Each runs on its own, once the step stands, so the runtime never holds all the state.

    Like parameters then share one small graph, which also opens far sooner than one for all.
    """
    graph, keys = keyed.model.graph, keyed.inputs | keyed.outputs
    functions = {function.name: function for function in keyed.model.functions}
    types = {v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.output)}
    for node in graph.node:
        if node.domain != DOMAIN or nodes.attributes(node).get("sparse", 1):
            continue
        function, call = functions[node.op_type], nodes.copy(node)
        for role, name in zip(function.input, node.input, strict=True):
            if name not in keys:
                keys[name] = keyed.outputs[name] = f"handed/{name}"
                types[name] = onnx.TensorProto.INT64 if role == "seed" else onnx.TensorProto.FLOAT
                graph.output.append(helper.make_tensor_value_info(name, types[name], None))
        call.input[:], call.output[:] = (
            function.input,
            [f"{i}.new" for i in range(len(node.output))],
        )
        call.name, sides = "update", [(call.input, node.input), (call.output, node.output)]
        if not any(types[name] in _SIXTEEN_BITS for name in node.output):
            next(item for item in call.attribute if item.name == "salt").i = 0
        inputs, outputs = (dict(zip(*side, strict=True)) for side in sides)
        given, made = (
            [helper.make_tensor_value_info(own, types[name], None) for own, name in side.items()]
            for side in (inputs, outputs)
        )
        model = make_model(helper.make_graph([call], "update", given, made), [function])
        match_opsets(model, keyed.model)
        reads, writes = ({own: keys[n] for own, n in side.items()} for side in (inputs, outputs))
        keyed.then.append(KeyedGraph(model, reads, writes))
        for name in node.output:
            del keyed.outputs[name]
    if keyed.then:
        writing.keep_outputs(keyed.model, list(keyed.outputs), keyed.inputs)


def _embed(keyed: KeyedGraph, frozen: Mapping[str, int]) -> None:
    """As initializers, they are copied once, when a session opens."""
    graph, kept = keyed.model.graph, []
    read = {name for node in graph.node for name in edges.reads(node)}
    for value in graph.input:
        if (offset := frozen.get(keyed.inputs[value.name])) is None:
            kept.append(value)
            continue
        del keyed.inputs[value.name]
        if value.name in read:
            kind = value.type.tensor_type
            dims = [dim.dim_value for dim in kind.shape.dim]
            size = helper.tensor_dtype_to_np_dtype(kind.elem_type).itemsize * int(np.prod(dims))
            tensor = graph.initializer.add(name=value.name, data_type=kind.elem_type, dims=dims)
            if size:
                tensor.data_location = onnx.TensorProto.EXTERNAL
                for key, entry in {"location": FROZEN, "offset": offset, "length": size}.items():
                    tensor.external_data.add(key=key, value=str(entry))
    graph.ClearField("input")
    graph.input.extend(kept)


def _widen_edges(keyed: KeyedGraph) -> None:
    graph, narrow, wide = keyed.model.graph, onnx.TensorProto.BFLOAT16, onnx.TensorProto.FLOAT
    recorder, before, after = Recorder(nodes.every_name(graph)), [], []
    for values, keys in ((graph.input, keyed.inputs), (graph.output, keyed.outputs)):
        for value in (value for value in values if value.type.tensor_type.elem_type == narrow):
            inner, value.name = value.name, recorder.claim(f"{value.name}.float")
            value.type.tensor_type.elem_type, keys[value.name] = wide, keys.pop(inner)
            if keys is keyed.inputs:
                before.append(helper.make_node("Cast", [value.name], [inner], to=narrow))
            else:
                after.append(helper.make_node("Cast", [inner], [value.name], to=wide))
    if before or after:
        nodes.replace_all(graph, [*before, *graph.node, *after])
