"""Tensors whose rows lie on the shards, as the driver's store sees them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ort_optim.checkpoint.saved import rows_in_a_shard
from ort_optim.devices.buffers import Buffer, read_by_rows
from ort_optim.devices.conversion import converted, fetched
from ort_optim.distributed.actors import Link, results
from ort_optim.runtime.journal import Work
from ort_optim.tables.compact import Place
from ort_optim.tables.table_optimizer import StepScalars


class Shards:
    """The `RowSource` of a cluster. Row `r` is row `r // len(links)` of shard `r % len(links)`.

    `access` is entered when the user indexes a table, with its name if that writes it.
    """

    def __init__(
        self,
        links: Sequence[Link],
        folder: Path | None,
        access: Callable[[str | None], AbstractContextManager[Any]],
    ) -> None:
        self.links, self._folder, self.access = links, folder, access

    def order(self, *order: Any) -> None:
        for link in self.links:
            link.order(*order)

    def ask(self, method: str, *arguments: Any) -> list[Any]:
        return results([link.call(method, *arguments) for link in self.links])

    def flush(self) -> None:
        for link in self.links:
            link.flush()

    def zeros(self, name: str, slot: str | None, shape: tuple[int, ...], dtype: np.dtype) -> Buffer:
        """With a name, a `Home`."""
        own = rows_in_a_shard(shape[0], len(self.links)), *shape[1:]
        self.order("create", (name, slot), own, dtype, self._folder)
        return ShardedBuffer(self, (name, slot), shape, dtype)

    def split(self, rows: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each shard, the places in `rows` of its own, and its numbers for them."""
        numbers = rows // len(self.links)  # Several times as fast as `divmod` or `%`.
        owners = rows - numbers * len(self.links)
        places = (np.flatnonzero(owners == shard) for shard in range(len(self.links)))
        return [(own, numbers[own]) for own in places]

    def take(self, wanted: Mapping[Place, np.ndarray]) -> dict[Place, np.ndarray]:
        routes = {place: self.split(rows) for place, rows in wanted.items()}
        requests = ({at: r[i][1] for at, r in routes.items()} for i in range(len(self.links)))
        blocks = results([k.call("gather", r) for k, r in zip(self.links, requests, strict=True)])
        taken = {}
        for at, route in routes.items():
            taken[at] = np.empty((len(wanted[at]), *blocks[0][at].shape[1:]), blocks[0][at].dtype)
            for (places, _), block in zip(route, blocks, strict=True):
                taken[at][places] = block[at]
        return taken

    def sweep(self, names: Sequence[str], scalars: StepScalars) -> Work:
        self.order("stage_sweep", names)
        return partial(self.order, "step", scalars, 1.0, 0)

    def stamped(self, name: str, time: int, part: str) -> np.ndarray:
        """As `Stamps.since`. The places of a part lie on one shard."""
        found = self.ask("stamped", name, time, part)
        return np.concatenate(found) if part else self.joined(found)

    def joined(self, numbers: Sequence[np.ndarray]) -> np.ndarray:
        """The rows that have these numbers on each shard."""
        return np.concatenate([own * len(self.links) + i for i, own in enumerate(numbers)])


