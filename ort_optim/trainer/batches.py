"""Batches as people hold them: dictionaries, data frames, Arrow tables and tokenizers' output."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from ort_optim.devices import foreign

# What `tokenizers.Encoding` calls the inputs of a transformer.
_ENCODED = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


class Columns(Mapping[str, Any]):
    """A table's columns, each read when it is asked for. Nobody need read them all."""

    def __init__(self, table: Any, names: Sequence[Any]) -> None:
        self._table, self._names = table, dict.fromkeys(names)

    def __getitem__(self, name: str) -> Any:
        return self._table[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def as_mapping(batch: Any) -> Mapping[str, Any] | None:
    """`batch` by name, or None if it is no batch."""
    if isinstance(batch, Mapping):
        return batch
    if isinstance(batch, list) and batch and all(hasattr(item, "type_ids") for item in batch):
        fields = {name: [getattr(item, own) for item in batch] for name, own in _ENCODED.items()}
        return Columns(fields, list(fields))
    names = batch.dtype.names if isinstance(batch, np.ndarray) else None
    for attribute in ("column_names", "columns"):  # Arrow's; pandas' and Polars'.
        names = getattr(batch, attribute, None) if names is None else names
    return None if names is None else Columns(batch, list(names))


def numbers(what: str, data: Any, dtype: np.dtype, in_table: bool = False) -> Any:
    """A column, or objects, or booleans, as an array that converts to `dtype`; else `data`.

    A NaN `in_table` is a null. Floats in a column become integers where that is exact.
    """
    is_column = any(hasattr(data, name) for name in ("isna", "is_null", "null_count"))
    if is_column:
        _refuse_nulls(what, data, in_table)
        data = np.asarray(data)
    elif foreign.is_on_gpu(data) or getattr(data, "is_sparse", False) or hasattr(data, "tocoo"):
        return data
    array = foreign.host_view(what, data)
    if array is None:
        try:
            array = np.asarray(data)
        except ValueError:
            array = np.fromiter(data, object)
    if boxed := array.dtype == object:
        array = _unboxed(what, array)
    if array.dtype.kind == "f" and (in_table or boxed or (is_column and dtype.kind != "f")):
        _refuse(what, np.isnan(array), "a null")
    if array.dtype.kind == "b" and dtype.kind != "b":
        return array.astype(dtype)
    if dtype.kind == "b" and array.dtype.kind in "iuf":
        _refuse(what, (array != 0) & (array != 1), "a value other than 0 and 1")
        return array.astype(dtype)
    if dtype.kind in "iu" and array.dtype.kind == "f" and (is_column or boxed or in_table):
        exact = 2.0 ** (np.finfo(array.dtype).nmant + 1)
        _refuse(what, (array != np.floor(array)) | (abs(array) >= exact), "no exact integer")
        return array.astype(np.int64)
    return array


def _refuse_nulls(what: str, column: Any, in_table: bool) -> None:
    if hasattr(column, "isna"):
        if in_table or not all(isinstance(t, np.dtype) for t in np.ravel([column.dtypes])):
            _refuse(what, np.asarray(column.isna()), "a null")
    elif hasattr(column, "is_null"):
        _refuse(what, np.asarray(column.is_null()), "a null")


def _refuse(what: str, faults: np.ndarray, fault: str) -> None:
    if faults.any():
        raise ValueError(f"{what} has {fault} in row {np.argwhere(np.atleast_1d(faults))[0, 0]}")


def _unboxed(what: str, objects: np.ndarray) -> np.ndarray:
    """Python numbers, or rows that are themselves lists or arrays, as one array."""
    rows = objects.tolist() if objects.ndim else [objects.item()]
    try:
        array = np.array(rows)
    except ValueError:
        array = objects
    if array.dtype.kind in "biuf":
        return array if objects.ndim else array[0]
    for number, row in enumerate(rows):
        items = np.array(row, object)
        for item in items.flat:
            if item is None or type(item).__name__ in ("NAType", "NaTType"):
                raise ValueError(f"{what} has a null in row {number}")
            if not isinstance(item, Real | np.bool_) and type(item).__name__ != "Decimal":
                raise TypeError(f"{what} must be numbers, but has {item!r} in row {number}")
        if items.shape != np.shape(rows[0]):
            raise ValueError(
                f"{what} is not a rectangular array: row {number} has shape {list(items.shape)}, "
                f"and row 0 has {list(np.shape(rows[0]))}; pad them to one length"
            )
    # Integers past 64 bits are for the caller to refuse.
    return array if all(isinstance(item, int) for item in array.flat) else array.astype(np.float64)
