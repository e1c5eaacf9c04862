"""From what the parts of a batch give, to what the whole batch would have given."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ort_optim.graph.contract import Cause
from ort_optim.kernels.rows import add_rows, distinct
from ort_optim.runtime.gradients import SparseGrad
from ort_optim.trainer.passes import Outcome, Part

Gradient: TypeAlias = np.ndarray | SparseGrad
Pieces: TypeAlias = Mapping[str, Part]  # By term, with the gradients of one shard's rows.


class Size(NamedTuple):
    """Of a gradient: the sum of its squares, and what a checked step would refuse it for."""

    squares: float
    cause: Cause | None


def size_of(values: np.ndarray) -> Size:
    flat = values.reshape(-1)
    with np.errstate(all="ignore"):
        squares = float(np.einsum("i,i", flat, flat) if flat.size < 1 << 12 else _in_blocks(flat))
        if math.isfinite(squares) or np.isfinite(flat * flat).all():
            return Size(squares, None)
    return Size(squares, Cause.OVERFLOW if np.isfinite(flat).all() else Cause.NONFINITE)


def _in_blocks(flat: np.ndarray) -> np.floating:
    """One long sum in float32 would lose digits, and BLAS would start threads."""
    blocks, rest = flat[: flat.size & -1024].reshape(-1, 1024), flat[flat.size & -1024 :]
    return np.einsum("ij,ij->i", blocks, blocks).sum(dtype=np.float64) + np.einsum(
        "i,i", rest, rest
    )


def scaled(gradient: Any, factor: float) -> Any:
    if factor == 1:
        return gradient
    if isinstance(gradient, SparseGrad):
        return SparseGrad(gradient.indices, gradient.values * np.float32(factor))
    return np.asarray(gradient * np.float32(factor))


def summed(gradients: Iterable[tuple[str, Gradient, float]]) -> dict[str, Gradient]:
    """For each name, the sum of its gradients times their factors. No row of one repeats."""
    by_name: dict[str, list[tuple[Any, float]]] = {}
    for name, gradient, factor in gradients:
        by_name.setdefault(name, []).append((gradient, factor))
    with np.errstate(all="ignore"):
        return {name: _sum(parts) for name, parts in by_name.items()}


def _sum(parts: Sequence[tuple[Any, float]]) -> Gradient:
    sparse = [(g, factor) for g, factor in parts if isinstance(g, SparseGrad)]
    if dense := [g * np.float32(factor) for g, factor in parts if isinstance(g, np.ndarray)]:
        total = np.asarray(sum(dense[1:], dense[0]))
        for g, factor in sparse:
            np.add.at(total, g.indices, g.values * np.float32(factor))
        return total
    rows, places = distinct(np.concatenate([g.indices for g, _ in sparse]))
    total, start = np.zeros((len(rows), *sparse[0][0].values.shape[1:]), np.float32), 0
    for g, factor in sparse:
        add_rows(total, places[start : (start := start + len(g.indices))], g.values, factor)
    return SparseGrad(rows, total)


def _shares(parts: Sequence[Part]) -> list[tuple[Part, float]]:
    """What each part of the batch counts for, in one term of the loss."""
    total = sum(part.count or 0 for part in parts)
    if parts[0].count is None:
        return [(part, 1.0) for part in parts]
    return [(part, (part.count or 0) / total if total else 1 / len(parts)) for part in parts]


def pooled_rows(pieces: Sequence[Pieces]) -> dict[str, Any]:
    return summed(
        (name, gradient, factor)
        for term in (pieces[0] if pieces else ())
        for part, factor in _shares([own[term] for own in pieces])
        for name, gradient in part.gradients.items()
    )


def _pooled_terms(parts: Sequence[Mapping[Any, Part]]) -> dict[Any, Part]:
    terms = {}
    for term, first in parts[0].items():
        shares = _shares([own[term] for own in parts])
        terms[term] = Part(
            sum(part.value * factor for part, factor in shares),
            None if first.count is None else sum(part.count or 0 for part, _ in shares),
            summed((n, g, factor) for part, factor in shares for n, g in part.gradients.items()),
        )
    return terms


def pooled(outcomes: Sequence[Outcome], samples: Sequence[int]) -> Outcome:
    """In memory of its own. Running statistics are the parts' mean."""
    terms = _pooled_terms([outcome.terms for outcome in outcomes])
    loss_terms = _pooled_terms([outcome.loss_terms for outcome in outcomes])
    losses = {
        name: sum(part.value for (own, _), part in loss_terms.items() if own == name)
        for name in outcomes[0].losses
    }
    statistics = {
        name: np.average([o.statistics[name].astype(float) for o in outcomes], 0, samples).astype(
            first.dtype
        )
        for name, first in outcomes[0].statistics.items()
    }
    predictions = [
        np.concatenate(parts) if parts[0].ndim else parts[0]
        for parts in zip(*(outcome.predictions for outcome in outcomes), strict=True)
    ]
    loss = sum(part.value for part in terms.values())
    return Outcome(loss, losses, terms, statistics, predictions, loss_terms)
