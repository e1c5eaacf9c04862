"""Python as the host of a program: it picks the graph for each call, and carries its values."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from ort_optim import arguments
from ort_optim.autodiff import Forward, Rows
from ort_optim.checkpoint.contents import owner
from ort_optim.devices.buffers import Buffer
from ort_optim.interrupts import uninterrupted
from ort_optim.program import accumulation
from ort_optim.program.graphs import data_key
from ort_optim.program.program import Program
from ort_optim.runtime import updates
from ort_optim.runtime.gradients import Array, SparseGrad, on_host
from ort_optim.runtime.journal import Journal
from ort_optim.runtime.pending import NOTHING_PENDING, Pending, as_gradients
from ort_optim.runtime.runner import Results, Runner
from ort_optim.runtime.sessions import Sessions
from ort_optim.runtime.steps import current_step, open_step
from ort_optim.runtime.store import Store, Table
from ort_optim.tables.compact import RowSource
from ort_optim.tables.outside import ExternalTables
from ort_optim.tables.placement import Placement
from ort_optim.trainer.plans import Batch, Plan

EVALUATIONS = ("evaluate", "score")


class Engine:
    """Trains and evaluates on checked batches, with a store's weights, in this process.

    Use it under the store's lock. `losses` holds each loss of the latest batch, and `rows` is where
    compact tables get theirs, if not from the store.
    """

    def __init__(
        self,
        forward: Forward,
        placement: Placement | None,
        store: Store,
        sessions: Sessions,
        rows: RowSource | None = None,
    ) -> None:
        self.forward, self.store, self.sessions = forward, store, sessions
        self.outside = ExternalTables(forward, placement, store, sessions, rows)
        self.losses: dict[str, float] = {}
        self._keys = {name: store.key(name) for name in forward.weights}

    def program(self, plan: Plan) -> Program:
        store, sessions = self.store, self.sessions
        return Program(
            plan.objective, store.groups, store.options, sessions.fused, self.outside.compact,
            sessions.stack,
        )  # fmt: skip

    def step(self, batch: Batch, accumulate: int) -> float:
        """Train on a batch, or on one of `accumulate` micro-batches. Inside `Store.writing`."""
        store, pending = self.store, self.store.pending()
        if accumulate == 1 and not pending.batches and not batch.is_empty():
            return self.plain_step(batch)
        store.require_ready()
        with store.tentatively() as journal:
            results = {} if batch.is_empty() else self.run("accumulate", batch, journal=journal)
            if not results.get("status"):
                pending = _with_micro_batch(pending, results)
                if pending.batches < accumulate:
                    self._keep(pending, statistics_of(results))
                else:
                    self._finish(pending, statistics_of(results))
        return float(results.get("loss", 0))

    def plain_step(self, batch: Batch) -> float:
        """A step on one batch, as one graph."""
        store, outside, plan = self.store, self.outside, batch.plan
        if store.changes.snapshots:
            outline = plan.objective.outline
            written = {name: isinstance(g, Rows) for name, g in outline.gradients.items()}
            outside.stamp_inside(batch.feeds, written | dict.fromkeys(outline.statistics, False))
        if not outside.names:
            return self._run_step(plan, batch.feeds, {})
        store.require_ready()
        with store.tentatively() as journal:
            rows = outside.rows(batch.feeds, plan.data.rows, journal)
            return self._run_step(plan, *outside.to_step(batch.feeds, rows, journal))

    def _run_step(
        self, plan: Plan, feeds: Mapping[str, Array], tables: Mapping[str, Table]
    ) -> float:
        store, sessions, key = self.store, self.sessions, plan.key
        if sessions.capture:
            key = key, *(array.shape for array in feeds.values())
        data = {data_key(name): array for name, array in feeds.items()}
        runner = current_step(store, sessions, key) or open_step(
            store, sessions, key, self.program(plan).step(), data, pool=True
        )
        runner.place(tables)
        runner.feed(data)
        loss, each = runner.run({})[1], runner.readings.get("losses")
        self.note_losses(plan, loss if each is None else each.read())
        return loss

    def run(
        self, role: str, batch: Batch, slow: bool = False, journal: Journal | None = None
    ) -> Results:
        """Run `accumulate`, `gradients` or one of `EVALUATIONS`, which change nothing.

        With a `journal`, new ids get rows. The results have a status only if the batch is skipped.
        """
        plan, pending = batch.plan, self.store.pending()
        runner: Runner = self.sessions.get(key := self.graph_key(role, plan)) or Runner.open(
            self.sessions, key, getattr(self.program(plan), role)(),
            () if role in EVALUATIONS else ("pending/", "buffers/")[: 1 + (role == "accumulate")],
        )  # fmt: skip
        values = self.values(batch.feeds, plan.data.rows, slow, journal) | self.scalars()
        if role == "accumulate":
            values |= self._sums_so_far(runner, pending)
        results = runner.run(values)
        if status := int(results.get("status", 0)):
            results["error"] = runner.faults.error(status, float(results["loss"]))
        return self.judged(plan, results)

    def judged(self, plan: Plan, results: Results) -> Results:
        """Take up a batch's losses. With a status comes an `error`, to raise or to skip."""
        if status := int(results.get("status", 0)):
            error = results.pop("error")
            if not ("scaler" in results and self.store.rescale(results["scaler"])):
                self.store.refuse(error, status)
        self.note_losses(plan, results["losses" if "losses" in results else "loss"])
        return results

    def with_array_losses(self, batch: Batch, training: bool, slow: bool = False) -> Batch:
        """The batch with what its losses on arrays make of a first pass through the model."""
        if not batch.functions or batch.is_empty():
            return batch
        plan, store, key = batch.plan, self.store, ("outputs", training, batch.plan.key)
        runner: Runner = self.sessions.get(key) or Runner.open(
            self.sessions, key, self.program(plan).outputs(training)
        )
        store.tensors.ready()
        with store.tentatively() if store.keys and training else nullcontext() as journal:
            results = runner.run(
                self.values(batch.feeds, plan.data.rows, slow, journal) | self.scalars()
            )
        if status := int(results.get("status", 0)):
            raise runner.faults.error(status)
        feeds = dict(batch.feeds)
        for number, function in batch.functions.items():
            count = len(plan.objective.criteria[number].outputs)
            arrays = function(*(results[f"prediction/{number}/{i}"] for i in range(count)))
            declared = plan.objective.outline.labels[number].results
            feeds |= {value.name: array for value, array in zip(declared, arrays, strict=True)}
        return batch._replace(feeds=feeds)

    def graph_key(self, role: str, plan: Plan) -> Hashable:
        options = self.store.options
        return role, plan.key, role not in EVALUATIONS and (options.loss_scale, options.finite)

    def note_losses(self, plan: Plan, losses: Any) -> None:
        each = [losses] if type(losses) is float else np.ravel(losses).tolist()
        self.losses = {c.name: x for c, x in zip(plan.objective.criteria, each, strict=True)}

    def _sums_so_far(self, runner: Runner, pending: Pending) -> dict[str, Array]:
        sums = dict(pending.sums)
        for key in runner.inputs.values():
            if key.startswith("pending/") and key not in sums:
                dtype, shape = accumulation.pending_type(key, self.store.shapes)
                sizes: Any = [size or 0 for size in shape] if None in shape else ()
                sums[key] = np.zeros(sizes, dtype)
        return sums

    def gradients(self, batch: Batch) -> tuple[float, dict[str, Any]]:
        """Inside `Store.writing` if a table takes raw ids, and else inside `Store.reading`."""
        store = self.store
        # New ids get the rows that a step would give them, until the journal takes those back.
        with store.tentatively() if store.keys else nullcontext() as journal:
            results = self.run("gradients", batch, journal=journal)
            grads = as_gradients(results)
            if journal:
                for name in grads.keys() & store.keys:  # Their ids are on the host.
                    grads[name] = SparseGrad(
                        *map(on_host, (grads[name].indices, grads[name].values))
                    )
                grads = self.outside.by_ids(grads, batch.feeds, batch.plan.data.rows)
        statistics = statistics_of(results)  # They wait until these gradients are applied.
        if statistics and all(np.isfinite(values).all() for values in statistics.values()):
            store.set_pending(replace(store.pending(), statistics=statistics))
        return float(results["loss"]), grads

    def apply(self, grads: Mapping[str, Any] | None) -> bool:
        """Step on the user's gradients, or else on the pending ones. Inside `Store.writing`."""
        store, pending = self.store, self.store.pending()
        if grads is None:
            with store.tentatively():
                return self._finish(pending, {})
        if pending.batches:
            raise ValueError(
                f"{pending.batches} micro-batches await their step; call apply() first"
            )
        store.require_ready()
        with store.tentatively() as journal:
            grads = self.outside.by_rows(grads, journal)
            return self.conclude(lambda: self.outside.apply(grads, journal), pending.statistics)

    def _finish(self, pending: Pending, statistics: Mapping[str, Array]) -> bool:
        """Step on the pending gradients, unless all micro-batches were empty."""
        if not pending.terms:
            self._keep(NOTHING_PENDING, {})
            return False
        store = self.store
        assert store.journal
        updates.stamp_pending(store, pending.sums)
        sums, tables = self.outside.to_apply(pending.sums, store.journal)
        runner = updates.apply_runner(store, self.sessions, sums, tables)
        return self.conclude(lambda: runner.run({})[0], statistics)

    def conclude(self, update: Callable[[], bool], statistics: Mapping[str, Array]) -> bool:
        """End the step with that update, which says whether it stood."""
        before = self.store.step_count()
        try:
            applied = update()
        except BaseException:
            if self.store.step_count() > before:  # An interrupt came after the update.
                self._keep(NOTHING_PENDING, statistics)
            raise
        self._keep(NOTHING_PENDING, statistics if applied else {})
        return applied

    def _keep(self, pending: Pending, statistics: Mapping[str, Array]) -> None:
        store = self.store

        def work() -> None:
            store.changes.stamp(statistics)
            for name, values in statistics.items():
                store.untrained.tensors[name].assign(values)
            store.set_pending(pending)

        if store.pending().batches > pending.batches:  # They are dropped, and their traces stay.
            store.changes.edits += 1
        uninterrupted(work) if statistics else work()

    def scalars(self, offset: int = 0) -> dict[str, Array]:
        """The scalar inputs of the next micro-batch, with `offset` added to the seed."""
        store = self.store
        return {
            "seed": np.array((store.seed + offset) % 2**32, np.int64),
            "batches": np.array(store.pending().batches, np.int64),
            "step": np.array(store.step_count() + 1, np.int64),
            "loss_scale": np.array(store.loss_scale, np.float32),
            "scaler": np.array([store.loss_scale, store.streak], np.float32),
        }

    def values(
        self,
        feeds: Mapping[str, Array],
        reads: Collection[str],
        slow: bool,
        journal: Journal | None = None,
    ) -> dict[str, Array]:
        """A batch and the weights, by key, for a graph that `reads` those inputs."""
        slots, tables, held = self.slots(slow), dict[str, Buffer](), dict[str, np.ndarray]()
        if self.outside.names:
            rows = self.outside.rows(feeds, reads, journal)
            feeds, tables, held = self.outside.to_read(feeds, rows, slots)
        weights = self.weights(slow) | tables
        for name in (name for name in slots if name in tables or name not in self.outside.names):
            if (copy := weights[name]).dtype != (dtype := self.forward.weights[name].dtype):
                weights[name] = self.store.device.zeros(copy.shape, dtype)
                weights[name].convert_from(copy)
        values: dict[str, Array] = {self._keys[name]: array for name, array in weights.items()}
        values |= {data_key(name): array for name, array in feeds.items()}
        return values | {f"held/{name}": rows for name, rows in held.items()}

    def slots(self, slow: bool) -> dict[str, str]:
        """The state that stands in for some weights."""
        if not arguments.flag("slow", slow):
            return {}
        if not (names := [n for n, state in self.store.tensors.state.items() if "slow" in state]):
            raise ValueError("slow=True needs a parameter under EnsembleRowwiseAdagrad")
        return dict.fromkeys(names, "slow")

    def weights(self, slow: bool) -> dict[str, Buffer]:
        """Every weight of the model. A slow copy may be of another type than its table."""
        store = self.store
        copies = {name: store.tensor(name, slot) for name, slot in self.slots(slow).items()}
        return store.untrained.tensors | store.tensors.weights | copies


def statistics_of(results: Results) -> dict[str, Any]:
    """The running statistics after a batch, by name."""
    return {owner(key): values for key, values in results.items() if key.startswith("buffers/")}


def _with_micro_batch(pending: Pending, results: Results) -> Pending:
    """`results` are those of the graph `accumulate`, or none for an empty micro-batch."""
    sums = {key: total for key, total in results.items() if key.startswith("pending/")}
    terms = results.get("terms", pending.terms)
    if pending.terms not in ((), terms):
        raise ValueError(
            "this micro-batch's loss has other terms than the earlier ones of its step; give "
            "them all the same kind of targets, or call apply() first"
        )
    return Pending(pending.step_count, pending.batches + 1, terms, {**pending.sums, **sums})
