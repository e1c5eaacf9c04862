"""A list of raw ids in which any is found in constant time. Ids are int64, or Python strings."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from ort_optim.devices.columns import is_column, without_nulls
from ort_optim.kernels import rows as row_kernels
from ort_optim.kernels.rows import Texts
from ort_optim.runtime.journal import Journal

INTEGERS, STRINGS = np.dtype(np.int64), np.dtype(object)
MOST = 2**30  # So that the index has fewer than 2**32 slots.

# The index takes 4 bytes a slot, and is built again, with this share in use, when it has that.
_EMPTIEST, _FULLEST = 0.36, 0.66
_PIECE = 1 << 18
_ARROW_STRINGS = ("string", "large_string", "string_view", "String", "str")


def kind_of(dtype: np.dtype) -> str:
    return "string" if dtype == STRINGS else "int64"


class Column:
    """A vector with room to grow. What has not been written is zero."""

    def __init__(self, values: np.ndarray) -> None:
        self.room = values

    def reserve(self, size: int) -> None:
        if size > len(self.room):
            larger = np.zeros(max(size, len(self.room) * 5 // 4), self.room.dtype)
            larger[: len(self.room)] = self.room
            self.room = larger

    def write(self, places: np.ndarray, values: np.ndarray | int, journal: Journal) -> None:
        """Within the room."""
        old = self.room.take(places)
        journal.do(lambda: self.room.put(places, values), lambda: self.room.put(places, old))


class IdList:
    """The raw id of each row of a table. It takes over `ids`."""

    def __init__(self, ids: np.ndarray) -> None:
        self._column, self.count = Column(ids), len(ids)
        self._build_index()

    @property
    def ids(self) -> np.ndarray:
        return self._column.room[: self.count]

    @property
    def dtype(self) -> np.dtype:
        return self._column.room.dtype

    @property
    def nbytes(self) -> int:
        return self._column.room.nbytes + self._slots.nbytes

    def find(self, ids: np.ndarray) -> np.ndarray:
        """The place of each, or -1."""
        return row_kernels.find(self._slots, self.ids, ids)

    def repeated(self) -> np.ndarray:
        """Some ids that are in it twice, if any are."""
        for start in range(0, self.count, _PIECE):
            piece = self.ids[start : start + _PIECE]
            if len(twice := piece[self.find(piece) != np.arange(start, start + len(piece))]):
                return twice
        return self.ids[:0]

    def assign(self, places: np.ndarray, ids: np.ndarray, journal: Journal) -> None:
        """Replace some ids, or add those that follow the last. The places are distinct."""
        before, after = self.count, max(self.count, int(places.max(initial=-1)) + 1)
        replaced = places[places < before]
        old = self.ids[replaced]
        journal.do(lambda: self._put(places, ids, after), lambda: self._put(replaced, old, before))

    def _put(self, places: np.ndarray, ids: np.ndarray, count: int) -> None:
        self._column.reserve(count)
        self._column.room[places] = ids
        self.count = count
        self._entries += len(places)  # Those that are out of date take up slots too.
        if self._entries > _FULLEST * len(self._slots):
            self._build_index()
        else:
            row_kernels.insert(self._slots, ids, places)

    def _build_index(self) -> None:
        slots = np.zeros(int(self.count / _EMPTIEST) + 64, np.uint32)
        for start in range(0, self.count, _PIECE):
            piece = self.ids[start : start + _PIECE]
            row_kernels.insert(slots, piece, np.arange(start, start + len(piece)))
        self._slots, self._entries = slots, self.count


def encoded(field: str, ids: np.ndarray) -> dict[str, np.ndarray]:
    """As tensors: strings are their UTF-8 bytes, joined, and where each ends."""
    if ids.dtype != STRINGS:
        return {field: ids}
    texts = [text.encode(errors="surrogatepass") for text in ids]
    ends = np.cumsum(np.fromiter(map(len, texts), np.int64, len(texts)))
    return {field: np.frombuffer(b"".join(texts), np.uint8), f"{field}.ends": ends}


def decoded(field: str, arrays: Mapping[str, np.ndarray], kind: str) -> np.ndarray:
    if kind == "int64":
        return vector(field, arrays)
    text, ends = vector(field, arrays, np.uint8).tobytes(), vector(f"{field}.ends", arrays)
    if kind != "string" or (np.diff(ends, prepend=0) < 0).any() or ends.max(initial=0) != len(text):
        raise ValueError(f"its {field} are neither int64 nor strings")
    pieces = (text[a:b].decode(errors="surrogatepass") for a, b in pairwise([0, *ends.tolist()]))
    return np.fromiter(pieces, STRINGS, len(ends))


def vector(field: str, arrays: Mapping[str, np.ndarray], dtype: type = np.int64) -> np.ndarray:
    """A file leaves out one that is empty."""
    array = arrays.get(field, np.empty(0, dtype))
    if array.ndim != 1 or array.dtype != dtype:
        raise ValueError(f"its {field} are {array.dtype} {array.shape}")
    return array


class ArrowIds(Texts):
    """Strings that stay in Arrow's buffers when they are `picked`, told apart or sent."""

    def __init__(self, column: Any) -> None:
        super().__init__(column)
        self.column = column

    def __reduce__(self) -> tuple[Any, ...]:
        # A slice would take all of its buffers with it.
        return ArrowIds, (sys.modules["pyarrow"].concat_arrays([self.column]),)


