"""Decide where each table lives, and cut those that leave the graph out of the model."""

from __future__ import annotations

import os
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from ort_optim.atomic import FilePath
from ort_optim.devices import files
from ort_optim.devices.buffers import Buffer, host_zeros
from ort_optim.ir import nodes
from ort_optim.model.cutting import checks_of_ids, cut
from ort_optim.model.recovery import Forward
from ort_optim.model.sites import Sites
from ort_optim.names import listed, matches, select
from ort_optim.runtime.tensors import Home
from ort_optim.tables.keys import KeyMap, Keys
from ort_optim.tables.lookups import StandIn

PADDING = -2  # Where a compact table has its padding row. The row after that is zeros.


@dataclass(frozen=True)
class TableOptions:
    """The options of `Trainer` that concern its tables."""

    keys: Mapping[str, Keys] = field(default_factory=dict)
    table_dir: FilePath | None = None
    host_tables: Sequence[str] = ()

    def __post_init__(self) -> None:
        keys = self.keys
        if not isinstance(keys, Mapping) or not all(isinstance(k, Keys) for k in keys.values()):
            raise TypeError(f"keys must map names of tables to Keys(...), got {keys!r}")
        if not isinstance(self.table_dir, str | os.PathLike | None):
            raise TypeError(f"table_dir must be the path of a folder, got {self.table_dir!r}")

    def __bool__(self) -> bool:
        return bool(self.keys or self.table_dir is not None or self.host_tables)


