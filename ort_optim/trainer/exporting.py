"""Write a trainer's model with its current weights, and what a `Replica` needs to follow it."""

from __future__ import annotations

import copy
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ort_optim import arguments
from ort_optim.atomic import FilePath
from ort_optim.devices.buffers import Buffer
from ort_optim.ir import edges
from ort_optim.model import recovery
from ort_optim.model.sites import Sites
from ort_optim.model.sizes import on_their_own
from ort_optim.model.writing import Streamed, Values, as_array
from ort_optim.tables.exporting import METADATA_KEY, METADATA_VERSION, ServedModel
from ort_optim.tables.quantizing import BITS
from ort_optim.trainer.engine import Engine


def export(
    engine: Engine,
    path: FilePath,
    outputs: Sequence[str] | None,
    slow: bool,
    part: str | None,
    tables: str | None,
) -> None:
    """Inside `Store.reading`."""
    forward, store, placement = engine.forward, engine.store, engine.outside.placement
    bits = BITS.get(arguments.choice("tables", tables, (None, *BITS)) or "")
    given = placement.sites.forward if placement else forward
    chosen = outputs if isinstance(outputs, list | tuple) else ()
    alone = on_their_own(given.model, chosen, given.inputs, {}) if chosen else None
    weights: Any = current(engine, slow)
    facts: dict[str, Any] = {
        "checkpoints": sorted({s.checksum for s in store.changes.at(store.version())}),
        "set": sorted(store.untrained.saved - forward.training.statistics.keys()),
        "slow": list(engine.slots(slow)),
        "merged": [name for a in forward.roles.adapters if a.mergeable for name in (a.a, a.b)],
    }
    tensors_of = {name: [name] for name in store.shapes}
    if bits or alone or (placement and placement.keys):
        sites = Sites(replace(given, model=alone)) if alone else engine.outside.sites
        served = ServedModel(sites, placement, bits)
        model, weights, constants = served.model, served.tensors(weights), {}
        facts["keys"], facts["quantized"] = served.keys, served.quantized
        facts["base"] = {n: own for n, own in store.untrained.base.items() if n in served.quantized}
        tensors_of |= {n: own["parts"] for n, own in served.quantized.items() if n in store.shapes}
    else:
        model, constants = copy.deepcopy(forward.skeleton), forward.constants
    if chosen:
        body = edges.prune(model.graph.node, chosen)
        read = {*chosen, *(name for node in body for name in edges.reads(node))}
        facts["left_out"] = [name for name, own in tensors_of.items() if read.isdisjoint(own)]
    kept = [entry for entry in model.metadata_props if entry.key != METADATA_KEY]
    del model.metadata_props[:]
    model.metadata_props.extend(kept)
    if facts := {key: value for key, value in facts.items() if value}:
        version = METADATA_VERSION if facts.keys() & {"keys", "quantized"} else 1
        model.metadata_props.add(key=METADATA_KEY, value=json.dumps({"version": version, **facts}))
    recovery.write(model, weights, constants, forward.roles.adapters, path, outputs, part=part)


def current(engine: Engine, slow: bool = False) -> dict[str, Values]:
    """The weights, in the file's types."""
    given = engine.forward.weights
    return {name: _streamed(own, given[name].dtype) for name, own in engine.weights(slow).items()}


def array_of(engine: Engine, name: str) -> np.ndarray:
    """One of those, on the host."""
    return as_array(_streamed(engine.store.tensor(name), engine.forward.weights[name].dtype))


def _streamed(buffer: Buffer, dtype: np.dtype) -> Streamed:
    pieces = (buffer.read(*part).astype(dtype, copy=False) for part in buffer.chunks())
    return Streamed(buffer.shape, dtype, pieces)
