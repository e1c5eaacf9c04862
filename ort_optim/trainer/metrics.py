"""Measures of predictions over all the batches of a validation set."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ort_optim import arguments
from ort_optim.autodiff.classes import IGNORE_INDEX
from ort_optim.autodiff.criteria import ARRAYS, Criterion
from ort_optim.names import listed
from ort_optim.runtime.gradients import on_host
from ort_optim.runtime.runner import Results
from ort_optim.trainer import ranking
from ort_optim.trainer.plans import Batch

_FALLING = ("rmse", "log_loss")
_NAMES = ("accuracy", "auc", *_FALLING, "recall@10", "ndcg@10", "mrr")  # Or at any other rank.
_ON_LOGITS = ("bce_with_logits", "cross_entropy", "next_token")
_RETRIEVAL = "in_batch_softmax"
_SMALLEST = float(np.finfo(np.float32).eps)  # Of the probabilities in a log loss.


@dataclass(frozen=True)
class _Metric:
    measure: str | Callable[[np.ndarray, np.ndarray], Any]
    loss: int  # Whose prediction and target it takes.


class Metrics:
    """Computes metrics over many batches. `add` each batch, then `take` the values."""

    def __init__(self, metrics: Any, criteria: Sequence[Criterion]) -> None:
        self._criteria, self._chosen = criteria, dict[str, _Metric]()
        self._seen: dict[str, list[tuple[Any, ...]]] = {}
        targeted = {
            c.name: i for i, c in enumerate(criteria) if c.takes_target and c.kind != ARRAYS
        }
        retrieving = {c.name: i for i, c in enumerate(criteria) if c.kind == _RETRIEVAL}
        for key, given in (
            metrics.items() if isinstance(metrics, Mapping) else [(None, metrics or ())]
        ):
            for measure in given if isinstance(given, list | tuple) else [given]:
                losses = targeted | retrieving if ranking.is_ranking(measure) else targeted
                if not callable(measure) and not ranking.is_ranking(measure):
                    arguments.choice("a metric", measure, _NAMES)
                if not losses:
                    raise ValueError("metrics need a loss that takes a target; use callback=")
                if key not in losses and len({criteria[i].outputs for i in losses.values()}) > 1:
                    raise ValueError(f"give metrics as a dictionary by output: {listed(losses)}")
                own = getattr(
                    measure, "__name__", measure if isinstance(measure, str) else "metric"
                )
                name = f"val_{key}_{own}" if key in losses else f"val_{key or own.strip('<>')}"
                if name in self._chosen or name == "val_loss":
                    raise ValueError(f"two measures are called {name!r}; pass {{name: metric}}")
                self._chosen[name] = _Metric(measure, losses.get(str(key), min(losses.values())))

    @property
    def names(self) -> list[str]:
        return list(self._chosen)

    def mode(self, name: str) -> str | None:
        """Whether a measure's `"min"` or `"max"` is best, or None for a user's function."""
        measure = self._chosen[name].measure if name in self._chosen else "loss"
        return None if callable(measure) else "min" if measure in ("loss", *_FALLING) else "max"

    def add(self, results: Results, batch: Batch) -> None:
        targets, labels = batch.targets(), batch.plan.objective.outline.labels
        for name, metric in self._chosen.items():
            criterion, given = self._criteria[metric.loss], targets[metric.loss]
            prefix, seen = f"prediction/{metric.loss}/", self._seen.setdefault(name, [])
            if criterion.kind == _RETRIEVAL:
                outputs = (results.get(prefix + part) for part in ("0", "1", "items"))
                seen.append(_retrieved(str(metric.measure), criterion, *outputs))
                continue
            assert given is not None
            pair: Any = results[prefix + "0"], np.array(on_host(given))
            if criterion.kind == "next_token":
                real = on_host(batch.feeds[criterion.reads[1]])[:, -given.shape[1] :] != 0
                counted = real[:, 1:] & real[:, :-1] & (pair[1][:, 1:] != IGNORE_INDEX)
                pair = pair[0][:, :-1][counted], pair[1][:, 1:][counted]
            if isinstance(metric.measure, str):
                logits = criterion.kind in _ON_LOGITS and not labels[metric.loss].probability
                pair = _scores(metric.measure, criterion, logits, *pair)
            seen.append(pair)

    def take(self) -> dict[str, float]:
        seen, self._seen = self._seen, {}
        values = {}
        for name, metric in self._chosen.items():
            measure, parts = metric.measure, seen[name]
            if len(parts[0]) == 3:
                parts = [(ranking.of_retrieval(str(measure), *_candidates(parts)),)]
            if len(parts[0]) == 1:  # Each sample has its value already.
                each = np.concatenate([own for (own,) in parts], axis=None)
                if not each.size:
                    raise ValueError(f"{name} needs a positive target in the validation data")
                values[name] = float(each.mean())
            else:
                function = _BUILT_IN[measure] if isinstance(measure, str) else measure
                values[name] = float(function(*_joined(name, parts)))
        return values


class PooledLosses:
    """Adds up batches' losses to those of one batch with all their samples."""

    def __init__(self) -> None:
        self._totals, self._counts = defaultdict[str, float](float), defaultdict[str, float](float)

    def add(self, results: Results) -> None:
        """`results` have the terms of each loss, as a `Program` gives them."""
        for key in (key for key in results if key.startswith("terms/") and key.endswith("/value")):
            count = results.get(f"{(term := key.removesuffix('/value'))}/count")
            self._totals[term] += float(results[key]) * (1 if count is None else float(count))
            if count is not None:
                self._counts[term] += float(count)

    def terms(self) -> Results:
        """What one such batch gives."""
        counts = {f"{term}/count": count for term, count in self._counts.items()}
        return counts | {
            f"{term}/value": total / (self._counts.get(term) or 1)
            for term, total in self._totals.items()
        }

    def each(self, criteria: Sequence[Criterion]) -> list[float]:
        losses = [0.0] * len(criteria)
        for term, total in self._totals.items():
            losses[int(term.split("/")[1])] += total / (self._counts.get(term) or 1)
        return losses

    def total(self, criteria: Sequence[Criterion]) -> float:
        return sum(c.options.weight * x for c, x in zip(criteria, self.each(criteria), strict=True))


