"""What a worker makes of its piece of a batch: a graph's data, and the rows that it needs."""

from __future__ import annotations

import copyreg
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, NamedTuple, cast

import numpy as np

from ort_optim.autodiff.criteria import Loss
from ort_optim.devices.cpu import Cpu
from ort_optim.distributed.directory import Inquiry, Question, by_owner, narrow
from ort_optim.kernels.rows import add_rows
from ort_optim.model.sites import Site
from ort_optim.program.graphs import KeyedGraph, data_key
from ort_optim.runtime.gradients import Array
from ort_optim.tables.compact import compacted, with_padding
from ort_optim.tables.lookups import Lookups, Read, StandIn, ids_graph, row_numbers
from ort_optim.tables.outside import ExternalTables
from ort_optim.trainer.fingerprints import fingerprint
from ort_optim.trainer.labels import BatchLabels, Form, named_columns
from ort_optim.trainer.plans import Batch, Plan, Plans

copyreg.pickle(Cpu, lambda _: (Cpu, ()))


class OtherFormsError(Exception):
    """A batch's labels have the forms `args[0]`, and so need another plan."""


class Gate:
    """Checks and converts a table of samples as `Plans.batch` does, for just one of its plans.

    It has none of the model, and no function of the user's, so it can be sent to a worker.
    """

    def __init__(self, plans: Plans, plan: Plan) -> None:
        criteria, usual = plan.objective.criteria, plans.usual_for(plan).objective
        self._completed, self._data = plans.completed, plan.data
        self._criteria = [
            replace(own, options=Loss(str(own.options.kind))) for own in usual.criteria
        ]
        self._forms: tuple[Form, ...] = tuple(
            (own.soft, own.target_rank, own.weight_rank) for own in criteria
        )
        self._usual = usual.outline.labels
        self._labels, self._offsets = plan.objective.outline.labels, plan.objective.bag_offsets

    def feeds(self, table: Any, target: Any, sample_weight: Any) -> dict[str, Array]:
        named = self._completed(table, named_columns(target, sample_weight))
        feeds = self._data.conform(named)
        labels = BatchLabels(
            self._criteria, self._usual, named, target, sample_weight, self._completed.lists
        )
        if labels.forms != self._forms:
            raise OtherFormsError(labels.forms)
        return feeds | labels.feeds(self._labels, Cpu())

    def fingerprint(self, feeds: dict[str, Array]) -> int:
        outline = SimpleNamespace(labels=self._labels)
        objective = SimpleNamespace(outline=outline, bag_offsets=self._offsets)
        return fingerprint(Batch(cast(Plan, SimpleNamespace(objective=objective)), feeds))


@dataclass(frozen=True)
class Reader:
    """All that a worker must know to read the batches of one plan.

    Attributes:
        sites, graph, places, stand_ins: For `Lookups`.
        padding: The row of each table that gets no gradient, if any.
        counted: For each table with raw ids, whether those must come several times to get a row.
    """

    gate: Gate
    sites: Sequence[Site]
    graph: KeyedGraph | None
    places: Mapping[str, int]
    stand_ins: Mapping[str, StandIn]
    padding: Mapping[str, int | None]
    counted: Mapping[str, bool]

    @staticmethod
    def of(plans: Plans, plan: Plan, outside: ExternalTables) -> Reader:
        sites, lookups = outside.sites_of(outside.names, plan.data.rows), outside.lookups
        computed = [site for site in sites if not site.is_input]
        graph = ids_graph(outside.sites, computed) if computed else None
        counted = {name: keys.min_count > 1 for name, keys in outside.keys.items()}
        gate = Gate(plans, plan)
        return Reader(
            gate, sites, graph, lookups.places, lookups.stand_ins, outside.padding, counted
        )


class Tables(NamedTuple):
    """The number of `shards`, each table's `sizes`, and the `kinds` of those with raw ids."""

    shards: int
    sizes: Mapping[str, int]
    kinds: Mapping[str, np.dtype]


class Part:
    """A worker's piece of a batch, which is the piece `number`, from its feeds to its gradients.

    `values` are the graph's data, and `routes` lead to each table's rows, once those are known.
    """

    def __init__(
        self,
        feeds: Mapping[str, Array],
        number: int,
        reader: Reader,
        lookups: Lookups,
        tables: Tables,
    ) -> None:
        self._padding, self._shards = reader.padding, tables.shards
        self.values = {data_key(n): array for n, array in lookups.for_the_model(feeds).items()}
        self.routes: dict[str, Route] = {}
        self.inquiries: dict[str, Inquiry] = {}
        self._reads: dict[str, dict[Site, Read]] = lookups.by_table(reader.sites, feeds)
        for name, reads in self._reads.items():
            ids = [read.ids for read in reads.values()]
            if name not in reader.counted:
                self._route(name, [row_numbers(name, own, tables.sizes[name]) for own in ids])
                continue
            is_plain = len(reads) == 1 and next(iter(reads)).is_input
            inputs, again = (ids, []) if is_plain else (lookups.by_input(reads, feeds), ids)
            self.inquiries[name] = Inquiry(
                name, inputs, tables.shards, reader.counted[name], number, again
            )

    def _route(self, name: str, rows: Sequence[np.ndarray]) -> None:
        held, places = compacted(rows, self._padding[name])
        self.routes[name] = Route(with_padding(held, self._padding[name]), self._shards)
        for site, own in zip(self._reads[name], places, strict=True):
            self.values[data_key(site.rows)] = own

    def questions(self) -> list[dict[str, Question]]:
        """For each shard, about the raw ids."""
        inquiries = self.inquiries.items()
        return [{n: own.questions[i] for n, own in inquiries} for i in range(self._shards)]

    def resolve(
        self,
        answers: Sequence[Mapping[str, np.ndarray]],
        given: Mapping[str, Sequence[np.ndarray]],
    ) -> None:
        """Take up the shards' answers, and the rows that the keepers have given to new ids."""
        for name, inquiry in self.inquiries.items():
            rows = inquiry.rows([own[name] for own in answers], given.get(name, ()))
            ends = np.cumsum([len(read.ids) for read in self._reads[name].values()])
            self._route(name, np.split(rows[len(rows) - ends[-1] :], ends[:-1]))

    def requests(self) -> list[dict[str, np.ndarray]]:
        """For each shard, its numbers for the rows that it is to send."""
        routes = self.routes.items()
        return [
            {name: narrow(route.rows[route.places[i]] // self._shards) for name, route in routes}
            for i in range(self._shards)
        ]


class Route:
    """The `rows` of a compact table, and for each shard the `places` of its own among them."""

    def __init__(self, rows: np.ndarray, shards: int) -> None:
        self.rows, self.places = rows, by_owner(rows % shards, shards)

    def table(self, blocks: list[np.ndarray], dtype: np.dtype) -> np.ndarray:
        table = np.empty((len(self.rows) + 1, *blocks[0].shape[1:]), dtype)
        table[-1] = 0
        for places, block in zip(self.places, blocks, strict=True):
            table[places] = block
        return table

    def summed(
        self, indices: np.ndarray, values: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A gradient by distinct rows of the table, a shard's after another's; where each ends."""
        touched = np.zeros(len(self.rows), bool)
        touched[indices] = True
        own = [places[touched[places]] for places in self.places]
        order, places = np.concatenate(own), np.empty(len(self.rows), np.int64)
        places[order] = np.arange(len(order))
        sums = np.zeros((len(order), *values.shape[1:]), np.float32)
        add_rows(sums, places[indices], values, 1)
        return self.rows[order], sums, np.cumsum(list(map(len, own)))
