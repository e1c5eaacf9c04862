"""Read a mask of attention as a range of keys for each query, which takes no square of memory."""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

import numpy as np

from ort_optim.model.recognition.algebra import Formula, bounds
from ort_optim.recorder import Tensor

# For `key OP query`: whether the query's number is the last to be seen, and how far that is off.
_COMPARISONS = {"LessOrEqual": (1, 0), "Less": (1, 1), "GreaterOrEqual": (0, 0), "Greater": (0, 1)}


class Ranges(NamedTuple):
    """The inputs and the attribute of these names that an `Attention` layer has."""

    mask: Tensor | None
    places: Tensor
    first: Tensor | None
    last: Tensor | None
    hidden: float


def as_ranges(formula: Formula, name: str) -> Ranges | None:
    """If the mask is 0 where some conditions all hold, and one number elsewhere.

    Each must compare an integer for each key with one for each query, or be alike for all queries.
    """
    reader = _Reader(formula)
    where = formula.made_by(reader.behind(name), "Where")
    if where is None or formula.number(where.proto.input[1]) != 0:
        return None
    hidden = formula.number(where.proto.input[2])
    if hidden is None or not reader.read(where.proto.input[0]) or not reader.places:
        return None
    matrix, terms = np.zeros((1, 1), np.float32), [*map(reader.cut, reader.terms), *reader.batches]
    mask = reduce(Tensor.__and__, terms).where(matrix, np.float32(hidden)) if terms else None
    places = reader.cut(formula.body.tensor(reader.places)).cast(np.float32) + matrix
    return Ranges(mask, places, reader.limits[0], reader.limits[1], hidden)


class _Reader:
    def __init__(self, formula: Formula) -> None:
        self._formula, self._body = formula, formula.body
        self._ends: list[Tensor] = []  # At which the keys have been cut off.
        self.batches: list[Tensor] = []  # True, in the leading axes of each shape expanded to.
        self.terms: list[Tensor] = []
        self.places = ""
        self.limits: list[Tensor | None] = [None, None]

    def cut(self, x: Tensor) -> Tensor:
        for end in self._ends if self._body.shapes.rank(x.name) else ():
            x = x.op("Slice", [0], end.cast(np.int64), [-1])
        return x

    def behind(self, name: str) -> str:
        """The value that has only been expanded, or cut off at its last key, to make `name`."""
        while node := self._formula.made_by(name, "Expand", "Slice", "Cast"):
            op_type, last = node.proto.op_type, len(node.known_dims() or ()) - 1
            start, end, axis = bounds(node) or (None, None, None)
            if op_type == "Expand":
                leading = node.input(1).op("Slice", [0], [-2]).op("Concat", [1, 1], axis=0)
                self.batches.append(node.op("Expand", np.True_, leading))
            elif start == 0 and axis in (-1, last):
                self._ends.append(node.input(2))
            elif (start, end) != (0, 2**63 - 1) and (op_type, node.x.dtype) != (
                "Cast",
                node.y.dtype,
            ):
                break
            name = node.x.name
        return name

    def read(self, name: str) -> bool:
        """Take in one condition, if it is of a kind that will do."""
        if self._has_no_rows(name):
            self.terms.append(self._body.tensor(name))
            return True
        node = self._formula.made_by(self.behind(name), "And", *_COMPARISONS)
        if node is None:
            return False
        if node.proto.op_type == "And":
            return all(map(self.read, node.proto.input))
        (is_last, off), (keys, queries) = _COMPARISONS[node.proto.op_type], node.proto.input
        if not self._has_no_rows(keys):
            is_last, keys, queries = 1 - is_last, queries, keys
        keys, dims = self._formula.origin(keys), self._body.shapes.dims(queries) or ()
        fits = self._has_no_rows(keys) and len(dims) > 1 and dims[-1] == 1
        if not fits or node.x.dtype.kind != "i" or self.places not in ("", keys):
            return False
        limit = self._body.tensor(queries).cast(np.float32) + (-off if is_last else off)
        if (other := self.limits[is_last]) is not None:
            limit = limit.op("Min" if is_last else "Max", other)
        self.places, self.limits[is_last] = keys, limit
        return True

    def _has_no_rows(self, name: str) -> bool:
        dims = self._body.shapes.dims(name)
        return dims is not None and dims[-2:-1] in ((), (1,))
