"""Work through a long axis a block at a time, so that only one block's values are in memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper

from ort_optim.ir import edges
from ort_optim.recorder import Tensor, value_info


@dataclass(frozen=True)
class Block:
    """Some positions of an axis: all of them, if there is no `start`."""

    start: Tensor | None = None
    size: int = 0

    def of(self, x: Tensor, axis: int) -> Tensor:
        """That part of `x`. If it has one position, which is broadcast, every block gets that."""
        if self.start is None:
            return x
        length = x.op("Shape", start=axis, end=axis + 1 or None)
        first = (self.start < length).where(self.start, 0)
        return x.op("Slice", first, first + self.size, [axis])


def in_blocks(
    length: Tensor,
    size: int | None,
    axis: int,
    work: Callable[[Block], tuple[Sequence[Tensor], Sequence[Tensor]]],
    known: Callable[[Tensor], object] = lambda _: None,
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """Record `work` once, for blocks of `size` of `length` positions, or without a size for all.

    It gives float32 values to join along `axis`, and others to add up. `known` is told of the
    loop's counter before the work reads it.
    """
    if size is None:
        return work(Block())
    recorder = length.recorder
    turn, going = recorder.fresh("turn", np.int64), recorder.fresh("going", np.bool_)

    def record() -> tuple[list[Tensor], list[Tensor], int]:
        known(turn)
        parts, terms = work(Block(turn.op("Reshape", [1]) * size, size))
        carried = [recorder.fresh("so_far", np.float32) for _ in (*parts, *terms)]
        results = [own.op("SequenceInsert", x) for own, x in zip(carried, parts, strict=False)]
        results += [own + x for own, x in zip(carried[len(parts) :], terms, strict=True)]
        return carried, [going.op("Identity"), *results], len(parts)

    body, (carried, results, count) = recorder.aside(record)
    given, made = (
        [
            helper.make_tensor_sequence_value_info(x.name, TensorProto.FLOAT, None)
            if place < count
            else value_info(x, None)
            for place, x in enumerate(side)
        ]
        for side in (carried, results[1:])
    )
    graph = helper.make_graph(
        edges.prune(body, [x.name for x in results]),
        recorder.claim("block"),
        [value_info(turn, []), value_info(going, []), *given],
        [value_info(results[0], []), *made],
    )
    turns = ((length + (size - 1)) // size).op("Max", 1).op("Reshape", [])
    firsts = [recorder.op("SequenceEmpty") for _ in range(count)]
    zeros = [np.float32(0)] * (len(carried) - count)
    totals = [recorder.fresh("blocks", np.float32) for _ in carried]
    recorder.node("Loop", [turns, np.True_, *firsts, *zeros], totals, body=graph)
    return [x.op("ConcatFromSequence", axis=axis) for x in totals[:count]], totals[count:]


def after(x: Tensor, *earlier: Tensor) -> Tensor:
    """`x`, as a value that a runtime can neither compute before `earlier` nor take for `x` itself.

    That is the only way to say when a node runs, and to keep a copy of a node from being merged.
    """
    return x + _never(*earlier).cast(x.dtype)


def _never(*earlier: Tensor) -> Tensor:
    firsts = [own.op("Reshape", [-1]).op("Slice", [0], [1]) for own in earlier]
    total = firsts[0].op("Concat", *firsts[1:], axis=0).op("ReduceSum", keepdims=0)
    return total < total  # Not for a NaN either.


def viewed_after(x: Tensor, earlier: Tensor) -> Tensor:
    """The same for a weight of any type, which is not copied. A GPU would have to wait for it."""
    return x.op("Reshape", after(x.op("Shape"), earlier))


def copied_after(x: Tensor, earlier: Tensor) -> Tensor:
    """The same without a wait."""
    first = _never(earlier).cast(np.int32)
    return x.op("Reshape", [1, -1]).op("Gather", first).op("Reshape", x.op("Shape"))
