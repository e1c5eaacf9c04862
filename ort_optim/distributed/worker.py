"""The actor that reads a piece of a batch, and runs it. It holds nothing that trains."""

from __future__ import annotations

import copy
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ort_optim.checkpoint.contents import buffer_key, owner
from ort_optim.devices.buffers import Buffer
from ort_optim.devices.cpu import core_count
from ort_optim.distributed.actors import Actor, portable
from ort_optim.distributed.datasets import Span
from ort_optim.distributed.reader import Part, Reader, Route, Tables
from ort_optim.program.accumulation import parse_key, pending_key
from ort_optim.runtime.gradients import Array
from ort_optim.runtime.runner import Results, Runner
from ort_optim.runtime.selection import choose_library, open_device
from ort_optim.runtime.sessions import Sessions
from ort_optim.tables.compact import Rooms
from ort_optim.tables.lookups import Lookups
from ort_optim.trainer.data import explaining


class Report(NamedTuple):
    """What the driver learns of a piece.

    Attributes:
        shapes, fingerprint: Those of the feeds, if the piece is of a data set.
        distinct: The most distinct raw ids that it has for a table.
        strangers: One id for each table whose ids have so far been of another kind.
    """

    shapes: Mapping[str, tuple[int, ...]]
    fingerprint: int
    distinct: int
    strangers: Mapping[str, np.ndarray]


class Job(NamedTuple):
    """What a worker does with the piece that it has read.

    Attributes:
        key: That of the graph to run.
        staged: Whether the tables' gradients go to the shards, and not to the driver.
        shown: The keys of the data that the driver wants with the results.
    """

    key: Hashable
    scalars: Mapping[str, Array]
    staged: bool
    shown: Collection[str]


class Worker(Actor):
    """Reads pieces and runs them. `tables` is as for `explaining`; `dtypes` has each one's type."""

    def __init__(
        self,
        device: str,
        kernels: str,
        threads: int,
        tables: Mapping[str, str],
        dtypes: Mapping[str, np.dtype],
    ) -> None:
        self._choices, self._tables, self._dtypes = (device, kernels, threads), tables, dtypes
        self._learned: dict[Hashable, Any] = {}
        self._frozen: dict[str, Buffer] = {}
        self._parts: dict[int, Part] = {}
        self._blocks: dict[Any, Any] = {}

    def start(self) -> frozenset[str]:
        """Returns the operators that it has kernels for."""
        name, kernels, threads = self._choices
        device = open_device(name)
        library = choose_library(kernels, device, ())
        self._sessions = Sessions(device, library, min(threads, core_count()))
        self._rooms = Rooms(device)
        return frozenset(self._sessions.fused)

    def learn(self, key: Hashable, graph_or_reader: Any) -> None:
        self._learned[key] = graph_or_reader

    def freeze(self, weights: Mapping[str, np.ndarray]) -> None:
        self._frozen = {name: self._rooms.holding(name, array) for name, array in weights.items()}

    def read(
        self, deals: Sequence[int], key: Hashable, number: int, data: Any, tables: Tables
    ) -> list[Any]:
        """A report or the piece's error; then for each shard, questions on ids or else a request.

        The piece is of the last of the `deals` that the driver still has a use for.
        """
        self._parts = {deal: part for deal, part in self._parts.items() if deal in deals}
        reader: Reader = self._learned[key]
        lookups = Lookups(
            reader.places, reader.stand_ins, lambda _: copy.deepcopy(self._learned[key].graph),
            self._sessions, lambda name: self._frozen[buffer_key(name)],
        )  # fmt: skip
        shapes, fingerprint = {}, 0
        try:
            with explaining(self._tables):
                if isinstance(span := data, Span):
                    data = reader.gate.feeds(*span.fetched(self._blocks))
                    shapes = {name: array.shape for name, array in data.items()}
                    fingerprint = span.reading.fingerprinted and reader.gate.fingerprint(data)
                self._parts[deals[-1]] = part = Part(data, number, reader, lookups, tables)
        except Exception as error:
            return [portable(error), *[None] * tables.shards]
        ids = {name: inquiry.ids for name, inquiry in part.inquiries.items()}
        strangers = {name: own[:1] for name, own in ids.items() if own.dtype != tables.kinds[name]}
        report = Report(shapes, fingerprint, max(map(len, ids.values()), default=0), strangers)
        return [report, *(part.questions() if ids else part.requests())]

    def ask(self, deal: int, keepers: int, *found: Any) -> list[dict[str, np.ndarray]]:
        """From the rows that so many `keepers` give, and the shards' answers, to requests."""
        given = {name: rows for own in found[:keepers] for name, rows in own.items()}
        self._parts[deal].resolve(found[keepers:], given)
        return self._parts[deal].requests()

    def run(
        self,
        deal: int,
        job: Job,
        weights: Mapping[str, np.ndarray],
        *blocks: Mapping[str, np.ndarray],
    ) -> list[Any]:
        """The results, or the batch's error; for a staged job, then the sums for each shard."""
        part = self._parts[deal]
        sums: list[Any] = [None] * len(blocks)
        try:
            with explaining(self._tables):
                tables = {
                    name: route.table([block[name] for block in blocks], self._dtypes[name])
                    for name, route in part.routes.items()
                }
                results: Any = self._results(job, part.values, weights, tables)
            if not results.get("status"):
                sums = _routed(results, part.routes, job.staged, len(blocks))
        except Exception as error:
            results = portable(error)
        return [results, *sums] if job.staged else [results]

    def _results(
        self,
        job: Job,
        data: Mapping[str, Array],
        weights: Mapping[str, np.ndarray],
        tables: Mapping[str, np.ndarray],
    ) -> Results:
        """With a status comes its `error`."""
        runner: Runner = self._sessions.get(job.key) or Runner.open(
            self._sessions, job.key, copy.deepcopy(self._learned[job.key])
        )
        keys = (key for key in runner.inputs.values() if key.startswith(("params/", "buffers/")))
        arrays = {**weights, **{key: tables[owner(key)] for key in keys if owner(key) in tables}}
        held = {key: self._rooms.holding(key, array) for key, array in arrays.items()}
        results = runner.run({**self._frozen, **held, **data, **job.scalars})
        if status := int(results.get("status", 0)):
            results["error"] = runner.faults.error(status, float(results["loss"]))
        return results | {key: data[key] for key in job.shown}


def _routed(
    results: Results, routes: Mapping[str, Route], staged: bool, shards: int
) -> list[Results]:
    """Sum the tables' gradients by row.

    If they are staged, they move to their shards' sums, and `results` lists them as `staged`.
    """
    parsed = {key: parse_key(key) for key in results if key.startswith("pending/")}
    counts = {key: results[key] for key, (_, kind, _) in parsed.items() if kind == "count"}
    sums = [dict(counts) for _ in range(shards)]
    for indices, (term, kind, name) in parsed.items():
        if kind == "indices" and name in routes:
            values = pending_key(term, "values", name)
            rows, totals, ends = routes[name].summed(results.pop(indices), results.pop(values))
            if not staged:
                results |= {indices: rows, values: totals}
                continue
            results.setdefault("staged", []).extend((indices, values))
            for key, array in ((indices, rows // shards), (values, totals)):
                for own, part in zip(sums, np.split(array, ends[:-1]), strict=True):
                    own[key] = part
    return sums
