"""When each row of a table was last used in training, and which are the oldest."""

from __future__ import annotations

import numpy as np

from ort_optim.runtime.journal import Journal
from ort_optim.tables.ids import Column

_SHARE = 16  # One pass over all the rows lines up one in so many.


class Recency:
    """Finds the rows that have gone unused for longest, to evict.

    `time` counts the steps that used the table. A step's micro-batches are of one time.
    """

    def __init__(self, used: Column) -> None:
        self.used, self.time = used, 0
        # The oldest rows in order, and their latest time. One that is later has been used since.
        self._line: tuple[np.ndarray, int] = np.empty(0, np.int64), 0

    @property
    def nbytes(self) -> int:
        return self.used.room.nbytes + self._line[0].nbytes

    def start_step(self, journal: Journal) -> None:
        journal.set(self, "time", self.time + 1)

    def use(self, rows: np.ndarray, journal: Journal) -> None:
        self.used.write(rows, self.time, journal)

    def oldest(self, count: int, size: int, kept: int | None, journal: Journal) -> np.ndarray:
        """Of `size` rows, the lowest first in a tie; fewer, if the rest are in use or `kept`.

        They stay in line until they are used.
        """
        line, latest = self._line
        found = self._still_waiting(line, latest, count)
        if len(found) < count:
            line, latest = self._lined_up(max(count + 1, size // _SHARE), size)
            line = line if kept is None else line[line != kept]
            found = np.arange(min(count, len(line)))
        journal.set(self, "_line", (line[found[0] if len(found) else 0 :], latest))
        return line[found]

    def _still_waiting(self, line: np.ndarray, latest: int, count: int) -> np.ndarray:
        """The places in the line of the first so many that have not been used."""
        length = 2 * count
        while True:
            found = np.flatnonzero(self.used.room[line[:length]] <= latest)
            if len(found) >= count or length >= len(line):
                return found[:count]
            length *= 4

    def _lined_up(self, length: int, size: int) -> tuple[np.ndarray, int]:
        used, last = self.used.room[:size], min(length, size) - 1
        if last < 0:
            return np.empty(0, np.int64), 0
        latest = min(int(np.partition(used, last)[last]), self.time - 1)
        older = np.flatnonzero(used < latest)
        ties = np.flatnonzero(used == latest)[: length - len(older)]
        return np.concatenate([older[used[older].argsort(kind="stable")], ties]), latest

    def restore(self, rows: np.ndarray, used: np.ndarray, size: int, time: int) -> None:
        self.used.reserve(size)
        self.used.room[rows], self.time, self._line = used, time, (rows[:0], 0)
