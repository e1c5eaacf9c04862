"""`Keys`, and the map that gives a table's rows to raw ids."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ort_optim import arguments
from ort_optim.checkpoint.contents import Section
from ort_optim.devices.conversion import converted
from ort_optim.kernels.rows import distinct
from ort_optim.runtime.changes import Changes, Snapshot
from ort_optim.runtime.journal import Journal
from ort_optim.runtime.store import SavedIds, Store
from ort_optim.tables import ids as raw
from ort_optim.tables.intake import Draws, Intake, Occupancy
from ort_optim.tables.roster import Roster
from ort_optim.tables.waiting import ROOM, WAITING, Waiting

_LATEST = 2**32  # So that a time and a row fit in one int64.


@dataclass(frozen=True, eq=False)
class Keys:
    """Let a table take any int64 or string ids, each with a row of its own.

    ids: those of the table's first rows, in order.
    capacity: the most ids with a row. Past it, the least recently used one loses its row.
    min_count: how often an id must come in training before it gets a row.
    """

    ids: Any = field(default=None, repr=False)
    capacity: int | None = None
    min_count: int = 1

    def __post_init__(self) -> None:
        for name in ("capacity", "min_count")[self.capacity is None :]:
            checked = arguments.integer(name, getattr(self, name), at_least=1, at_most=raw.MOST)
            object.__setattr__(self, name, checked)


class KeyMap:
    """Gives raw ids their rows in one table.

    `known` has the ids with a row, and `intake` sees to the others. `table` is the model's own.
    """

    def __init__(self, name: str, keys: Keys, table: np.ndarray) -> None:
        self.name, self.capacity, self.min_count = name, keys.capacity, keys.min_count
        self.known = Roster(_named_rows(name, keys, len(table)), keys.capacity is not None)
        if len(twice := self.known.repeated()):
            raise ValueError(f"the ids of {name!r} hold {twice.tolist()[0]!r} twice")
        self.intake = Intake(name, keys.capacity, keys.min_count, table)
        self.padding: int | None = None  # A row that keeps its id.
        self.ignored: int | None = None  # An id that gets no row.
        self._as_given = bool(self.known.count)

    @property
    def nbytes(self) -> int:
        """Without the text of strings."""
        return self.known.nbytes + self.known.recency.nbytes + self.intake.nbytes

    def is_as_given(self) -> bool:
        return self._as_given

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Each one's row, or -1."""
        self.require_kind(ids)
        return self.known.find(ids) if ids.dtype == self.known.dtype else np.full(len(ids), -1)

    def require_kind(self, ids: np.ndarray) -> None:
        """A table takes either kind until it has some ids."""
        known = self.known
        if ids.dtype == known.dtype or (self.ignored is not None and self._ignores(ids).all()):
            return
        if len(ids) and (known.count or self.intake.state()[1]):
            raise TypeError(
                f"{self.name!r} has {raw.kind_of(known.dtype)} ids, "
                f"and got the {raw.kind_of(ids.dtype)} {ids[:1].tolist()[0]!r}"
            )

    def _ignores(self, ids: np.ndarray) -> np.ndarray:
        return (
            np.zeros(len(ids), bool) if self.ignored is None else raw.is_padding(ids, self.ignored)
        )

    def admit(self, ids: np.ndarray, store: Store, journal: Journal) -> np.ndarray:
        """Give rows to a training batch's ids. Returns each one's row, or -1."""
        rows, recency = self.find(ids), self.known.recency
        missing = np.flatnonzero(rows < 0)
        if self.capacity is not None:
            if len(ids) > self.capacity:
                self.intake.require_room(int((~self._ignores(distinct(ids)[0])).sum()))
            if not store.pending().terms:
                recency.start_step(journal)
            recency.use(rows[rows >= 0] if len(missing) else rows, journal)
        if self.ignored is not None and len(missing):
            missing = missing[~self._ignores(ids[missing])]
        if len(missing):
            new, which = distinct(ids[missing])
            rows[missing] = self._take_in(new, np.bincount(which), store, journal)[which]
        size = store.shapes[self.name][0]
        journal.note(lambda: store.changes.stamp_rows(self.name, rows, size))
        return rows

    def _take_in(
        self, new: np.ndarray, times: np.ndarray, store: Store, journal: Journal
    ) -> np.ndarray:
        if new.dtype != self.known.dtype:
            time = self.known.time
            journal.set(self, "known", self.known.emptied(new.dtype))
            self.known.recency.time = time
        known, now = self.known, Occupancy(self.known.count, store.shapes[self.name][0])

        def oldest(count: int) -> np.ndarray:
            return known.recency.oldest(count, now.ids, self.padding, journal)

        grant = self.intake.grant(new, times, now, oldest, store.seed, journal)
        if len(grant.waited):
            journal.note(lambda: store.changes.stamp_rows(self.name, grant.waited, ROOM, WAITING))
        if (ready := grant.rows >= 0).any():
            journal.set(self, "_as_given", False)
            known.assign(grant.rows[ready], new[ready], journal)
            if self.capacity is not None:
                known.recency.used.reserve(known.count)
                known.recency.use(grant.rows[ready], journal)
        grant.renewal.carry_out(store, self.name, journal)
        return grant.rows

    def section(self, changes: Changes, since: Snapshot | None, weights_only: bool) -> Section:
        known, (draws, waiting, arrived) = self.known, self.intake.state()
        metadata = {"kind": raw.kind_of(known.dtype), "count": known.count, **vars(draws)}
        rows, places, arrays = None, None, dict[str, Any]()
        if since and (rows := changes.rows(since, self.name, known.count)) is not None:
            arrays["rows"], metadata["changes"] = rows, True
            if not weights_only:
                places = arrays["waiting.rows"] = changes.rows(since, self.name, waiting, WAITING)
        ids, used = known.entries(rows)
        arrays |= raw.encoded("ids", ids)
        if self.capacity is not None:
            metadata["clock"], arrays["used"] = [known.time, 0], used
        if not weights_only:
            metadata["waiting"] = [waiting, arrived]
            others, counts = self.intake.waiters(places)
            arrays |= raw.encoded("waiting", others) | {"waiting.counts": counts}
        return Section(metadata, arrays)

    def loading(self, section: Section, rows: int, weights_only: bool) -> SavedIds:
        saved, arrays = section.metadata, section.arrays
        count = arguments.integer("count", saved["count"], at_most=rows)
        if count > (self.capacity or raw.MOST):
            raise ValueError(f"there are {count}, and its capacity is {self.capacity}")
        mean, std = (arguments.real(name, saved[name]) for name in ("mean", "std"))
        draws = Draws(mean, std, arguments.integer("drawn", saved["drawn"]))
        time = arguments.integer("clock", saved.get("clock", [0])[0], at_most=_LATEST)
        ids = raw.decoded("ids", arrays, saved["kind"])
        used = raw.vector("used", arrays) if "clock" in saved else np.zeros(len(ids), np.int64)
        # Changes go into the lists that there are, unless those are empty, and so of any kind.
        same_kind = self.known.dtype == ids.dtype
        anew = not (saved.get("changes") and same_kind)
        before = 0 if anew else self.known.count
        places, waiters = _places("rows", arrays, saved, [ids, used], before, count), None
        if not weights_only:  # The counts of the ids without a row are state.
            size, arrived = (arguments.integer("waiting", n) for n in saved["waiting"])
            others = raw.decoded("waiting", arrays, saved["kind"])
            counts, listed = raw.vector("waiting.counts", arrays), self.intake.state()[1]
            slots = _places(
                "waiting.rows", arrays, saved, [others, counts], 0 if anew else listed, size
            )
            Waiting.check(size, arrived)
            waiters = slots, others, counts, arrived
        none_wait = not same_kind or (anew and not weights_only)

        def take(changes: Changes) -> None:
            known = self.known.emptied(ids.dtype) if anew else self.known
            known.restore(places, ids, used, time)
            if waiters is not None:
                changes.stamp_rows(self.name, waiters[0], ROOM, WAITING)
            self.intake.restore(draws, ids.dtype if none_wait else None, waiters)
            self._as_given &= not anew and count == before and not draws.drawn
            self.known = known

        moved = places[self.known.find(ids) != places] if same_kind else places
        unnamed = np.arange(count, rows if anew else count)
        return SavedIds(take, moved, np.concatenate([moved, unnamed]))


