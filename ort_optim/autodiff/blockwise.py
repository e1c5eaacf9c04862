"""A loss over many tokens and many classes, without all of their logits in memory at once.

A loop takes a block of tokens through the last product and the loss, and straight back again, as
Liger Kernel does. What lies between the two may be anything that treats each token by itself.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from ort_optim.autodiff.sweep import pull
from ort_optim.autodiff.tape import Tape
from ort_optim.ir import edges, loops, nodes
from ort_optim.model import layers
from ort_optim.recorder import Tensor, count_up_to

LOGITS = 3 << 21  # So many at a time, unless that is under `_FEWEST` tokens.
MANY_CLASSES = 4096
_FEWEST = 64
_PRODUCTS = ("MatMul", "NarrowProduct")
_ELEMENTWISE = ("Identity", "Cast", "Add", "Sub", "Mul", "Div", "Tanh")


@dataclass(frozen=True)
class Head:
    """The nodes from `features`, which are fewer than the classes, to `logits`."""

    features: str
    logits: str
    body: Sequence[onnx.NodeProto]
    classes: int


def head_of(tape: Tape, logits: str) -> Head | None:
    """None if blocks would gain nothing, or cannot be made."""
    dims, classes = tape.shapes.dims, (tape.shapes.dims(logits) or ("",))[-1]
    is_large = isinstance(classes, int) and classes >= MANY_CLASSES
    if not (tape.in_blocks and is_large and len(dims(logits) or ()) > 2):
        return None
    inputs = {name for node in tape.forward for name in edges.reads(node)} - tape.writers.keys()
    from_batch = edges.computed_from(tape.forward, (n for n in inputs if n not in tape.weights))
    waiting, body = {logits}, list[onnx.NodeProto]()
    for node in (node for node in reversed(tape.forward) if not waiting.isdisjoint(node.output)):
        own = [name for name in node.input if name in from_batch]
        others = [name for name in node.input if name and name not in own]
        if node.op_type in _PRODUCTS:
            fits = own == node.input[:1] and (node.domain or len(dims(others[0]) or ()) == 2)
        else:
            rows = [dims(name) for name in others]
            fits = node.op_type in _ELEMENTWISE and all(
                sizes is not None and set(sizes[:-1]) <= {1} for sizes in rows
            )
        if not fits or any(tape.shapes.rank(name) != tape.shapes.rank(logits) for name in own):
            return None
        # A matrix is transposed inside, where that becomes a part of the product.
        for name in others:
            while view := tape.writer(name, "Transpose", "Identity", past=()):
                body.append(view.proto)
                name = view.proto.input[0]
        body.append(node)
        waiting = waiting - set(node.output) | set(own)
        width = (dims(min(waiting)) or ("",))[-1]
        if len(waiting) == 1 and isinstance(width, int) and width < int(classes):
            chosen = {id(node) for node in body}
            ordered = [node for node in tape.forward if id(node) in chosen]
            return Head(min(waiting), logits, ordered, int(classes))
    return None


def summed(
    tape: Tape,
    head: Head,
    counted: Tensor,
    others: Sequence[Tensor],
    loss: Callable[..., Tensor],
) -> Tensor:
    """`loss(logits, counted, *others)`, which is a sum over the tokens that are `counted`.

    That and the `others` have a value for each token.
    """
    recorder, (*leading, width) = tape.recorder, tape.shapes.dims(head.features) or ()
    ones, flags = [1] * (len(leading) - 1), counted.op("Reshape", [-1])
    # The first token stays, so that there is one.
    chosen = flags | count_up_to(flags.op("Shape")).equals(0)
    chosen = chosen.op("NonZero", dtype=np.int64).op("Reshape", [-1])
    x = tape.tensor(head.features).op("Reshape", [*ones, -1, int(width)])
    x = x.op("Gather", chosen, axis=len(ones))
    each = [
        own.op("Reshape", [*ones, -1]).op("Gather", chosen, axis=-1) for own in (counted, *others)
    ]
    tape.follow()
    made = {name for node in head.body for name in node.output}
    learned = edges.computed_from(tape.forward, tape.trained)
    read = dict.fromkeys(name for node in head.body for name in node.input if name not in made)
    weights = [name for name in read if name in learned and name != head.features]
    sources = [x.name] * (head.features in learned) + weights

    def work(block: loops.Block) -> tuple[list[Tensor], list[Tensor]]:
        assert block.start is not None
        ends = block.start, block.start + block.size
        own = x.op("Slice", *ends, [-2])
        labels = [value.op("Slice", *ends, [-1]) for value in each]
        tape.adopt([value.name for value in (own, *labels)])
        tokens = tape.shapes.dims(own.name) or ()
        for value in labels:
            tape.assume(value, tokens[:-1])
        names = {head.features: own.name}
        recorder.nodes.extend(nodes.renamed(head.body, recorder, names, "block/"))
        total = loss(recorder.tensor(names[head.logits], np.float32), *labels)
        wanted = [own.name if name == x.name else name for name in sources]
        found = pull(tape, [total], [recorder.constant(1, np.float32)], wanted, kernels=True)
        return [found[n] for n in wanted if n == own.name], [total, *(found[n] for n in weights)]

    size = max(LOGITS // head.classes, _FEWEST)
    joined, (total, *sums) = loops.in_blocks(
        chosen.op("Shape"), size, -2, work, lambda turn: tape.assume(turn, ())
    )
    tape.follow()
    tape.assume(total, ())
    given = [recorder.tensor(name, np.float32) for name in sources]
    return layers.record("Differentiated", total, *given, *joined, *sums)[0]
