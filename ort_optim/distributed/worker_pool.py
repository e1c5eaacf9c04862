"""The calls that take a batch through the workers, and what happens when one of those dies."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import numpy as np
import ray
from ray.exceptions import RayError

from ort_optim.distributed.actors import Link, answers, failures, results
from ort_optim.distributed.reader import Tables
from ort_optim.distributed.sharded import Shards
from ort_optim.distributed.sharded_keys import Found
from ort_optim.distributed.splitting import Piece
from ort_optim.distributed.worker import Job, Report
from ort_optim.notices import warn
from ort_optim.runtime.changes import Changes
from ort_optim.runtime.runner import Results

# From the operators that a worker has kernels for, to a graph or a reader.
Build: TypeAlias = Callable[[frozenset[str]], Any]
T = TypeVar("T")

ATTEMPTS = 4
_WORTH_SHARING = 1 << 17  # Bytes of weights that go to the object store once, for all workers.


@dataclass
class _Known:
    """What a worker has been sent."""

    fused: frozenset[str]
    keys: set[Hashable] = field(default_factory=set)
    frozen: object = None


@dataclass(eq=False)
class Deal:
    """The pieces of a batch that the first so many workers have read, or else an `error`.

    `sent` has, for each piece and each shard, a reference to questions or to a request.
    """

    number: int
    pieces: Sequence[Piece]
    tables: Tables
    sent: Sequence[Sequence[Any]] = ()
    reports: Sequence[Report] = ()
    error: Exception | None = None


class WorkerPool:
    """Gives the workers their calls, and replaces those that die.

    `frozen` gives the weights that stay with a worker, until `changes` has an edit.
    """

    def __init__(
        self,
        workers: Sequence[Link],
        shards: Shards,
        frozen: Callable[[], Mapping[str, np.ndarray]],
        changes: Changes,
    ) -> None:
        self.workers, self._shards, self._frozen, self._changes = workers, shards, frozen, changes
        self._known: dict[Link, _Known] = {}
        self._built: dict[Hashable, Any] = {}
        self._numbers, self._deals = itertools.count(), weakref.WeakValueDictionary[int, Deal]()

    def start(self) -> None:
        """Wait for the workers that are new."""
        if new := [worker for worker in self.workers if worker not in self._known]:
            fused = results([worker.call("start") for worker in new])
            self._known.update(zip(new, map(_Known, fused), strict=True))

    def persistently(self, work: Callable[[], T]) -> T:
        """Do work that changes no weights, and after the death of a worker simply do it again."""
        for _ in range(ATTEMPTS - 1):
            try:
                return work()
            except RayError:
                if failures(self._shards.links) or not (dead := failures(self.workers)):
                    raise
            self._deals.clear()
            for worker in dead:
                self._known.pop(worker, None)
                worker.replace()
            warn(f"{'; '.join(dead.values())}: it is replaced, and the batch is run again")
        return work()

    def read(self, plan: Hashable, build: Build, pieces: Sequence[Piece], tables: Tables) -> Deal:
        """`build` makes the `Reader` of that plan."""
        self._shards.flush()
        workers = self._taught(key := ("read", plan), build, len(pieces))
        deal = Deal(next(self._numbers), pieces, tables)
        deals = [*self._deals, deal.number]
        self._deals[deal.number] = deal
        calls = [
            worker.several(1 + tables.shards, "read", deals, key, number, piece.data, tables)
            for number, (worker, piece) in enumerate(zip(workers, pieces, strict=True))
        ]
        deal.reports, deal.sent = results([own[0] for own in calls]), [own[1:] for own in calls]
        deal.error = next((own for own in deal.reports if isinstance(own, Exception)), None)
        return deal

    def holds(self, deal: Deal) -> bool:
        return deal.number in self._deals

    def rows(
        self, deal: Deal, found: Found | None, slots: Mapping[str, str], stamps: Mapping[str, int]
    ) -> list[Sequence[Any]]:
        """For each shard, references to the rows of each piece. See `Shard.serve`."""
        requests, count = deal.sent, deal.tables.shards
        if found:
            requests = [
                worker.several(count, "ask", deal.number, len(found.given), *found.given, *own)
                for worker, own in zip(self.workers, found.answers, strict=False)
            ]
        blocks: list[Sequence[Any]] = []
        for number, shard in enumerate(self._shards.links[:count]):
            shares, own = found.shares[number] if found else (), (r[number] for r in requests)
            given = slots, stamps, len(shares), *shares, *own
            blocks.append(shard.several(len(requests), "serve", *given))
        return blocks

    def run(
        self,
        deal: Deal,
        build: Build,
        jobs: Sequence[Job],
        weights: Mapping[str, np.ndarray],
        blocks: Sequence[Sequence[Any]],
        sequel: Sequence[Any],
    ) -> tuple[list[Results], list[Any]]:
        """Each job's results, and those of the `sequel`: a call that gives each shard its sums."""
        workers = self._taught(jobs[0].key, build, len(jobs))
        shared: Any = weights
        if len(jobs) > 1 and sum(array.nbytes for array in weights.values()) > _WORTH_SHARING:
            shared = ray.put(weights)
        shards = self._shards.links if sequel else []
        runs = [
            worker.several(
                1 + len(shards), "run", deal.number, job, shared, *(b[i] for b in blocks)
            )
            for i, (worker, job) in enumerate(zip(workers, jobs, strict=True))
        ]
        after = [shard.call(*sequel, *(r[i] for r in runs)) for i, shard in enumerate(shards, 1)]
        found = answers([*(run[0] for run in runs), *after])
        return found[: len(jobs)], found[len(jobs) :]

    def _taught(self, key: Hashable, build: Build, count: int) -> Sequence[Link]:
        """So many workers, which have what `build` makes, and the frozen weights."""
        self.start()
        for worker in self.workers[:count]:
            known = self._known[worker]
            if key not in known.keys:
                if (key, known.fused) not in self._built:
                    self._built[key, known.fused] = build(known.fused)
                worker.order("learn", key, self._built[key, known.fused])
            if known.frozen != self._changes.edits:
                worker.order("freeze", self._frozen())
            worker.flush()
            known.keys.add(key)
            known.frozen = self._changes.edits
        return self.workers[:count]
