"""All that a run consists of: weights, state, options, rates and progress."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

from ort_optim import arguments, forks
from ort_optim.atomic import FilePath
from ort_optim.checkpoint import files
from ort_optim.checkpoint.contents import Contents, Others, Progress, Section
from ort_optim.checkpoint.matching import Request
from ort_optim.devices.base import Device
from ort_optim.graph.checks import StepOptions
from ort_optim.graph.groups import Assigned, Rules, assign_groups
from ort_optim.interrupts import uninterrupted
from ort_optim.notices import warn
from ort_optim.runtime.pending import NOTHING_PENDING, Pending
from ort_optim.runtime.progress import Counter
from ort_optim.runtime.rates import Rates
from ort_optim.runtime.scalars import Scalars
from ort_optim.runtime.tensors import Tensors, adopt_weights, create_state

_log = logging.getLogger("ort_optim")


class Store:
    """Threads take turns by `lock`. `others` are a model's tensors that no rule updates."""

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
        others: Others | None = None,
    ) -> None:
        self.lock, self._busy = threading.RLock(), threading.Lock()
        self.device, self.options = device, options
        self.set_seed(seed)
        self.loss_scale = 1.0
        if loss_scale is not None:
            self.set_loss_scale(loss_scale)
        weights = adopt_weights(params, device)
        self.shapes = {name: buffer.shape for name, buffer in weights.items()}
        self.accumulates, self._pending = others is not None, NOTHING_PENDING
        self.others = others = others or Others()
        self.groups = (
            rules
            if isinstance(rules, Assigned)
            else assign_groups(self.shapes, rules, others.tensors, others.once_trained)
        )
        slots = create_state(weights, self.groups, device, state or {})
        self.tensors = Tensors(weights, slots, device)
        self.rates = Rates(self.groups)
        self.scalars = Scalars(device, len(self.groups))
        self.counter = Counter(self.scalars)
        self.skipped_steps = 0
        forks.watch(self)

    def writing(self) -> AbstractContextManager[Any]:
        """Enter this, under the lock, to change weights and count together."""
        if self._busy.locked():  # Then this thread holds it.
            raise RuntimeError(
                "a signal handler or a schedule cannot step, load or set step_count in the middle "
                "of a step, save or load; set a flag there, and act on it when the call returns"
            )
        if self.counter.attempt:
            self.counter.settle()
        return self._busy

    def reading(self) -> AbstractContextManager[Any]:
        """Enter this, under the lock, to copy out weights that are all of one step."""
        self.counter.require_whole()
        self.tensors.ready()
        return nullcontext() if self._busy.locked() else self._busy

    def step_count(self) -> int:
        if not self.counter.attempt:
            return self.counter.settled
        with self.lock:
            return self.counter.read()[0]

    def set_step_count(self, count: int) -> None:
        with self.lock, self.writing():
            count = arguments.integer("step_count", count)
            self._pending, self.counter.settled = replace(self.pending(), step_count=count), count

    def skip(self, reason: Exception) -> None:
        self.skipped_steps += 1
        _log.info("step %d skipped: %s", self.counter.settled + 1, reason)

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

    def save(self, path: FilePath, weights_only: bool = False, fit: Section | None = None) -> None:
        with self.lock, self.reading():
            sections = {"pending": self.pending().section(), "fit": fit}
            kept = {title: s for title, s in sections.items() if s and not weights_only}
            files.save(path, replace(self._contents(), sections=kept, weights_only=weights_only))

    def load(
        self, path: FilePath, request: Request, read_fit: Callable[[Section], None] | None = None
    ) -> dict[str, str]:
        """Returns what was left out. `read_fit` sees that section first, and may refuse it."""
        with self.lock, self.writing():
            self.tensors.ready()
            with files.fitting(path, self._contents(), request) as (reader, fit):
                saved, pending = fit.progress, NOTHING_PENDING
                if not saved or fit.left_out:
                    self.counter.require_whole()
                elif section := files.section(reader, "pending"):
                    pending = self._resumed(section, saved.step_count, path)
                if read_fit and (section := files.section(reader, "fit")):
                    read_fit(section)

                def take() -> None:
                    self.counter.damage = f"the load of {str(path)!r} did not finish"
                    self.tensors.mark_written(self.shapes)
                    for name, buffer in fit.targets.items():
                        reader.read_into(name, buffer)
                    for name, copy in self.copies_of_weights():
                        if name in fit.stateless:
                            self.tensors.state[name][copy].convert_from(self.tensors.weights[name])
                    self.others.saved.update(fit.others)
                    self._pending = pending
                    if saved:
                        self.counter.settled = saved.step_count
                        self.skipped_steps = saved.skipped_steps
                        self.seed, self.rates.current = saved.seed, list(saved.rates)
                        if saved.loss_scale is not None:
                            self.set_loss_scale(saved.loss_scale)
                    self.counter.damage = None

                uninterrupted(take)
                return fit.left_out

    def _resumed(self, section: Section, step_count: int, path: FilePath) -> Pending:
        try:
            pending = Pending.from_section(section, step_count, self.shapes)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"{str(path)!r} does not fit: its accumulated gradients cannot be used ({error})"
            ) from None
        if not self.accumulates:
            warn(
                f"the checkpoint's {pending.batches} micro-batches are dropped: this is no Trainer"
            )
        return pending if self.accumulates else NOTHING_PENDING

    def copies_of_weights(self) -> list[tuple[str, str]]:
        """The parameters and slots whose state starts as the weights."""
        slots = ((group, slot) for group in self.groups for slot in group.rule.slots())
        return [(n, slot.name) for g, slot in slots if slot.initial == "weights" for n in g.names]

    def _contents(self) -> Contents:
        progress = Progress(
            step_count=self.step_count(),
            skipped_steps=self.skipped_steps,
            seed=self.seed,
            loss_scale=self.loss_scale if self.options.loss_scale else None,
            rates=self.rates.current,
        )
        tensors = self.tensors
        return Contents(
            tensors.weights, tensors.state, self.groups, self.options, progress, self.others
        )

    def after_fork(self) -> None:
        """A thread that held the lock does not exist here, and will not finish what it began."""
        if self.lock.acquire(blocking=False):
            self.lock.release()
            return
        self.lock, self._busy = threading.RLock(), threading.Lock()
        if self.counter.attempt:
            self.counter.damage = "this process was forked in the middle of another thread's step"
            self.counter.attempt = 0
