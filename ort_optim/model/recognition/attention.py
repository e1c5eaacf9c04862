"""Find attention, with its masks, its dropout and its grouped heads; and rotary embeddings."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import permutations, product
from typing import Any

import numpy as np

from ort_optim.model import layers
from ort_optim.model.body import View
from ort_optim.model.recognition.algebra import Formula, bounds
from ort_optim.model.recognition.ranges import Ranges, as_ranges
from ort_optim.model.shapes import Size
from ort_optim.recorder import Tensor

_RESHAPES = ("Reshape", "Squeeze", "Unsqueeze")


@dataclass
class _Scores:
    """product * scale * keep + mask."""

    product: View
    scale: float = 1.0
    keep: Tensor | None = None
    mask: Tensor | None = None
    ranges: Ranges | None = None  # The same mask, if it can be said so.

    def times(self, factor: Tensor | float) -> _Scores:
        if isinstance(factor, Tensor):
            self.keep = factor if self.keep is None else self.keep * factor
        else:
            self.scale *= factor
        self.mask, self.ranges = None if self.mask is None else self.mask * factor, None
        return self

    def plus(self, mask: Tensor, ranges: Ranges | None = None) -> _Scores:
        self.ranges = ranges if self.mask is None else None
        self.mask = mask if self.mask is None else self.mask + mask
        return self


def attention(node: View) -> Tensor | None:
    """The product of a softmax of scores with values."""
    formula, body = Formula(node), node.body
    weights, dropout, masked = _unwrapped(formula, _unshaped(formula, node.x.name))
    softmax = formula.made_by(weights, "Softmax")
    dims = softmax and softmax.known_dims()
    if not softmax or not dims or softmax.attributes.get("axis", -1) not in (-1, len(dims) - 1):
        return None
    start, masked = body.masked.get(softmax.y.name, (softmax.x.name, masked))
    if (scores := _scores(formula, start)) is None:
        return None
    (queries, first), (keys, second) = (_unscaled(formula, n) for n in scores.product.proto.input)
    values, scale = formula.origin(node.proto.input[1]), scores.scale * first * second
    ranks = {body.shapes.rank(name) for name in (queries, keys, values, node.x.name)}
    if len(ranks) > 1 or (rank := ranks.pop() or 0) < 2:
        return None
    options, operands = dict[str, Any](), [body.tensor(name) for name in (queries, keys, values)]
    operands[1] = operands[1].op("Transpose", perm=_swapping(rank))
    if rank != len(dims):
        # A converter has joined the batch's axes for the products alone.
        if rank != 3 or any(x[0] == 1 for own in operands if (x := body.shapes.dims(own.name))):
            return None
        batch = body.tensor(start).op("Shape", end=-2)
        operands = [
            x.op("Reshape", batch.op("Concat", x.op("Shape", start=1), axis=0)) for x in operands
        ]
    elif plain := _untransposed(formula, keys):
        own_keys, own_values = (_unrepeated(formula, name) for name in (plain, values))
        if own_keys and own_values and own_keys[1] == own_values[1]:
            (plain, options), operands[2] = own_keys, body.tensor(own_values[0])
        operands[1] = body.tensor(plain)
    mask, limits = scores.mask, list[Tensor | None]()
    if scores.ranges:
        mask, *limits, options["hidden"] = scores.ranges
    extras = [None if x is None else _as_matrices(node, x) for x in (mask, scores.keep, dropout)]
    options |= {"scale": scale, "rank": len(dims), "masked": masked}
    y = layers.record("Attention", *operands, *extras, *limits, **options)[0]
    if rank == len(dims):
        return y
    return y.op("Reshape", node.op("Concat", [-1], y.op("Shape", start=-2), axis=0))


def _as_matrices(node: View, x: Tensor) -> Tensor:
    """With at least two axes."""
    is_known = (node.body.shapes.rank(x.name) or 0) >= 2
    return x if is_known else x * np.ones((1, 1), np.float32)


def _unwrapped(formula: Formula, name: str) -> tuple[str, Tensor | None, float | None]:
    """The softmax behind it, any dropout's factor, and the mask's value that hides a whole row."""
    body, dropout, masked = formula.body, None, None
    while (writer := body.writers.get(name)) is not None:
        if name in body.dropouts and dropout is None:
            name, dropout = body.dropouts[name][0], body.tensor(body.dropouts[name][1])
        elif name in body.guarded:
            name = body.guarded[name]
        elif writer.op_type == "Dropout" or (
            writer.op_type in ("Identity", "Cast") and formula.origin(name) != name
        ):
            name = writer.input[0]  # A dropout that is on has been rewritten.
        elif writer.op_type == "Where" and _clears_hidden_rows(formula, *writer.input):
            name, masked = writer.input[2], -np.inf
        else:
            break
    return name, dropout, masked


def _clears_hidden_rows(formula: Formula, condition: str, value: str, weights: str) -> bool:
    """Whether a `Where` gives 0 for the rows in which all is masked, as PyTorch and ONNX say it."""
    body, test = formula.body, formula.made_by(condition, "IsNaN", "Equal")
    if test is None or formula.number(value) != 0:
        return False
    if test.proto.op_type == "IsNaN":
        return test.x.name == weights
    largest = formula.made_by(test.x.name, "ReduceMax")
    if not largest or formula.number(test.proto.input[1]) != -np.inf or not largest.has(1):
        return False
    while weights not in body.guarded and weights != formula.origin(weights):
        weights = body.writers[weights].input[0]
    softmax = formula.made_by(body.guarded.get(weights, weights), "Softmax")
    start = body.masked.get(softmax.y.name, [softmax.x.name])[0] if softmax else ""
    axes = largest.constant(1) if largest.attributes.get("keepdims", 1) else None
    is_by_row = axes is not None and axes.tolist() == [-1]
    return is_by_row and formula.origin(largest.x.name) in dict(formula.terms(start))


def _unshaped(formula: Formula, name: str) -> str:
    """The value behind reshapes that leave its matrices as they are, and change the other axes."""
    dims, inner = formula.body.shapes.dims, name
    while node := formula.made_by(inner, *_RESHAPES):
        inner = node.x.name
    before, after = dims(inner) or (), dims(name) or ()
    return (
        inner
        if len(before) != len(after) and len(after) > 2 and before[-2:] == after[-2:]
        else name
    )


def _scores(formula: Formula, name: str, depth: int = 6) -> _Scores | None:
    body = formula.body
    node = formula.made_by(_unshaped(formula, name), "MatMul", "Add", "Mul", "Div", "Where")
    if node is None or not depth or any(body.shapes.dims(own) is None for own in node.proto.input):
        return None
    op_type, inputs = node.proto.op_type, node.proto.input
    if op_type == "MatMul":
        return _Scores(node)
    for side in {"Div": (0,), "Where": (1, 2)}.get(op_type, (0, 1)):
        other = inputs[3 - side if op_type == "Where" else 1 - side]
        number, cast = formula.number(other), formula.made_by(other, "Cast")
        is_flags = cast is not None and cast.x.dtype == np.bool_
        fits = op_type == "Add" or number or (op_type == "Mul" and is_flags)
        if not fits or (scores := _scores(formula, inputs[side], depth - 1)) is None:
            continue
        if op_type == "Add" or not number:
            tensor = body.tensor(other).cast(np.float32)
            if op_type == "Add":
                return scores.plus(tensor, as_ranges(formula, other))
            return scores.times(tensor)
        if op_type != "Where":
            return scores.times(number if op_type == "Mul" else 1 / number)
        kept = node.x if side == 1 else ~node.x
        if number != -np.inf:  # Else it hides the score whatever that is.
            if scores.mask is not None:
                scores.mask = kept.where(scores.mask, 0.0)
            scores.times(kept.cast(np.float32))
        return scores.plus(kept.where(np.float32(0), np.float32(number)))
    return None


def _unscaled(formula: Formula, name: str) -> tuple[str, float]:
    for own in formula.products(name, depth=1):
        if list(own.powers.values()) == [1] and own.at(1) != [formula.origin(name)]:
            return own.at(1)[0], own.coefficient
    return formula.origin(name), 1.0


def _swapping(rank: int) -> list[int]:
    return [*range(rank - 2), rank - 1, rank - 2]


def _untransposed(formula: Formula, name: str) -> str | None:
    """What it is with its last two axes swapped. The newer exporter joins the others for that."""
    outer = formula.made_by(name, "Reshape")
    node = formula.made_by(outer.x.name if outer else name, "Transpose")
    dims = (node and node.known_dims()) or ()
    if not node or node.attributes.get("perm") != _swapping(len(dims)):
        return None
    if outer is None:
        return node.x.name
    inner = formula.made_by(node.x.name, "Reshape")
    before, after = (inner and inner.known_dims()) or (), formula.body.shapes.dims(name) or ()
    is_same = before[-2:] == dims[-2:] and after == (*before[:-2], *before[:-3:-1])
    return inner.x.name if inner and is_same else None


def _unrepeated(formula: Formula, name: str) -> tuple[str, dict[str, int]] | None:
    """The heads that it has each several times in a row, and the attributes that say so."""
    dims, joined = formula.body.shapes.dims(name) or (), formula.made_by(name, "Reshape")
    repeated = joined and formula.made_by(joined.x.name, "Expand")
    added = repeated and formula.made_by(_unsliced(formula, repeated.x.name), "Unsqueeze")
    axes = added.constant(1) if added else None
    if not (joined and added) or axes is None or axes.tolist() != [2]:
        return None
    match joined.known_dims():
        case batch, int(shared), int(groups), length, width if len(dims) == 4:
            if all(map(_may_be_one, dims, (batch, shared * groups, length, width))):
                return _unsliced(formula, added.x.name), {"shared": shared, "groups": groups}
    return None


def _may_be_one(first: Size, second: Size) -> bool:
    """Whether two sizes are equal, unless one of them is a broadcast of 1."""
    return not set(str(first).split("|")).isdisjoint(str(second).split("|"))


def _unsliced(formula: Formula, name: str) -> str:
    """Behind the slices of everything, as `x[:, :, None, :]` is exported."""
    while (node := formula.made_by(name, "Slice")) and bounds(node)[:2] == [0, 2**63 - 1]:
        name = node.x.name
    return name


def rotary_embedding(node: View) -> Tensor | None:
    """x * cos + concat(-second half, first half) * sin."""
    formula, tensor = Formula(node), node.body.tensor
    for first, second in formula.terms(node.y.name):
        straight, across = formula.made_by(first, "Mul"), formula.made_by(second, "Mul")
        if not straight or not across:
            continue
        for (x, cos), (turned, sin) in product(
            *(permutations(n.proto.input) for n in (straight, across))
        ):
            widths = {(node.body.shapes.dims(name) or ())[-1:] for name in (x, cos, sin)}
            if len(widths) == 1 and _is_turned(formula, turned, formula.origin(x)):
                return layers.record("RotaryEmbedding", tensor(x), tensor(cos), tensor(sin))[0]
    return None


def _is_turned(formula: Formula, name: str, x: str) -> bool:
    joined, dims = formula.made_by(name, "Concat"), formula.body.shapes.dims(x) or ("",)
    width, last = dims[-1], (-1, len(dims) - 1)
    if not joined or len(joined.proto.input) != 2 or joined.attributes["axis"] not in last:
        return False
    negated = formula.made_by(joined.x.name, "Neg")
    if not negated or not isinstance(width, int) or width % 2:
        return False
    for half, wanted in ((joined.proto.input[1], 0), (negated.x.name, 1)):
        node = formula.made_by(half, "Slice", "Split")
        if node is None or formula.origin(node.x.name) != x:
            return False
        if node.proto.op_type == "Split":
            is_last = node.attributes.get("axis", 0) in last and len(node.proto.output) == 2
            fits = is_last and node.proto.output[wanted] == formula.origin(half)
        else:
            start, end, axis = bounds(node) or (0, 0, None)
            fits = (
                axis in last
                and None not in (start, end)
                and slice(start, end).indices(width)[0] == wanted * width // 2
            )
        if not fits or (formula.body.shapes.dims(half) or ())[-1:] != (width // 2,):
            return False
    return True
