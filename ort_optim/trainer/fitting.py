"""The loop over epochs: validation, early stopping, and checkpoints to resume from."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeAlias

import numpy as np

from ort_optim import arguments
from ort_optim.atomic import FilePath
from ort_optim.checkpoint import saved
from ort_optim.checkpoint.contents import Section
from ort_optim.checkpoint.matching import LoadOptions
from ort_optim.notices import warn
from ort_optim.printing import ProgressBar
from ort_optim.runtime import loading, saving
from ort_optim.runtime.runner import Results
from ort_optim.runtime.store import Store
from ort_optim.tables.placement import Placement
from ort_optim.trainer.batches import as_mapping
from ort_optim.trainer.best import best_of
from ort_optim.trainer.fingerprints import MODULUS, fingerprint
from ort_optim.trainer.metrics import Metrics, PooledLosses
from ort_optim.trainer.plans import Batch

Batches: TypeAlias = Iterable[Any] | Callable[[int], Iterable[Any]]


@dataclass
class _Position:
    """How far a run has come, as its checkpoint holds it.

    Attributes:
        total, samples: They make this epoch's mean loss.
        data: The fingerprints of the last whole epoch and of this one so far, where known.
        best: The epoch whose weights are kept, and their receipt.
    """

    epoch: int = 0
    batch: int = 0
    total: float = 0.0
    samples: int = 0
    history: dict[str, list[float]] = field(default_factory=dict)
    data: tuple[int | None, int | None] = (None, 0)
    best: tuple[int, str | None] | None = None


@dataclass
class Loop:
    """One call of `fit`: its epochs, validation and checkpoints."""

    store: Store
    step: Callable[[Any, Any, Any], tuple[float, Batch]]
    evaluate: Callable[..., tuple[Results | None, Batch]]
    conform: Callable[[Any, Any, Any], Batch]
    flush: Callable[[], object]
    metrics: Metrics
    patience: int | None
    monitor: str
    mode: str | None
    checkpoint: FilePath | None
    every: int | None
    placement: Placement | None
    on_step: Callable[[int, float], object] | None

    def __post_init__(self) -> None:
        self._at, self._best_epoch, self._lowest = _Position(), 0, math.inf
        self._path = None if self.checkpoint is None else saved.checked_place(self.checkpoint)
        if self.patience is not None:
            self.patience = arguments.integer("patience", self.patience)
        if self.every is not None:
            self.every = arguments.integer("checkpoint_every", self.every, at_least=1)
            if self.checkpoint is None:
                raise ValueError("checkpoint_every needs checkpoint=, the file to write")
        name = self.monitor.removeprefix("-")
        arguments.choice("monitor", name, ["loss", "val_loss", *self.metrics.names])
        if name == self.monitor:
            mode = arguments.choice("mode", self.mode, (None, "min", "max"))
            mode = mode or self.metrics.mode(name)
        else:
            mode = arguments.choice("mode", self.mode or "max", ["max"])
        if mode is None and self.patience is not None:
            raise ValueError(
                f"patience must know which way {name!r}, a measure of your own, gets better; "
                "pass mode='max' or mode='min'"
            )
        self.monitor, self._sign = name, -1 if mode == "max" else 1

    def run(
        self,
        batches: Batches,
        validation: Batches | None,
        epochs: int,
        callback: Callable[[int, dict[str, float]], object] | None,
    ) -> dict[str, list[float]]:
        epochs = arguments.integer("epochs", epochs)
        for name, source in (("batches", batches), ("validation", validation)):
            if isinstance(source, Iterator) and epochs > 1:
                raise TypeError(
                    f"{name} is an iterator, which the first epoch would use up; pass a list, or "
                    "a function from the epoch's number to its batches"
                )
        if validation is None and self.metrics.names:
            raise ValueError("metrics are taken of validation=, which is missing")
        if validation is None and self.patience is not None and self.monitor != "loss":
            raise ValueError("patience needs validation=, or monitor='loss'")
        with best_of(self.store, self.placement, self._path) as self._best:
            self._resume(batches, epochs)
            self._epochs(batches, validation, epochs, callback)
            if self.patience is not None and self._epochs_since_best():
                self._go_back_to_the_best()
        return self._at.history

    def _epochs(
        self,
        batches: Batches,
        validation: Batches | None,
        epochs: int,
        callback: Callable[[int, dict[str, float]], object] | None,
    ) -> None:
        while not self._is_finished(epochs):
            at = self._at
            source = _of_epoch(batches, at.epoch)
            bar = ProgressBar(
                f"epoch {at.epoch + 1}/{epochs}", len(source) if isinstance(source, Sized) else None
            )
            row = {"loss": self._train(source, bar)}
            if validation is not None:
                row |= self._validate(_of_epoch(validation, at.epoch))
            bar.update(at.batch, row, last=True)
            history = {k: at.history.get(k) or [math.nan] * at.epoch for k in row}
            for name, value in row.items():
                history[name].append(value)
            self._at = _Position(at.epoch + 1, history=history, data=(at.data[1], 0), best=at.best)
            self._consider(at.epoch)
            self._save()  # First, so that a crash never costs the last best epoch and this one.
            self._keep_if_best()
            if callback is not None:
                callback(at.epoch, row)

    def _train(self, source: Iterable[Any], bar: ProgressBar) -> float:
        at, since = self._at, [0.0, 0]  # The total and the samples of the step under way.

        def report(before: int) -> None:
            if (count := self.store.step_count()) > before:
                mean, since[:] = since[0] / since[1] if since[1] else math.nan, (0.0, 0)
                if self.on_step is not None:
                    self.on_step(count, mean)

        for item in islice(source, at.batch, None):
            skipped, steps = self.store.skipped_steps, self.store.step_count()
            loss, batch = self.step(*unpacked(item))
            at.batch += 1
            if self._path is not None and at.data[1] is not None:
                at.data = at.data[0], (at.data[1] + _fingerprint(batch)) % MODULUS
            if self.store.skipped_steps == skipped:
                samples = batch.samples()
                at.total += loss * samples
                at.samples += samples
                since[:] = since[0] + loss * samples, since[1] + samples
            bar.update(at.batch, {"loss": at.total / max(at.samples, 1)})
            if self.every and not at.batch % self.every:
                self._save()
            report(steps)
        if not at.batch:
            raise ValueError(f"epoch {at.epoch + 1} has no batches")
        steps = self.store.step_count()
        self.flush()
        report(steps)
        return at.total / at.samples if at.samples else math.nan

    def _validate(self, source: Iterable[Any]) -> dict[str, float]:
        """The loss is that of one batch with all the samples, unless it compares samples."""
        losses, criteria = PooledLosses(), None
        for item in source:
            results, batch = self.evaluate(*unpacked(item), scored=bool(self.metrics.names))
            if results is not None:
                self.metrics.add(results, batch)
                losses.add(results)
                criteria = batch.plan.objective.criteria
        if criteria is None:
            raise ValueError("validation has no batches")
        return {"val_loss": losses.total(criteria), **self.metrics.take()}

    def _consider(self, epoch: int) -> None:
        """Make it the best epoch, if it is better. A NaN never is."""
        values = self._at.history.get(self.monitor, ())
        if epoch < len(values) and (value := values[epoch] * self._sign) < self._lowest:
            self._best_epoch, self._lowest = epoch, value

    def _epochs_since_best(self) -> int:
        return max(len(self._at.history.get(self.monitor, ())) - 1 - self._best_epoch, 0)

    def _is_finished(self, epochs: int) -> bool:
        stalled = self.patience is not None and self._epochs_since_best() >= max(self.patience, 1)
        return stalled or self._at.epoch >= epochs

    def _keep_if_best(self) -> None:
        at = self._at
        if self.patience is not None and at.epoch == self._best_epoch + 1 and not at.batch:
            at.best = self._best_epoch, self._best.keep()

    def _go_back_to_the_best(self) -> None:
        receipt = self._best.receipt()
        if receipt is not None and self._at.best == (self._best_epoch, receipt):
            self._best.restore()
        else:
            warn("the checkpoint lacks the best epoch's weights, so fit ends on the last ones")

    def _save(self) -> None:
        if self._path is not None:
            # Long lists of numbers are slow as JSON, and it has no NaN or infinity.
            history = self._at.history
            position = vars(self._at) | {"total": repr(self._at.total), "history": list(history)}
            arrays = {f"history/{name}": np.array(values) for name, values in history.items()}
            saving.save(
                self.store, self._path, fit=Section(position, {**arrays, **self._best.arrays})
            )

    def _resume(self, batches: Batches, epochs: int) -> None:
        if (path := self._path) is None:
            return

        def read(section: Section) -> None:
            self._best.arrays = {k: a for k, a in section.arrays.items() if k.startswith("best/")}
            try:
                self._take_position(section.metadata, section.arrays)
            except (AttributeError, KeyError, TypeError, ValueError) as error:
                raise ValueError(f"{path!r} is corrupted: its place in fit ({error})") from None
            if self._at.epoch and self._is_finished(epochs):
                self._require_the_same_data(batches)

        if saved.exists(path):
            loading.load(self.store, path, LoadOptions(), read)
            self._keep_if_best()
        elif not os.path.isdir(folder := os.path.dirname(path) or "."):
            raise FileNotFoundError(f"the checkpoint's folder {folder!r} does not exist")

    def _take_position(self, stored: Any, arrays: Mapping[str, np.ndarray]) -> None:
        """Older checkpoints have their history as JSON, and neither `data` nor `best`."""
        at = _Position(**stored)
        history = {
            name: list(
                map(float, arrays[f"history/{name}"] if "data" in stored else at.history[name])
            )
            for name in at.history
        }
        last, so_far = at.data if "data" in stored else (None, None if at.batch else 0)
        self._at = _Position(
            int(at.epoch), int(at.batch), float(at.total), int(at.samples), history, (last, so_far)
        )
        for epoch in range(len(history.get(self.monitor, ()))):
            self._consider(epoch)
        if best := stored.get("best", (self._best_epoch, self._best.receipt())):
            epoch, receipt = best
            self._at.best = epoch, receipt

    def _require_the_same_data(self, batches: Batches) -> None:
        """A finished run takes no step, which is right only for a restart of that run."""
        at = self._at
        done = f"{self._path!r} is of a run that ended with epoch {at.epoch}, so fit takes no step"
        advice = (
            "To train on, raise epochs= and any patience=, or load it and fit with another "
            "checkpoint=. For just its weights, load it"
        )
        if at.data[0] is None:
            return warn(f"{done}, and is too old to tell whether these are its batches. {advice}")
        items = map(unpacked, _of_epoch(batches, at.epoch - 1))
        if sum(_fingerprint(self.conform(*item)) for item in items) % MODULUS != at.data[0]:
            raise ValueError(f"{done}, but these batches are not those of its last epoch. {advice}")


def _fingerprint(batch: Batch) -> int:
    return fingerprint(batch) if batch.fingerprint is None else batch.fingerprint


def _of_epoch(source: Batches, epoch: int) -> Iterable[Any]:
    """One batch stands for a list of one."""
    batches = source(epoch) if callable(source) else source
    if isinstance(batches, tuple) and len(batches) > 1 and (inputs := as_mapping(batches[0])):
        more_inputs = set(as_mapping(batches[1]) or ()) == set(inputs)
        return batches if more_inputs else [batches]
    return batches if as_mapping(batches) is None else [batches]


def unpacked(item: Any) -> tuple[Any, Any, Any]:
    if as_mapping(item) is not None:
        return item, None, None
    if not isinstance(item, tuple | list) or not 0 < len(item) <= 3:
        raise TypeError(
            "a batch must be inputs, (inputs, target) or (inputs, target, sample_weight), "
            f"got {type(item).__name__}"
        )
    inputs, target, sample_weight = (*item, None, None)[:3]
    return inputs, target, sample_weight
