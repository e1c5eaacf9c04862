"""The gradient of a table of which a batch reads only some rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ort_optim.graph.coalesce import filled
from ort_optim.recorder import Tensor


@dataclass(frozen=True, eq=False)
class Pooled:
    """A table's gradient with a row of `values` a bag, which each index gets times its weight."""

    offsets: Tensor
    values: Tensor
    weights: Tensor | None


@dataclass(frozen=True, eq=False)
class Rows:
    """A sparse gradient: `values[i]` is added to row `indices[i]`, and rows may repeat.

    The values for the row `padding_idx` are zeros, and an optimizer should leave it untouched.
    If that is -1, it is no row, and its values may be anything.
    """

    indices: Tensor  # int64 [n], from 0
    values: Tensor  # float32 [n, *row_shape]
    padding_idx: int | None = None
    pooled: Pooled | None = None
    # A wider matrix that holds the values, or the pooled ones, and their first column there.
    within: tuple[Tensor, int] | None = None


def joined(parts: Sequence[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    paddings = {part.padding_idx for part in parts}
    bags = [part.pooled for part in parts if part.pooled]
    pooled = None
    if len(bags) == len(parts):
        offsets = bags[0].offsets
        for bag in bags[1:]:
            end = offsets.op("Slice", [-1], [2**62])
            offsets = _concat([offsets, bag.offsets.op("Slice", [1], [2**62]) + end])
        weights = [
            filled(part.indices.op("Shape"), 1.0) if bag.weights is None else bag.weights
            for part, bag in zip(parts, bags, strict=True)
        ]
        weighted = any(bag.weights is not None for bag in bags)
        values = _concat([bag.values for bag in bags])
        pooled = Pooled(offsets, values, _concat(weights) if weighted else None)
    return Rows(
        _concat([part.indices for part in parts]),
        _concat([part.values for part in parts]),
        paddings.pop() if len(paddings) == 1 else None,
        pooled,
    )


def _concat(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0].op("Concat", *tensors[1:], axis=0)
