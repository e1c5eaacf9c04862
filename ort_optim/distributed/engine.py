"""Run a program's graphs on the workers, add up what they give, and decide here on each step."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from ort_optim.distributed import sharded_keys
from ort_optim.distributed.actors import Link
from ort_optim.distributed.dealer import Dealer, Dealt
from ort_optim.distributed.parking import Parked, parked
from ort_optim.distributed.registry import ShortOfferError
from ort_optim.distributed.shard import Staging
from ort_optim.distributed.sharded import Shards
from ort_optim.distributed.sharded_keys import Found, ShardedKeyMap
from ort_optim.distributed.splitting import Piece
from ort_optim.distributed.sums import summed
from ort_optim.distributed.worker import Job
from ort_optim.distributed.worker_pool import Deal, WorkerPool
from ort_optim.program import accumulation
from ort_optim.program.accumulation import parse_key
from ort_optim.program.graphs import KeyedGraph, data_key
from ort_optim.runtime import updates
from ort_optim.runtime.gradients import Array
from ort_optim.runtime.journal import Journal
from ort_optim.runtime.pending import Pending
from ort_optim.runtime.runner import Results, Runner
from ort_optim.tables.table_optimizer import StepScalars
from ort_optim.trainer.engine import EVALUATIONS, Engine, statistics_of
from ort_optim.trainer.metrics import PooledLosses
from ort_optim.trainer.plans import Batch, Plan, Plans

_SEED_STRIDE = 0x85EBCA6B  # Between the seeds of the workers.
SPARE = 256  # As for `Directory.appeal`. So many that a shard hardly ever offers too few rows.


class RayEngine(Engine):
    """An `Engine` whose batches run on workers, and whose tables lie on shards.

    The driver's store has the weights that are not sharded, and the count.
    """

    def __init__(
        self, *parts: Any, plans: Plans, workers: Sequence[Link], shards: Shards, always_split: bool
    ) -> None:
        super().__init__(*parts, rows=shards)  # type: ignore[misc]
        self._shards, self._always_split, store = shards, always_split, self.store
        self.pool = WorkerPool(workers, shards, partial(self._unsharded, False), store.changes)
        self.dealer = Dealer(self.pool, plans, self.outside, store, len(shards.links))
        store.changes.elsewhere = dict.fromkeys(self._sharded(store.shapes), shards.stamped)

    def _sharded(self, names: Collection[str]) -> list[str]:
        """Those that train on the shards."""
        return [n for n in self.store.shapes if n in names and n in self.outside.compact]

    def _staging(self, written: Collection[str], count: int) -> Staging:
        sharded = self._sharded(written)
        return Staging(sharded, self.store.options, len(written) - len(sharded), count)

    def plain_step(self, batch: Batch) -> float:
        """The tables' gradients go straight to the shards, which send only a report on them."""
        staging = self._staging(batch.plan.objective.outline.gradients, 0)
        self.store.require_ready()
        with self.store.tentatively() as journal:
            sequel = ("stage", staging) if staging.names else ()
            results, reports = self._run("accumulate", batch, False, journal, sequel)
            if not results.get("status"):
                self._decide(summed([results]), staging, reports, statistics_of(results))
        return float(results["loss"])

    def _finish(self, pending: Pending, statistics: Mapping[str, Array]) -> bool:
        written = {name for _, _, name in map(parse_key, pending.sums) if name}
        staging = self._staging(written, parked(self._shards, pending.sums, self.outside.compact))
        if not staging.names:
            return super()._finish(pending, statistics)
        reports = self._shards.ask("stage", staging)
        return self._decide(self._here(pending.sums), staging, reports, statistics)

    def _here(self, sums: Mapping[str, Array]) -> dict[str, Array]:
        return {k: x for k, x in sums.items() if parse_key(k)[2] not in self.outside.compact}

    def _decide(
        self,
        sums: Mapping[str, Array],
        staging: Staging,
        reports: Sequence[np.ndarray],
        statistics: Mapping[str, Array],
    ) -> bool:
        """Step here on `sums`, and if that stands, on the shards on what they have staged."""
        store, scalars = self.store, StepScalars.next_of(self.store)
        updates.stamp_pending(store, sums)
        runner = updates.apply_runner(store, self.sessions, sums, {}, staging.names, reports)

        def commit() -> None:
            if store.step_count() == scalars.step:
                scale = runner.readings["scale"].read().item()
                self._shards.order("step", scalars, scale, store.changes.stamping())
                self._shards.flush()

        if staging.names and store.journal:
            store.journal.sequel.append(commit)
        return self.conclude(lambda: runner.run({})[0], statistics)

    def run(
        self, role: str, batch: Batch, slow: bool = False, journal: Journal | None = None
    ) -> Results:
        if role == "accumulate":
            return self._micro_batch(batch, journal)
        results = self._run(role, batch, slow, journal, ())[0]
        if role in EVALUATIONS:
            batch.feeds.update({name: results[data_key(name)] for name in _shown(role, batch)})
            return results
        key = "average", *(sums := summed([results]))
        runner = self.sessions.get(key) or Runner.open(
            self.sessions, key, accumulation.average(sums, updates.declared_params(self.store)),
            pool=False,
        )  # fmt: skip
        return {key: x for key, x in results.items() if key not in sums} | runner.run(sums)

    def _micro_batch(self, batch: Batch, journal: Journal | None) -> Results:
        before, shards = self.store.pending().sums, self._shards
        count, here = parked(shards, before, self.outside.compact), self._here(before)
        sequel = ("park", count) if self._sharded(batch.plan.objective.outline.gradients) else ()
        results = self._run("accumulate", batch, False, journal, sequel)[0]
        keys = [*(key for key in before if key not in here), *results.get("staged", ())]
        away = {key: Parked(shards, key, count + bool(sequel)) for key in keys}
        return results | summed([here, results]) | away

    def _graph(self, role: str, plan: Plan, fused: frozenset[str]) -> KeyedGraph:
        """A worker's. Its gradients start from nothing, and are by its compact tables' rows."""
        program = replace(self.program(plan), fused=fused, compact=())
        if role == "gradients":
            unchecked = replace(program.options, nonfinite="allow", adaptive=False)
            program = replace(program, options=unchecked)
        return getattr(program, role)() if role in EVALUATIONS else program.accumulate(False, True)

    def _run(
        self, role: str, batch: Batch, slow: bool, journal: Journal | None, sequel: Sequence[Any]
    ) -> tuple[Results, list[Any]]:
        """What the graph gives for all of the batch, and what the shards give for `sequel`."""

        def attempt(pieces: Sequence[Piece]) -> tuple[list[Results], list[Any]]:
            return self.pool.persistently(
                lambda: self._round(role, batch, pieces, slow, journal, sequel)
            )

        pieces = self.dealer.pieces(batch, self._always_split and role not in EVALUATIONS)
        parts, reports = attempt(pieces)
        # A fault may be one piece's alone, as a mean of 0 / 0 is.
        if len(parts) > 1 and any(own.get("status") or math.isnan(own["loss"]) for own in parts):
            parts, reports = attempt(self.dealer.whole(batch))
        results = parts[0] if len(parts) == 1 else _joined(batch.plan, parts, pieces)
        return self.judged(batch.plan, results), reports

    def _round(
        self,
        role: str,
        batch: Batch,
        pieces: Sequence[Piece],
        slow: bool,
        journal: Journal | None,
        sequel: Sequence[Any],
    ) -> tuple[list[Results], list[Any]]:
        if journal:
            journal.start_again()
        slots, deal = self.slots(slow), self.dealer.deal(batch, pieces)
        admitting = self._sharded(deal.tables.kinds) if journal else []
        found = self._found(deal, admitting, journal) if deal.tables.kinds else None
        stamps = dict.fromkeys(admitting, self.store.changes.stamping())
        blocks = self.pool.rows(deal, found, slots, stamps)
        key, shown = self.graph_key(role, batch.plan), list(map(data_key, _shown(role, batch)))
        jobs = [
            Job(key, self.scalars(number * _SEED_STRIDE), bool(sequel), shown)
            for number in range(len(deal.pieces))
        ]
        build = partial(self._graph, role, batch.plan)
        return self.pool.run(deal, build, jobs, self._unsharded(True, slow), blocks, sequel)

    def _found(self, deal: Deal, admitting: Sequence[str], journal: Journal | None) -> Found:
        """Have the shards find the rows of the pieces' raw ids, and admit those of some tables."""
        keys = cast(Mapping[str, ShardedKeyMap], self.outside.keys)
        for name, ids in (item for report in deal.reports for item in report.strangers.items()):
            keys[name].require_kind(ids)
        if not (admitting and journal):
            return sharded_keys.find(self._shards, deal.sent)
        maps = {name: keys[name] for name in admitting}
        admit = partial(sharded_keys.admit, self._shards, deal.sent, maps, self.store, journal)
        try:
            return admit(SPARE)
        except ShortOfferError:
            journal.start_again()
            return admit(sum(report.distinct for report in deal.reports))

    def _unsharded(self, moving: bool, slow: bool = False) -> dict[str, np.ndarray]:
        """By key: the weights that go to the workers with each batch, or else those that stay."""
        store, types, weights = self.store, self.forward.weights, {}
        for name, buffer in self.weights(slow).items():
            moves = name in store.shapes or name in self.forward.training.statistics
            if name not in self.outside.compact and moves == moving:
                array = buffer.read().reshape(buffer.shape)
                weights[store.key(name)] = array.astype(types[name].dtype, copy=False)
        return weights


def _shown(role: str, batch: Batch) -> list[str]:
    """The feeds that metrics read, and that only the workers have."""
    if role != "score" or not isinstance(batch, Dealt):
        return []
    objective = batch.plan.objective
    masks = [own.reads[1] for own in objective.criteria if own.kind == "next_token"]
    return [*(own.target.name for own in objective.outline.labels if own.target), *masks]


def _joined(plan: Plan, parts: Sequence[Results], pieces: Sequence[Piece]) -> Results:
    """What the batch would have given in one piece. Running statistics are the pieces' mean."""
    losses, criteria, results = PooledLosses(), plan.objective.criteria, dict(parts[0])
    for own in parts:
        losses.add(own)
    for key, first in parts[0].items():
        if key.startswith("buffers/"):
            values = [own[key].astype(float) for own in parts]
            results[key] = np.average(values, 0, [p.samples for p in pieces]).astype(first.dtype)
        elif key.startswith(("prediction/", "data/")) and first.ndim:
            results[key] = np.concatenate([own[key] for own in parts])
    totals = {"loss": losses.total(criteria), "losses": losses.each(criteria)}
    return results | losses.terms() | totals | summed(parts)
