"""The one gate for a batch, as people hold it: a dictionary, a table, or a tokenizer's output.

Each input, target and sample weight is read and checked here once, and leaves as a graph takes it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from ort_optim.devices import foreign
from ort_optim.devices.base import Device
from ort_optim.devices.columns import is_column, is_null, refuse_rows, without_nulls
from ort_optim.devices.conversion import is_sparse
from ort_optim.runtime.gradients import Array
from ort_optim.tables.ids import signed, strings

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


class Values:
    """One array of a batch, without nulls. `what` is its name in a message.

    Where it comes from a table or from Python objects, a NaN is a null, and floats may be integers.
    If they are `raw` ids, `is_text` says whether they are strings.
    """

    def __init__(self, what: str, data: Any, in_table: bool, raw: bool = False) -> None:
        self.what, self._is_loose, self.is_text = what, in_table, False
        if type(data) is not np.ndarray and is_column(data):
            data, self._is_loose = without_nulls(what, data), True
        if raw and (texts := strings(what, data)) is not None:
            data, self.is_text = texts, True
        elif not foreign.is_on_gpu(data) and not is_sparse(data):
            data = signed(self._on_host(data)) if raw else self._on_host(data)
        self.array, self.shape = data, tuple(data.shape)

    def _on_host(self, data: Any) -> np.ndarray:
        if (array := foreign.host_view(self.what, data)) is None:
            try:
                array = np.asarray(data)
            except ValueError:
                array = np.fromiter(data, object)
        if array.dtype == object:
            array, self._is_loose = _unboxed(self.what, array), True
        if self._is_loose and array.dtype.kind == "f":
            refuse_rows(self.what, np.isnan(array), "a null")
        return array

    def require_probabilities(self) -> None:
        """On a GPU, the graph sees to that."""
        if isinstance(array := self.array, np.ndarray) and array.dtype.kind in "iuf":
            refuse_rows(self.what, (array < 0) | (array > 1), "a label outside [0, 1]")

    def to(self, dtype: np.dtype, device: Device) -> Array:
        """As that type, unless a value would be lost."""
        what, array = self.what, self.array
        if self.is_text or (type(array) is np.ndarray and array.dtype == dtype):
            return array
        kind = array.dtype.kind if isinstance(array, np.ndarray) else ""
        if kind == "b":
            return array.astype(dtype)
        if dtype.kind == "b" and kind in ("i", "u", "f"):
            refuse_rows(what, (array != 0) & (array != 1), "a value other than 0 and 1")
            return array.astype(dtype)
        if dtype.kind in "iu" and kind == "f" and self._is_loose:
            exact = 2.0 ** (np.finfo(array.dtype).nmant + 1)
            refuse_rows(
                what, (array != np.floor(array)) | (abs(array) >= exact), "no exact integer"
            )
            array = array.astype(np.int64)
        result: Any = device.borrow(what, array, dtype)
        if kind and dtype.kind == "f" and dtype.itemsize < array.itemsize:
            refuse_rows(what, np.isinf(result) & ~np.isinf(array), f"a value too large for {dtype}")
        return result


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
            if is_null(item):
                raise ValueError(f"{what} has a null in row {number}")
            if not isinstance(item, Real | np.bool_) and type(item).__name__ != "Decimal":
                raise TypeError(f"{what} must be numbers, but has {item!r} in row {number}")
        if items.shape != np.shape(rows[0]):
            raise ValueError(
                f"{what} is not a rectangular array: row {number} has shape {list(items.shape)}, "
                f"and row 0 has {list(np.shape(rows[0]))}; pad them to one length, "
                "or give their table a padding_idx"
            )
    # Integers past 64 bits are for the caller to refuse.
    return array if all(isinstance(item, int) for item in array.flat) else array.astype(np.float64)
