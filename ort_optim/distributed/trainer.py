"""`Trainer`, with its tables on shards and its batches on workers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, ClassVar

from ray.exceptions import RayError

from ort_optim import arguments
from ort_optim.checkpoint import saved
from ort_optim.devices.base import Device
from ort_optim.devices.files import readable
from ort_optim.distributed.actors import Link, checked_options, join_or_start, plain
from ort_optim.distributed.datasets import Reading, Span, is_dataset
from ort_optim.distributed.engine import RayEngine
from ort_optim.distributed.folders import Folders
from ort_optim.distributed.recovery import Recovery, RolledBack
from ort_optim.distributed.shard import Shard
from ort_optim.distributed.sharded_keys import ShardedKeyMap
from ort_optim.distributed.worker import Worker
from ort_optim.distributed.worker_pool import ATTEMPTS
from ort_optim.graph.groups import Rules
from ort_optim.model.storage import Source
from ort_optim.notices import warn
from ort_optim.runtime.store import Storage
from ort_optim.tables.placement import Placement
from ort_optim.trainer.engine import Engine
from ort_optim.trainer.plans import Batch
from ort_optim.trainer.trainer import Trainer

_WORTH_SHARDING = 1 << 26
# Without cores of their own, they fit any cluster, and leave Ray Data room for its tasks. To report
# each call to the dashboard would slow every step.
_PLACING = {"num_cpus": 0, "scheduling_strategy": "SPREAD", "enable_task_events": False}


class RayTrainer(Trainer):
    """Takes `Trainer`'s options and calls, and gives its results. It joins or starts Ray.

    workers: how many actors share each batch.
    shards: how many actors share the rows of each table.
    split: `"exact"` keeps a batch whole if its parts would give other results; `"always"` does not.
    device: that of the workers. With `"cuda"`, each gets a GPU.
    threads: for each actor; by default, a share of the cluster's cores.
    worker_options, shard_options: for Ray's `options`, such as `resources` or `num_cpus`.
    """

    _FIXED = (*Trainer._FIXED, "workers", "shards", "split", "worker_options", "shard_options")
    _SHARDED = True
    _ACTORS: ClassVar[tuple[type[Worker], type[Shard]]] = Worker, Shard

    def __init__(
        self,
        model: Source,
        rules: Rules,
        *,
        workers: int = 2,
        shards: int = 2,
        split: str = "exact",
        device: str = "cpu",
        kernels: str = "auto",
        threads: int | None = None,
        worker_options: Mapping[str, Any] | None = None,
        shard_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._counts = {
            "worker": arguments.integer("workers", workers, at_least=1),
            "shard": arguments.integer("shards", shards, at_least=1, at_most=2**15),
        }
        self._always_split = arguments.choice("split", split, ("exact", "always")) == "always"
        self._device, self._kernels = (
            arguments.choice("device", str(device), ("cpu", "cuda")),
            kernels,
        )
        if options.get("cuda_graph"):
            raise ValueError("cuda_graph=True cannot capture a step that spans several processes")
        arguments.choice("kernels", kernels, ("auto", "fused", "portable"))
        self._threads = threads and arguments.integer("threads", threads, at_least=1)
        gpus = {"num_gpus": 1} if self._device == "cuda" else {}
        self._placing = {
            "worker": {**_PLACING, **gpus, **checked_options("worker_options", worker_options)},
            "shard": {**_PLACING, **checked_options("shard_options", shard_options)},
        }
        self._links: list[Link] = []
        try:
            super().__init__(model, rules, kernels=kernels, threads=threads, **options)
            self._shards.ask("gather", {})
            self._pool.start()
        except BaseException as error:
            self._stop()
            if isinstance(error, RayError):
                raise plain(error) from None
            raise

    def _start(self, role: str, kind: type, arguments_of: Any) -> list[Link]:
        count, resources = self._counts[role], join_or_start()
        placing = self._placing[role]
        if count * placing.get("num_gpus", 0) > resources.get("GPU", 0):
            raise ValueError(
                f"{count} {role}s need {count * placing['num_gpus']:g} GPUs, and the cluster has "
                f"{resources.get('GPU', 0):g}; {role}_options={{'num_gpus': 0.5}} shares them"
            )
        threads = self._threads or int(placing["num_cpus"]) or -(resources.get("CPU", 1) / -count)
        links = [
            Link(f"{role} {i}", kind, placing, *arguments_of(i, max(int(threads), 1)))
            for i in range(count)
        ]
        self._links += links
        return links

    def _computing(self, opened: Device) -> str:
        return self._device

    def _storage(self, placement: Placement) -> Storage:
        weights, count, kernels = placement.forward.weights, self._counts["shard"], self._kernels
        for name, why in placement.sites.obstacles.items():
            if name in placement.sites.tables and weights[name].nbytes > _WORTH_SHARDING:
                warn(f"{name!r} is not sharded, since {why}; every worker gets all of it")
        links = self._start("shard", self._ACTORS[1], lambda i, n: (i, count, kernels, n))
        frozen = {
            n: readable(weights[n]) for n in placement.compact.difference(self._plans.trained)
        }
        self._recovery = Recovery(links, placement.folder, frozen)
        self._shards = shards = self._recovery.shards
        for number, (name, keys) in enumerate(placement.keys.items()):
            placement.keys[name] = ShardedKeyMap(keys, shards, links[number % count])
        homes = placement.homes() | {
            name: partial(shards.zeros, name) for name in placement.compact
        }
        return Storage(homes, Folders(shards), self._recovery)

    def _engine_for(self, *parts: Any) -> Engine:
        self._recovery.watch(self._store)
        given = self._tables, {name: array.dtype for name, array in self._forward.weights.items()}
        device, kernels = self._device, self._kernels
        workers = self._start("worker", self._ACTORS[0], lambda _, n: (device, kernels, n, *given))
        engine = RayEngine(
            *parts, plans=self._plans, workers=workers, shards=self._shards,
            always_split=self._always_split,
        )  # fmt: skip
        self._pool, self._dealer = engine.pool, engine.dealer
        return engine

    def _batch(self, inputs: Any, target: Any, sample_weight: Any) -> Batch:
        if isinstance(inputs, Span):
            return self._dealer.batch(inputs, super()._batch)
        return super()._batch(inputs, target, sample_weight)

    @property
    def device(self) -> str:
        return self._device

    def fit(
        self,
        batches: Any,
        *,
        validation: Any = None,
        batch_size: int | None = None,
        target: Any = None,
        sample_weight: Any = None,
        **options: Any,
    ) -> dict[str, list[float]]:
        """As `Trainer.fit`. With `checkpoint=`, it goes on from there if a shard is lost.

        batches, validation: also a Ray Data set, or a function from the epoch's number to one.
        batch_size: for a set; 1,024 by default.
        target, sample_weight: its columns. By default, the target is the one that is no input.
        """
        sets = any(is_dataset(source) or callable(source) for source in (batches, validation))
        if not sets and any(x is not None for x in (batch_size, target, sample_weight)):
            raise TypeError("batch_size, target and sample_weight are only for a Ray Data set")
        size = arguments.integer(
            "batch_size", 1024 if batch_size is None else batch_size, at_least=1
        )
        labelled = any(criterion.takes_target for criterion in self._criteria)
        place, returns = options.get("checkpoint"), list[int]()
        inputs = self._plans.inputs
        reading = Reading(size, target, sample_weight, inputs, labelled, place is not None)
        once = any(isinstance(source, Iterator) for source in (batches, validation))
        while True:
            try:
                with ExitStack() as opened:
                    training, held_out = (reading.of(own, opened) for own in (batches, validation))
                    return super().fit(training, validation=held_out, **options)
            except RolledBack as event:
                returns.append(event.step_count)
                stuck = returns.count(event.step_count) >= ATTEMPTS
                if stuck or once or place is None or not saved.exists(place):
                    raise
                warn(f"{event}; fit goes on from its checkpoint")

    def close(self) -> None:
        """Stop the actors, and lose what has not been saved. Ray itself goes on."""
        self._recovery.closed = True
        self._stop()

    def __enter__(self) -> RayTrainer:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stop(self) -> None:
        for link in self._links:
            link.stop()
