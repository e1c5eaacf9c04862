"""Give rows to new ids, in the order in which they come, and start those rows afresh."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ort_optim.runtime.journal import Journal
from ort_optim.runtime.store import Store
from ort_optim.tables.ids import INTEGERS, MOST
from ort_optim.tables.waiting import Waiting

_SAMPLED_ROWS, _DRAWN_TOGETHER = 1024, 1 << 14


@dataclass(frozen=True)
class Draws:
    """New rows are normal, and follow from the seed and from how many were `drawn` before."""

    mean: float
    std: float
    drawn: int = 0


class Occupancy(NamedTuple):
    """How many `ids` have a row in a table, and how many `rows` it has."""

    ids: int
    rows: int


class Renewal(NamedTuple):
    """A table goes from one length to another, and these `rows` start with those `values`."""

    before: int
    after: int
    rows: np.ndarray
    values: np.ndarray

    def carry_out(self, store: Store, name: str, journal: Journal) -> None:
        before, after, rows, values = self
        if after == before and not len(rows):
            return
        old = rows[rows < before]
        kept = [buffer.kept(old) for buffer in store.table(name).values() if len(old)]

        def renew() -> None:
            if after > before:
                store.resize(name, after)
            store.renew(name, rows, values)

        def undo() -> None:
            for restore in kept:
                restore()
            if after > before:
                store.resize(name, before)

        journal.do(renew, undo)


class Grant(NamedTuple):
    """The `rows` of some new ids, or -1, and how full the table is `now`.

    `waited` are the places that have changed in the list of those that wait.
    """

    rows: np.ndarray
    now: Occupancy
    renewal: Renewal
    waited: np.ndarray


class Intake:
    """The part of a key map that sees only ids without a row. `table` is the model's own."""

    def __init__(self, name: str, capacity: int | None, min_count: int, table: np.ndarray) -> None:
        self._name, self._capacity, self._min_count = name, capacity, min_count
        self._waiting = Waiting(INTEGERS)
        sample = np.asarray(table[:: -(-len(table) // _SAMPLED_ROWS)], np.float64)
        sample = sample[np.isfinite(sample)] if np.isfinite(sample).any() else np.zeros(1)
        self._draws = Draws(float(sample.mean()), float(sample.std()))
        self._row_shape, self._dtype = table.shape[1:], table.dtype
        self._block: tuple[object, np.ndarray] = None, np.empty(0, np.float32)

    @property
    def nbytes(self) -> int:
        return self._waiting.nbytes

    def require_room(self, distinct: int) -> None:
        """For a batch with so many ids."""
        if self._capacity is not None and distinct > self._capacity:
            raise ValueError(
                f"the batch has {distinct} distinct ids for {self._name!r}, whose capacity is "
                f"{self._capacity}; the step was not applied"
            )

    def grant(
        self,
        new: np.ndarray,
        times: np.ndarray,
        now: Occupancy,
        oldest: Callable[[int], np.ndarray],
        seed: int,
        journal: Journal,
    ) -> Grant:
        """For distinct ids that have come so many `times`. `oldest` gives rows to evict.

        Unless they must be counted, one of the ids will do for `new`, to show their kind.
        """
        if new.dtype != self._waiting.ids.dtype:
            journal.set(self, "_waiting", Waiting(new.dtype))
        ready, waited = np.ones(len(times), bool), np.empty(0, np.int64)
        if self._min_count > 1:
            ready, waited = self._waiting.count(new, times, self._min_count, journal)
        wanted = int(ready.sum())
        count = min(now.ids + wanted, self._capacity or MOST)
        evicted = self._evicted(now.ids + wanted - count, oldest)
        rows, size = np.full(len(times), -1), max(now.rows, count)
        rows[ready] = np.concatenate([np.arange(now.ids, count), evicted])
        fresh = np.concatenate([np.arange(now.rows, size), evicted])
        values = self._draw(len(fresh), seed, journal)
        return Grant(rows, Occupancy(count, size), Renewal(now.rows, size, fresh, values), waited)

    def _evicted(self, count: int, oldest: Callable[[int], np.ndarray]) -> np.ndarray:
        if not count:
            return np.empty(0, np.int64)
        if self._capacity is None:
            raise ValueError(f"{self._name!r} cannot have over {MOST} ids; give it a capacity")
        if len(rows := oldest(count)) < count:
            raise ValueError(
                f"the batches of this step have more distinct ids for {self._name!r} than its "
                f"capacity of {self._capacity} has rows for; the batch was not taken"
            )
        return rows

    def _draw(self, count: int, seed: int, journal: Journal) -> np.ndarray:
        """The weights of so many new rows."""
        if not count:
            return np.empty((0, *self._row_shape), self._dtype)
        draws, width = self._draws, int(np.prod(self._row_shape))
        start, stop = draws.drawn * width, (draws.drawn + count) * width
        pieces = []
        for number in range(start // _DRAWN_TOGETHER, -(-stop // _DRAWN_TOGETHER)):
            if self._block[0] != (entropy := [seed, zlib.crc32(self._name.encode()), number]):
                random = np.random.default_rng(entropy)
                self._block = entropy, random.standard_normal(_DRAWN_TOGETHER, np.float32)
            first = number * _DRAWN_TOGETHER
            pieces.append(self._block[1][max(start - first, 0) : stop - first])
        journal.set(self, "_draws", replace(draws, drawn=draws.drawn + count))
        values = np.concatenate(pieces) * np.float32(draws.std) + np.float32(draws.mean)
        return values.astype(self._dtype, copy=False).reshape(count, *self._row_shape)

    def state(self) -> tuple[Draws, int, int]:
        """The draws, how many ids are listed as waiting, and how many ever were."""
        return self._draws, self._waiting.ids.count, self._waiting.arrived

    def waiters(self, places: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """The ids at those places of that list, or at all, and their counts."""
        at = slice(self._waiting.ids.count) if places is None else places
        return self._waiting.ids.ids[at], self._waiting.counts.room[at]

    def restore(self, draws: Draws, anew: np.dtype | None, waiters: tuple | None) -> None:
        """Take up what was saved: into a list of the kind `anew`, or else into the present one.

        `waiters` are the arguments of `Waiting.restore`.
        """
        waiting = self._waiting if anew is None else Waiting(anew)
        if waiters is not None:
            waiting.restore(*waiters)
        self._waiting, self._draws = waiting, draws
