"""A hash table of int64 ids in two tensors, which a few standard operators search.

`keys` has ids, and `rows` the row of each, or -1 in an empty slot. Both are [3, length], and an id
has one slot to choose in each third, as in cuckoo hashing (Pagh and Rodler, 2001).
"""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from ort_optim.recorder import Tensor

Slots: TypeAlias = tuple[np.ndarray, np.ndarray]

# Exported models hold them. An id's slots are its products with these, modulo the length.
_FACTORS = np.array([[0x9E3779B97F4A7C15], [0xBF58476D1CE4E5B9], [0xD6E8FEB86659FD93]], "u8").view(
    "i8"
)
_FULLEST, _TURNS, _PIECE = 0.85, 500, 1 << 16


def built(ids: np.ndarray, load: float = 0.8) -> Slots:
    """For distinct `ids` by row, with that share of the slots in use. Ids that clash get more."""
    while True:
        shape = len(_FACTORS), int(len(ids) / load / len(_FACTORS)) + 2 | 1
        slots = np.zeros(shape, np.int64), np.full(shape, -1, np.int32)
        if _inserted(slots, ids, np.arange(len(ids))):
            return slots
        load *= 0.9


def updated(slots: Slots, old: np.ndarray, ids: np.ndarray, changed: np.ndarray) -> Slots:
    """A copy of the slots of the `old` ids, for `ids`, which differ in the `changed` rows."""
    if len(old) <= len(ids) <= _FULLEST * slots[0].size:
        keys, rows = slots[0].copy(), slots[1].copy()
        gone = changed[changed < len(old)]
        places = _places(old[gone], rows)
        rows.put(places[rows.take(places) == gone], -1)
        if _inserted((keys, rows), ids, changed):
            return keys, rows
    return built(ids, load=0.6)


def search(ids: Tensor, keys: Tensor, rows: Tensor) -> Tensor:
    """Record the row of each of a vector of ids, or -1. `Gather` would take three times as long."""
    places = (ids * _FACTORS) % keys.op("Shape", start=1)
    found, own = (x.op("GatherElements", places, axis=1) for x in (keys, rows))
    return found.equals(ids).where(own, -1).op("ReduceMax", [0], keepdims=0)


def _places(ids: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Each one's slots, counted through the whole tensor."""
    return ids * _FACTORS % rows.shape[1] + np.arange(0, rows.size, rows.shape[1])[:, None]


def _inserted(slots: Slots, ids: np.ndarray, new: np.ndarray) -> bool:
    """A row takes a free slot of its own, or else any. The row that it turns out does likewise."""
    (keys, rows), random = slots, np.random.default_rng(0)
    for start in range(0, len(new), _PIECE):
        waiting = new[start : start + _PIECE]
        for _ in range(_TURNS):
            places = _places(ids[waiting], rows)
            free, any_one = rows.take(places) < 0, random.integers(0, len(places), len(waiting))
            chosen = np.choose(np.where(free.any(0), free.argmax(0), any_one), places)
            before = rows.take(chosen)
            rows.put(chosen, waiting)  # Of several for one slot, one stays.
            stays = rows.take(chosen) == waiting
            keys.put(chosen[stays], ids[waiting[stays]])
            if not len(waiting := np.concatenate([waiting[~stays], before[stays & (before >= 0)]])):
                break
        else:
            return False
    return True
