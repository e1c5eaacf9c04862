"""A model for any ONNX runtime that finds the rows of raw ids, or has quantized tables."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ort_optim.ir import edges, nodes
from ort_optim.model.sites import Site, Sites
from ort_optim.model.writing import Streamed, Values
from ort_optim.recorder import Recorder, Tensor, element_type
from ort_optim.tables import cuckoo, quantizing
from ort_optim.tables.ids import INTEGERS, STRINGS
from ort_optim.tables.placement import Placement

METADATA_KEY, METADATA_VERSION, ML_DOMAIN = "ort_optim.export", 2, "ai.onnx.ml"


def encoding(ids: np.ndarray) -> list[onnx.AttributeProto]:
    """The attributes of a `LabelEncoder` from strings to their places, or else to -1."""
    values: dict[str, Any] = {
        "default_int64": -1,
        "keys_strings": list(ids) or [""],
        "values_int64s": list(range(len(ids))) or [-1],
    }
    return [helper.make_attribute(*item) for item in values.items()]


class ServedModel:
    """The evaluation `model`, without its weights, as a server runs it. Its tables have `bits`.

    A table with raw ids ends in a row of zeros, for the ids that it lacks.

    Attributes:
        keys: For each such table, the names of its `keys` and `rows`, or of the `nodes` that hold
            its strings.
        quantized: For each quantized one, its `bits`, the shape of a `row`, and its `parts`.
    """

    def __init__(self, sites: Sites, placement: Placement | None, bits: int | None) -> None:
        self._sites, forward = sites, sites.forward
        self._maps, self._raw = (placement.keys, placement.raw) if placement else ({}, {})
        self.model = copy.deepcopy(forward.model)
        self.model.metadata_props.extend(forward.skeleton.metadata_props)
        self._recorder = recorder = Recorder(
            [*nodes.every_name(forward.model.graph), *forward.constants]
        )
        self.keys: dict[str, dict[str, Any]] = {
            name: {"nodes": []}
            if keys.known.dtype == STRINGS
            else {part: recorder.claim(f"{name}.{part}") for part in ("keys", "rows")}
            for name, keys in self._maps.items()
        }
        self.quantized: dict[str, dict[str, Any]] = {
            name: {
                "bits": bits,
                "row": table.shape[1:],
                "parts": [recorder.claim(f"{name}.{part}") for part in quantizing.PARTS],
            }
            for name, table in forward.weights.items()
            if bits and name in sites.tables and name not in sites.whole | sites.unknown
            if quantizing.is_smaller(table, bits)
        }
        if bits and not self.quantized:
            raise ValueError(
                f"tables='int{bits}' needs a table that it makes smaller, and of which the model "
                "reads only some rows; there is none"
            )
        self._rewrite(self.model.graph)
        domains = {node.domain for node in self.model.graph.node}
        if ML_DOMAIN in domains - {item.domain for item in self.model.opset_import}:
            self.model.opset_import.append(helper.make_opsetid(ML_DOMAIN, 2))

    def tensors(self, weights: Mapping[str, Streamed]) -> dict[str, Values]:
        """The model's initializers, from its `weights`. Those that a server may feed are inputs."""
        tensors: dict[str, Values] = dict(weights)
        free: dict[str, int] = {}  # For each input, its axis of any length.
        for name in dict.fromkeys([*self.keys, *self.quantized]):
            table = _with_zeros(weights[name]) if name in self.keys else weights[name]
            parts = {name: table}
            if own := self.quantized.get(name):
                parts = dict(zip(own["parts"], _quantized(name, table, own["bits"]), strict=True))
            del tensors[name]
            tensors |= parts
            if name in self.keys:
                free |= dict.fromkeys(parts, 0)
            if "rows" in (own := self.keys.get(name, {})):
                slots = cuckoo.built(self._maps[name].known.ids)
                tensors.update(zip(own.values(), slots, strict=True))
                free |= dict.fromkeys(own.values(), 1)
        inputs = self.model.graph.input
        own_inputs = {value.name for value in self._sites.forward.skeleton.graph.input}
        for value in [v for v in inputs if v.name not in own_inputs or v.name in weights]:
            inputs.remove(value)
        for name, axis in free.items():  # Such an initializer can be replaced in each run.
            sizes: list[Any] = list(tensors[name].shape)
            sizes[axis] = f"{name}.length"
            inputs.append(
                helper.make_tensor_value_info(name, element_type(tensors[name].dtype), sizes)
            )
        return tensors

    def _rewrite(self, graph: onnx.GraphProto) -> None:
        recorder, sites, weights = self._recorder, self._sites, self._sites.forward.weights
        given = {
            value.name: self._retyped(value) for value in graph.input if value.name in self._raw
        }
        renamed = {name: seen.name for name, (_, seen) in given.items()}
        lookups = {
            o: s for n in (*self.keys, *self.quantized) for s in sites.tables[n] for o in s.outputs
        }
        found: dict[Site, Tensor] = {}
        for node in graph.node:
            if node.op_type != "Shape":
                node.input[:] = [renamed.get(name, name) for name in node.input]
            if (site := lookups.get(node.output[0])) is not None:
                if site not in found:
                    found[site] = recorder.tensor(node.input[1], INTEGERS)
                    if site.table in self.keys:
                        found[site] = self._rows(site, {n: ids for n, (ids, _) in given.items()})
                result = self._look_up(node, found[site])
            elif node.op_type == "Shape" and node.input[0] in self.quantized:
                axes = nodes.attributes(node)
                sizes = weights[node.input[0]].shape[axes["start"] : axes.get("end")]
                result = recorder.constant(sizes, INTEGERS)
            else:
                recorder.nodes.append(node)
                continue
            recorder.node("Identity", [result], [recorder.tensor(node.output[0], result.dtype)])
        nodes.name_all(recorder.nodes)
        nodes.replace_all(graph, edges.prune(recorder.nodes, [v.name for v in graph.output]))

    def _retyped(self, value: onnx.ValueInfoProto) -> tuple[Tensor, Tensor]:
        """Declare a raw input as what it holds. Returns that, and what the model sees instead."""
        tables = (n for n in self.keys for own in self._sites.tables[n] if value.name in own.inputs)
        kind = STRINGS if any("nodes" in self.keys[name] for name in tables) else INTEGERS
        value.type.tensor_type.elem_type = element_type(kind)
        ids, (dtype, _, row, padding) = (
            self._recorder.tensor(value.name, kind),
            self._raw[value.name],
        )
        if row is None:
            zeros = self._recorder.op("Expand", np.zeros((), dtype), ids.op("Shape"))
            return ids, ids if kind == dtype else zeros
        if kind == STRINGS:
            is_row = self._places(ids, np.array([padding if isinstance(padding, str) else ""])) >= 0
        else:
            is_row = ids.equals(np.int64(padding))
        return ids, ((~is_row).cast(INTEGERS) + row).cast(dtype)

    def _places(self, ids: Tensor, texts: np.ndarray, name: str = "") -> Tensor:
        places = ids.op("LabelEncoder", dtype=INTEGERS, domain=ML_DOMAIN, name=name)
        self._recorder.nodes[-1].attribute.extend(encoding(texts))
        return places

    def _rows(self, site: Site, raw: Mapping[str, Tensor]) -> Tensor:
        recorder, body, own = self._recorder, self._sites.body, self.keys[site.table]
        sources = {
            name: raw[name]
            if name in raw
            else recorder.tensor(name, body.tensor(name).dtype).cast(INTEGERS)
            for name in (site.inputs if site.moved else ())
        }
        ids = self._sites.record(site, recorder, sources)
        if "nodes" in own:
            own["nodes"].append(label := recorder.claim(f"{site.table}.keys"))
            return self._places(ids, self._maps[site.table].known.ids, label)
        slots = recorder.tensor(own["keys"], INTEGERS), recorder.tensor(own["rows"], np.int32)
        if body.shapes.rank(site.indices) == 1:
            return cuckoo.search(ids, *slots)
        rows = cuckoo.search(ids.op("Reshape", [-1]), *slots)
        return rows.op("Reshape", ids.op("Shape"), allowzero=1)

    def _look_up(self, node: onnx.NodeProto, rows: Tensor) -> Tensor:
        name, recorder = node.input[0], self._recorder
        table = self._sites.forward.weights[name]
        rows = rows.op("Squeeze", [-1]) if node.op_type == "GatherND" else rows
        if (own := self.quantized.get(name)) is None:
            return recorder.tensor(name, table.dtype).op("Gather", rows, name=node.name)
        types = (dtype for _, dtype in quantizing.parts_of(table.shape, own["bits"]))
        parts = list(map(recorder.tensor, own["parts"], types))
        return quantizing.look_up(parts, rows, table, own["bits"], node.name)


def _with_zeros(table: Streamed) -> Streamed:
    pieces = chain(table.pieces, [np.zeros(table.shape[1:], table.dtype)])
    return Streamed((table.shape[0] + 1, *table.shape[1:]), table.dtype, pieces)


def _quantized(name: str, table: Streamed, bits: int) -> list[Streamed]:
    """The codes pass through memory in pieces. The rest is known once those have been taken."""
    rest: tuple[list[np.ndarray], ...] = [], []

    def codes() -> Iterator[np.ndarray]:
        for piece in table.pieces:
            own, *others = quantizing.quantized(name, piece.reshape(-1, *table.shape[1:]), bits)
            for kept, other in zip(rest, others, strict=True):
                kept.append(other)
            yield own

    parts = zip(quantizing.parts_of(table.shape, bits), (codes(), *rest), strict=True)
    return [Streamed(shape, dtype, pieces) for (shape, dtype), pieces in parts]
