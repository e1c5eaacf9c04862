"""Fit a graph to a runtime that copies each input and output, and has no bfloat16 tensors."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper

from ort_optim.ir import edges, nodes
from ort_optim.ir.recorder import Recorder
from ort_optim.tables.placement import Placement
from ort_optim.trainer.bundle.wiring import Draft, Wired

FROZEN = "frozen.bin"


def for_the_web(
    wired: Wired, placement: Placement, keys: Mapping[str, str], frozen: Mapping[str, int]
) -> Wired:
    """`frozen` has the offset in `FROZEN` of each key that no step writes."""
    _find_rows(wired, placement, keys)
    outside = {keys[name] for name in placement.outside}
    for own in filter(None, (wired, wired.ids)):
        _embed(own, {key: offset for key, offset in frozen.items() if key not in outside})
        _widen_edges(own)
    return wired


def _find_rows(wired: Wired, placement: Placement, keys: Mapping[str, str]) -> None:
    sites, source = placement.sites, placement.sites.forward.model
    draft, read = Draft(source), set(wired.inputs.values())
    draft.recorder.nodes.extend(source.graph.node)
    draft.candidates, computed = list(source.graph.input), False
    for name in placement.outside:
        pending = [key for key in read if key.split("/", 3)[::2] == ["pending", "indices"]]
        rows = {key: key for key in sorted(pending) if key.split("/", 3)[3] == name}
        padding = None
        if own := [site for site in sites.tables[name] if site.rows in wired.inputs]:
            rows, padding = {}, placement.padding[name]
        for site in own:
            given = {n: draft.recorder.tensor(n, sites.body.tensor(n).dtype) for n in site.inputs}
            if site.whole and given[site.inputs[0]].dtype == np.int64:
                rows[keys[site.rows]] = keys[site.inputs[0]]
                continue
            given = {n: tensor.cast(np.int64) for n, tensor in given.items()}
            draft.give(key := f"ids/{site.rows}", sites.record(site, draft.recorder, given))
            rows[keys[site.rows]], computed = key, True
        if keys[name] in read:
            wired.tables[name] = {"padding": padding, "rows": rows}
    wired.ids = draft.finish(keys) if computed else None


def _embed(wired: Wired, frozen: Mapping[str, int]) -> None:
    """As initializers, they are copied once, when a session opens."""
    graph, kept = wired.model.graph, []
    read = {name for node in graph.node for name in edges.reads(node)}
    for value in graph.input:
        if (offset := frozen.get(wired.inputs[value.name])) is None:
            kept.append(value)
            continue
        del wired.inputs[value.name]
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


def _widen_edges(wired: Wired) -> None:
    graph, narrow, wide = wired.model.graph, onnx.TensorProto.BFLOAT16, onnx.TensorProto.FLOAT
    recorder, before, after = Recorder(nodes.every_name(graph)), [], []
    for values, keys in ((graph.input, wired.inputs), (graph.output, wired.outputs)):
        for value in (value for value in values if value.type.tensor_type.elem_type == narrow):
            inner, value.name = value.name, recorder.claim(f"{value.name}.float")
            value.type.tensor_type.elem_type, keys[value.name] = wide, keys.pop(inner)
            if keys is wired.inputs:
                before.append(helper.make_node("Cast", [value.name], [inner], to=narrow))
            else:
                after.append(helper.make_node("Cast", [inner], [value.name], to=wide))
    if before or after:
        nodes.replace_all(graph, [*before, *graph.node, *after])
