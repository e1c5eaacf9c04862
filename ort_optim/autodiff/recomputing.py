"""Keep few of the forward pass's values, and compute the others again (Chen et al., 2016).

The forward pass is cut into segments where few values cross, as between a transformer's blocks.
The backward pass of each segment then reads copies of its nodes, which run just before it.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import TypeAlias

import numpy as np
import onnx

from ort_optim.autodiff.rows import Rows
from ort_optim.autodiff.sweep import Sweep
from ort_optim.autodiff.tape import Tape
from ort_optim.ir import edges, loops, nodes
from ort_optim.model.shapes import Size
from ort_optim.recorder import Tensor

Kept: TypeAlias = tuple[int | tuple[tuple[str, int], ...], ...]

_FREE = ("Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Flatten")  # They take no memory.


class Segments:
    """The forward nodes `body`, in segments. `data` are their inputs, and `key` seeds dropout."""

    def __init__(
        self, tape: Tape, body: Sequence[onnx.NodeProto], data: Collection[str], key: str
    ) -> None:
        self._tape, self._key = tape, key
        learned = edges.computed_from(body, data) & edges.computed_from(body, tape.trained)
        self._activations = {name for name in learned if tape.shapes.dtype(name) == np.float32}
        ends = _cuts(body, self._activations)
        self._segments = [body[start:end] for start, end in zip([0, *ends], [*ends, None])]  # noqa: B905
        self._of = {n: i for i, own in enumerate(self._segments) for x in own for n in x.output}
        self._kept = {
            name
            for number, segment in enumerate(self._segments)
            for node in segment
            for name in _contents(node)
            if self._of.get(name, number) < number
        }

    def sweep(self, sweep: Sweep, seeds: Sequence[tuple[str, Tensor]]) -> dict[str, Tensor | Rows]:
        """`sweep.run`. The last segment's values are kept, since they are needed at once."""
        recorded, seen = self._tape.recorder.nodes, set[str]()
        starts = [(len(self._segments) - 1, len(recorded), list[Tensor]())]

        def before(node: onnx.NodeProto) -> None:
            if (number := self._of[node.output[0]]) < starts[-1][0]:
                # All that is known by now, so that no weight's gradient is put off until the end.
                waiting = (own for n, own in sweep.parts.items() if self._of.get(n, 0) <= number)
                known = {g.name: g for own in waiting for g in own if isinstance(g, Tensor)}
                new = [g for name, g in known.items() if name not in seen] or [*known.values()]
                starts.append((number, len(recorded), new))
                seen.update(known)

        gradients = sweep.run(seeds, before)
        end = len(recorded)
        for number, start, earlier in reversed(starts[1:]):
            recorded[start:end] = self._recomputed(number, recorded[start:end], earlier)
            end = start
        return gradients

    def _recomputed(
        self, number: int, backward: list[onnx.NodeProto], earlier: Sequence[Tensor]
    ) -> list[onnx.NodeProto]:
        tape, recorder, segment = self._tape, self._tape.recorder, self._segments[number]
        read = {name for node in segment for name in _contents(node)}
        given = sorted(read & (self._kept & self._activations | {self._key}))
        gates, names = recorder.aside(
            lambda: {name: loops.after(tape.tensor(name), *earlier).name for name in given}
        )
        again, stale = [], set(given)
        for node in segment:
            if not stale.isdisjoint(_contents(node)) and not self._kept.issuperset(node.output):
                again.append(node)
                stale.update(node.output)
        copies = []
        for node in again:
            own = {name: names[name] for name in edges.reads(node) if name in names}
            copies += nodes.renamed([node], recorder, own, "again/")
            names |= {name: own[name] for name in node.output if name}
            tape.like |= {own[name]: tape.like.get(name, name) for name in node.output if name}
        # The backward nodes keep their own names.
        same = {name: name for node in backward for name in node.output}
        copied = {name: new for name, new in names.items() if name not in given}
        return [*gates, *copies, *nodes.renamed(backward, recorder, copied | same)]


def _contents(node: onnx.NodeProto) -> list[str]:
    return [] if node.op_type in ("Shape", "Size") else edges.reads(node)


def _cuts(body: Sequence[onnx.NodeProto], activations: Collection[str]) -> list[int]:
    """Where each segment but the last ends. Of n values, each has about the root of n."""
    made = {n: at for at, node in enumerate(body) for n in node.output if n in activations}
    last = {n: at for at, node in enumerate(body) for n in _contents(node) if n in made}
    changes = [0] * len(body)
    for name, at in last.items():
        changes[made[name]] += 1
        changes[at] -= 1
    crossing = list(accumulate(changes))
    places = [at for at in dict.fromkeys(made.values()) if body[at].op_type not in _FREE]
    reach, start, cuts = max(round(math.sqrt(len(places))), 2), 0, []
    while start + 2 * reach < len(places):
        choices = range(start + reach // 2 + 1, start + 2 * reach)
        start = min(choices, key=lambda i: (crossing[places[i]], -i))
        cuts.append(places[start] + 1)
    return cuts


def kept_for_backward(
    tape: Tape, body: Sequence[onnx.NodeProto], data: Collection[str]
) -> list[Kept]:
    """The shapes of the floats that the forward nodes of `body` leave for the others to read."""
    forward, shapes = {name for node in tape.forward for name in node.output}, tape.shapes
    from_batch, kept = edges.computed_from(tape.forward, data), dict[str, Kept]()

    def measured(size: Size) -> int | tuple[tuple[str, int], ...]:
        if isinstance(size, int):
            return size
        origins = (shapes.origins.get(part, ("", 0)) for part in size.split("|"))
        return tuple(origin for origin in origins if origin[0] in data)

    for node in (node for node in body if forward.isdisjoint(node.output)):
        for name in from_batch.intersection(_contents(node)):
            while (writer := tape.writers.get(name)) is not None and writer.op_type in _FREE:
                name = writer.input[0]
            if name in forward and shapes.dtype(name) == np.float32:
                kept[name] = tuple(map(measured, shapes.dims(name) or ()))
    return list(kept.values())
