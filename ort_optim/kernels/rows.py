"""Loops over ids and row numbers: native where the CPU library was built, and else in NumPy.

Ids and rows are vectors. Ids are int64, or Python strings.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ort_optim import kernels

BLOCK = 64  # The rows that share a stamp of the second level.

_SIGNATURES = {
    "find": "aiaiaia",
    "hash_texts": "*aaaia",
    "find_texts": "*aaaaiaiaia",
    "insert": "aiaai",
    "distinct": "aiaiaa",
    "stamp": "aiaaii",
    "add_rows": "aiiaaif",
}


@functools.cache
def _native() -> dict[str, Any]:
    try:
        library = kernels.load("cpu")
    except kernels.MissingKernelsError:
        return {}
    return {name: library.function(name, own) for name, own in _SIGNATURES.items()}


class Texts:
    """An Arrow column of strings without nulls, which passes for a vector of Python strings.

    `find` reads its buffers, and Python's objects are made only of what is taken out of it.
    """

    dtype, ndim = np.dtype(object), 1

    def __init__(self, column: Any) -> None:
        self._column, self.size, self.shape = column, len(column), (len(column),)
        _, offsets, data = column.buffers()
        kind = np.int32 if str(column.type) == "string" else np.int64
        own = np.frombuffer(offsets, kind)[column.offset :][: self.size + 1]
        self.buffers = None, own.astype(np.int64, copy=False), data.address if data else None

    def __len__(self) -> int:
        return self.size

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        return self._column.to_numpy(zero_copy_only=False)

    def __getitem__(self, index: Any) -> np.ndarray:
        return self._column.take(np.arange(self.size)[index]).to_numpy(zero_copy_only=False)

    def read(self) -> Texts:
        return self


def _call(name: str, *arguments: np.ndarray | float | None) -> int:
    """Any array that it writes must be contiguous."""
    held = [np.ascontiguousarray(x) if isinstance(x, np.ndarray) else x for x in arguments]
    return _native()[name](*[x.ctypes.data if isinstance(x, np.ndarray) else x for x in held])


def _source(ids: np.ndarray | Texts) -> tuple[Any, ...]:
    return ids.buffers if isinstance(ids, Texts) else (ids, None, None)


def _hashes(ids: np.ndarray) -> np.ndarray:
    if ids.dtype != object:
        return ids
    if not _native():
        return np.fromiter(map(hash, np.asarray(ids)), np.int64, len(ids))
    hashes = np.empty(len(ids), np.int64)
    _call("hash_texts", *_source(ids), len(ids), hashes)
    return hashes


def _homes(ids: np.ndarray, size: int) -> np.ndarray:
    x = _hashes(ids).astype(np.uint64)
    x = (x ^ x >> np.uint64(32)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)
    return ((x >> np.uint64(32)) * np.uint64(size) >> np.uint64(32)).astype(np.int64)


def find(slots: np.ndarray, keys: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Each id's place in `keys`, or -1.

    `slots` is a uint32 table with linear probing, of places plus one, in which some slot is 0. An
    entry counts only if `keys` bears it out, so those that are out of date need not be removed.
    """
    rows = np.empty(len(ids), np.int64)
    if _native():
        name, source = ("find_texts", _source(ids)) if ids.dtype == object else ("find", ())
        _call(name, *source, slots, len(slots), keys, len(keys), _hashes(ids), len(ids), rows)
        return rows
    rows[:], ids = -1, np.asarray(ids)
    left, places = np.arange(len(ids) if len(keys) else 0), _homes(ids, len(slots))
    while len(left):
        entries = slots[places].astype(np.int64) - 1
        match = (entries < len(keys)) & (keys.take(entries, mode="clip") == ids[left])
        rows[left[match]] = entries[match]
        going = (entries >= 0) & ~match
        left, places = left[going], (places[going] + 1) % len(slots)
    return rows


def insert(slots: np.ndarray, ids: np.ndarray, rows: np.ndarray) -> None:
    """Let `find` know of these places, which are distinct."""
    if _native():
        _call("insert", slots, len(slots), _hashes(ids), rows, len(ids))
        return
    entries, places = (rows + 1).astype(np.uint32), _homes(ids, len(slots))
    while len(entries):
        free = slots[places] == 0
        slots[places[free]] = entries[free]  # Of several for one slot, one stays.
        going = slots[places] != entries
        entries, places = entries[going], (places[going] + 1) % len(slots)


def distinct(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values in order of first appearance, and each value's place among them."""
    if values.dtype == object:
        seen: dict[object, int] = {}
        places = (seen.setdefault(value, len(seen)) for value in np.asarray(values))
        inverse = np.fromiter(places, np.int64, len(values))
        return np.fromiter(seen, object, len(seen)), inverse
    if _native():
        slots = np.zeros(3 * len(values) + 1, np.uint32)
        found, inverse = np.empty(len(values), np.int64), np.empty(len(values), np.int64)
        count = _call("distinct", slots, len(slots), values, len(values), found, inverse)
        return found[:count], inverse
    found, first, inverse = np.unique(values, return_index=True, return_inverse=True)
    order = first.argsort()
    return found[order], order.argsort()[inverse]


def stamp(stamps: np.ndarray, blocks: np.ndarray, rows: np.ndarray, time: int) -> None:
    """Write `time` for these rows and their blocks, both uint32. Other numbers are ignored."""
    if _native():
        _call("stamp", stamps, len(stamps), blocks, rows, len(rows), time)
        return
    rows = rows[(rows >= 0) & (rows < len(stamps))]
    blocks[rows // BLOCK] = stamps[rows] = time


def add_rows(sums: np.ndarray, rows: np.ndarray, values: np.ndarray, factor: float) -> None:
    """Add `factor * values[i]` to `sums[rows[i]]`, all float32. Rows may repeat."""
    if not _native():
        with np.errstate(all="ignore"):
            np.add.at(sums, rows, values * np.float32(factor))
    elif len(rows):
        _call("add_rows", sums, len(sums), sums[0].size, rows, values, len(rows), factor)
