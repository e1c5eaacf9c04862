"""The actor that holds every so-manieth row of each table, and steps it when it is told to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ort_optim.checkpoint.files import Layout
from ort_optim.checkpoint.saved import ANY_HEADER, opened
from ort_optim.devices.buffers import Buffer
from ort_optim.devices.cpu import core_count
from ort_optim.distributed.registry import Registry, Share
from ort_optim.distributed.sums import side_by_side, summed
from ort_optim.graph.checks import StepOptions
from ort_optim.graph.groups import Assigned
from ort_optim.program import accumulation
from ort_optim.runtime.gradients import SparseGrad
from ort_optim.runtime.pending import as_gradients
from ort_optim.runtime.runner import Results, Runner
from ort_optim.runtime.updates import declared_params
from ort_optim.tables import placement
from ort_optim.tables.compact import Place, no_rows
from ort_optim.tables.table_optimizer import StepScalars, TableOptimizer


class Staging(NamedTuple):
    """The tables whose gradients a shard gets, how to check them, and the number of the first.

    The gradients of so many `parked` micro-batches count too.
    """

    names: Sequence[str]
    options: StepOptions
    first: int
    parked: int


class Shard(Registry):
    """Holds rows, numbered from 0. A step on them is staged, and then applied or forgotten."""

    def __init__(self, number: int, count: int, kernels: str, threads: int) -> None:
        self.number, self._kernels, self._threads = number, kernels, min(threads, core_count())
        super().__init__(count)

    def clear(self) -> None:
        super().clear()
        self._unstepped: dict[Place, Buffer] = {}
        self._optimizer: TableOptimizer | None = None
        self._staged: dict[str, SparseGrad] | None = None
        self._parked: list[Results] = []
        self._files = ExitStack()

    def _tensor(self, place: Place) -> Buffer:
        if place in self._unstepped:
            return self._unstepped[place]
        assert self._optimizer
        return self._optimizer.store.tensor(*place)

    def create(
        self, place: Place, shape: tuple[int, ...], dtype: np.dtype, folder: Path | None
    ) -> None:
        self._unstepped[place] = placement.zeros(folder, None, place[1], shape, dtype)

    def hold(self, groups: Assigned) -> None:
        """Get ready to step the members of `groups`."""
        tables: dict[str, dict[str | None, Buffer]] = {n: {} for g in groups for n in g.names}
        for name, slot in [place for place in self._unstepped if place[0] in tables]:
            tables[name][slot] = self._unstepped.pop((name, slot))
        self._optimizer = TableOptimizer(tables, groups, self._kernels, self._threads)

    def resize(self, place: Place, rows: int) -> None:
        if rows == self._tensor(place).shape[0]:
            return
        if place in self._unstepped:
            self._unstepped[place] = self._unstepped[place].resized(rows)
        elif self._optimizer:
            self._optimizer.store.resize(place[0], rows)

    def edit(self, place: Place, method: str, *arguments: Any) -> None:
        """Call a method of `Buffer`, in whose arguments a place stands for its tensor."""
        given = (self._tensor(x) if isinstance(x, tuple) else x for x in arguments)
        getattr(self._tensor(place), method)(*given)

    def gather(self, wanted: Mapping[Place, np.ndarray]) -> dict[Place, np.ndarray]:
        return {place: self._tensor(place).take(rows) for place, rows in wanted.items()}

    def renew(self, *shares: Mapping[str, Share]) -> None:
        """Carry out what the keepers have decided on a batch's new ids."""
        for name, share in (item for own in shares for item in own.items()):
            assert self._optimizer
            share.renewal.carry_out(self._optimizer.store, name, self._enter(name, share))

    def serve(
        self, slots: Mapping[str, str], stamps: Mapping[str, int], keepers: int, *given: Any
    ) -> list[dict[str, np.ndarray]]:
        """Given the shares of so many `keepers` and then the workers' requests, each one's rows.

        `slots` names the state that stands in for some weights, and `stamps` has a time for the
        tables in which a row may change by being asked for.
        """
        self.renew(*given[:keepers])
        for request in given[keepers:]:
            for name, time in stamps.items():
                self._stamp(name, request[name].astype(np.int64), time)
        return [
            {name: self._tensor((name, slots.get(name))).take(rows) for name, rows in own.items()}
            for own in given[keepers:]
        ]

    def _stamp(self, name: str, rows: np.ndarray, time: int) -> None:
        if time:
            self._stamps.write(name, rows, self._tensor((name, None)).shape[0], time)

    def park(self, after: int, *sums: Results | None) -> None:
        """Keep a micro-batch's gradients, as those that follow so many others."""
        del self._parked[after:]
        if None not in sums:
            total = summed(own for own in sums if own)
            self._parked.append({k: np.require(x, requirements="O") for k, x in total.items()})

    def parked(self, key: str, count: int) -> np.ndarray:
        return np.concatenate([own[key] for own in self._parked[:count] if key in own])

    def stage(self, staging: Staging, *sums: Results | None) -> np.ndarray | None:
        """Sum the workers' gradients, and report on them. A worker that fails gives None."""
        self._staged = None
        if None in sums:
            return None
        assert self._optimizer
        store, sessions = self._optimizer.store, self._optimizer.sessions
        values = side_by_side([*self._parked[: staging.parked], *filter(None, sums)])
        key = "average", staging.options, staging.first, *values
        if (runner := sessions.get(key)) is None:
            params = declared_params(store, staging.names)
            graph = accumulation.average(
                values, {n: params[n] for n in staging.names}, *staging[1:3], sessions.fused
            )
            runner = Runner.open(sessions, key, graph, pool=False)
        results = runner.run(values | {store.key(n): store.tensor(n) for n in staging.names})
        self._staged = as_gradients(results)
        return results["report"]

    def stage_sweep(self, names: Sequence[str]) -> None:
        """Stage a step on no rows, in which a rule still makes any pass over every row."""
        self._staged = {name: no_rows(self._tensor((name, None)).shape) for name in names}

    def step(self, scalars: StepScalars, scale: float, stamp: int) -> None:
        """Apply what is staged, times the `scale` that the driver's graph gave, at most once."""
        staged, self._staged = self._staged, None
        if staged and self._optimizer:
            self._parked = []
            for name, gradient in staged.items():
                self._stamp(name, gradient.indices, stamp)
                if scale != 1:
                    np.multiply(gradient.values, np.float32(scale), out=gradient.values)
            self._optimizer.step(scalars, staged)

    def save(self, path: str, places: Mapping[str, Place]) -> str:
        tensors = {key: self._tensor(place) for key, place in places.items()}
        return Layout().write(path, {"shard": [self.number, self._count]}, tensors)

    def open(self, path: str, checksum: str) -> None:
        """Open a folder for `load`, and verify a share of its files."""
        self._files.close()
        self._saved = saved = self._files.enter_context(opened(path, ANY_HEADER))
        if saved.checksum != checksum:
            raise saved.refusal("is another checkpoint on a shard's machine, or was just replaced")
        for reader in saved.shards[self.number :: self._count]:
            reader.verify()

    def load(self, places: Mapping[str, Place]) -> None:
        with self._files:
            for key, place in places.items():
                self._saved.read_into(key, self._tensor(place), self.number, self._count)
