"""Exact counts of the ids that have no row yet, in bounded memory."""

from __future__ import annotations

import numpy as np

from ort_optim.runtime.journal import Journal
from ort_optim.tables.ids import Column, IdList

ROOM = 1 << 20
WAITING = "waiting"  # The part of a table under which the places of its list are stamped.


class Waiting:
    """Counts the ids that have not yet been seen often enough to get a row.

    A ring of the last `ROOM` ids that `arrived`. One that drops out counts from zero again.

    So an id may be admitted late, and never early.
    """

    def __init__(self, kind: np.dtype) -> None:
        self.ids, self.counts = IdList(np.empty(0, kind)), Column(np.empty(0, np.int64))
        self.arrived = 0

    @property
    def nbytes(self) -> int:
        return self.ids.nbytes + self.counts.room.nbytes

    def count(
        self, ids: np.ndarray, times: np.ndarray, needed: int, journal: Journal
    ) -> tuple[np.ndarray, np.ndarray]:
        """Add `times` to distinct `ids`. Returns which have enough, and the places that changed."""
        places = self.ids.find(ids)
        known, totals = places >= 0, times.copy()
        totals[known] += self.counts.room[places[known]]
        ready = totals >= needed
        self.counts.write(places[known], np.where(ready, 0, totals)[known], journal)
        new = np.flatnonzero(~known & ~ready)[:ROOM]
        taken = (self.arrived + np.arange(len(new))) % ROOM
        self.ids.assign(taken, ids[new], journal)
        self.counts.reserve(self.ids.count)
        self.counts.write(taken, totals[new], journal)
        journal.set(self, "arrived", self.arrived + len(new))
        return ready, np.concatenate([places[known], taken])

    @staticmethod
    def check(size: int, arrived: int) -> None:
        if size != min(arrived, ROOM):
            raise ValueError(f"{arrived} ids have waited, and {size} are listed")

    def restore(
        self, places: np.ndarray, ids: np.ndarray, counts: np.ndarray, arrived: int
    ) -> None:
        self.ids.assign(places, ids, Journal(lambda: True))
        self.counts.reserve(self.ids.count)
        self.counts.room[places], self.arrived = counts, arrived
