"""Go back to the last checkpoint when a shard is lost."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import TracebackType
from typing import cast

from ray.exceptions import RayError

from ort_optim.checkpoint.matching import LoadOptions
from ort_optim.checkpoint.saved import checksum_of
from ort_optim.devices.buffers import Buffer
from ort_optim.distributed.actors import Link, failures, plain
from ort_optim.distributed.sharded import ShardedBuffer, Shards
from ort_optim.distributed.sharded_keys import ShardedKeyMap
from ort_optim.distributed.worker_pool import ATTEMPTS
from ort_optim.runtime import loading
from ort_optim.runtime.changes import Snapshot
from ort_optim.runtime.progress import PartlyWrittenError
from ort_optim.runtime.store import Store
from ort_optim.tables.table_optimizer import groups_of


class RolledBack(RuntimeError):
    """A shard was lost, so the trainer is back at its last checkpoint, and can go on from there.

    `step_count` is that checkpoint's, and `path` is where it lies.
    """

    def __init__(self, message: str, step_count: int = 0, path: str = "") -> None:
        super().__init__(message)
        self.step_count, self.path = step_count, path


class Recovery:
    """The lock of a store with `shards`. It acts on a failure of Ray's when a call lets go of it.

    `frozen` has the model's values of the sharded tables that no checkpoint need hold.
    """

    def __init__(
        self, links: Sequence[Link], folder: Path | None, frozen: Mapping[str, Buffer]
    ) -> None:
        self.shards, self._frozen = Shards(links, folder, self._access), frozen
        self._lock, self._recovering, self.closed = threading.RLock(), False, False
        self.acquire, self.release = self._lock.acquire, self._lock.release

    def __enter__(self) -> None:
        if self.closed:
            raise RuntimeError("this RayTrainer has been closed")
        self._lock.acquire()

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if isinstance(error, RayError) and not (self._recovering or self._store.is_busy()):
                self._recovering = True
                try:
                    raise self._recovered(error) from error
                finally:
                    self._recovering = False
        finally:
            self._lock.release()

    @contextmanager
    def _access(self, written: str | None) -> Iterator[None]:
        store = self._store
        with self, store.reading(), nullcontext() if written is None else store.editing(written):
            yield

    def watch(self, store: Store) -> None:
        """Take up the store that has this lock, and tell the shards what they step."""
        self._store = store
        names = [n for n, b in store.tensors.weights.items() if isinstance(b, ShardedBuffer)]
        if names:
            self.shards.order("hold", groups_of(names, store.groups))

    def _recovered(self, error: RayError) -> BaseException:
        """What the call raises in the end."""
        store, reasons, last = self._store, list[str](), self._store.changes.latest(True)
        step = store.step_count()
        for _ in range(ATTEMPTS):
            if not (lost := failures(self.shards.links)):
                return plain(error)
            reasons += lost.values()
            store.counter.damage = what = "; ".join(dict.fromkeys(reasons))
            for link in lost:
                link.replace()
            try:
                self._start_again()
                path = self._load([*last.chain()][::-1] if last else [])
            except RayError as again:
                error = again
                continue
            if path is None:
                store.counter.damage = f"{what}, and there is no checkpoint to go back to"
                return PartlyWrittenError(f"{store.counter.damage}; load one, or start again")
            return RolledBack(
                f"{what}, so the run has been rolled back from step {step} to step "
                f"{store.step_count()}, the checkpoint {path!r}",
                store.step_count(),
                path,
            )
        return PartlyWrittenError(f"{store.counter.damage}, and so did the shards in its place")

    def _start_again(self) -> None:
        store, shards = self._store, self.shards
        store.changes.edits += 1
        store.changes.stamp(self._frozen)
        shards.order("clear")
        for name in (*store.shapes, *store.untrained.tensors):
            for slot, buffer in store.table(name).items():
                if isinstance(buffer, ShardedBuffer):
                    shards.zeros(name, slot, buffer.shape, buffer.dtype)
        for name, source in self._frozen.items():
            if source.shape == store.tensor(name).shape:
                store.tensor(name).start_as(source)
        for keys in store.keys.values():
            cast(ShardedKeyMap, keys).start()
        self.watch(store)
        shards.ask("gather", {})

    def _load(self, history: list[Snapshot]) -> str | None:
        """As many of those checkpoints as are still whole. Returns the last one's path."""
        path = None
        for since in history:
            try:
                if checksum_of(since.path) != since.checksum:
                    break
                loading.load(self._store, since.path, LoadOptions())
            except RayError as error:
                if failures(self.shards.links) or not isinstance(error, OSError | ValueError):
                    raise
                break
            except (OSError, ValueError):
                break
            path = since.path
        return path
