"""How high the relevant candidates rank. Those that tie share their places evenly."""

from __future__ import annotations

import re

import numpy as np

_COMPARED_AT_ONCE = 1 << 24


def is_ranking(metric: object) -> bool:
    return isinstance(metric, str) and bool(re.fullmatch(r"(recall|ndcg)@[1-9]\d*|mrr", metric))


def of_each_query(
    metric: str, scores: np.ndarray, rows: np.ndarray, columns: np.ndarray, gains: np.ndarray
) -> np.ndarray:
    """The metric of each row of `scores` that has a relevant candidate.

    Those are at `rows`, which ascend, and `columns`. `gains` says how relevant each is.
    """
    above, tied = np.empty((2, len(rows)), np.int64)
    for part in _parts(len(rows), scores.shape[1]):
        own, rivals = scores[rows[part], columns[part], None], scores[rows[part]]
        above[part], tied[part] = (rivals > own).sum(1), np.maximum((rivals == own).sum(1), 1)
    kind, _, k = metric.partition("@")
    ranks = np.arange(1, scores.shape[1] + 1)
    worth = {"recall": ranks**0.0, "ndcg": 1 / np.log2(ranks + 1), "mrr": 1 / ranks}[kind]
    worth[int(k or len(ranks)) :] = 0
    totals = np.r_[0, np.cumsum(worth)]
    values = (totals[above + tied] - totals[above]) / tied
    values[np.isnan(scores).any(1)[rows]] = np.nan

    first = np.flatnonzero(np.diff(rows, prepend=-1))
    counts = np.diff(first, append=len(rows))
    if kind == "mrr":
        return np.maximum.reduceat(values, first)
    if kind == "recall":
        return np.add.reduceat(values, first) / counts
    best = gains[np.lexsort((-gains, rows))] * worth[np.arange(len(rows)) - first.repeat(counts)]
    return np.add.reduceat(gains * values, first) / np.add.reduceat(best, first)


def of_classes(metric: str, scores: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Where each row has one relevant candidate."""
    return of_each_query(metric, scores, np.arange(len(classes)), classes, np.ones(len(classes)))


def of_retrieval(
    metric: str, queries: np.ndarray, items: np.ndarray, ids: np.ndarray | None
) -> np.ndarray:
    """Query `i` should find item `i` among all of them. Those with one id are one candidate."""
    own = np.arange(len(queries))
    if ids is not None:
        _, first, own = np.unique(ids, return_index=True, return_inverse=True)
        items = items[first]
    parts = _parts(len(queries), len(items))
    return np.concatenate([of_classes(metric, queries[p] @ items.T, own[p]) for p in parts])


def _parts(count: int, width: int) -> list[slice]:
    length = max(_COMPARED_AT_ONCE // max(width, 1), 1)
    return [slice(start, min(start + length, count)) for start in range(0, count, length)]
