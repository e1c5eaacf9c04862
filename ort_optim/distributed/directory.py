"""Find the rows of raw ids, when each shard knows those of the ids that hash to it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ort_optim.runtime.journal import Journal
from ort_optim.tables.ids import MOST, Column, IdList, distinct, hashes, is_padding, picked
from ort_optim.tables.lookups import joined
from ort_optim.tables.recency import Recency

# An id's mark is `time * MOST + row`, so the lowest mark is that of the row to evict.
GONE = np.iinfo(np.int64).max
_EACH_PIECE, _EACH_INPUT = 1 << 36, 1 << 52


def rows_of(marks: np.ndarray) -> np.ndarray:
    return marks & (MOST - 1)


def narrow(rows: np.ndarray) -> np.ndarray:
    """In half the bytes, if they fit, to be sent."""
    return rows.astype(np.int32) if rows.max(initial=0) < 2**31 else rows


def by_owner(owners: np.ndarray, shards: int) -> list[np.ndarray]:
    """For each shard, the places at which `owners` names it."""
    owners = owners.astype(np.uint16)
    ends = np.cumsum(np.bincount(owners, minlength=shards))
    return np.split(owners.argsort(kind="stable"), ends[:-1])


def by_hash(ids: np.ndarray, shards: int) -> list[np.ndarray]:
    """For each shard, the places of the ids that it knows."""
    half = np.uint64(32)
    return by_owner((hashes(ids) >> half) * np.uint64(shards) >> half, shards)


class Question(NamedTuple):
    """Distinct ids of a piece of a batch, and how many `times` each comes, if that counts.

    Sorted by `order`, those of all pieces are as they first come in the whole batch.
    """

    ids: np.ndarray
    order: np.ndarray
    times: np.ndarray | None


class Inquiry:
    """Has `questions`, one for each shard, about the ids of one table in one `piece` of a batch.

    `inputs` are as `Lookups.by_input` gives them. `again` are the same ids in other orders.
    """

    def __init__(
        self,
        table: str,
        inputs: Sequence[np.ndarray],
        shards: int,
        counted: bool = False,
        piece: int = 0,
        again: Sequence[np.ndarray] = (),
    ) -> None:
        ids, places = distinct(joined(table, [*inputs, *again]))
        self.ids, self._places, self._asked = ids, places, by_hash(ids, shards)
        *starts, end = accumulate(map(len, inputs))
        order = np.arange(len(ids)) + piece * _EACH_PIECE
        if starts:
            so_far = np.r_[0, np.maximum.accumulate(places) + 1][starts]
            order += np.searchsorted(so_far, np.arange(len(ids)), "right") * _EACH_INPUT
        times = np.bincount(places[:end], minlength=len(ids)) if counted else None
        self.questions = [
            Question(picked(ids, own), order[own], None if times is None else times[own])
            for own in self._asked
        ]

    def rows(self, answers: Sequence[np.ndarray], given: Sequence[np.ndarray] = ()) -> np.ndarray:
        """For each of the ids, or -1. Both have an array from, or for, each shard.

        An answer of `-2 - i` stands for the row that is `given` to new id `i` of that shard.
        """
        rows = np.empty(len(self.ids), np.int64)
        for shard, (places, answer) in enumerate(zip(self._asked, answers, strict=True)):
            rows[places] = answer
            if len(new := np.flatnonzero(answer < -1)):
                rows[places[new]] = given[shard][-2 - answer[new]]
        return rows[self._places]


class Appeal(NamedTuple):
    """What a shard tells a table's keeper of a batch.

    Attributes:
        new: The ids without a row. If they are not counted, it holds only one of them.
        distinct: How many ids it was asked for, where there is a capacity.
        oldest: Its lowest marks, in order, and whether it `has_more` that could be evicted.
    """

    new: Question
    distinct: int
    oldest: np.ndarray
    has_more: bool


class Directory:
    """One shard's ids of a table, each with its mark. The row `padding` is never evicted."""

    def __init__(self, ids: np.ndarray, marks: np.ndarray, padding: int | None) -> None:
        self._ids, self._marks, self._padding = IdList(ids), Column(marks), padding
        self._recency, self._gone = Recency(self._marks), 0
        self._kept = next(iter(np.flatnonzero(rows_of(marks) == padding).tolist()), None)
        self._new, self._offered = ids[:0], np.empty(0, np.int64)

    def entries(self, rows: np.ndarray | None, but: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """The ids and the marks of any of those rows, or of all `but` those, or else of all."""
        marks = self._marks.room[: self._ids.count]
        chosen = marks != GONE
        if rows is not None:
            chosen &= np.isin(rows_of(marks), rows, invert=but)
        return self._ids.ids[chosen], marks[chosen]

    def replacing(self, rows: np.ndarray | None, ids: np.ndarray, marks: np.ndarray) -> Directory:
        """Another, with these entries in place of those of `rows`, or else of all."""
        old = (ids[:0], marks[:0]) if rows is None else self.entries(rows, but=True)
        return Directory(np.r_[old[0], ids], np.r_[old[1], marks], self._padding)

    def tidied(self) -> Directory:
        """Itself, or once many of its ids have been evicted, another without them."""
        return (
            self if 3 * self._gone <= self._ids.count else self.replacing(None, *self.entries(None))
        )

    def _found(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each id's place and its row, or -1. One that has been evicted still has a place."""
        if ids.dtype != self._ids.dtype or not self._ids.count:
            return np.full(len(ids), -1), np.full(len(ids), -1)
        places = self._ids.find(ids)
        marks = self._marks.room[places]
        return places, np.where((places < 0) | (marks == GONE), -1, rows_of(marks))

    def find(self, ids: np.ndarray) -> np.ndarray:
        return narrow(self._found(ids)[1])

    def appeal(
        self,
        table: str,
        questions: Sequence[Question],
        ignored: int | None,
        time: int,
        spare: int,
        journal: Journal,
    ) -> tuple[list[np.ndarray], Appeal]:
        """Answer a training batch's questions, as `Inquiry.rows` reads them.

        A table with a capacity has a `time`. It then offers rows to evict: a quarter more than it
        has new ids, and some to `spare`, since each shard has about the same share of both.
        """
        ids = joined(table, [question.ids for question in questions])
        places, rows = self._found(ids)
        known, missing = np.flatnonzero(rows >= 0), np.flatnonzero(rows < 0)
        if ignored is not None and len(missing):
            missing = missing[~is_padding(picked(ids, missing), ignored)]
        order = np.concatenate([question.order for question in questions])[missing]
        ranks = order.argsort(kind="stable")
        missing, order = missing[ranks], order[ranks]
        unknown, which = distinct(picked(ids, missing))
        self._new, rows[missing] = np.asarray(unknown), -2 - which
        first = np.diff(np.maximum.accumulate(which), prepend=-1) > 0
        new = Question(self._new[:1], order[first], None)
        if counts := [question.times for question in questions if question.times is not None]:
            times = np.bincount(which, np.concatenate(counts)[missing]).astype(np.int64)
            new = Question(unknown, new.order, times)

        appeal, wanted = Appeal(new, 0, order[:0], False), len(self._new) * 5 // 4 + spare
        if time:
            self._recency.time = time * MOST
            self._marks.write(places[known], time * MOST + rows[known], journal)
            self._offered = self._recency.oldest(wanted, self._ids.count, self._kept, journal)
            count = len(distinct(places[known])[0]) + len(self._new)
            oldest = self._marks.room[self._offered]
            appeal = Appeal(new, count, oldest, len(oldest) == wanted)
        ends = list(accumulate(len(question.ids) for question in questions))
        return np.split(narrow(rows), ends[:-1]), appeal

    def enter(self, rows: np.ndarray, time: int, evicted: int | None, journal: Journal) -> None:
        """Give the last appeal's new ids these rows, and drop the marks up to `evicted`."""
        gone = self._gone
        if evicted is not None:
            dropped = self._offered[self._marks.room[self._offered] <= evicted]
            self._marks.write(dropped, GONE, journal)
            gone += len(dropped)
        if len(ids := self._new[rows >= 0]):
            if ids.dtype != self._ids.dtype:
                journal.set(self, "_ids", IdList(ids[:0].copy()))
            places, count = self._ids.find(ids), self._ids.count
            added = np.flatnonzero(places < 0)
            places[added] = np.arange(count, count + len(added))
            self._ids.assign(places[added], ids[added], journal)
            self._marks.reserve(self._ids.count)
            self._marks.write(places, time * MOST + rows[rows >= 0].astype(np.int64), journal)
            gone -= len(ids) - len(added)
        journal.set(self, "_gone", gone)
