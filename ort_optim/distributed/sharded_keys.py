"""Key maps that lie on the shards, as the driver sees them. It holds only their counts."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from ort_optim.distributed.actors import Link, answers, results
from ort_optim.distributed.directory import Inquiry, by_hash, rows_of
from ort_optim.distributed.registry import Admission, Outcome
from ort_optim.distributed.sharded import Shards
from ort_optim.runtime.journal import Journal
from ort_optim.runtime.store import Store
from ort_optim.tables.ids import MOST
from ort_optim.tables.intake import Intake, Occupancy
from ort_optim.tables.keys import KeyMap
from ort_optim.tables.roster import Roster

_tokens = itertools.count()


class Found(NamedTuple):
    """References to what the shards make of some questions.

    Attributes:
        answers: For each that asked, those of each shard.
        given: From each keeper, the rows of new ids.
        shares: For each shard, what each keeper has decided. They go to `Shard.serve`.
    """

    answers: Sequence[Sequence[Any]]
    given: Sequence[Any]
    shares: Sequence[Sequence[Any]]


def find(shards: Shards, questions: Sequence[Sequence[Any]]) -> Found:
    """Each that asks has questions for each shard, by table."""
    found = _asked(shards, None, questions)
    return Found(list(zip(*found, strict=True)), [], [[] for _ in shards.links])


def _asked(
    shards: Shards, terms: Admission | None, questions: Sequence[Sequence[Any]]
) -> list[list[Any]]:
    count = len(questions) + len(terms.keepers if terms else ())
    return [
        link.several(count, "find", terms, *own)
        for link, *own in zip(shards.links, *questions, strict=True)
    ]


def admit(
    shards: Shards,
    questions: Sequence[Sequence[Any]],
    maps: Mapping[str, ShardedKeyMap],
    store: Store,
    journal: Journal,
    spare: int,
) -> Found:
    """As `find`, where the new ids of those `maps` get rows."""
    keepers: dict[Link, list[str]] = {}
    tables, starts_step = {}, not store.pending().terms
    for name, keys in maps.items():
        keepers.setdefault(keys.keeper, []).append(name)
        if keys.capacity is not None and (starts_step or not keys.known.time):
            journal.set(keys.known, "time", keys.known.time + 1)
        tables[name] = Occupancy(keys.known.count, store.shapes[name][0]), keys.known.time
    token, stamp = next(_tokens), store.changes.stamping()
    terms = Admission(token, tables, list(keepers.values()), spare, store.seed, stamp)
    journal.entries.append(
        (partial(shards.order, "redo", token), partial(shards.order, "undo", token))
    )
    found = list(zip(*_asked(shards, terms, questions), strict=True))
    decided = [
        keeper.several(2 + len(shards.links), "admit", terms, *appeals)
        for keeper, appeals in zip(keepers, found[len(questions) :], strict=True)
    ]
    outcomes, given, *shares = zip(*decided, strict=True)
    for own in answers(outcomes):
        for name, outcome in own.items():
            maps[name].note(outcome, store, journal)
    return Found(found[: len(questions)], given, shares)


class ShardedKeyMap(KeyMap):
    """Takes the place of `keys`, with its intake on the shard `keeper`."""

    def __init__(self, keys: KeyMap, shards: Shards, keeper: Link) -> None:
        vars(self).update(vars(keys))
        self._shards, self.keeper = shards, keeper
        self._first = keys.known.ids, keys.intake
        self.intake = cast(Intake, _KeptIntake(self.name, keeper))
        self.start()

    def start(self) -> None:
        """Give the shards the map as it was before any step."""
        (ids, intake), shards = self._first, self._shards
        for link in shards.links:
            own = intake if link is self.keeper else None
            link.order("register", self.name, self.padding, self.ignored, own)
        timed = self.capacity is not None
        self.known = cast(Roster, _ShardedRoster(self.name, shards, ids.dtype, timed))
        self.known.restore(np.arange(len(ids)), ids, np.zeros(len(ids), np.int64), 0)
        self._as_given = bool(len(ids))

    def admit(self, ids: np.ndarray, store: Store, journal: Journal) -> np.ndarray:
        name, shards = self.name, self._shards
        self.require_kind(ids)
        inquiry = Inquiry(name, [ids], len(shards.links), self.min_count > 1)
        questions = [[{name: question} for question in inquiry.questions]]
        found = admit(shards, questions, {name: self}, store, journal, len(ids) + 1)
        calls = zip(shards.links, found.shares, strict=True)
        renewed = [link.call("renew", *own) for link, own in calls]
        given, *answered = results([*found.given, *found.answers[0], *renewed])[: -len(renewed)]
        rows = inquiry.rows([own[name] for own in answered], given.get(name, ()))
        size = store.shapes[name][0]
        journal.note(lambda: store.changes.stamp_rows(name, rows, size))
        return rows

    def note(self, outcome: Outcome, store: Store, journal: Journal) -> None:
        (count, after), before = outcome.now, store.shapes[self.name][0]
        journal.set(self.known, "count", count)
        journal.set(self.known, "dtype", outcome.kind)
        journal.set(self, "_as_given", self._as_given and not outcome.granted)
        if after > before:
            resize = partial(store.resize, self.name)
            journal.do(partial(resize, after), partial(resize, before))


class _ShardedRoster:
    """Does a `Roster`'s part in a search, a save and a load."""

    def __init__(self, name: str, shards: Shards, kind: np.dtype, timed: bool) -> None:
        self._name, self._shards, self._timed = name, shards, timed
        self.dtype, self.count, self.time = kind, 0, 0

    @property
    def ids(self) -> np.ndarray:
        return self.entries(None)[0]

    def find(self, ids: np.ndarray) -> np.ndarray:
        inquiry = Inquiry(self._name, [ids], len(self._shards.links))
        found = find(self._shards, [[{self._name: own} for own in inquiry.questions]])
        return inquiry.rows([own[self._name] for own in results(found.answers[0])])

    def emptied(self, kind: np.dtype) -> _ShardedRoster:
        """The shards keep their ids until it is restored."""
        return _ShardedRoster(self._name, self._shards, kind, self._timed)

    def entries(self, rows: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        size = self.count if rows is None else len(rows)
        ids, used = np.empty(size, self.dtype), np.empty(size, np.int64)
        for own, marks in self._shards.ask("entries", self._name, rows):
            places = rows_of(marks) if rows is None else rows.searchsorted(rows_of(marks))
            ids[places], used[places] = own, marks // MOST
        return ids, used

    def restore(self, rows: np.ndarray, ids: np.ndarray, used: np.ndarray, time: int) -> None:
        links, marks = self._shards.links, used * (MOST * self._timed) + rows
        for link, own in zip(links, by_hash(ids, len(links)), strict=True):
            link.order("replace", self._name, rows if self.count else None, ids[own], marks[own])
        self.count, self.time = max(self.count, int(rows.max(initial=-1)) + 1), time * self._timed


class _KeptIntake:
    """Does an `Intake`'s part in a save and a load."""

    def __init__(self, name: str, keeper: Link) -> None:
        self._name, self._keeper = name, keeper

    def state(self) -> Any:
        return results([self._keeper.call("intake", self._name, "state")])[0]

    def waiters(self, places: np.ndarray | None) -> Any:
        return results([self._keeper.call("intake", self._name, "waiters", places)])[0]

    def restore(self, *arguments: Any) -> None:
        self._keeper.order("intake", self._name, "restore", *arguments)