class ShardedBuffer(Buffer):
    """No session can bind it. A write is an order, which comes before any later read."""

    pointer = 0

    def __init__(
        self, shards: Shards, place: Place, shape: tuple[int, ...], dtype: np.dtype
    ) -> None:
        self.shards, self.place, self.shape, self.dtype = shards, place, shape, dtype
        self.exposed = ShardedArray(shards, place, shape, dtype)

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        return read_by_rows(self, lambda at: self.take(np.arange(at.start, at.stop)), start, stop)

    def write(self, values: np.ndarray, start: int = 0) -> None:
        links, width, stop = self.shards.links, self.width, start + values.size
        first, values = start // width, values.reshape(-1)
        if start % width or stop % width:
            ends = self.take(np.array([first, (stop - 1) // width])).reshape(2, width)
            before, after = ends[0, : start % width], ends[1, (stop - 1) % width + 1 :]
            values = np.concatenate([before, values, after])
        rows = values.reshape(-1, width)
        for offset in range(min(len(links), len(rows))):
            number, shard = divmod(first + offset, len(links))
            own = rows[offset :: len(links)].copy()
            links[shard].order("edit", self.place, "write", own, number * width)

    def assign(self, source: np.ndarray | Buffer, wait: bool = True) -> None:
        if isinstance(source, Buffer):
            return self.convert_from(source)
        for start, stop in self.chunks():
            self.write(source.flat[start:stop], start)

    def view(self, offset: int, shape: tuple[int, ...], dtype: np.dtype) -> Buffer:
        raise TypeError(f"{self.place[0]!r} lies on its shards, and has no memory here")

    def enlarged(self, rows: int) -> Buffer:
        larger = self.resized(rows)
        added = np.arange(self.shape[0], rows)
        larger.put(added, np.zeros((len(added), *self.shape[1:]), self.dtype))
        return larger

    def resized(self, rows: int) -> Buffer:
        self.shards.order("resize", self.place, rows_in_a_shard(rows, len(self.shards.links)))
        return ShardedBuffer(self.shards, self.place, (rows, *self.shape[1:]), self.dtype)

    def take(self, rows: np.ndarray) -> np.ndarray:
        return self.shards.take({self.place: rows})[self.place]

    def put(self, rows: np.ndarray, values: np.ndarray) -> None:
        for link, (places, own) in zip(self.shards.links, self.shards.split(rows), strict=True):
            link.order("edit", self.place, "put", own, values[places])

    def fill(self, value: float) -> None:
        self.shards.order("edit", self.place, "fill", value)

    def start_as(self, source: Buffer) -> None:
        if not isinstance(source, ShardedBuffer):
            return super().start_as(source)
        self.shards.order("edit", self.place, "start_as", source.place)

    def convert_from(self, source: Buffer) -> None:
        if not isinstance(source, ShardedBuffer):
            return super().convert_from(source)
        self.shards.order("edit", self.place, "convert_from", source.place)


class ShardedArray(np.lib.mixins.NDArrayOperatorsMixin):
    """A table on its shards. An index fetches or writes some rows; `np.asarray` fetches all."""

    def __init__(
        self, shards: Shards, place: Place, shape: tuple[int, ...], dtype: np.dtype
    ) -> None:
        self._shards, self._place, self.shape, self.dtype = shards, place, shape, dtype
        self.ndim, self.size = len(shape), int(np.prod(shape))

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)} on {len(self._shards.links)} shards>"

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError(f"{self._place[0]!r} lies on its shards, so it must be copied")
        return fetched(self[:], dtype, copy)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(x, ShardedArray) for x in options.get("out", ())):
            raise TypeError("a sharded table cannot be written in place; assign to its rows")
        arrays = (np.asarray(x) if isinstance(x, ShardedArray) else x for x in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def __iter__(self) -> Any:
        return iter(self[:])

    def copy(self) -> np.ndarray:
        return self[:]

    def __getitem__(self, index: Any) -> Any:
        rows, within = self._parsed(index)
        with self._shards.access(None):
            return self._shards.take({self._place: rows})[self._place][within]

    def __setitem__(self, index: Any, values: Any) -> None:
        (rows, within), name = self._parsed(index), self._place[0]
        buffer = ShardedBuffer(self._shards, self._place, self.shape, self.dtype)
        with self._shards.access(name):
            block = buffer.take(rows)
            block[within] = converted(f"the rows of {name!r}", values, self.dtype)
            buffer.put(rows, block)

    def _parsed(self, index: Any) -> tuple[np.ndarray, tuple[Any, ...]]:
        """The rows that it touches, and the same index into just those."""
        first, *rest = index if isinstance(index, tuple) else (index,)
        if first is Ellipsis or first is None:
            return np.arange(len(self)), (first, *rest)
        if isinstance(first, slice):
            return np.arange(*first.indices(len(self))), (slice(None), *rest)
        chosen = np.asarray(first) if np.size(first) else np.asarray(first, np.int64)
        np.broadcast_to(False, self.shape[:1])[chosen]  # NumPy's own check of it.
        chosen = np.flatnonzero(chosen) if chosen.dtype == bool else chosen.astype(np.int64)
        rows, places = np.unique(chosen % len(self), return_inverse=True)
        return rows, (places.reshape(chosen.shape), *rest)
