"""Bring a column of any library to NumPy, after asking that library whether it has nulls.

NumPy has no null, and each library's conversion puts something else in its place.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from functools import partial
from itertools import chain, compress, filterfalse
from typing import Any

import numpy as np


def is_column(data: Any) -> bool:
    """Whether it is pandas', Polars' or Arrow's, a table of theirs, or a masked array."""
    signs = ("isna", "is_null", "null_count", "column_names")
    return isinstance(data, np.ma.MaskedArray) or any(hasattr(data, name) for name in signs)


def without_nulls(what: str, column: Any) -> np.ndarray:
    """A NaN counts as a null too, which is how pandas holds one, and how one in a list arrives."""
    names = getattr(column, "column_names", None) or getattr(column, "columns", ())
    if isinstance(column, np.ma.MaskedArray):
        refuse_rows(what, np.ma.getmaskarray(column), "a null")
        return np.asarray(column)
    if hasattr(column, "isna"):
        nulls = np.asarray(column.isna())
        for name, own in zip(names, nulls.T, strict=False) if nulls.any() else ():
            refuse_rows(f"{what}, column {name!r},", own, "a null")
        refuse_rows(what, nulls, "a null")
    elif len(names):
        for name in names:
            without_nulls(f"{what}, column {name!r},", column[name])
    else:
        refuse_rows(what, np.asarray(column.is_null()), "a null")
    if (array := np.asarray(column)).dtype.kind == "f":
        refuse_rows(what, np.isnan(array), "a null")
    return array


def refuse_rows(
    what: str, faults: np.ndarray, fault: str, kind: type[Exception] = ValueError
) -> None:
    if faults.any():
        raise kind(f"{what} has {fault} in row {np.argwhere(np.atleast_1d(faults))[0, 0]}")


def is_null(item: Any) -> bool:
    """Whether a Python object is None, a NaN, or one of pandas' marks."""
    is_nan = isinstance(item, float | np.floating) and item != item
    return item is None or is_nan or type(item).__name__ in ("NAType", "NaTType")


def nulls_apart(column: Any) -> tuple[np.ndarray, Any] | None:
    """Where a vector has nulls, and a vector of the rest. None if it has none."""
    if len(getattr(column, "shape", [0])) != 1:
        return None
    rest: Callable[[], Any]
    if isinstance(column, np.ma.MaskedArray):
        nulls, rest = np.ma.getmaskarray(column), column.compressed
    elif hasattr(column, "isna"):
        nulls, rest = np.asarray(column.isna()), column.dropna
    elif hasattr(column, "drop_null") or hasattr(column, "drop_nulls"):  # Arrow's; Polars'.
        count = column.null_count
        if not (count() if callable(count) else count):
            return None
        if str(getattr(column, "type", "")) == "string_view":  # Arrow cannot filter those.
            column = column.cast("large_string")
        nulls = np.asarray(column.is_null())
        rest = getattr(column, "drop_null", None) or column.drop_nulls
    elif isinstance(column, list | tuple) or getattr(column, "dtype", None) == np.dtype(object):
        if set(map(type, column)) <= {str, int}:
            return None
        nulls = np.fromiter(map(is_null, column), bool, len(column))
        rest = partial(list, compress(column, ~nulls))
    else:
        return None
    return (nulls, rest()) if nulls.any() else None


def as_lists(column: Any) -> tuple[np.ndarray, Any] | None:
    """For a column of lists, their lengths, and a vector of all their items. A null has none."""
    kind = getattr(column, "type", None) or getattr(column, "dtype", object)
    if not re.match(r"(large_|fixed_size_)?list", str(kind), re.I):
        is_boxed = isinstance(column, list | tuple) or str(kind) == "object"
        if not is_boxed or len(getattr(column, "shape", [0])) != 1:
            return None
    elif (arrow := sys.modules.get("pyarrow")) is not None:
        if not isinstance(column, arrow.Array):
            column = arrow.chunked_array(column).combine_chunks()
        return column.value_lengths().fill_null(0).to_numpy().astype(np.int64), column.flatten()
    rows = column.to_list() if hasattr(column, "to_list") else column
    if not _is_list(next(filterfalse(is_null, rows), None)):
        return None
    if not set(map(type, rows)) <= {list, tuple}:
        rows = [
            own.tolist() if hasattr(own, "ndim") else () if is_null(own) else own for own in rows
        ]
        if not all(map(_is_list, rows)):
            return None
    return np.fromiter(map(len, rows), np.int64, len(rows)), list(chain.from_iterable(rows))


def _is_list(item: Any) -> bool:
    return isinstance(item, list | tuple) or getattr(item, "ndim", 0) > 0
