"""Attention, which keeps no matrix of scores for its gradient; and rotary embeddings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ort_optim.ir import loops
from ort_optim.ir.loops import Block
from ort_optim.model.layers.table import layer, record
from ort_optim.recorder import Tensor, split

_ROWS = 256  # Of queries, in a block.


@layer("RotaryEmbedding")
def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor, back: int = 0) -> Tensor:
    """Rotate pairs of elements: one from a row's first half, and one from its second.

    With `back`, `x` is the gradient of such a result, and this is that of its input.
    """
    return x * cos + (turned(x * sin, back=True) if back else turned(x) * sin)


def turned(x: Tensor, back: bool = False) -> Tensor:
    """Turn each pair of elements by a right angle."""
    first, second = split(x, 2)
    return second.op("Concat", -first, axis=-1) if back else (-second).op("Concat", first, axis=-1)


@dataclass(frozen=True)
class _Attention:
    """(softmax(scale * queries @ keys.T * keep + mask) * dropout) @ values.

    The three have `rank` axes, and all is broadcast. `groups` heads of queries share each of the
    `shared` heads of keys and values. After them, a node has any of these, with at least two axes:

        mask, keep, dropout: as above.
        places, first, last: a number for each key, and two for each query. Where a key's is not
            between those, the mask is `hidden`. So a causal mask needs no square of memory.

    A row whose mask is nowhere above `masked` attends to nothing.
    """

    operands: Sequence[Tensor]
    masks: Sequence[Tensor | None]
    scale: float
    rank: int
    shared: int = 1
    groups: int = 1
    hidden: float = -math.inf
    masked: float | None = None

    def fold(self, x: Tensor) -> Tensor:
        """A group's queries follow one another, so that nothing is repeated in memory."""
        return x if self.groups == 1 else x.op("Reshape", [0, self.shared, -1, 0])

    def unfold(self, x: Tensor) -> Tensor:
        return x if self.groups == 1 else x.op("Reshape", [0, self.shared * self.groups, -1, 0])

    def swapped(self, x: Tensor) -> Tensor:
        """The runtime folds this into the product that follows."""
        return x.op("Transpose", perm=[*range(self.rank - 2), self.rank - 1, self.rank - 2])

    def times(self, x: Tensor, keys_or_values: Tensor) -> Tensor:
        return self.unfold(self.fold(x).op("MatMul", keys_or_values))

    def weights(self, block: Block) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The softmax for a block of queries, with its `keep` and its `dropout`."""
        masks = [*self.masks, *[None] * 6][:6]
        mask, keep, dropout, places, first, last = (
            None if x is None else block.of(x, -2) for x in masks
        )
        queries, keys, _ = self.operands
        scores = self.times(block.of(queries, -2) * self.scale, self.swapped(keys))
        scores = scores if keep is None else scores * keep
        for bound, test in ((first, "Less"), (last, "Greater")):
            if places is not None and bound is not None:
                mask = places.op(test, bound).where(self.hidden, 0.0 if mask is None else mask)
        if mask is None or self.masked is None:
            return (scores if mask is None else scores + mask).op("Softmax"), keep, dropout
        # A NaN counts as seen, so as not to be hidden.
        seen = (~(mask <= self.masked)).cast(np.float32).op("ReduceMax", [-1])
        return (scores + (seen > 0).where(mask, 0.0)).op("Softmax") * seen, keep, dropout

    def in_blocks(self, wanted: bool, work: Any) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        rows = self.operands[0].op("Shape", start=-2, end=-1)
        return loops.in_blocks(rows, _ROWS if wanted else None, -2, work)


@layer("Attention", loops=True)
def _attention(*inputs: Tensor, in_blocks: bool, **options: Any) -> Sequence[Tensor]:
    own = _Attention(inputs[:3], inputs[3:], **options)

    def work(block: Block) -> tuple[list[Tensor], list[Tensor]]:
        weights, _, dropout = own.weights(block)
        return [own.times(weights if dropout is None else weights * dropout, inputs[2])], []

    return own.in_blocks(in_blocks, work)[0]


@layer("AttentionGradient", loops=True)
def _attention_gradient(
    g: Tensor, *inputs: Tensor, in_blocks: bool, biased: int = 0, **options: Any
) -> list[Tensor]:
    """Those of the queries, keys, values and, if `biased`, the mask, as they were broadcast."""
    queries, keys, values = inputs[:3]
    own = _Attention([loops.after(queries, g), keys, values], inputs[3:], **options)

    def work(block: Block) -> tuple[list[Tensor], list[Tensor]]:
        (weights, keep, dropout), dy = own.weights(block), block.of(g, -2)
        dropped, dw = weights, own.times(dy, own.swapped(values))
        if dropout is not None:
            dropped, dw = dropped * dropout, dw * dropout
        [dmask] = record("SoftmaxGradient", weights, dw)
        ds = dmask if keep is None else dmask * keep
        pairs = (ds, block.of(queries, -2) * own.scale), (dropped, dy)
        sums = [own.swapped(own.fold(x)).op("MatMul", own.fold(y)) for x, y in pairs]
        return [own.times(ds, keys) * own.scale, dmask][: 1 + biased], sums

    (dq, *dmask), sums = own.in_blocks(in_blocks, work)
    return [dq, *sums, *dmask]
