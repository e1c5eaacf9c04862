"""Run a graph that updates weights, in place, and all or nothing."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from ort_optim.graph.checks import StepOptions
from ort_optim.graph.contract import STATUS_BASE, Cause
from ort_optim.kernels.loans import Lender
from ort_optim.program.graphs import KeyedGraph
from ort_optim.runtime import faults
from ort_optim.runtime.binding import Binding, binding_of
from ort_optim.runtime.gradients import FLOAT32, INT64, Array, IndexedGradient
from ort_optim.runtime.sessions import Sessions
from ort_optim.runtime.store import Store, Table


class StepRunner:
    """Runs a graph that updates a store in place. What the store holds stays bound between runs.

    `readings` has the outputs that are none of the store's, such as each loss, by key.
    """

    def __init__(
        self, store: Store, options: StepOptions, session: Any, graph: KeyedGraph, capture: bool
    ) -> None:
        self.options, self.elastic, self._faults = options, store.tensors.elastic, graph.faults
        self._store, self._session, self._capture = store, session, capture
        self._thread = threading.local()
        self._inputs = {key: name for name, key in graph.inputs.items()}
        self._outputs = {key: name for name, key in graph.outputs.items()}
        self.readings = {
            key: store.device.zeros(tuple(d.dim_value for d in shape.dim), FLOAT32)
            for value in graph.model.graph.output
            if (key := graph.outputs[value.name]) in ("losses", "scale")
            for shape in [value.type.tensor_type.shape]
        }
        self._fed = {
            name: key
            for name, key in graph.inputs.items()
            if key.startswith(("data/", "pending/", "report/"))
        }
        self._gradients: dict[str, dict[str, str]] = {name: {} for name in graph.faults.parameters}
        for key, name in self._inputs.items():
            match key.split("/", 2):
                case "gradient", role, parameter:
                    self._gradients[parameter][role] = name
        self._dense = {n: own["values"] for n, own in self._gradients.items() if len(own) == 1}
        self._indexed = {n: own for n, own in self._gradients.items() if len(own) > 1}
        self._lent, self._lender, self._on_loan = graph.lent, None, list[Any]()
        if graph.lent:
            self._lender, self._ticket = Lender(), store.device.zeros((), INT64)
            self._ticket.assign(np.array(self._lender.ticket, INT64))
        self._loose = [name for name in self.elastic if store.key(name) in self._inputs]
        self.bind()

    def bind(self) -> None:
        """Bind the store's tensors where they now lie."""
        store, extents = self._store, self._store.tensors.extents
        binding = binding_of(self._session, store.device, extents.overlap, self._capture)
        held = store.scalars.buffers | self.readings
        for name in (*store.shapes, *store.untrained.tensors):
            if name not in self.elastic:
                held |= self._keyed(name, store.table(name))
        self._bind(binding, held)
        if self._lender:
            self._bind(binding, {"ticket": self._ticket})
            self._lender.avoid(extents.starts, extents.ends)
        self._placed: dict[str, list[tuple[int, tuple[int, ...]]]] = {}
        self.binding, self.extents = binding, extents

    def _keyed(self, name: str, table: Table) -> dict[str, Any]:
        return {self._store.key(name, slot): buffer for slot, buffer in table.items()}

    def _bind(self, binding: Binding, buffers: Mapping[str, Any]) -> None:
        """An output goes onto the input with its key."""
        for key, buffer in buffers.items():
            if key in self._inputs:
                binding.bind_input(self._inputs[key], buffer)
            if key in self._outputs:
                binding.bind_output(self._outputs[key], buffer)

    def place(self, tables: Mapping[str, Table]) -> None:
        """Bind the elastic tables for the next run: these in their stead, or else the store's."""
        for name in self._loose:
            table = tables.get(name) or self._store.table(name)
            if self._placed.get(name) != (where := [(b.pointer, b.shape) for b in table.values()]):
                self._placed.pop(name, None)
                self._bind(self.binding, self._keyed(name, table))
                self._placed[name] = where

    def is_placed_elsewhere(self) -> bool:
        """Whether a table has been resized since a run, which a captured graph cannot follow."""
        shapes = self._store.shapes
        return any(where[0][1] != shapes[name] for name, where in self._placed.items())

    def feed(self, values: Mapping[str, Array]) -> None:
        """Give a batch, or pending gradients, by key."""
        self.binding.feed_batch({name: values[key] for name, key in self._fed.items()})

    def feed_gradients(
        self, dense: Mapping[str, Any], indexed: Mapping[str, IndexedGradient]
    ) -> None:
        if self._lender:
            self._on_loan = [
                indexed[n].arrays[role] if role else dense[n] for n, role in self._lent
            ]
            self._lender.lend(self._on_loan)
        self.binding.feed(self._dense, dense)
        for name, roles in self._indexed.items():
            self.binding.feed(roles, indexed[name].arrays)

    def run(
        self, gradients: Mapping[str, IndexedGradient], scaled: bool = True
    ) -> tuple[bool, float]:
        """Run on the data that was fed, inside `Store.writing`. Returns (applied, loss)."""
        store, binding = self._store, self.binding
        counter, scale = store.counter, store.loss_scale if scaled else 1.0
        store.scalars.scaler = [store.loss_scale, store.streak]
        try:
            rates = store.rates.at(counter.settled)
            if store.device.kind == "cpu":
                counter.run(binding, store.seed, scale, rates)
            else:
                with store.device.active():
                    store.device.wait_for(store.tensors.written)
                    if self._capture and not hasattr(self._thread, "captured"):
                        # ORT captures once a thread, by running the graph several times.
                        # Step 0 is refused by the gate, so those runs change nothing.
                        store.scalars.send(0, store.seed, scale, rates)
                        binding.run()
                        self._thread.captured = True
                    counter.run(binding, store.seed, scale, rates)
        except BaseException:
            if counter.attempt and not self._settle()[0]:
                counter.require_intact()
            raise
        finally:
            binding.release()
            self._on_loan.clear()
        status, loss = self._settle() if store.tensors.versioned else counter.settle()
        if self.options.adaptive and store.rescale(store.scalars.scaler):
            return False, loss
        if not status:
            return True, loss
        number, cause = divmod(status, STATUS_BASE)
        names, error = self._faults.parameters, None
        if cause == Cause.RATE:
            error = faults.rate_fault(
                store.groups[number].pattern, counter.settled + 1, rates[2 * number]
            )
        elif cause in (Cause.INDEX, Cause.OFFSETS) and gradients:
            name = names[number]
            error = faults.index_fault(Cause(cause), name, store.shapes[name][0], gradients[name])
        store.refuse(error or self._faults.error(status, loss), status)
        return False, loss

    def _settle(self) -> tuple[int, float]:
        tensors, (status, loss) = self._store.tensors, self._store.counter.settle()
        if not status:
            tensors.mark_written(self._gradients)
        return status, loss


