"""Which rows have changed since the last save. Nothing is noted before the first."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from onnx import helper

from ort_optim.devices import ort
from ort_optim.devices.buffers import Buffer
from ort_optim.devices.cpu import Cpu
from ort_optim.ir.recorder import Recorder, make_model, value_info
from ort_optim.kernels import rows as row_kernels
from ort_optim.rules import Rule

_MOST_STEPS_ASKED = 1 << 22


@dataclass(eq=False)
class Since:
    """A checkpoint that was saved or loaded, and what has been written since.

    `progress` is the counts of steps and of micro-batches that this run had then. A refused step
    may add rows, but only one that stands, or an edit, parts the run from its checkpoint.
    """

    checksum: str
    path: str
    progress: tuple[int, int]
    base: Since | None = None  # If that checkpoint held only changes, those since which.
    edited: bool = False
    recounted: bool = False  # Whether the step count was assigned.
    whole: set[str] = field(default_factory=set)
    bits: dict[tuple[str, str], np.ndarray] = field(default_factory=dict)

    def rows(self, name: str, size: int, part: str = "") -> np.ndarray:
        """Those that were noted one by one, in order."""
        bits = self.bits.get((name, part), np.zeros(0, np.uint8))
        words = np.flatnonzero(bits.view(np.uint64) != 0)
        places = np.flatnonzero(np.unpackbits(bits.reshape(-1, 8)[words], bitorder="little"))
        rows = words[places >> 6] * 64 + (places & 63)
        return rows[rows < size]

    def history(self) -> list[Since]:
        """The whole checkpoint that it goes back to, and each later one."""
        chain = [self]
        while (base := chain[-1].base) is not None:
            chain.append(base)
        return chain[::-1]


class Changes:
    """`weights` is since the last save of any kind, and `run` since the last that had state."""

    def __init__(self) -> None:
        self.weights: Since | None = None
        self.run: Since | None = None
        self.edits = 0

    def _watched(self) -> Sequence[Since]:
        if self.weights is None:
            return ()
        return [self.weights] if self.run in (None, self.weights) else [self.weights, self.run]

    def note(self, name: str, rows: np.ndarray | Buffer, size: int, part: str = "") -> None:
        """These of a table's `size` rows are about to be written; any others are ignored."""
        for since in self._watched():
            bits = since.bits.get((name, part))
            if bits is None or 8 * len(bits) < size:
                larger = np.zeros(8 * math.ceil(size * 1.25 / 64), np.uint8)
                if bits is not None:
                    larger[: len(bits)] = bits
                bits = since.bits[name, part] = larger
            row_kernels.mark(bits, rows if isinstance(rows, np.ndarray) else rows.read())

    def note_whole(self, names: Iterable[str]) -> None:
        for since in self._watched():
            since.whole.update(names)

    def note_edit(self, names: Iterable[str] = (), recounted: bool = False) -> None:
        """Something other than a step is about to write."""
        self.edits += 1
        self.note_whole(names)
        for since in self._watched():
            since.edited, since.recounted = True, since.recounted or recounted

    def restart(self, since: Since, weights_only: bool, mid_step: bool = False) -> None:
        """A step that a signal handler has interrupted has noted its rows, and will write them."""
        old = self.weights if weights_only else self.run
        if old is not None and mid_step:
            since.whole, since.bits = set(old.whole), {k: b.copy() for k, b in old.bits.items()}
        elif old is not None and since.base is old:
            old.whole, old.bits = set(), {}
        self.weights, self.run = since, self.run if weights_only else since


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
