"""From a batch's ids to what a graph takes in their place: row numbers, and tables to bind."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from ort_optim.devices.buffers import Buffer
from ort_optim.kernels.rows import add_rows, distinct
from ort_optim.model.recovery import Forward
from ort_optim.model.sites import Site, Sites
from ort_optim.program.accumulation import parse_key
from ort_optim.runtime import updates
from ort_optim.runtime.gradients import FLOAT32, INT64, Array, SparseGrad, on_host
from ort_optim.runtime.journal import Journal
from ort_optim.runtime.sessions import Sessions
from ort_optim.runtime.store import Store, Table
from ort_optim.tables.compact import CompactTables, HostRows, RowSource, compacted, with_padding
from ort_optim.tables.ids import strings
from ort_optim.tables.lookups import Lookups, Read, flat, ids_graph, row_numbers
from ort_optim.tables.placement import Placement

RowsBySite: TypeAlias = dict[str, dict[Site, np.ndarray]]  # By table and site. -1 is no row.


class ExternalTables:
    """A trainer's tables outside the graph, of which there may be none.

    Methods take the names that a graph `reads`, and see to the sites whose rows are among them.
    """

    def __init__(
        self,
        forward: Forward,
        placement: Placement | None,
        store: Store,
        sessions: Sessions,
        source: RowSource | None,
    ) -> None:
        self._forward, self.placement = forward, placement
        self._store, self._sessions = store, sessions
        self.names: Sequence[str] = placement.outside if placement else ()
        self.compact: Collection[str] = placement.compact if placement else ()
        self.padding = placement.padding if placement else {}
        self.keys = placement.keys if placement else {}
        kernels = "portable" if sessions.library is None else "auto"
        self._copies = CompactTables(store, source or HostRows(store, kernels))
        self._with_zeros: dict[str, tuple[Buffer, Table]] = {}
        store.keys.update(self.keys)
        store.tensors.elastic |= {*self.names}

    @cached_property
    def sites(self) -> Sites:
        return self.placement.sites if self.placement else Sites(self._forward)

    @cached_property
    def lookups(self) -> Lookups:
        raw, graph = self.placement.raw if self.placement else {}, partial(ids_graph, self.sites)
        return Lookups(self.sites.data, raw, graph, self._sessions, self._store.tensor)

    def rows(
        self, feeds: Mapping[str, Array], reads: Collection[str], journal: Journal | None = None
    ) -> RowsBySite:
        """With a `journal`, the batch is one to train on, and its new ids get rows."""
        rows: RowsBySite = {}
        store = self._store
        for name, own in self._read(self.names, feeds, reads).items():
            trains = journal is not None and name in store.shapes
            if (keys := self.keys.get(name)) is None:
                size = store.tensor(name).shape[0]
                rows[name] = {site: row_numbers(name, read.ids, size) for site, read in own.items()}
                for found in rows[name].values() if trains else ():
                    store.changes.stamp_rows(name, found, size)
            elif journal and trains and len(own) == 1 and (site := next(iter(own))).is_input:
                rows[name] = {site: keys.admit(own[site].ids, store, journal)}
            else:
                if journal and trains:
                    keys.admit(self.lookups.in_order(own, feeds), store, journal)
                rows[name] = {site: keys.find(read.ids) for site, read in own.items()}
        return rows

    def sites_of(self, names: Collection[str], reads: Collection[str]) -> list[Site]:
        return [site for name in names for site in self.sites.tables[name] if site.rows in reads]

    def _read(
        self, names: Collection[str], feeds: Mapping[str, Array], reads: Collection[str]
    ) -> dict[str, dict[Site, Read]]:
        return self.lookups.by_table(self.sites_of(names, reads), feeds)

    def to_read(
        self, feeds: Mapping[str, Array], rows: RowsBySite, slots: Mapping[str, str]
    ) -> tuple[dict[str, Array], dict[str, Buffer], dict[str, np.ndarray]]:
        """A graph's data and tables, and the rows that each compact one holds.

        `slots` names the state that stands in for some tables' weights.
        """
        feeds, held = self._numbered(feeds, rows)
        wanted = {(n, slots.get(n)): with_padding(own, self.padding[n]) for n, own in held.items()}
        tables = {name: window for (name, _), window in self._copies.of(wanted).items()}
        tables |= {name: self._in_place(name)[slots.get(name)] for name in rows if name not in held}
        return feeds, tables, held

    def to_step(
        self, feeds: Mapping[str, Array], rows: RowsBySite, journal: Journal
    ) -> tuple[dict[str, Array], dict[str, Table]]:
        """A plain step's data, and the tables that it updates in place."""
        feeds, held = self._numbered(feeds, rows)
        tables = self._copies.to_step(held, self.padding, journal) if held else {}
        return feeds, tables | {name: self._in_place(name) for name in rows if name not in held}

    def to_apply(
        self, sums: Mapping[str, Array], journal: Journal
    ) -> tuple[dict[str, Array], dict[str, Table]]:
        """Pending gradients by the rows of compact tables, and those tables."""
        sums, held = dict(sums), {}
        for name in self.compact:
            if keys := [key for key in sums if parse_key(key)[1:] == ("indices", name)]:
                held[name], places = compacted([on_host(sums[key]) for key in keys], None)
                sums.update(zip(keys, places, strict=True))
        return sums, self._copies.to_step(held, {}, journal) if held else {}

    def _numbered(
        self, feeds: Mapping[str, Array], rows: RowsBySite
    ) -> tuple[dict[str, Array], dict[str, np.ndarray]]:
        """A graph's data, with the sites' rows, and the rows that each compact table must hold."""
        numbered, held = self.lookups.for_the_model(feeds), {}
        for name, own in rows.items():
            parts = list(own.values())
            if name in self.compact:
                held[name], parts = compacted(parts, self.padding[name])
            numbered.update(zip((site.rows for site in own), parts, strict=True))
        return numbered, held

    def _in_place(self, name: str) -> Table:
        """With the row of zeros that follows it."""
        weights = self._store.tensor(name)
        if name not in self._with_zeros or self._with_zeros[name][0] is not weights:
            self._with_zeros[name] = weights, {
                slot: (b.room or b).view(0, (b.shape[0] + 1, *b.shape[1:]), b.dtype)
                for slot, b in self._store.table(name).items()
            }  # fmt: skip
        return self._with_zeros[name][1]

    def stamp_inside(self, feeds: Mapping[str, Array], written: Mapping[str, bool]) -> None:
        """Stamp what a step will write inside the graph. `written` says if each is sparse."""
        store, sites = self._store, self.sites
        inside = [name for name in written if name not in self.names]
        tables = [n for n in inside if written[n] and n in sites.tables and n not in sites.unknown]
        store.changes.stamp(name for name in inside if name not in tables)
        wanted = [s for n in tables for s in sites.tables[n] if sites.needs(s) <= feeds.keys()]
        for site, read in self.lookups.read(wanted, feeds).items():
            size = store.shapes[site.table][0]
            rows = read.ids if read.ids.min(initial=0) >= 0 else read.ids % size
            store.changes.stamp_rows(site.table, rows, size)

    def by_ids(
        self, grads: Mapping[str, Any], feeds: Mapping[str, Array], reads: Collection[str]
    ) -> dict[str, Any]:
        """A batch's gradients with raw ids in place of rows, which may change hands before `apply`.

        Each lists its table's ids as a step would admit them, even those that have no row yet. An
        id has its whole gradient at its first place.
        """
        grads = dict(grads)
        for name, own in self._read([n for n in self.keys if n in grads], feeds, reads).items():
            ids, by_rows = self.lookups.in_order(own, feeds).copy(), grads[name]
            places = distinct(np.concatenate([self.keys[name].find(ids), by_rows.indices]))[1]
            first = np.unique(places[: len(ids)], return_index=True)[1]
            values = np.zeros((len(ids), *by_rows.values.shape[1:]), FLOAT32)
            add_rows(values, first[places[len(ids) :]], by_rows.values, 1)
            grads[name] = SparseGrad(ids, values)
        return grads

    def by_rows(self, grads: Mapping[str, Any], journal: Journal) -> Mapping[str, Any]:
        """The reverse of `by_ids`. It admits the ids, and leaves out those that get no row."""
        given = self.keys if isinstance(grads, Mapping) else ()
        for name in [n for n in given if n in self._store.shapes and grads.get(n) is not None]:
            if not isinstance(gradient := grads[name], SparseGrad):
                raise TypeError(f"{name!r} takes raw ids, so its gradient must be a SparseGrad")
            what, keys = f"the indices of {name!r}", self.keys[name]
            texts, borrow = strings(what, gradient.indices), self._store.device.borrow
            ids = borrow(what, gradient.indices, INT64) if texts is None else texts
            numbers, rows = flat(ids), np.full(ids.size, -1)
            real = numbers != gradient.padding_idx
            rows[real] = keys.admit(numbers[real], self._store, journal)
            rows[rows == keys.padding] = -1
            grads = {
                **grads,
                name: replace(gradient, indices=rows.reshape(ids.shape), padding_idx=-1),
            }
        return grads

    def apply(self, grads: Mapping[str, Any], journal: Journal) -> bool:
        """A step on gradients by the rows of whole tables. Returns whether it stood."""
        store = self._store
        dense, indexed = updates.conformed(store, grads, self.compact)
        if store.changes.snapshots:
            updates.stamp_changes(store, dense, indexed)
        held = {}
        for name in indexed.keys() & self.compact:
            gradient = indexed[name]
            held[name], [places] = compacted([updates.checked_rows(store, name, gradient)], None)
            param = replace(gradient.param, padding_idx=-1)
            indexed[name] = gradient._replace(
                param=param, arrays=gradient.arrays | {"indices": places}
            )
        tables = self._copies.to_step(held, {}, journal) if held else {}
        return updates.run_update(store, self._sessions, dense, indexed, False, tables)