def saved_ids(section: Section, before: int, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows that a checkpoint gives ids, and those ids, for a table of so many `rows`.

    `before` is the number of ids that it has so far.
    """
    saved, arrays = section.metadata, section.arrays
    ids, count = (
        raw.decoded("ids", arrays, saved["kind"]),
        arguments.integer("count", saved["count"], at_most=rows),
    )
    return _places("rows", arrays, saved, [ids], before if saved.get("changes") else 0, count), ids


def _places(
    name: str,
    arrays: Mapping[str, np.ndarray],
    saved: Mapping[str, Any],
    columns: list[np.ndarray],
    before: int,
    after: int,
) -> np.ndarray:
    """Where saved `columns` go, in a list that grows from one length to another."""
    places = raw.vector(name, arrays) if saved.get("changes") else np.arange(len(columns[0]))
    ordered = (np.diff(places, prepend=-1) > 0).all() and places.max(initial=-1) < after
    complete = (places >= before).sum() == after - before
    if not (ordered and complete and all(len(column) == len(places) for column in columns)):
        raise ValueError(f"its {name} do not make a list of {after}")
    return places


def _named_rows(name: str, keys: Keys, rows: int) -> np.ndarray:
    what = f"the ids of {name!r}"
    given = [] if keys.ids is None else keys.ids
    if isinstance(given, Mapping | set | frozenset):
        raise TypeError(
            f"{what} must be a list in the order of its rows, got a {type(given).__name__}"
        )
    if (ids := raw.strings(what, given)) is None:
        is_unsigned = len(given) and np.asarray(given).dtype == np.uint64
        ids = raw.signed(converted(what, given, np.dtype("u8" if is_unsigned else "i8"))).copy()
    if ids.ndim != 1:
        raise ValueError(f"{what} must be a list, with one for each row, got shape {ids.shape}")
    if len(ids) > min(rows, keys.capacity or rows):
        limit = f"it has {rows} rows" if len(ids) > rows else f"its capacity is {keys.capacity}"
        raise ValueError(f"there are {len(ids)} ids for {name!r}, and {limit}")
    return ids
