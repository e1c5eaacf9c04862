"""`Keys`, and the map that gives a table's rows to raw ids."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from ort_optim import arguments
from ort_optim.checkpoint.contents import Section
from ort_optim.devices.conversion import converted
from ort_optim.kernels.rows import distinct
from ort_optim.runtime.changes import Changes, Snapshot
from ort_optim.runtime.journal import Journal
from ort_optim.runtime.store import SavedIds
from ort_optim.tables import ids as raw
from ort_optim.tables.ids import Column, IdList
from ort_optim.tables.recency import Recency
from ort_optim.tables.waiting import ROOM, Waiting

_SAMPLED_ROWS, _DRAWN_TOGETHER = 1024, 1 << 14


@dataclass(frozen=True, eq=False)
class Keys:
    """Let a table take any int64 or string ids, each with a row of its own.

    ids: those of the table's first rows, in order.
    capacity: the most ids with a row. Past it, the least recently used one loses its row.
    min_count: how often an id must come in training before it gets a row.
    """

    ids: Any = field(default=None, repr=False)
    capacity: int | None = None
    min_count: int = 1

    def __post_init__(self) -> None:
        for name in ("capacity", "min_count")[self.capacity is None :]:
            checked = arguments.integer(name, getattr(self, name), at_least=1, at_most=raw.MOST)
            object.__setattr__(self, name, checked)


@dataclass(frozen=True)
class _Draws:
    """New rows are normal, and follow from the seed and from how many were `drawn` before."""

    mean: float
    std: float
    drawn: int = 0


class KeyMap:
    """Gives raw ids their rows in one table.

    Row `i` belongs to the id `known.ids[i]`. `table` is the model's own.
    """

    def __init__(self, name: str, keys: Keys, table: np.ndarray) -> None:
        self.name, self.capacity, self.min_count = name, keys.capacity, keys.min_count
        self.known = IdList(_named_rows(name, keys, len(table)))
        self._given = self.known, self.known.count or None
        if len(twice := self.known.repeated()):
            raise ValueError(f"the ids of {name!r} hold {twice.tolist()[0]!r} twice")
        self.padding: int | None = None  # A row that keeps its id.
        self.ignored: int | None = None  # An id that gets no row.
        self._recency = Recency(Column(np.zeros(self.known.count * bool(keys.capacity), np.int64)))
        self._waiting = Waiting(self.known.ids[:0], np.empty(0, np.int64))
        sample = np.asarray(table[:: -(-len(table) // _SAMPLED_ROWS)], np.float64)
        sample = sample[np.isfinite(sample)] if np.isfinite(sample).any() else np.zeros(1)
        self._draws = _Draws(float(sample.mean()), float(sample.std()))
        self._row_shape, self._dtype = table.shape[1:], table.dtype
        self._block: tuple[object, np.ndarray] = None, sample

    @property
    def nbytes(self) -> int:
        """Without the text of strings."""
        return self.known.nbytes + self._recency.nbytes + self._waiting.nbytes

    def is_as_given(self) -> bool:
        return self._given == (self.known, self.known.count) and not self._draws.drawn

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Each one's row, or -1."""
        if ids.dtype == self.known.ids.dtype:
            return self.known.find(ids)
        if len(ids) and (self.known.count or self._waiting.ids.count):
            raise TypeError(
                f"{self.name!r} has {raw.kind_of(self.known.ids.dtype)} ids, "
                f"and got the {raw.kind_of(ids.dtype)} {ids[:1].tolist()[0]!r}"
            )
        return np.full(len(ids), -1)

    def admit(
        self, ids: np.ndarray, starts_step: bool, journal: Journal, changes: Changes
    ) -> tuple[np.ndarray, np.ndarray]:
        """Give rows to a training batch's ids. Returns each one's row, and the evicted rows."""
        rows, evicted = self.find(ids), np.empty(0, np.int64)
        missing = np.flatnonzero(rows < 0)
        if self.capacity is not None:
            self._refuse_too_many(ids, self.capacity)
            if starts_step:
                self._recency.start_step(journal)
            self._recency.use(rows[rows >= 0] if len(missing) else rows, journal)
        if self.ignored is not None and ids.dtype != raw.STRINGS:
            missing = missing[ids[missing] != self.ignored]
        if not len(missing):
            return rows, evicted
        if ids.dtype != self.known.ids.dtype:
            journal.set(self, "known", IdList(ids[:0].copy()))
            journal.set(self, "_waiting", Waiting(ids[:0].copy(), np.empty(0, np.int64)))

        new, which = distinct(ids[missing])
        ready = np.ones(len(new), bool)
        if self.min_count > 1:
            ready, places = self._waiting.count(new, np.bincount(which), self.min_count, journal)
            journal.note(partial(changes.stamp_rows, self.name, places, ROOM, "waiting"))
        count, wanted = self.known.count, int(ready.sum())
        added = np.arange(count, min(count + wanted, self.capacity or raw.MOST))
        if len(added) < wanted:
            evicted = self._evict(wanted - len(added), journal)
        given = np.full(len(new), -1)
        given[ready] = places = np.concatenate([added, evicted])
        if wanted:
            self.known.assign(places, new[ready], journal)
        if wanted and self.capacity is not None:
            self._recency.used.reserve(self.known.count)
            self._recency.use(places, journal)
        rows[missing] = given[which]
        return rows, evicted

    def _refuse_too_many(self, ids: np.ndarray, capacity: int) -> None:
        if len(ids) > capacity:
            found = distinct(ids)[0]
            count = len(found) - (self.ignored is not None and self.ignored in found)
            if count > capacity:
                raise ValueError(
                    f"the batch has {count} distinct ids for {self.name!r}, whose capacity is "
                    f"{capacity}; the step was not applied"
                )

    def _evict(self, count: int, journal: Journal) -> np.ndarray:
        if self.capacity is None:
            raise ValueError(f"{self.name!r} cannot have over {raw.MOST} ids; give it a capacity")
        rows = self._recency.oldest(count, self.known.count, self.padding, journal)
        if len(rows) < count:
            raise ValueError(
                f"the batches of this step have more distinct ids for {self.name!r} than its "
                f"capacity of {self.capacity} has rows for; the batch was not taken"
            )
        return rows

    def draw(self, count: int, seed: int, journal: Journal) -> np.ndarray:
        """The weights of so many new rows."""
        draws, width = self._draws, int(np.prod(self._row_shape))
        start, stop = draws.drawn * width, (draws.drawn + count) * width
        pieces = []
        for number in range(start // _DRAWN_TOGETHER, -(-stop // _DRAWN_TOGETHER)):
            if self._block[0] != (entropy := [seed, zlib.crc32(self.name.encode()), number]):
                random = np.random.default_rng(entropy)
                self._block = entropy, random.standard_normal(_DRAWN_TOGETHER, np.float32)
            first = number * _DRAWN_TOGETHER
            pieces.append(self._block[1][max(start - first, 0) : stop - first])
        journal.set(self, "_draws", replace(draws, drawn=draws.drawn + count))
        values = np.concatenate(pieces) * np.float32(draws.std) + np.float32(draws.mean)
        return values.astype(self._dtype, copy=False).reshape(count, *self._row_shape)

    def section(self, changes: Changes, since: Snapshot | None, weights_only: bool) -> Section:
        known, waiting = self.known, self._waiting
        metadata = {"kind": raw.kind_of(known.ids.dtype), "count": known.count, **vars(self._draws)}
        rows: Any = slice(None)
        places, arrays = rows, dict[str, Any]()
        if since and (changed := changes.rows(since, self.name, known.count)) is not None:
            rows = arrays["rows"] = changed
            places = changes.rows(since, self.name, waiting.ids.count, "waiting")
            arrays["waiting.rows"], metadata["changes"] = places, True
        arrays |= raw.encoded("ids", known.ids[rows])
        if self.capacity is not None:
            metadata["clock"] = [self._recency.time, 0]
            arrays["used"] = self._recency.used.room[: known.count][rows]
        if weights_only:
            arrays.pop("waiting.rows", None)
        else:
            metadata["waiting"] = [waiting.ids.count, waiting.arrived]
            arrays |= raw.encoded("waiting", waiting.ids.ids[places])
            arrays["waiting.counts"] = waiting.counts.room[: waiting.ids.count][places]
        return Section(metadata, arrays)

    def loading(self, section: Section, rows: int, weights_only: bool) -> SavedIds:
        saved, arrays = section.metadata, section.arrays
        count = arguments.integer("count", saved["count"], at_most=rows)
        if count > (self.capacity or raw.MOST):
            raise ValueError(f"there are {count}, and its capacity is {self.capacity}")
        mean, std = (arguments.real(name, saved[name]) for name in ("mean", "std"))
        draws = _Draws(mean, std, arguments.integer("drawn", saved["drawn"]))
        time = arguments.integer("clock", saved.get("clock", [0])[0])
        ids = raw.decoded("ids", arrays, saved["kind"])
        used = raw.vector("used", arrays) if "clock" in saved else np.zeros(len(ids), np.int64)
        # Changes go into the lists that there are, unless those are empty, and so of any kind.
        known, waiting, recency = self.known, self._waiting, self._recency
        same_kind = known.ids.dtype == ids.dtype
        anew = not (saved.get("changes") and same_kind)
        if not same_kind or (anew and not weights_only):
            waiting = Waiting(ids[:0], used[:0])
        if anew:
            known, recency = IdList(ids[:0]), Recency(Column(used[:0]))
        places = _places("rows", arrays, saved, [ids, used], known.count, count)
        if not weights_only:  # The counts of the ids without a row are state.
            size, arrived = (arguments.integer("waiting", n) for n in saved["waiting"])
            others = raw.decoded("waiting", arrays, saved["kind"])
            counts = raw.vector("waiting.counts", arrays)
            slots = _places(
                "waiting.rows", arrays, saved, [others, counts], waiting.ids.count, size
            )
            Waiting.check(size, arrived)

        def take(changes: Changes) -> None:
            known.assign(places, ids, Journal(lambda: True))
            if self.capacity is not None:
                recency.restore(places, used, count, time)
            if not weights_only:
                changes.stamp_rows(self.name, slots, ROOM, "waiting")
                waiting.restore(slots, others, counts, arrived)
            self.known, self._waiting, self._recency, self._draws = known, waiting, recency, draws

        moved = places[self.known.find(ids) != places] if same_kind else places
        unnamed = np.arange(count, rows if anew else count)
        return SavedIds(take, moved, np.concatenate([moved, unnamed]))


def saved_ids(section: Section, before: int, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows that a checkpoint gives ids, and those ids, for a table of so many `rows`.

    `before` is the number of ids that it has so far.
    """
    saved, arrays = section.metadata, section.arrays
    ids, count = (
        raw.decoded("ids", arrays, saved["kind"]),
        arguments.integer("count", saved["count"], at_most=rows),
    )
    return _places("rows", arrays, saved, [ids], before if saved.get("changes") else 0, count), ids


def _places(
    name: str,
    arrays: Mapping[str, np.ndarray],
    saved: Mapping[str, Any],
    columns: list[np.ndarray],
    before: int,
    after: int,
) -> np.ndarray:
    """Where saved `columns` go, in a list that grows from one length to another."""
    places = raw.vector(name, arrays) if saved.get("changes") else np.arange(len(columns[0]))
    ordered = (np.diff(places, prepend=-1) > 0).all() and places.max(initial=-1) < after
    complete = (places >= before).sum() == after - before
    if not (ordered and complete and all(len(column) == len(places) for column in columns)):
        raise ValueError(f"its {name} do not make a list of {after}")
    return places


def _named_rows(name: str, keys: Keys, rows: int) -> np.ndarray:
    what = f"the ids of {name!r}"
    given = [] if keys.ids is None else keys.ids
    if isinstance(given, Mapping | set | frozenset):
        raise TypeError(
            f"{what} must be a list in the order of its rows, got a {type(given).__name__}"
        )
    if (ids := raw.strings(what, given)) is None:
        ids = converted(what, given, raw.INTEGERS).copy()
    if ids.ndim != 1:
        raise ValueError(f"{what} must be a list, with one for each row, got shape {ids.shape}")
    if len(ids) > min(rows, keys.capacity or rows):
        limit = f"it has {rows} rows" if len(ids) > rows else f"its capacity is {keys.capacity}"
        raise ValueError(f"there are {len(ids)} ids for {name!r}, and {limit}")
    return ids