class Placement:
    """Which tables leave the graph, and where they lie.

    A table `outside` the graph is bound whole, or else as a `compact` copy of some rows.

    Attributes:
        forward: The model without them.
        padding: The row of each that gets no gradient, if any.
        raw: The inputs that take any ids, whatever type the model gives them.
        padding_ids: For inputs of raw ids, the id that `Keys` has given to their padding row.
        filed: The tables that lie in files.
    """

    def __init__(
        self,
        forward: Forward,
        table_options: TableOptions,
        on_host: bool,
        sharded: bool,
        read: Container[str] = (),
    ) -> None:
        """`read` are the inputs that a loss reads."""
        self.sites = sites = Sites(forward)
        self._elsewhere = "sharded" if sharded else "on the host"
        self.folder = (
            None if table_options.table_dir is None else Path(table_options.table_dir).absolute()
        )
        keyed = self._keyed(table_options.keys)
        hosted = self._chosen("host_tables", table_options.host_tables)
        free = [
            name
            for name, own in sites.tables.items()
            if name not in sites.obstacles and any(site.inputs for site in own)
        ]
        away = {*keyed, *hosted, *(free if sharded or self.folder else ())}
        self.compact = frozenset(away if sharded or not on_host else ())
        self.outside = [name for name in forward.weights if name in self.compact or name in keyed]
        self.filed = frozenset((self.compact or sites.tables) if self.folder else ())
        if self.folder and not self.filed:
            raise ValueError("table_dir= needs a table, whose rows a Gather reads; there is none")

        self.padding = {
            name: next((s.padding for s in sites.tables[name] if s.padding is not None), None)
            for name in self.outside
        }
        named = [site for name in keyed for site in sites.tables[name]]
        unchecked = checks_of_ids(forward, named)
        raw = sites.only_naming(named, {check.flag for check in unchecked}) if named else set()
        self.keys = {n: self._key_map(n, keyed[n], raw) for n in self.outside if n in keyed}
        self.padding_ids = self._ids_at(sites.paddings) if named else {}
        compared = {name: sites.compared[name] for name in raw if name in sites.compared}
        ids = compared | self._ids_at(compared)
        self.raw = {
            n: StandIn(sites.body.tensor(n).dtype, n in read, compared.get(n), ids.get(n, 0))
            for n in raw
        }
        called = {
            name: PADDING if row is not None and name in self.compact else row
            for name, row in self.padding.items()
        }
        self.forward = cut(sites, called, unchecked) if called else forward

    def _chosen(self, argument: str, patterns: Sequence[str]) -> set[str]:
        sites, forward = self.sites, self.sites.forward
        stored = forward.weights | forward.constants
        for name in patterns if not isinstance(patterns, str) else ():
            if isinstance(name, str) and name in stored and name not in sites.tables:
                raise ValueError(
                    f"{argument} {name!r} is no table: it must be a float parameter whose rows a "
                    f"Gather reads. The tables are {listed(sites.tables) or 'none'}"
                )
        names = select(argument, patterns, sites.tables, "the tables")
        for name in sorted(names & sites.obstacles.keys()):
            raise ValueError(
                f"{name!r} cannot be in {argument}=, since {sites.obstacles[name]}; such a table "
                "stays inside the graph"
            )
        return names

    def _keyed(self, keys: Mapping[str, Keys]) -> dict[str, Keys]:
        """The first pattern that matches a table wins."""
        self._chosen("keys", list(keys))
        found = [(n, own) for p, own in keys.items() for n in matches(p, self.sites.tables)]
        return dict(reversed(found))

    def _ids_at(self, rows: Mapping[str, int]) -> dict[str, int | str]:
        """For each input, the id that its table has been given for that row, if any."""
        return {
            name: keys.known.ids[rows[name] :][:1].tolist()[0]
            for table, keys in self.keys.items()
            for site in self.sites.tables[table]
            for name in site.inputs
            if rows.get(name, keys.known.count) < keys.known.count
        }

    def _key_map(self, name: str, keys: Keys, raw: set[str]) -> KeyMap:
        sites, forward = self.sites, self.sites.forward
        for cast in filter(None, map(sites.narrowing, sites.tables[name])):
            raise ValueError(
                f"{name!r} cannot take raw ids, since {nodes.describe(cast)} would make some of "
                "them equal before the model computes with them; export it with int64 ids"
            )
        keymap, row = KeyMap(name, keys, forward.weights[name]), self.padding[name]
        if row is not None and row >= keymap.known.count:
            keymap.ignored, self.padding[name] = row, None
        elif row is not None:
            keymap.padding = row
            bagged = any(bag.table == name for bag in forward.training.bags.values())
            is_raw = all(raw.issuperset(site.inputs) for site in sites.tables[name])
            if bagged and not is_raw and keymap.known.ids[row] != row:
                raise ValueError(
                    f"the bags of {name!r} leave out the id {row}, so ids[{row}] must be {row}"
                )
        return keymap

    def notes(self) -> dict[str, str]:
        """What a summary says of each table that has been moved."""
        notes = {}
        for name in (*self.outside, *self.filed):
            parts = [self._elsewhere] if name in self.compact else []
            parts += ["in files"] * (name in self.filed)
            if keys := self.keys.get(name):
                limit = f" of at most {keys.capacity:,}" if keys.capacity else ""
                parts.append(f"{keys.known.count:,} raw ids{limit}")
            notes[name] = ", ".join(parts)
        return notes

    def homes(self) -> dict[str, Home]:
        """For the tables that are not simply on the device."""
        names = {*self.outside, *self.filed}
        folders = {name: self.folder if name in self.filed else None for name in names}
        return {name: partial(zeros, folders[name], self.room(name)) for name in names}

    def room(self, name: str) -> int | None:
        """How many rows to allow for at first, in a table that may grow."""
        if name not in self.keys:
            return None
        rows = len(self.forward.weights[name])
        return max(rows, min(rows * 3 // 2, self.keys[name].capacity or 2 * rows))


def zeros(
    folder: Path | None, room: int | None, slot: str | None, shape: tuple[int, ...], dtype: np.dtype
) -> Buffer:
    """A `Home` on the host, in memory or in `folder`."""
    whole = shape if room is None else (room + 1, *shape[1:])
    buffer = host_zeros(whole, dtype) if folder is None else files.zeros_in(folder, whole, dtype)
    return buffer if room is None else buffer.resized(shape[0])
