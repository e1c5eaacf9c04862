"""Turn columns of lists into a model's bags or padded sequences, and null ids into its padding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ort_optim.devices.columns import as_lists, nulls_apart, refuse_rows
from ort_optim.model.lists import BagInputs, bag_inputs, reads_the_last
from ort_optim.model.recovery import Forward
from ort_optim.model.sites import Sites
from ort_optim.model.storage import declaration
from ort_optim.names import listed
from ort_optim.tables.ids import STRINGS
from ort_optim.trainer.batches import Columns, Values
from ort_optim.trainer.data import Feeding


@dataclass(frozen=True)
class _Layout:
    """What a model wants. `ids` are the inputs that it looks up, and some have a `padding`."""

    bags: Mapping[str, BagInputs]
    ids: frozenset[str]
    padding: Mapping[str, int | str]
    pads_first: bool


class Lists:
    """Arranges the lists and the nulls of a batch. It studies the model at the first."""

    def __init__(self, forward: Forward, feeding: Feeding) -> None:
        self._model = forward, feeding
        self._sizes = {value.name: declaration(value)[1] for value in forward.inputs}
        self._raw = frozenset(feeding.placement.raw if feeding.placement else ())

    def __getstate__(self) -> dict[str, Any]:
        """Without the model."""
        return {"_sizes": self._sizes, "_raw": self._raw, "_layout": self._layout}

    @cached_property
    def _layout(self) -> _Layout:
        forward, feeding = self._model
        placement, side = feeding.placement, feeding.pad_side
        sites = placement.sites if placement else Sites(forward)
        ids = frozenset(n for own in sites.tables.values() for site in own for n in site.inputs)
        padding = sites.paddings | (placement.padding_ids if placement else {})
        first = side == "left" if side else reads_the_last(sites)
        return _Layout(bag_inputs(forward), ids, padding, first)

    def arranged(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs that change, and the offsets that follow from them."""
        changed: dict[str, Any] = {}
        lists: dict[str, tuple[np.ndarray, Any]] = {}
        for name, sizes in self._sizes.items():
            if name not in batch:
                continue
            if _is_plain(data := batch[name]):
                continue
            if (found := as_lists(data)) is not None:
                if _is_irregular(*found, sizes):
                    lists[name] = found
            elif name in self._raw and name not in self._layout.padding:
                continue  # Strings are slow to search.
            elif (apart := nulls_apart(data)) and name in self._layout.padding:
                changed[name] = self._filled(_called(name, batch), name, *apart)
        return changed | (self._from_lists(batch, lists) if lists else {})

    def _from_lists(
        self, batch: Mapping[str, Any], lists: dict[str, tuple[np.ndarray, Any]]
    ) -> dict[str, Any]:
        layout, arrays = self._layout, {}
        for offsets, (entries, form) in layout.bags.items():
            names = [name for name in lists if name in entries and len(self._sizes[name] or ()) < 2]
            if not names or offsets in batch:
                continue
            lengths = lists[names[0]][0]
            if not all(np.array_equal(lists[name][0], lengths) for name in names):
                raise ValueError(
                    f"the lists of {listed(names)} share the offsets {offsets!r}, so in each row "
                    "they must have one length"
                )
            bounds = np.r_[0, np.cumsum(lengths)]
            arrays[offsets] = {"starts": bounds[:-1], "bounds": bounds, "lengths": lengths}[form]
            arrays |= {name: self._items(batch, name, *lists[name]) for name in names}

        padded = [lengths for name, (lengths, _) in lists.items() if name in layout.padding]
        for name, (lengths, items) in lists.items():
            # Values that go with a sequence of ids, such as its ratings, get zeros.
            follows = name not in layout.ids and any(np.array_equal(lengths, x) for x in padded)
            sizes = self._sizes[name] or [None, None]
            if name not in arrays and len(sizes) > 1 and (follows or name in layout.padding):
                values, what = self._items(batch, name, lengths, items), _called(name, batch)
                fill = _like(values, layout.padding.get(name, 0))
                arrays[name] = _padded(what, lengths, values, fill, sizes[1], layout.pads_first)
        return arrays

    def labels(self, what: str, data: Any, fill: int, width: int | None, is_aligned: bool) -> Any:
        """Lists of classes as a matrix. If they go with the inputs' positions, they pad alike."""
        found = None if _is_plain(data) else as_lists(data)
        if found is None or not _is_irregular(*found, [None, width]) or nulls_apart(found[1]):
            return data
        values = Values(what, found[1], True).array
        return _padded(what, found[0], values, fill, width, is_aligned and self._layout.pads_first)

    def _items(self, batch: Mapping[str, Any], name: str, lengths: np.ndarray, items: Any) -> Any:
        what = _called(name, batch)
        if (apart := nulls_apart(items)) is None:
            array = Values(what, items, True, name in self._raw).array
            return array if array.size or array.dtype == STRINGS else array.astype(np.int64)
        if name not in self._layout.padding:
            rows = np.repeat(np.arange(len(lengths)), lengths)[apart[0]]
            refuse_rows(what, np.bincount(rows), "a null")
        return self._filled(what, name, *apart)

    def _filled(self, what: str, name: str, nulls: np.ndarray, rest: Any) -> np.ndarray:
        values = Values(what, rest, True, name in self._raw).array
        fill = _like(values, self._layout.padding[name])
        array = np.full(len(nulls), fill, _type_for(values, fill))
        array[~nulls] = values
        return array


def _is_plain(data: Any) -> bool:
    """Whether its type alone rules out lists and null ids."""
    if type(data) is np.ndarray:
        return data.dtype != STRINGS
    dtype = getattr(data, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind in "iub" and not np.ma.isMaskedArray(data)


def _called(name: str, batch: Mapping[str, Any]) -> str:
    return f"{'column' if isinstance(batch, Columns) else 'input'} {name!r}"


def _is_irregular(lengths: np.ndarray, items: Any, sizes: Sequence[int | None] | None) -> bool:
    """Whether the lists make no matrix that an input of those `sizes` takes as it is."""
    if sizes is not None and len(sizes) < 2:
        return True
    width = max(lengths.max(initial=0), (sizes and sizes[1]) or 1)
    return bool((lengths < width).any()) or nulls_apart(items) is not None


def _like(values: np.ndarray, padding: int | str) -> int | str:
    return "" if values.dtype == STRINGS and not isinstance(padding, str) else padding


def _type_for(values: np.ndarray, fill: int | str) -> np.dtype:
    if isinstance(fill, str):
        return STRINGS
    is_exact = len(values) and (values.dtype.kind not in "iub" or values.dtype == np.uint64)
    return values.dtype if is_exact else np.dtype(np.int64)


def _padded(
    what: str,
    lengths: np.ndarray,
    values: np.ndarray,
    fill: int | str,
    width: int | None,
    first: bool,
) -> np.ndarray:
    """With the padding `first` or last, to that `width` or else to the longest."""
    width = width or max(int(lengths.max(initial=0)), 1)
    refuse_rows(what, lengths > width, f"more than the {width} items that the model takes")
    real = np.arange(width)[:: -1 if first else 1] < lengths[:, None]
    array = np.full((*real.shape, *values.shape[1:]), fill, _type_for(values, fill))
    array[real] = values
    return array
