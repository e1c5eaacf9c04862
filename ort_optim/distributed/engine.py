"""Run a program's graphs on the workers, add up what they give, and decide here on each step."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ort_optim.distributed.mixing import why_not_in_parts
from ort_optim.distributed.shard import Staging
from ort_optim.distributed.sharded import Shards
from ort_optim.distributed.splitting import Piece, Splitter
from ort_optim.distributed.sums import summed
from ort_optim.distributed.worker import Job
from ort_optim.distributed.worker_pool import Weights, WorkerPool
from ort_optim.notices import FirstOnly
from ort_optim.program import accumulation
from ort_optim.program.graphs import KeyedGraph, data_key
from ort_optim.runtime import updates
from ort_optim.runtime.journal import Journal
from ort_optim.runtime.runner import Results, Runner
from ort_optim.tables.compact import with_padding
from ort_optim.tables.table_optimizer import StepScalars
from ort_optim.trainer.engine import EVALUATIONS, Engine, statistics_of
from ort_optim.trainer.metrics import PooledLosses
from ort_optim.trainer.plans import Batch, Plan

_SEED_STRIDE = 0x85EBCA6B  # Between the seeds of the workers.


class RayEngine(Engine):
    """An `Engine` whose batches run on workers, and whose tables' rows come from shards.

    The driver's store has the key maps, the weights that are not sharded, and the count.
    """

    def __init__(self, *parts: Any, pool: WorkerPool, shards: Shards, always_split: bool) -> None:
        super().__init__(*parts, rows=shards)  # type: ignore[misc]
        self._pool, self._shards, self._always_split = pool, shards, always_split
        self._splitter = Splitter(self.outside.sites, len(pool.workers))
        self._exact: dict[Hashable, bool] = {}
        self._warn = FirstOnly()

    def plain_step(self, batch: Batch) -> float:
        """The tables' gradients go straight to the shards, which send only a report on them."""
        store, written = self.store, batch.plan.objective.outline.gradients
        store.require_ready()
        sharded = [name for name in store.shapes if name in written and name in self.outside.names]
        staging = Staging(sharded, store.options, len(written) - len(sharded)) if sharded else None
        with store.tentatively() as journal:
            results, reports = self._run("accumulate", batch, False, journal, staging)
            if not results.get("status"):
                sums = summed([results])
                updates.stamp_pending(store, sums)
                runner = updates.apply_runner(store, self.sessions, sums, {}, sharded, reports)
                if sharded:
                    scale = runner.readings["scale"]
                    journal.sequel.append(partial(self._commit, StepScalars.next_of(store), scale))
                self.conclude(lambda: runner.run({})[0], statistics_of(results))
        return float(results["loss"])

    def _commit(self, scalars: StepScalars, scale: Any) -> None:
        self._shards.order("step", scalars, scale.read().item())
        self._shards.flush()

    def run(
        self, role: str, batch: Batch, slow: bool = False, journal: Journal | None = None
    ) -> Results:
        results = self._run(role, batch, slow, journal, None)[0]
        if role == "accumulate":
            return results | summed([self.store.pending().sums, results])
        if role in EVALUATIONS:
            return results
        key = "average", *(sums := summed([results]))
        runner = self.sessions.get(key) or Runner.open(
            self.sessions, key, accumulation.average(sums, updates.declared_params(self.store)),
            pool=False,
        )  # fmt: skip
        return {key: x for key, x in results.items() if key not in sums} | runner.run(sums)

    def _graph(self, role: str, plan: Plan, fused: frozenset[str]) -> KeyedGraph:
        """A worker's. Its gradients start from nothing, and are by its compact tables' rows."""
        program = replace(self.program(plan), fused=fused, compact=())
        if role == "gradients":
            program = replace(program, options=replace(program.options, nonfinite="allow"))
        return getattr(program, role)() if role in EVALUATIONS else program.accumulate(False, True)

    def _run(
        self, role: str, batch: Batch, slow: bool, journal: Journal | None, staging: Staging | None
    ) -> tuple[Results, list[np.ndarray]]:
        """What the graph gives for all of the batch, and the shards' reports on what is staged."""
        if journal and self.outside.keys:
            self.outside.rows(batch.feeds, batch.plan.data.rows, journal)
            journal = None
        pieces, cut = self._splitter.pieces(batch)
        uncut, forced = [Piece(batch.feeds, 1)], self._always_split and role not in EVALUATIONS
        if len(pieces) > 1 and not forced and not self._is_exact(batch, cut):
            pieces = uncut
        parts, reports = self._round(role, batch.plan, pieces, slow, journal, staging)
        # A fault may be one piece's alone, as a mean of 0 / 0 is.
        if len(parts) > 1 and any(own.get("status") or math.isnan(own["loss"]) for own in parts):
            parts, reports = self._round(role, batch.plan, pieces := uncut, slow, journal, staging)
        if status := int(parts[0].get("status", 0)):
            self.store.refuse(parts[0]["error"], status)
        results = parts[0] if len(parts) == 1 else _joined(batch.plan, parts, pieces)
        self.note_losses(batch.plan, results["losses" if "losses" in results else "loss"])
        return results, reports

    def _is_exact(self, batch: Batch, cut: tuple[str, ...]) -> bool:
        """Whether the pieces train as the batch does. An axis of size 1 may decide that."""
        shapes = {name: tuple(array.shape) for name, array in batch.feeds.items()}
        key = batch.plan.key, cut, *(tuple(size == 1 for size in own) for own in shapes.values())
        if key not in self._exact:
            objective = replace(batch.plan.objective, forward=self.outside.sites.forward)
            self._exact[key] = not (reason := why_not_in_parts(objective, shapes, cut))
            if reason:
                self._warn(
                    f"each batch goes to one worker, since {reason}. With split='always', each "
                    "worker trains on its part as if that were a batch"
                )
        return self._exact[key]

    def _round(
        self,
        role: str,
        plan: Plan,
        pieces: Sequence[Piece],
        slow: bool,
        journal: Journal | None,
        staging: Staging | None,
    ) -> tuple[list[Results], list[np.ndarray]]:
        outside, slots, jobs = self.outside, self.slots(slow), []
        for number, piece in enumerate(pieces):
            found = outside.rows(piece.feeds, plan.data.rows, journal)
            feeds, held = outside.numbered(piece.feeds, found)
            values = {data_key(name): array for name, array in feeds.items()}
            values |= self.scalars(number * _SEED_STRIDE)
            rows = {(n, slots.get(n)): with_padding(r, outside.padding[n]) for n, r in held.items()}
            jobs.append(Job(self.graph_key(role, plan), values, rows, bool(staging)))
        build = partial(self._graph, role, plan)
        return self._pool.run(build, jobs, self._unsharded(slow), staging)

    def _unsharded(self, slow: bool) -> Weights:
        store, types = self.store, self.forward.weights
        weights = Weights({}, {}, store.changes.edits)
        for name, buffer in self.weights(slow).items():
            if name not in self.outside.compact:
                moves = name in store.shapes or name in self.forward.training.statistics
                array = buffer.read().reshape(buffer.shape).astype(types[name].dtype, copy=False)
                (weights.moving if moves else weights.frozen)[store.key(name)] = array
        return weights


def _joined(plan: Plan, parts: Sequence[Results], pieces: Sequence[Piece]) -> Results:
    """What the batch would have given in one piece. Running statistics are the pieces' mean."""
    losses, criteria, results = PooledLosses(), plan.objective.criteria, dict(parts[0])
    for own in parts:
        losses.add(own)
    for key, first in parts[0].items():
        if key.startswith("buffers/"):
            values = [own[key].astype(float) for own in parts]
            results[key] = np.average(values, 0, [p.samples for p in pieces]).astype(first.dtype)
        elif key.startswith("prediction/") and first.ndim:
            results[key] = np.concatenate([own[key] for own in parts])
    totals = {"loss": losses.total(criteria), "losses": losses.each(criteria)}
    return results | losses.terms() | totals | summed(parts)