def _joined(name: str, pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> list[np.ndarray]:
    """Where the batches' sequences differ in length, each position becomes a sample."""
    for axes in range(1, 1 + min(max(array.ndim, 1) for array in pairs[0])):
        sides = [
            [a.reshape(-1, *a.shape[axes:]) for a in side] for side in zip(*pairs, strict=True)
        ]
        if all(len({array.shape[1:] for array in side}) == 1 for side in sides):
            return [np.concatenate(side) for side in sides]
    raise ValueError(f"{name} cannot join the validation batches, whose shapes differ; pad them")


def _scores(
    metric: str, criterion: Criterion, logits: bool, prediction: np.ndarray, target: np.ndarray
) -> tuple[np.ndarray, ...]:
    """What a built-in metric compares: two arrays of one shape. Or else each sample's value."""
    if criterion.kind == "ctc":
        raise ValueError(f"{metric} is not defined for ctc; pass a function that decodes")
    if criterion.kind != "cross_entropy" and prediction.size == target.size:
        prediction = prediction.reshape(target.shape)
        if ranking.is_ranking(metric):
            return (_ranked(metric, prediction, target),)
        if metric == "log_loss":
            x = prediction.astype(float)
            p = np.exp(-np.logaddexp(0, -x)) if logits else x
            return (-(target * _log(p) + (1 - target) * _log(1 - p)),)
        if metric == "accuracy" and criterion.kind == "bce_with_logits":
            return prediction > (0 if logits else 0.5), target > 0.5
        if metric == "rmse" and logits:
            return np.exp(-np.logaddexp(0, -prediction)), target
        return prediction.round() if metric == "accuracy" else prediction, target
    scores = np.moveaxis(prediction, criterion.axis, -1)
    if target.ndim == scores.ndim and ranking.is_ranking(metric):
        return (_ranked(metric, scores, np.moveaxis(target, criterion.axis, -1)),)
    if metric == "log_loss":
        log_p = scores - np.logaddexp.reduce(scores, -1, keepdims=True) if logits else _log(scores)
        if target.ndim == scores.ndim:
            return (-(np.moveaxis(target, criterion.axis, -1) * log_p).sum(-1, float),)
        scores = log_p
    classes = target.argmax(criterion.axis) if target.ndim == scores.ndim else target
    scores, classes = scores[classes != IGNORE_INDEX], classes[classes != IGNORE_INDEX]
    if metric == "accuracy":
        return scores.argmax(-1), classes
    if metric == "log_loss":
        return (-scores[np.arange(len(classes)), classes].astype(float),)
    if ranking.is_ranking(metric):
        return (ranking.of_classes(metric, scores, classes),)
    if metric == "rmse" or scores.shape[-1] != 2:
        raise ValueError(f"{metric} is not defined for {scores.shape[-1]} classes; pass a function")
    return scores[:, 1] - scores[:, 0], classes


def _log(probabilities: np.ndarray) -> np.ndarray:
    return np.log(probabilities.clip(_SMALLEST, 1))


def _ranked(metric: str, scores: np.ndarray, relevance: np.ndarray) -> np.ndarray:
    """The last axis has the candidates. A row without a relevant one is left out."""
    if scores.ndim < 2 or scores.shape[-1] < 2:
        raise ValueError(f"{metric} needs scores for several candidates in each sample")
    scores, relevance = (x.reshape(-1, x.shape[-1]) for x in (scores, relevance))
    rows, columns = np.nonzero(relevance > 0)
    return ranking.of_each_query(metric, scores, rows, columns, relevance[rows, columns])


def _retrieved(metric: str, criterion: Criterion, first: Any, items: Any, ids: Any) -> tuple:
    """A batch's queries, items and ids. Scores can only be ranked within their own batch."""
    if criterion.options.pairs:
        (first, items), ids = np.split(first, 2), ids if ids is None else np.split(ids, 2)[1]
    if items is not None:
        return first, items, ids
    own = np.arange(len(first))
    if ids is not None:
        _, columns, own = np.unique(ids, return_index=True, return_inverse=True)
        first, own = first[:, columns], own[: len(first)]
    return (ranking.of_classes(metric, first, own),)


def _candidates(parts: Sequence[tuple[Any, ...]]) -> tuple[np.ndarray, np.ndarray, Any]:
    """The queries of all batches. Their own items come first, and then any further ones."""

    def gathered(side: int) -> np.ndarray:
        own, further = zip(*(np.split(part[side], [len(part[0])]) for part in parts), strict=True)
        return np.concatenate([*own, *further])

    return gathered(0), gathered(1), None if parts[0][2] is None else gathered(2)


def _auc(scores: np.ndarray, target: np.ndarray) -> float:
    """How often a positive outscores a negative, a tie counting half; a mean over columns."""
    if scores.ndim == 2 and scores.shape[1] > 1 and len(scores) > 1:
        return float(np.mean(list(map(_auc, scores.T, target.T))))
    positive = target.ravel() > 0.5
    if positive.all() or not positive.any():
        raise ValueError("auc needs both positive and negative targets in the validation data")
    negatives, chosen = np.sort(scores.ravel()[~positive]), scores.ravel()[positive]
    below = sum(np.searchsorted(negatives, chosen, side).mean() for side in ("left", "right"))
    return float(below / 2 / len(negatives)) if not np.isnan(scores).any() else np.nan


_BUILT_IN: dict[str, Callable[[np.ndarray, np.ndarray], Any]] = {
    "accuracy": lambda prediction, target: np.mean(prediction == target),
    "auc": _auc,
    "rmse": lambda prediction, target: np.sqrt(np.square(prediction - target, dtype=float).mean()),
}
