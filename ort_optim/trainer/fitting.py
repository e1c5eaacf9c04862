"""The loop over epochs: validation, early stopping, and checkpoints to resume from."""

from __future__ import annotations

import json
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import asdict, dataclass, field
from itertools import islice
from typing import Any, TypeAlias

import numpy as np

from ort_optim import arguments
from ort_optim.atomic import FilePath
from ort_optim.checkpoint import saved
from ort_optim.checkpoint.contents import Section
from ort_optim.checkpoint.matching import Request
from ort_optim.notices import warn
from ort_optim.printing import ProgressBar
from ort_optim.runtime import saving
from ort_optim.runtime.store import Store
from ort_optim.tables.placement import Placement
from ort_optim.trainer.batches import as_mapping
from ort_optim.trainer.best import best_of
from ort_optim.trainer.metrics import Metrics
from ort_optim.trainer.passes import Outcome
from ort_optim.trainer.plans import Batch

Batches: TypeAlias = Iterable[Any] | Callable[[int], Iterable[Any]]


@dataclass
class _Position:
    """How far a run has come. `total` and `samples` make this epoch's mean loss."""

    epoch: int = 0
    batch: int = 0
    total: float = 0.0
    samples: int = 0
    history: dict[str, list[float]] = field(default_factory=dict)


@dataclass
class Loop:
    store: Store
    step: Callable[[Any, Any, Any], tuple[float, Batch]]
    evaluate: Callable[[Any, Any, Any], tuple[Outcome | None, Batch]]
    flush: Callable[[], object]
    metrics: Metrics
    patience: int | None
    monitor: str
    checkpoint: FilePath | None
    every: int | None
    placement: Placement | None

    def __post_init__(self) -> None:
        self._at = _Position()
        self._path = None if self.checkpoint is None else saved.checked_place(self.checkpoint)
        if self.patience is not None:
            self.patience = arguments.integer("patience", self.patience)
        if self.every is not None:
            self.every = arguments.integer("checkpoint_every", self.every, at_least=1)
            if self.checkpoint is None:
                raise ValueError("checkpoint_every needs checkpoint=, the file to write")
        name = self.monitor.removeprefix("-")
        self._sign = -1 if name != self.monitor or self.metrics.should_rise(name) else 1
        self.monitor = arguments.choice("monitor", name, ["loss", "val_loss", *self.metrics.names])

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
            self._resume()
            self._epochs(batches, validation, epochs, callback)
            if self.patience is not None and self._epochs_since_best() and not self._best.restore():
                warn("the checkpoint lacks the best epoch's weights, so fit ends on the last ones")
        return self._at.history

    def _epochs(
        self,
        batches: Batches,
        validation: Batches | None,
        epochs: int,
        callback: Callable[[int, dict[str, float]], object] | None,
    ) -> None:
        while self._at.epoch < epochs and not self._has_stalled():
            at = self._at
            source = _of_epoch(batches, at.epoch)
            bar = ProgressBar(
                f"epoch {at.epoch + 1}/{epochs}", len(source) if isinstance(source, Sized) else None
            )
            row = {"loss": self._train(source, bar)}
            if validation is not None:
                row |= self._validate(_of_epoch(validation, at.epoch))
            bar.update(at.batch, row, last=True)
            history = {k: [*at.history.get(k, [math.nan] * at.epoch), v] for k, v in row.items()}
            self._at = _Position(at.epoch + 1, history=history)
            if self.patience is not None and self._epochs_since_best() == 0:
                self._best.keep()
            self._save()
            if callback is not None:
                callback(at.epoch, row)

    def _train(self, source: Iterable[Any], bar: ProgressBar) -> float:
        at = self._at
        for item in islice(source, at.batch, None):
            skipped = self.store.skipped_steps
            loss, batch = self.step(*unpacked(item))
            at.batch += 1
            if self.store.skipped_steps == skipped:
                samples = batch.samples()
                at.total += loss * samples
                at.samples += samples
            bar.update(at.batch, {"loss": at.total / max(at.samples, 1)})
            if self.every and not at.batch % self.every:
                self._save()
        if not at.batch:
            raise ValueError(f"epoch {at.epoch + 1} has no batches")
        self.flush()
        return at.total / at.samples if at.samples else math.nan

    def _validate(self, source: Iterable[Any]) -> dict[str, float]:
        """The loss is that of one batch with all the samples."""
        totals, counts = defaultdict[str, float](float), defaultdict[str, float](float)
        for item in source:
            outcome, batch = self.evaluate(*unpacked(item))
            if outcome is not None:
                self.metrics.add(outcome, batch)
                for term, part in outcome.terms.items():
                    totals[term] += part.value * (1 if part.count is None else part.count)
                    counts[term] += part.count or 0
        if not totals:
            raise ValueError("validation has no batches")
        loss = sum(total / (counts[term] or 1) for term, total in totals.items())
        return {"val_loss": loss, **self.metrics.take()}

    def _epochs_since_best(self) -> int:
        values = np.array(self._at.history.get(self.monitor, [0])) * self._sign
        return len(values) - 1 - int(np.where(np.isnan(values), np.inf, values).argmin())

    def _has_stalled(self) -> bool:
        return self.patience is not None and self._epochs_since_best() >= max(self.patience, 1)

    def _save(self) -> None:
        if self._path is not None:
            # JSON has no NaN or infinity, so those become text.
            position = json.loads(json.dumps(asdict(self._at)), parse_constant=str)
            saving.save(self.store, self._path, fit=Section(position, self._best.arrays))

    def _resume(self) -> None:
        if (path := self._path) is None:
            return

        def read(section: Section) -> None:
            try:
                at = _Position(**section.metadata)
                history = {name: list(map(float, values)) for name, values in at.history.items()}
                self._at = _Position(
                    int(at.epoch), int(at.batch), float(at.total), int(at.samples), history
                )
            except (AttributeError, TypeError, ValueError) as error:
                raise ValueError(f"{path!r} is corrupted: its place in fit ({error})") from None
            self._best.arrays = section.arrays

        if saved.exists(path):
            saving.load(self.store, path, Request(), read)
        elif not os.path.isdir(folder := os.path.dirname(path) or "."):
            raise FileNotFoundError(f"the checkpoint's folder {folder!r} does not exist")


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
