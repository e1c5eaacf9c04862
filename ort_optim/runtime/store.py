"""All that a run consists of: weights, state, options, rates and progress."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeAlias

import numpy as np

from ort_optim import arguments, forks
from ort_optim.checkpoint.contents import Contents, Progress, Section, Untrained
from ort_optim.checkpoint.files import Layout
from ort_optim.devices.base import Device
from ort_optim.devices.buffers import CHUNK_BYTES, Buffer
from ort_optim.devices.files import FileBuffer
from ort_optim.graph.checks import StepOptions
from ort_optim.graph.contract import STATUS_BASE, Cause
from ort_optim.graph.groups import Assigned, Rules, assign_groups
from ort_optim.program.graphs import tensor_key
from ort_optim.rules import Slot
from ort_optim.runtime.changes import Changes, Snapshot
from ort_optim.runtime.journal import Journal
from ort_optim.runtime.pending import NOTHING_PENDING, Pending
from ort_optim.runtime.progress import Counter
from ort_optim.runtime.rates import Rates
from ort_optim.runtime.scalars import Scalars
from ort_optim.runtime.tensors import Home, Tensors, adopt_weights, create_state

# A parameter's weights under None, and its state by slot.
Table: TypeAlias = Mapping[str | None, Buffer]

_log = logging.getLogger("ort_optim")
_FORKED = (
    "a forked child cannot use its parent's trainer, since both would have the same files in "
    "table_dir=; save in the parent, and give the child a Trainer and a table_dir of its own"
)


@dataclass(frozen=True)
class SavedIds:
    """A table's ids in a checkpoint, ready to `take` up.

    The `reassigned` rows get other ids. The `fresh` ones are those, and the rows without an id.
    """

    take: Callable[[Changes], None]
    reassigned: np.ndarray
    fresh: np.ndarray


class Identities(Protocol):
    """Which id each row of a table belongs to, as a checkpoint sees it."""

    def section(self, changes: Changes, since: Snapshot | None, weights_only: bool) -> Section:
        """All of it, or what has changed."""

    def is_as_given(self) -> bool:
        """Whether the user has named its rows, and no step or load has changed that."""

    def loading(self, section: Section, rows: int, weights_only: bool) -> SavedIds:
        """Check what was saved with a table of so many `rows`."""


@dataclass(frozen=True)
class Storage:
    """Where a store's tensors lie, if not all on its device.

    Attributes:
        homes: For each parameter that lies elsewhere, what makes memory there.
        layout: How checkpoints are written and read.
        lock: Each call holds it, so it also sees each call's failure.
    """

    homes: Mapping[str, Home] = field(default_factory=dict)
    layout: Layout = field(default_factory=Layout)
    lock: Any = field(default_factory=threading.RLock)


class Store:
    """Holds all that steps change and checkpoints save. Threads take turns by `lock`.

    `untrained` are a model's tensors that no rule updates. `keys` holds the ids of the tables that
    take raw ones, and `originals` the model's values of frozen tensors that have been set.
    """

    def __init__(
        self,
        params: Mapping[str, Any],
        rules: Rules | Assigned,
        device: Device,
        options: StepOptions,
        *,
        seed: int = 0,
        loss_scale: float | None = None,
        state: Mapping[str, Mapping[str, Any]] | None = None,
        untrained: Untrained | None = None,
        storage: Storage | None = None,
    ) -> None:
        storage = storage or Storage()
        self.lock, self.layout = storage.lock, storage.layout
        self._busy = threading.Lock()
        self.device, self.options = device, options
        self.set_seed(seed)
        self.loss_scale, self.streak = 1.0, 0  # See graph/scaler.py.
        if loss_scale is not None:
            self.set_loss_scale(loss_scale)
        weights = adopt_weights(params, device, storage.homes)
        self.shapes = {name: buffer.shape for name, buffer in weights.items()}
        self.in_a_trainer, self._pending = untrained is not None, NOTHING_PENDING
        self.untrained = untrained = untrained or Untrained()
        self.groups = (
            rules
            if isinstance(rules, Assigned)
            else assign_groups(self.shapes, rules, untrained.tensors)
        )
        self._slots = {name: group.rule.slots() for group in self.groups for name in group.names}
        slots = create_state(weights, self._slots, device, state or {}, storage.homes)
        self.tensors = Tensors(weights, slots, device)
        self.rates = Rates(self.groups)
        self.scalars = Scalars(device, len(self.groups))
        self.counter = Counter(self.scalars)
        self.skipped_steps, self._is_forked_from_files = 0, False
        self.changes = Changes()
        self.keys: dict[str, Identities] = {}
        self.originals: dict[str, np.ndarray] = {}
        self.journal: Journal | None = None
        forks.watch(self)

    def writing(self) -> AbstractContextManager[Any]:
        """Enter this, under the lock, to change weights and count together."""
        if self._is_forked_from_files:
            raise RuntimeError(_FORKED)
        if self._busy.locked():  # Then this thread holds it.
            raise RuntimeError(
                "a signal handler or a schedule cannot step, load or set step_count in the middle "
                "of a step, save or load; set a flag there, and act on it when the call returns"
            )
        if self.counter.attempt:
            self.counter.settle()
        if self.journal:
            self._settle_journal()
        return self._busy

    def reading(self) -> AbstractContextManager[Any]:
        """Enter this, under the lock, to copy out weights that are all of one step."""
        self.require_ready()
        if self._busy.locked():
            return self.journal.aside() if self.journal else nullcontext()
        self._settle_journal()
        return self._busy

    def require_ready(self) -> None:
        if self._is_forked_from_files:
            raise RuntimeError(_FORKED)
        self.counter.require_intact()
        self.tensors.ready()

    def is_busy(self) -> bool:
        """Under the lock: whether this call has come in the middle of another."""
        return self._busy.locked()

    @contextmanager
    def tentatively(self) -> Iterator[Journal]:
        """Inside `writing`. The journal's changes stand if a step or a micro-batch does."""
        before = self.progress()
        self.journal = Journal(lambda: self.progress() != before)
        try:
            yield self.journal
        finally:
            self._settle_journal()

    def _settle_journal(self) -> None:
        """If an interrupt stops this, the next call goes on with it."""
        if self.journal:
            self.journal.settle()
            self.journal = None

    def progress(self) -> tuple[int, int]:
        """The counts of steps, and of micro-batches since the last."""
        pending = self.pending()
        return pending.step_count, pending.batches

    def version(self) -> tuple[int, int, int]:
        """Equal at two moments only if the run has not changed between them."""
        return *self.progress(), self.changes.edits

    def step_count(self) -> int:
        if not self.counter.attempt:
            return self.counter.settled
        with self.lock:
            return self.counter.read()[0]

    def set_step_count(self, count: int) -> None:
        with self.lock, self.writing():
            count = arguments.integer("step_count", count)
            self.changes.edits += 1
            self.changes.recounted = self.changes.time
            self._pending, self.counter.settled = replace(self.pending(), step_count=count), count

    def refuse(self, error: Exception, status: int) -> None:
        """Raise the error of a graph's status, unless `nonfinite="skip"` only counts it."""
        if not (Cause(status % STATUS_BASE).skippable and self.options.nonfinite == "skip"):
            raise error
        self.skipped_steps += 1
        _log.info("step %d skipped: %s", self.counter.settled + 1, error)

    def rescale(self, scaler: Iterable[float]) -> bool:
        """Take up the scaler that a graph gave. Returns whether that skipped its batch."""
        (scale, streak), before = scaler, self.loss_scale
        self.loss_scale, self.streak = float(scale), int(streak)
        self.skipped_steps += (overflowed := self.loss_scale < float(np.float32(before)))
        return overflowed

    def set_seed(self, seed: int) -> None:
        self.seed = arguments.integer("seed", seed, at_most=2**32 - 1)

    def set_options(self, **changes: Any) -> None:
        with self.lock:
            if (options := replace(self.options, **changes)) != self.options:
                self.options = options

    def set_loss_scale(self, scale: float) -> None:
        scale = arguments.number("loss_scale", scale, positive=True)
        if 1 / scale > arguments.FLOAT32_MAX:
            raise ValueError(f"loss_scale must have a reciprocal finite in float32, got {scale}")
        with self.lock:
            self.set_options(loss_scale=True)
            self.loss_scale = scale

    def pending(self) -> Pending:
        """The micro-batches since the last step. Those of a step that was applied are spent."""
        count = self.step_count()
        return self._pending if self._pending.step_count == count else Pending(count)

    def set_pending(self, pending: Pending) -> None:
        self._pending = pending

    def resume(self, saved: Progress) -> None:
        self.changes.recounted = self.changes.time
        self.counter.settled, self.skipped_steps = saved.step_count, saved.skipped_steps
        self.seed, self.rates.current, self.streak = saved.seed, list(saved.rates), saved.streak
        if saved.loss_scale is not None:
            self.set_loss_scale(saved.loss_scale)

    def slots(self, name: str) -> Sequence[Slot]:
        return self._slots.get(name, ())

    def tensor(self, name: str, slot: str | None = None) -> Buffer:
        """Any weights, trained or not, or a slot of their state."""
        if slot is not None:
            return self.tensors.state[name][slot]
        return (self.tensors.weights if name in self.shapes else self.untrained.tensors)[name]

    def key(self, name: str, slot: str | None = None) -> str:
        """The key under which a graph takes that tensor."""
        return tensor_key(name, self.shapes, slot)

    def table(self, name: str) -> Table:
        return {slot: self.tensor(name, slot) for slot in (None, *self.tensors.state.get(name, ()))}

    def resize(self, name: str, rows: int) -> None:
        """Safe to repeat. New rows are undefined until they are written."""
        if name in self.shapes:
            self.tensors.resize(name, rows)
            self.shapes[name] = self.tensors.weights[name].shape
        else:
            self.untrained.tensors[name] = self.untrained.tensors[name].resized(rows)

    @contextmanager
    def editing(self, name: str, rows: np.ndarray | None = None) -> Iterator[None]:
        """Under the lock, while the user writes these rows of a tensor or its state, or any.

        Checkpoints hold it from now on, even if it is frozen. It is stamped before, in case of an
        interrupt, and after, in case a signal handler saves in between.
        """

        def stamp() -> None:
            self.changes.edits += 1
            if rows is None:
                self.changes.stamp([name])
            else:
                self.changes.stamp_rows(name, rows, self.tensor(name).shape[0])

        if self._is_forked_from_files:
            raise RuntimeError(_FORKED)
        if name in self.untrained.tensors:
            self.keep_original(name)
            self.untrained.saved.add(name)
        stamp()
        yield
        stamp()

    def keep_original(self, name: str) -> None:
        """Copy a frozen tensor that is about to be set, for a load of a checkpoint from before.

        What is set before any save or load is part of the model. A table in files or on shards
        may not fit in memory.
        """
        buffer = self.untrained.tensors[name]
        in_memory = buffer.pointer and not isinstance(buffer, FileBuffer)
        if self.changes.snapshots and name not in self.untrained.saved and in_memory:
            self.originals[name] = buffer.read().reshape(buffer.shape).copy()

    def restart_state(self, name: str, slots: Iterable[Slot], rows: np.ndarray | None) -> None:
        """Make these slots fresh again, in those rows or in all."""
        weights = self.tensor(name)
        for slot in slots:
            buffer, copied = self.tensor(name, slot.name), isinstance(slot.initial, str)
            if rows is None:
                buffer.convert_from(weights) if copied else buffer.fill(float(slot.initial))
                continue
            for piece in np.array_split(rows, 1 + 4 * len(rows) * weights.width // CHUNK_BYTES):
                buffer.put(piece, _fresh(slot, buffer, weights.take(piece)))

    def renew(self, name: str, rows: np.ndarray, values: np.ndarray) -> None:
        """Give these rows those weights, and fresh state."""
        self.changes.stamp_rows(name, rows, self.shapes[name][0])
        self.tensors.mark_written([name])
        self.tensor(name).put(rows, values)
        for slot in self.slots(name):
            buffer = self.tensor(name, slot.name)
            buffer.put(rows, _fresh(slot, buffer, values))

    def copies_of_weights(self) -> list[tuple[str, str]]:
        """The parameters and slots whose state starts as the weights."""
        slots = self._slots.items()
        return [(n, slot.name) for n, own in slots for slot in own if slot.initial == "weights"]

    def contents(self) -> Contents:
        progress = Progress(
            step_count=self.step_count(),
            skipped_steps=self.skipped_steps,
            seed=self.seed,
            loss_scale=self.loss_scale if self.options.loss_scale else None,
            rates=self.rates.current,
            streak=self.streak,
        )
        tensors = self.tensors
        return Contents(
            tensors.weights,
            tensors.state,
            self.groups,
            self.options,
            progress,
            self.untrained,
            {name: ids.is_as_given() for name, ids in self.keys.items()},
        )

    def after_fork(self) -> None:
        """A thread that held the lock does not exist here, and will not finish what it began."""
        buffers = (*self.tensors.weights.values(), *self.untrained.tensors.values())
        self._is_forked_from_files = any(isinstance(buffer, FileBuffer) for buffer in buffers)
        if self.lock.acquire(blocking=False):
            self.lock.release()
            return
        self.lock, self._busy = threading.RLock(), threading.Lock()
        if self.counter.attempt or self.journal:
            self.journal = None
            self.counter.damage = "this process was forked in the middle of another thread's step"
            self.counter.attempt = 0


def _fresh(slot: Slot, buffer: Buffer, weights: np.ndarray) -> np.ndarray:
    """The first state of rows with those weights."""
    if isinstance(slot.initial, str):
        return weights.astype(buffer.dtype, copy=False)
    return np.full((len(weights), *buffer.shape[1:]), slot.initial, buffer.dtype)