def current_step(store: Store, sessions: Sessions, key: Hashable) -> StepRunner | None:
    """The step that is kept under `key`, if it still suits the store. Begin each step with it."""
    if store.counter.damage:
        store.counter.require_intact()
    if store.tensors.anchors:
        store.tensors.follow()
    bound: StepRunner | None = sessions.get(key)
    if bound is None or bound.options is not store.options:
        return None
    if bound.elastic is not store.tensors.elastic or (
        sessions.capture and bound.is_placed_elsewhere()
    ):
        return None
    if bound.extents is not store.tensors.extents:
        if sessions.capture:
            return None
        bound.bind()
    return bound


def open_step(
    store: Store,
    sessions: Sessions,
    key: Hashable,
    graph: KeyedGraph,
    given: Mapping[str, Array],
    *,
    pool: bool,
) -> StepRunner:
    """For a graph with the store's present options. It is kept in `sessions`, under `key`.

    A captured one keeps to the shapes of the values that are `given`, by key.
    """
    options, capture = store.options, sessions.capture
    shapes = {name: given[own].shape for name, own in graph.inputs.items() if own in given}
    return sessions.open(
        key,
        graph.model,
        lambda session: StepRunner(store, options, session, graph, capture),
        pool=pool and not capture,
        capture=shapes if capture else None,
        tf32=graph.tf32,
    )
