"""The ids that have a row in a table, and when each was last used."""

from __future__ import annotations

import numpy as np

from ort_optim.runtime.journal import Journal
from ort_optim.tables.ids import Column, IdList
from ort_optim.tables.recency import Recency


class Roster(IdList):
    """Row `i` belongs to the id `ids[i]`. Only one that is `timed` keeps its `recency`."""

    def __init__(self, ids: np.ndarray, timed: bool) -> None:
        super().__init__(ids)
        self._timed, self.recency = timed, Recency(Column(np.zeros(len(ids) * timed, np.int64)))

    @property
    def time(self) -> int:
        return self.recency.time

    def emptied(self, kind: np.dtype) -> Roster:
        """Another one, for ids of that kind."""
        return Roster(np.empty(0, kind), self._timed)

    def entries(self, rows: np.ndarray | None) -> tuple[np.ndarray, np.ndarray | None]:
        """The ids of those rows, which are in order, or of all; and their times, if it has any."""
        at = slice(self.count) if rows is None else rows
        return self.ids[at], self.recency.used.room[at] if self._timed else None

    def restore(self, rows: np.ndarray, ids: np.ndarray, used: np.ndarray, time: int) -> None:
        """Take up saved `entries`. Safe to repeat."""
        self.assign(rows, ids, Journal(lambda: True))
        if self._timed:
            self.recency.restore(rows, used, self.count, time)
