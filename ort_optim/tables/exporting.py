"""A model that takes raw ids on any ONNX runtime, and finds their rows by itself."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ort_optim.ir import nodes
from ort_optim.model import storage
from ort_optim.recorder import Recorder, Tensor, element_type
from ort_optim.tables.ids import INTEGERS, STRINGS
from ort_optim.tables.placement import Placement

METADATA_KEY, ML_DOMAIN = "ort_optim.export", "ai.onnx.ml"


def sorted_keys(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Int64 ids in order, and the row of each. There is always one, if only without a row."""
    rows = ids.argsort()
    return (ids[rows], rows) if len(ids) else (np.zeros(1, INTEGERS), np.full(1, -1))


def encoding(ids: np.ndarray) -> list[onnx.AttributeProto]:
    """The attributes of a `LabelEncoder` from strings to their places, or else to -1."""
    values: dict[str, Any] = {
        "default_int64": -1,
        "keys_strings": list(ids) or [""],
        "values_int64s": list(range(len(ids))) or [-1],
    }
    return [helper.make_attribute(*item) for item in values.items()]


def with_raw_ids(
    placement: Placement,
) -> tuple[onnx.ModelProto, dict[str, np.ndarray], dict[str, dict[str, Any]]]:
    """The evaluation model without its weights; the tensors that it adds; and what each table has.

    That is the names of its `keys` and `rows`, or of the `nodes` that hold its strings.
    """
    sites, forward = placement.sites, placement.sites.forward
    model, recorder = copy.deepcopy(forward.model), Recorder(nodes.every_name(forward.model.graph))
    graph, tensors, described = model.graph, dict[str, np.ndarray](), dict[str, dict[str, Any]]()
    model.metadata_props.extend(forward.skeleton.metadata_props)
    for name in forward.constants:
        recorder.claim(name)
    kinds = {name: keys.known.dtype for name, keys in placement.keys.items()}
    given = _retype(graph, recorder, placement, kinds)

    for name, keys in placement.keys.items():
        described[name] = {"nodes": []}
        if kinds[name] == INTEGERS:
            described[name] = {part: recorder.claim(f"{name}.{part}") for part in ("keys", "rows")}
            tensors.update(zip(described[name].values(), sorted_keys(keys.known.ids), strict=True))

    body, recorder.nodes = [*recorder.nodes, *graph.node], []
    outputs = {o: s for name in placement.keys for s in sites.tables[name] for o in s.outputs}
    renamed = {name: new for name, (_, new) in given.items()}
    found: dict[object, Tensor] = {}
    for node in body:
        if node.output[0] not in renamed.values() and node.op_type != "Shape":
            node.input[:] = [renamed.get(name, name) for name in node.input]
        if (site := outputs.get(node.output[0])) is None:
            recorder.nodes.append(node)
            continue
        if site not in found:
            sources = {
                n: given[n][0]
                if n in given
                else recorder.tensor(n, sites.body.tensor(n).dtype).cast(INTEGERS)
                for n in (site.inputs if site.moved else ())
            }
            ids, own = sites.record(site, recorder, sources), described[site.table]
            if "nodes" in own:
                own["nodes"].append(label := recorder.claim(f"{site.table}.keys"))
                found[site] = ids.op("LabelEncoder", dtype=INTEGERS, domain=ML_DOMAIN, name=label)
                recorder.nodes[-1].attribute.extend(encoding(placement.keys[site.table].known.ids))
            else:
                found[site] = _search(ids, *(recorder.tensor(n, INTEGERS) for n in own.values()))
        _read_rows(node, found[site], forward.weights[site.table])
    nodes.name_all(recorder.nodes)
    nodes.replace_all(graph, recorder.nodes)

    # An initializer that is also an input can be replaced in each run.
    del graph.input[len(forward.inputs) :]
    for name, array in ({name: forward.weights[name] for name in kinds} | tensors).items():
        graph.input.append(storage.declare(name, array))
        graph.input[-1].type.tensor_type.shape.dim[0].dim_param = f"{name}.length"
    if STRINGS in kinds.values() and all(item.domain != ML_DOMAIN for item in model.opset_import):
        model.opset_import.append(helper.make_opsetid(ML_DOMAIN, 2))
    return model, tensors, described


def _retype(
    graph: onnx.GraphProto, recorder: Recorder, placement: Placement, kinds: Mapping[str, np.dtype]
) -> dict[str, tuple[Tensor, str]]:
    """Declare raw inputs as what they hold. Returns those that change, with stand-ins of zeros."""
    changed = {}
    for value in (value for value in graph.input if value.name in placement.raw):
        held = {
            kind
            for name, kind in kinds.items()
            if any(value.name in site.inputs for site in placement.sites.tables[name])
        }
        kind, old = (
            STRINGS if STRINGS in held else INTEGERS,
            placement.sites.body.tensor(value.name).dtype,
        )
        if kind != old:
            value.type.tensor_type.elem_type = element_type(kind)
            ids = recorder.tensor(value.name, kind)
            zeros = recorder.op("Expand", np.zeros((), old), ids.op("Shape"))
            changed[value.name] = ids, zeros.name
    return changed


def _search(ids: Tensor, keys: Tensor, rows: Tensor) -> Tensor:
    """Each id's row, or -1, by a binary search in `keys`, which may have any length."""
    recorder, flat = ids.recorder, ids.op("Reshape", [-1])
    size = keys.op("Shape")
    turn, going, length, low = (
        recorder.fresh("search", t) for t in (INTEGERS, bool, INTEGERS, INTEGERS)
    )

    def halve() -> list[Tensor]:
        half = length // 2
        middle, rest = low + half, length - half
        return [
            (rest > 1).op("Squeeze"),
            rest,
            (keys.op("Gather", middle) <= flat).where(middle, low),
        ]

    loop, _ = recorder.subgraph("search", halve, [turn, going, length, low])
    shapes = [(), (), (1,), (None,)]
    for values, own in ((loop.input, shapes), (loop.output, shapes[1:])):
        for value, shape in zip(values, own, strict=True):
            kind = helper.make_tensor_type_proto(value.type.tensor_type.elem_type, shape)
            value.type.CopyFrom(kind)
    results = [recorder.fresh("searched", INTEGERS) for _ in range(2)]
    recorder.node("Loop", [None, np.True_, size, flat * 0], results, body=loop)
    hit = keys.op("Gather", results[1]).equals(flat)
    return hit.where(rows.op("Gather", results[1]), -1).op("Reshape", ids.op("Shape"), allowzero=1)


def _read_rows(lookup: onnx.NodeProto, rows: Tensor, table: np.ndarray) -> None:
    """Record `lookup` at `rows`, with zeros where there is none."""
    recorder, output = rows.recorder, lookup.output[0]
    if lookup.op_type == "GatherND":
        rows = rows.op("Squeeze", [-1])
    values = recorder.tensor(lookup.input[0], table.dtype).op("Gather", rows, name=lookup.name)
    known = rows >= 0
    if table.ndim > 1:
        known = known.op("Unsqueeze", list(range(1 - table.ndim, 0)))
    # `Where` has no kernels for 16-bit floats on the CPU.
    wide = values.cast(np.float32) if table.dtype.itemsize == 2 else values
    chosen = known.where(wide, 0).cast(table.dtype)
    recorder.node("Identity", [chosen], [recorder.tensor(output, table.dtype)])
