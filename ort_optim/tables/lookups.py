"""The ids that a batch reads at each site, found before the graph that reads them runs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ort_optim.devices.buffers import Buffer
from ort_optim.model.sites import Site, Sites
from ort_optim.program.graphs import GraphBuilder, KeyedGraph, data_key
from ort_optim.runtime.gradients import INT64, Array
from ort_optim.runtime.runner import Runner
from ort_optim.runtime.sessions import Sessions
from ort_optim.tables.ids import STRINGS, concatenated, hashes, is_padding


class Read(NamedTuple):
    """A site's ids, flat. If they are some of its inputs' elements, `places` says which.

    Those count through the inputs one after another.
    """

    ids: np.ndarray
    places: np.ndarray | None = None


class StandIn(NamedTuple):
    """What the model sees of an input of raw ids, for which it has the type `dtype`.

    Mostly that is just the shape. If it is `read`, the values are equal where the ids are. The
    model compares them with `row`, which stands where the ids have `padding`.
    """

    dtype: np.dtype
    read: bool = False
    row: int | None = None
    padding: int | str = 0

    def of(self, ids: Array) -> Array:
        if self.row is None and ids.dtype == self.dtype:
            return ids
        if self.row is None and not self.read:
            return np.zeros(ids.shape, self.dtype)
        own, row = flat(ids), self.row or 0
        bits = np.finfo(self.dtype).nmant if self.dtype.kind == "f" else self.dtype.itemsize * 8 - 2
        codes = (hashes(own) >> np.uint64(64 - bits)).astype(INT64) if self.read else 0
        is_row = np.zeros(len(own), bool) if self.row is None else is_padding(own, self.padding)
        return np.where(is_row, row, codes + row + 1).astype(self.dtype).reshape(ids.shape)


class Lookups:
    """Finds which ids a batch looks up, before its step.

    `places` has the place of each data input, and `stand_ins` has those that may come as
    int64 or strings. `graph` is as `ids_graph`, and `tensor` gives a weight by its name.
    """

    def __init__(
        self,
        places: Mapping[str, int],
        stand_ins: Mapping[str, StandIn],
        graph: Callable[[Sequence[Site]], KeyedGraph],
        sessions: Sessions,
        tensor: Callable[[str], Buffer],
    ) -> None:
        self.places, self.stand_ins = places, stand_ins
        self._graph, self._sessions, self._tensor = graph, sessions, tensor

    def for_the_model(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        return {n: self.stand_ins[n].of(x) if n in self.stand_ins else x for n, x in feeds.items()}

    def read(self, sites: Sequence[Site], feeds: Mapping[str, Array]) -> dict[Site, Read]:
        found = {site: Read(flat(feeds[site.inputs[0]])) for site in sites if site.is_input}
        if not (rest := [site for site in sites if not site.is_input]):
            return found
        key = ("ids", *(site.rows for site in rest))
        runner = self._sessions.get(key) or Runner.open(
            self._sessions, key, self._graph(rest), pool=False
        )
        values = {data_key(name): array for name, array in self.for_the_model(feeds).items()}
        for site in (site for site in rest if site.moved):
            start = 0
            for name in site.inputs:
                places = np.arange(start, start := start + feeds[name].size)
                values[f"places/{site.rows}/{name}"] = places.reshape(feeds[name].shape)
        values |= {
            own: self._tensor(name) for name, own in runner.inputs.items() if own not in values
        }
        results = runner.run(values)
        for site in rest:
            result = results[site.rows].reshape(-1)
            if site.moved:
                elements = joined(site.table, [flat(feeds[name]) for name in site.inputs])
                found[site] = Read(elements[result], result)
            else:
                found[site] = Read(result)
        return found

    def by_table(
        self, sites: Sequence[Site], feeds: Mapping[str, Array]
    ) -> dict[str, dict[Site, Read]]:
        tables: dict[str, dict[Site, Read]] = {}
        for site, read in self.read(sites, feeds).items():
            tables.setdefault(site.table, {})[site] = read
        return tables

    def in_order(self, reads: Mapping[Site, Read], feeds: Mapping[str, Array]) -> np.ndarray:
        """One table's ids: by input and then row-major, each element once, however it is read."""
        return joined(next(iter(reads)).table, self.by_input(reads, feeds))

    def by_input(self, reads: Mapping[Site, Read], feeds: Mapping[str, Array]) -> list[np.ndarray]:
        """Those ids, apart for each input, and for each site that computes its own."""
        taken: dict[str, np.ndarray] = {}
        for site, read in ((site, read) for site, read in reads.items() if site.moved):
            sizes = [feeds[name].size for name in site.inputs]
            mask = np.full(sum(sizes), site.is_input)
            if read.places is not None:
                mask[read.places] = True
            for name, part in zip(site.inputs, np.split(mask, np.cumsum(sizes)), strict=False):
                taken[name] = part | taken.get(name, False)
        position = self.places
        pieces = [(position[name], flat(feeds[name])[mask]) for name, mask in taken.items()]
        pieces += [
            (min(map(position.__getitem__, site.inputs), default=len(position)), read.ids)
            for site, read in reads.items()
            if not site.moved
        ]
        return [ids for _, ids in sorted(pieces, key=lambda piece: piece[0])]


def ids_graph(model: Sites, sites: Sequence[Site]) -> KeyedGraph:
    """Each site's ids, or their places if they are only moved from its inputs."""
    builder = GraphBuilder(model.forward)
    builder.include_model()
    for site in sites:
        moved = site.inputs if site.moved else ()
        places = {n: builder.input(f"places/{site.rows}/{n}", INT64, None) for n in moved}
        builder.output(site.rows, model.record(site, builder.recorder, places))
    return builder.finish()


def row_numbers(table: str, ids: np.ndarray, size: int) -> np.ndarray:
    """For a table without raw ids. Negative ones count from its end."""
    lowest, highest = int(ids.min(initial=0)), int(ids.max(initial=0))
    if lowest < -size or highest >= size:
        raise IndexError(
            f"index {highest if highest >= size else lowest} is out of range for {table!r}"
        )
    return ids if lowest >= 0 else np.where(ids < 0, ids + size, ids)


def flat(array: Array) -> np.ndarray:
    """An input's elements as ids, on the host."""
    values = array.reshape(-1) if isinstance(array, np.ndarray) else array.read()
    if values.dtype in (INT64, STRINGS):
        return values
    with np.errstate(invalid="ignore"):  # Only some columns of an input may be ids.
        return values.astype(INT64)


def joined(table: str, pieces: Sequence[np.ndarray]) -> np.ndarray:
    pieces = [piece for piece in pieces if len(piece)] or pieces[:1]
    if len({piece.dtype for piece in pieces}) > 1:
        raise TypeError(f"the batch has both strings and integers as ids for {table!r}")
    return pieces[0] if len(pieces) == 1 else concatenated(pieces)
