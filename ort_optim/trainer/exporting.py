"""Write a trainer's model with its current weights, and what a `Replica` needs to follow it."""

from __future__ import annotations

import copy
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from ort_optim.atomic import FilePath
from ort_optim.devices.buffers import Buffer
from ort_optim.ir import edges
from ort_optim.model import recovery
from ort_optim.model.writing import Streamed, Values, as_array
from ort_optim.tables.exporting import METADATA_KEY, with_raw_ids
from ort_optim.trainer.engine import Engine


def export(
    engine: Engine, path: FilePath, outputs: Sequence[str] | None, slow: bool, part: str | None
) -> None:
    """Inside `Store.reading`."""
    forward, store, placement = engine.forward, engine.store, engine.outside.placement
    weights = current(engine, slow)
    facts: dict[str, Any] = {
        "checkpoints": sorted({s.checksum for s in store.changes.at(store.version())}),
        "set": sorted(store.untrained.saved - forward.training.statistics.keys()),
        "slow": list(engine.slots(slow)),
        "merged": [name for a in forward.roles.adapters if a.mergeable for name in (a.a, a.b)],
    }
    if placement and placement.keys:
        (model, added, facts["keys"]), constants = with_raw_ids(placement), {}
        weights |= added
    else:
        model, constants = copy.deepcopy(forward.skeleton), forward.constants
    if isinstance(outputs, list | tuple) and outputs:
        read = {
            name for node in edges.prune(model.graph.node, outputs) for name in edges.reads(node)
        }
        facts["left_out"] = [
            name for name in store.shapes if name not in read and name not in outputs
        ]
    kept = [entry for entry in model.metadata_props if entry.key != METADATA_KEY]
    del model.metadata_props[:]
    model.metadata_props.extend(kept)
    if facts := {key: value for key, value in facts.items() if value}:
        model.metadata_props.add(key=METADATA_KEY, value=json.dumps({"version": 1, **facts}))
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
