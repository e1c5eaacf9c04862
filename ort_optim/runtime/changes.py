"""Tell which rows have changed since any earlier save or load, for a file of just those.

Whatever writes a row or a tensor stamps it with the time, and each save notes the time. No save
clears anything, so saves cannot disturb one another.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from onnx import helper

from ort_optim.devices import ort
from ort_optim.devices.buffers import Buffer
from ort_optim.devices.cpu import Cpu
from ort_optim.kernels import rows as row_kernels
from ort_optim.recorder import Recorder, make_model, value_info
from ort_optim.rules import Rule

_MOST_STEPS_ASKED = 1 << 22


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A checkpoint that this run has saved or loaded, from which changes can count.

    Attributes:
        time: Whatever has been written since has this stamp, or a later one.
        version: The run's `Store.version` then.
        has_state: Whether the run's state was the file's, and not only its weights.
        tensors: The names whose values the file holds. Other frozen ones are the model's.
        base: If the file holds only changes, those since which.
    """

    checksum: str
    path: str
    time: int
    version: tuple[int, int, int]
    has_state: bool
    tensors: frozenset[str]
    base: Snapshot | None

    @property
    def step_count(self) -> int:
        return self.version[0]

    def chain(self) -> Iterator[Snapshot]:
        """Itself, its base, and so on back to a whole checkpoint."""
        link: Snapshot | None = self
        while link is not None:
            yield link
            link = link.base


class _RowStamps:
    """A stamp for each row, and the latest in each block, so that a search reads few of them."""

    def __init__(self, size: int) -> None:
        self.blocks = np.zeros(-(-size // row_kernels.BLOCK), np.uint32)
        self.rows = np.zeros((len(self.blocks), row_kernels.BLOCK), np.uint32)

    def enlarged(self, size: int) -> _RowStamps:
        larger, used = _RowStamps(max(size, self.rows.size * 5 // 4)), np.flatnonzero(self.blocks)
        larger.blocks[used], larger.rows[used] = self.blocks[used], self.rows[used]
        return larger

    def since(self, time: int) -> np.ndarray:
        blocks = np.flatnonzero(self.blocks >= time)
        block, place = np.divmod(np.flatnonzero(self.rows[blocks] >= time), row_kernels.BLOCK)
        return blocks[block] * row_kernels.BLOCK + place


class Stamps:
    """When each row of some tables was last written.

    A `part` is a list that goes with a table, and has places of its own.
    """

    def __init__(self) -> None:
        self._rows: dict[tuple[str, str], _RowStamps] = {}

    def write(self, name: str, rows: np.ndarray, size: int, time: int, part: str = "") -> None:
        """Of `size` rows. Numbers past those are ignored."""
        stamps = self._rows.get((name, part)) or _RowStamps(0)
        if stamps.rows.size < size:
            stamps = self._rows[name, part] = stamps.enlarged(size)
        row_kernels.stamp(stamps.rows.reshape(-1), stamps.blocks, rows, time)

    def since(self, name: str, time: int, part: str = "") -> np.ndarray:
        return (self._rows.get((name, part)) or _RowStamps(0)).since(time)


class Changes:
    """The stamps of a run's tensors. Nothing is stamped before there are `snapshots`.

    `edits` counts the writes that were no step, and `recounted` is the stamp of the last
    assignment to the step count. `overwritten` has the checksums of the files that saves replaced.

    `elsewhere` is as `Stamps.since`, for each table whose rows other processes stamp too.
    """

    def __init__(self) -> None:
        self.snapshots: list[Snapshot] = []
        self.overwritten: set[str | None] = set()
        self.time, self.edits, self.recounted = 1, 0, 0
        self.elsewhere: dict[str, Callable[[str, int, str], np.ndarray]] = {}
        self._tensors: dict[str, int] = {}
        self._rows = Stamps()

    def stamp(self, names: Iterable[str]) -> None:
        """Any element of these tensors, or of their state, is about to be written."""
        self._tensors.update(dict.fromkeys(names, self.time))

    def stamp_rows(self, name: str, rows: np.ndarray | Buffer, size: int, part: str = "") -> None:
        """These of a table's `size` rows are about to be written, as for `Stamps`."""
        if self.snapshots:
            numbers = rows if isinstance(rows, np.ndarray) else rows.read()
            self._rows.write(name, numbers, size, self.time, part)

    def stamping(self) -> int:
        """The time with which to stamp rows `elsewhere`, or 0 if there is no need to."""
        return self.time if self.snapshots else 0

    def rows(self, since: Snapshot, name: str, size: int, part: str = "") -> np.ndarray | None:
        """The rows that may differ from that checkpoint's, in order, or None for all."""
        if name not in since.tensors or self._tensors.get(name, 0) >= since.time:
            return None
        rows = self._rows.since(name, since.time, part)
        if name in self.elsewhere:
            rows = np.union1d(rows, self.elsewhere[name](name, since.time, part))
        return rows[rows < size]

    def latest(self, with_state: bool) -> Snapshot | None:
        return next((s for s in reversed(self.snapshots) if s.has_state or not with_state), None)

    def at(self, version: tuple[int, int, int]) -> Iterator[Snapshot]:
        """The checkpoints that a run of that version still equals, the latest first."""
        for snapshot in reversed(self.snapshots):
            if snapshot.version != version:
                return
            yield snapshot


class Sweeps:
    """Tells on the host whether a rule passes over every row."""

    def __init__(self, rule: Rule) -> None:
        recorder, self._session = Recorder(), None
        steps = recorder.fresh("steps", np.int64)
        if (due := rule.sweep_due(steps)) is not None:
            [due] = recorder.own([due])
            values = [value_info(steps, [None])], [value_info(due, None)]
            model = make_model(helper.make_graph(recorder.nodes, "due", *values))
            self._session = ort.open_session(model, Cpu().provider(False), None, 1)

    def within(self, steps: range | None) -> bool:
        """In any of these steps, or perhaps in some that are not known."""
        if self._session is None or steps is None or len(steps) > _MOST_STEPS_ASKED:
            return self._session is not None
        numbers = np.arange(steps.start, steps.stop, dtype=np.int64)
        return bool(len(steps) and self._session.run(None, {"steps": numbers})[0].any())
