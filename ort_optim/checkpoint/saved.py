"""Read a checkpoint of any layout: a file, a file of changed rows, or a folder of shards."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np

from ort_optim import arguments, bounded_json, sharing
from ort_optim.atomic import FilePath, checked_path
from ort_optim.checkpoint.contents import Section, checked_metadata, owner, rows_key
from ort_optim.checkpoint.format import Reader, TensorInfo, brief, renamed
from ort_optim.devices.buffers import CHUNK_BYTES, Buffer, Readable

MAIN = "checkpoint.safetensors"  # In a folder, the file that names the others.
ANY_HEADER = 10**8  # The limit for a checkpoint that this run has written, or has read before.


def checked_place(path: FilePath) -> str:
    """The path of a checkpoint, which for a folder may end in a slash."""
    is_text = isinstance(path, str) and path.endswith(("/", os.sep)) and os.path.isdir(path)
    return checked_path(os.path.normpath(path) if is_text else path)


def exists(path: FilePath) -> bool:
    """A folder whose first save did not finish is no checkpoint yet."""
    return os.path.exists(os.path.join(path, MAIN) if os.path.isdir(path) else path)


def described(buffers: Mapping[str, Readable]) -> dict[str, Any]:
    """The metadata for tensors that the file does not hold whole."""
    return {key: {"dtype": b.dtype.name, "shape": list(b.shape)} for key, b in buffers.items()}


def rows_in_a_shard(rows: int, shards: int) -> int:
    """Row `r` is row `r // shards` of shard `r % shards`. Some shards end in a row of no use."""
    return -(-rows // shards)


class Saved:
    """A checkpoint whose headers are sound. `tensors` describes each as it is when whole.

    `base` is the checksum of the checkpoint that this one holds the changes since, if any.
    `bases` has that, and the later ones that the changes also fit.
    """

    def __init__(self, path: str, files: ExitStack, longest: int) -> None:
        def reader(name: str) -> Reader:
            return Reader(files.enter_context(sharing.reading(name)), name, longest)

        if not exists(path) and os.path.isdir(path):
            raise ValueError(f"{path!r} is a folder that holds no finished checkpoint")
        self.path = path
        self.main = main = reader(os.path.join(path, MAIN) if os.path.isdir(path) else path)
        self.version, self.checksum, self.refusal = main.version, main.checksum, main.refusal
        self.tensors, self.shards = dict(main.tensors), list[Reader]()
        self.is_renamed = False
        self.base: str | None = None
        self.bases: set[str] = set()
        self._partial: dict[str, TensorInfo] = {}
        if isinstance(main.metadata, dict) and "shard" in main.metadata:
            raise self.refusal("is one shard of a checkpoint; load the folder that holds it")
        try:
            self.metadata = checked_metadata(main.metadata)
            if changes := self.metadata.get("changes"):
                self._take_changes(changes)
            names = self._take_shards(self.metadata["shards"]) if "shards" in self.metadata else {}
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            main.verify()
            raise self.refusal(
                f"is corrupted: its metadata is malformed ({brief(error)})"
            ) from None
        folder = path if os.path.isdir(path) else os.path.dirname(path)
        for name, checksum in names.items():
            try:
                self.shards.append(shard := reader(os.path.join(folder, name)))
            except FileNotFoundError:
                raise self.refusal(f"is incomplete: its shard {name!r} is missing") from None
            wanted = {
                key: TensorInfo(
                    key, t.dtype, (rows_in_a_shard(t.shape[0], len(names)), *t.shape[1:])
                )
                for key, t in self._partial.items()
            }
            if shard.checksum != checksum or shard.tensors != wanted:
                raise shard.refusal("is corrupted, or is a shard of another checkpoint")

    def _describe(self, entries: Mapping[str, Any]) -> None:
        for key, entry in entries.items():
            shape = tuple(arguments.integer("a size", size, at_least=1) for size in entry["shape"])
            if not shape:
                raise ValueError(f"{key!r} has no rows")
            self._partial[key] = TensorInfo(key, np.dtype(entry["dtype"]).name, shape)
        self.tensors |= self._partial

    def _take_shards(self, shards: Mapping[str, Any]) -> dict[str, str]:
        self._describe(shards["tensors"])
        names = {file["name"]: file["sha256"] for file in shards["files"]}
        if self.base or not names or any(os.path.basename(name) != name for name in names):
            raise ValueError("its shards must be files beside it")
        return names

    def _take_changes(self, changes: Mapping[str, Any]) -> None:
        self.base = str(changes["base"])
        self.bases = {self.base, *map(str, changes.get("later", ()))}
        arguments.integer("base_step", changes["base_step"])
        self._describe(changes["tensors"])
        for key, full in self._partial.items():
            part, rows = (self.main.tensors.get(k) for k in (key, rows_key(owner(key))))
            self.tensors.pop(rows_key(owner(key)), None)
            if (part or rows) and not (
                part
                and rows
                and (rows.dtype, part.dtype) == ("int64", full.dtype)
                and part.shape == (*rows.shape, *full.shape[1:])
            ):
                raise ValueError(f"{key!r} and its rows disagree")

    def rename(self, keys_for: Callable[[str], Iterable[str]]) -> None:
        """Show each tensor under any number of other keys, to readers in this process."""
        self.is_renamed = True
        self.tensors, self._partial = (renamed(t, keys_for) for t in (self.tensors, self._partial))
        for reader in (self.main, *self.shards):
            reader.rename(keys_for)

    def verify(self, shards: bool = True) -> None:
        """Read it all, and compare it with its checksums."""
        for reader in (self.main, *(self.shards if shards else ())):
            reader.verify()
        for key, full in self._partial.items() if self.base else ():
            rows = self.changed_rows(key)
            if rows is not None and len(rows) and not 0 <= rows.min() <= rows.max() < full.shape[0]:
                raise self.refusal(f"is corrupted: it changes rows that {key!r} does not have")

    def changed_rows(self, key: str) -> np.ndarray | None:
        """The rows of a tensor that it holds, or None for all."""
        if not (self.base and key in self._partial):
            return None
        key = rows_key(owner(key))
        return self.main.read(key) if key in self.main.tensors else np.empty(0, np.int64)

    def check_growth(self, key: str, shape: tuple[int, ...]) -> None:
        """Changes to a tensor of that shape must hold each row that they add, and drop none."""
        if (rows := self.changed_rows(key)) is not None:
            size, added = self.tensors[key].shape[0], len(np.unique(rows[rows >= shape[0]]))
            if size != shape[0] + added:
                raise ValueError(
                    f"it says that {key!r} has {size} rows, and adds {added} to the {shape[0]} "
                    "that there are"
                )

    def read_into(self, key: str, buffer: Buffer, shard: int = 0, shards: int = 1) -> None:
        """Write what it holds of a tensor over `buffer`, which is that shard of the whole.

        The buffer may have more rows, or be longer on its last axis.
        """
        shape = self.tensors[key].shape
        if key not in self._partial and shards == 1 and shape[1:] == buffer.shape[1:]:
            return self.main.read_into(key, buffer)
        for rows, values in self.pieces(key, shard, shards):
            if shape[1:] != buffer.shape[1:]:
                values = np.concatenate([values, buffer.take(rows)[..., shape[-1] :]], -1)
            if self.base:
                buffer.put(rows, values)
            elif len(rows):
                buffer.write(values, int(rows[0]) * buffer.width)

    def pieces(
        self, key: str, shard: int = 0, shards: int = 1
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The numbers and the values of the rows that it holds, a few at a time."""
        if (changed := self.changed_rows(key)) is not None:
            for start, stop in self._stretches(key, len(changed), 1):
                yield changed[start:stop], self.main.read_rows(key, start, stop)
            return
        readers = self.shards if key in self._partial else [self.main]
        rows = self.tensors[key].shape[0]
        if len(readers) == shards:
            readers, rows, shard, shards = [readers[shard]], len(range(shard, rows, shards)), 0, 1
        for start, stop in self._stretches(key, rows, len(readers) * shards):
            first, last = start // len(readers), rows_in_a_shard(stop, len(readers))
            woven = np.stack([reader.read_rows(key, first, last) for reader in readers], 1)
            values = woven.reshape(-1, *woven.shape[2:])[shard : stop - start : shards]
            yield np.arange(len(values)) + start // shards, values

    def _stretches(self, key: str, rows: int, multiple: int) -> Iterator[tuple[int, int]]:
        tensor = self.tensors[key]
        length = multiple * math.ceil(CHUNK_BYTES * tensor.shape[0] / tensor.nbytes / multiple)
        return ((start, min(start + length, rows)) for start in range(0, rows, length))

    def section(self, title: str) -> Section | None:
        if title not in self.metadata.get("sections", ()):
            return None
        keys = [key for key in self.main.tensors if key.startswith(f"{title}/")]
        arrays = {key.partition("/")[2]: self.main.read(key) for key in keys}
        return Section(self.metadata["sections"][title], arrays)

    def keys(self) -> dict[str, Section]:
        """The raw ids of each table that has them."""
        section = self.section("keys") or Section({}, {})
        arrays: dict[str, dict[str, np.ndarray]] = {name: {} for name in section.metadata}
        for key, array in section.arrays.items():
            field, _, name = key.partition("/")
            arrays.get(name, {})[field] = array
        return {name: Section(section.metadata[name], own) for name, own in arrays.items()}


@contextmanager
def opened(path: FilePath, longest: int = bounded_json.LONGEST) -> Iterator[Saved]:
    with ExitStack() as files:
        yield Saved(checked_place(path), files, longest)


def checksum_of(path: FilePath) -> str | None:
    """As its own last bytes give it, or None if no checkpoint is there."""
    if os.path.isfile(path) or os.path.isdir(path):  # Opening a pipe would wait.
        with suppress(OSError, ValueError), opened(path, ANY_HEADER) as saved:
            return saved.checksum
    return None
