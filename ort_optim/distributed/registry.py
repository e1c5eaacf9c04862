"""A shard's part in the key maps: a directory of each table, and the intake of some.

The shard with a table's intake is its keeper. It hears of just the ids that have no row.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from ort_optim.checkpoint.saved import rows_in_a_shard
from ort_optim.distributed.actors import Actor, portable
from ort_optim.distributed.directory import (
    GONE,
    Appeal,
    Directory,
    Question,
    by_owner,
    narrow,
    rows_of,
)
from ort_optim.runtime.changes import Stamps
from ort_optim.runtime.journal import Journal
from ort_optim.tables.intake import Intake, Occupancy, Renewal
from ort_optim.tables.lookups import joined
from ort_optim.tables.waiting import ROOM, WAITING


class ShortOfferError(RuntimeError):
    """A shard may have older rows than some that would be evicted, and must offer more."""


class Admission(NamedTuple):
    """The terms on which a batch's ids get rows.

    Attributes:
        token: What the driver calls it, to take it back.
        tables: How full each is, and its time, which is 0 without a capacity.
        keepers: The tables of each keeper.
        spare: As for `Directory.appeal`.
        stamp: The time of `Changes`, or 0 if it stamps nothing.
    """

    token: int
    tables: Mapping[str, tuple[Occupancy, int]]
    keepers: Sequence[Sequence[str]]
    spare: int
    seed: int
    stamp: int


class Outcome(NamedTuple):
    """A table after a batch with new ids of that `kind`, and whether any was `granted` a row."""

    now: Occupancy
    kind: np.dtype
    granted: bool


class Share(NamedTuple):
    """A shard's part of a keeper's decision: the arguments of `Directory.enter`, and its rows."""

    rows: np.ndarray
    time: int
    evicted: int | None
    renewal: Renewal


class Registry(Actor):
    """Finds rows for raw ids. What it changes for a batch stands until it is told to `undo`."""

    def __init__(self, count: int) -> None:
        self._count = count
        self.clear()

    def clear(self) -> None:
        self._directories: dict[str, Directory] = {}
        self._intakes: dict[str, Intake] = {}
        self._ignored: dict[str, int | None] = {}
        self._journals: dict[str, tuple[int, Journal]] = {}
        self._own_appeals: dict[str, Appeal] = {}
        self._stamps = Stamps()

    def register(
        self, name: str, padding: int | None, ignored: int | None, intake: Intake | None
    ) -> None:
        nothing = np.empty(0, np.int64)
        self._directories[name], self._ignored[name] = Directory(nothing, nothing, padding), ignored
        if intake:
            self._intakes[name] = copy.deepcopy(intake)  # What Ray delivers is read-only.

    def replace(self, name: str, *arguments: Any) -> None:
        self._directories[name] = self._directories[name].replacing(*arguments)

    def entries(self, name: str, rows: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        return self._directories[name].entries(rows)

    def intake(self, name: str, method: str, *arguments: Any) -> Any:
        return getattr(self._intakes[name], method)(*arguments)

    def stamped(self, name: str, time: int, part: str) -> np.ndarray:
        return self._stamps.since(name, time, part)

    def find(self, terms: Admission | None, *questions: Mapping[str, Question]) -> list[Any]:
        """An answer for each that asks, and then the appeals for each keeper but itself."""
        found, appeals = {}, {}
        for name in questions[0]:
            own = [asked[name] for asked in questions]
            if terms is None or name not in terms.tables:
                found[name] = [self._directories[name].find(question.ids) for question in own]
                continue
            self._journals[name] = terms.token, (journal := Journal(lambda: False))
            self._directories[name] = directory = self._directories[name].tidied()
            found[name], appeals[name] = directory.appeal(
                name, own, self._ignored[name], terms.tables[name][1], terms.spare, journal
            )
        answers = [{name: own[i] for name, own in found.items()} for i in range(len(questions))]
        if terms is None:
            return answers
        self._own_appeals = {name: own for name, own in appeals.items() if name in self._intakes}
        others = appeals.keys() - self._intakes.keys()
        return [*answers, *({n: appeals[n] for n in own if n in others} for own in terms.keepers)]

    def admit(self, terms: Admission, *appeals: Mapping[str, Appeal]) -> list[Any]:
        """As a keeper: the outcomes or an error, the rows that it gives, and each shard's share."""
        outcomes, shares = {}, {}
        try:
            for name in self._own_appeals:
                own = [(sent or self._own_appeals)[name] for sent in appeals]
                self._intakes[name].require_room(sum(appeal.distinct for appeal in own))
                if any(len(appeal.new.order) for appeal in own):
                    outcomes[name], shares[name] = self._decide(name, terms, own)
        except Exception as error:
            return [portable(error), *[None] * (1 + self._count)]
        given = {name: [share.rows for share in own] for name, own in shares.items()}
        each = ({name: own[i] for name, own in shares.items()} for i in range(self._count))
        return [outcomes, given, *each]

    def _decide(
        self, name: str, terms: Admission, appeals: Sequence[Appeal]
    ) -> tuple[Outcome, list[Share]]:
        (now, time), evicted, new = terms.tables[name], None, [own.new for own in appeals]
        ranks = np.concatenate([own.order for own in new]).argsort(kind="stable")
        ids, times = joined(name, [own.ids for own in new]), np.ones(len(ranks), np.int64)
        if counts := [own.times for own in new if own.times is not None]:
            ids, times = ids[ranks], np.concatenate(counts)[ranks]

        def oldest(count: int) -> np.ndarray:
            nonlocal evicted
            marks = np.sort(np.concatenate([own.oldest for own in appeals]))[:count]
            evicted = int(marks[-1]) if len(marks) == count else GONE
            if any(own.has_more and own.oldest[-1] < evicted for own in appeals):
                raise ShortOfferError(name)
            return rows_of(marks)

        journal = self._journals[name][1]
        grant = self._intakes[name].grant(ids, times, now, oldest, terms.seed, journal)
        if terms.stamp and len(grant.waited):
            self._stamps.write(name, grant.waited, ROOM, terms.stamp, WAITING)
        rows = np.empty_like(grant.rows)
        rows[ranks] = grant.rows
        given = np.split(narrow(rows), list(accumulate(len(own.order) for own in new))[:-1])
        *sizes, fresh, values = grant.renewal
        before, after = (rows_in_a_shard(size, self._count) for size in sizes)
        shares = [
            Share(own, time, evicted, Renewal(before, after, fresh[at] // self._count, values[at]))
            for own, at in zip(given, by_owner(fresh % self._count, self._count), strict=True)
        ]
        return Outcome(grant.now, ids.dtype, bool((rows >= 0).any())), shares

    def _enter(self, name: str, share: Share) -> Journal:
        journal = self._journals[name][1]
        self._directories[name].enter(share.rows, share.time, share.evicted, journal)
        return journal

    def undo(self, token: int) -> None:
        for journal in self._of(token):
            journal.undo()

    def redo(self, token: int) -> None:
        for journal in self._of(token):
            journal.redo()

    def _of(self, token: int) -> list[Journal]:
        return [journal for own, journal in self._journals.values() if own == token]