def picked(values: Any, index: slice | np.ndarray) -> Any:
    """`values[index]`, without making Python's strings of Arrow's."""
    if not isinstance(values, ArrowIds):
        return values[index]
    own = values.column[index] if isinstance(index, slice) else values.column.take(index)
    return ArrowIds(own) if len(own) else np.empty(0, STRINGS)


def concatenated(pieces: Sequence[Any]) -> Any:
    if not all(isinstance(own, ArrowIds) for own in pieces):
        return np.concatenate(pieces)
    columns = [own.column.cast("large_string") for own in pieces]
    return ArrowIds(sys.modules["pyarrow"].concat_arrays(columns))


def distinct(ids: Any) -> tuple[Any, np.ndarray]:
    """As `kernels.rows.distinct`, and Arrow's strings stay so."""
    if not isinstance(ids, ArrowIds):
        return row_kernels.distinct(ids)
    coded = ids.column.dictionary_encode()
    return ArrowIds(coded.dictionary), coded.indices.to_numpy().astype(np.int64)


def hashes(ids: Any) -> np.ndarray:
    """A uint64 for each, which is the same in every process."""
    if ids.dtype != STRINGS:
        return _mixed(ids.astype(np.uint64))
    if isinstance(ids, ArrowIds):
        text, bounds = np.frombuffer(ids.column.buffers()[2] or b"", np.uint8), ids.buffers[1]
    else:
        text, ends = encoded("", ids).values()
        bounds = np.r_[0, ends]
    # A string is the sum of its words of 8 bytes, each mixed with its place.
    text, bounds = np.r_[text[bounds[0] : bounds[-1]], np.zeros(8, np.uint8)], bounds - bounds[0]
    lengths = np.diff(bounds)
    counts = lengths // 8 + 1
    lasts = np.cumsum(counts) - 1
    places = np.arange(counts.sum()) - np.repeat(lasts + 1 - counts, counts)
    words = np.ndarray(len(text) - 7, "<u8", text, 0, (1,))
    words = words[np.repeat(bounds[:-1], counts) + 8 * places]
    words[lasts] &= ((1 << 8 * (lengths & 7)) - 1).astype(np.uint64)
    return np.add.reduceat(_mixed(_mixed(words) + places.astype(np.uint64)), lasts + 1 - counts)


def is_padding(ids: Any, padding: int | str) -> np.ndarray:
    """Among strings, the empty one stands for a padding that is a number."""
    if ids.dtype == STRINGS:
        return np.asarray(ids) == (padding if isinstance(padding, str) else "")
    return np.zeros(ids.shape, bool) if isinstance(padding, str) else ids == padding


def signed(ids: np.ndarray) -> np.ndarray:
    """A uint64 hash is the int64 id that has its bits."""
    return ids.view(INTEGERS) if ids.dtype == np.uint64 else ids


def _mixed(x: np.ndarray) -> np.ndarray:
    return (x ^ x >> np.uint64(31)) * np.uint64(0xD6E8FEB86659FD93)


def from_arrow(data: Any) -> ArrowIds | None:
    """A column of strings of Arrow, Polars or pandas, unless it has nulls or pyarrow is unused."""
    if isinstance(data, np.ndarray) or (arrow := sys.modules.get("pyarrow")) is None:
        return None
    if str(getattr(data, "dtype", None) or getattr(data, "type", None)) not in _ARROW_STRINGS:
        return None
    if hasattr(data, "__arrow_c_stream__"):
        data = (data if hasattr(data, "chunks") else arrow.chunked_array(data)).combine_chunks()
    if not isinstance(data, arrow.Array) or data.null_count or not len(data):
        return None
    return ArrowIds(data.cast("large_string") if str(data.type) == "string_view" else data)


def strings(what: str, data: object) -> np.ndarray | None:
    """`data` as an array of Python strings, or None if it does not start with one."""
    first = data = without_nulls(what, data) if is_column(data) else data
    while not isinstance(first, str):
        if isinstance(first, np.ndarray):
            if first.dtype.kind not in "OUT" or not first.size:
                return np.empty(first.shape, STRINGS) if first.dtype.kind in "UT" else None
            first = first.flat[0]
        elif isinstance(first, list | tuple) and first:
            first = first[0]
        else:
            return None
    is_packed = isinstance(data, np.ndarray) and not (
        data.dtype == STRINGS and data.flat[0] is first
    )
    array = np.array(data.tolist() if is_packed else data, STRINGS)  # type: ignore[attr-defined]
    if set(map(type, array.flat)) - {str, np.str_}:
        place, item = next((i, x) for i, x in np.ndenumerate(array) if not isinstance(x, str))
        if isinstance(item, list | tuple | np.ndarray):
            raise ValueError(f"{what} is not a rectangular array; pad its rows to one length")
        if item is None:
            raise ValueError(f"{what} has a null in row {place[0]}")
        raise TypeError(f"{what} holds strings, and also {item!r} in row {place[0]}")
    return array
