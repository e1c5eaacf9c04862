"""`RayTrainer` with 2 workers and 2 shards, beside `Trainer` and TorchRec, on the same cores.

It also gives each process's time in `fit` on a Ray Data set, at a batch and at a quarter of it.
"""

from __future__ import annotations

import importlib.util
import logging
import os
import pickle
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import click_model
import numpy as np
import pyarrow
import ray
import ray.data
from click_model import RULES, TABLES
from harness import interleave, report, thread_counts, zipf

import ort_optim as oo
from ort_optim.distributed import RayTrainer

BATCH, BATCHES, ROWS = 16384, 8, 250_000
STEPS, ROUNDS, CAPACITY = 24, 5, 50_000
# What the ids are, and the capacity of each table.
IDS = [
    ("row numbers", None), ("int64", None), ("int64", CAPACITY), ("strings", None),
    ("strings", CAPACITY),
]  # fmt: skip


def _size(value: Any) -> int:
    buffers: list[pickle.PickleBuffer] = []
    size = len(pickle.dumps(value, 5, buffer_callback=buffers.append))
    return size + sum(buffer.raw().nbytes for buffer in buffers)


def _counting(kind: type) -> type:
    class Counting(kind):
        calls = sent = received = 0

        def call(self, first: int, orders: Any, method: str, *arguments: Any) -> Any:
            result = super().call(first, orders, method, *arguments)
            if method != "counts":
                self.calls += 1
                self.received += _size((orders, arguments))
                self.sent += _size(result[0] if method in ("read", "run", "admit") else None)
            return result

        def counts(self) -> tuple[int, int]:
            """Bytes are counted where they arrive; for the driver, where they leave."""
            return self.calls, self.received + self.sent

    return Counting


class Counted(RayTrainer):
    _ACTORS = tuple(map(_counting, RayTrainer._ACTORS))

    def counts(self) -> np.ndarray:
        return np.sum(ray.get([link.call("counts") for link in self._links]), 0)


def data_set(random: np.random.Generator, kind: str, samples: int) -> Any:
    """Fresh samples, in blocks of one size at any batch. Raw ids are of 16 times `ROWS`."""
    ids = zipf(random, ROWS if kind == "row numbers" else 16 * ROWS, (TABLES, samples))
    ids = ids if kind == "row numbers" else ids * 0x1234567_89AB
    columns = {f"ids{i}": pyarrow.array(own) for i, own in enumerate(ids)}
    if kind == "strings":
        columns = {name: own.cast("string") for name, own in columns.items()}
    table = pyarrow.table(columns | {"click": random.integers(0, 2, samples).astype(np.float32)})
    blocks = table.to_batches(8 * BATCH)
    return ray.data.from_arrow([pyarrow.Table.from_batches([own]) for own in blocks])


def fit_times(trainer: RayTrainer, data: Any, batch: int) -> dict[str, float]:
    """The seconds a step: on the clock, and of each process's own computing."""

    def clocks() -> dict[str, float]:
        calls = [link._actor.__ray_call__.remote(lambda _: time.process_time()) for link in links]
        actors = {link.label: own for link, own in zip(links, ray.get(calls), strict=True)}
        return {"a step": time.perf_counter(), "driver": time.process_time(), **actors}

    links = trainer._links
    before = clocks()
    trainer.fit(data, batch_size=batch)
    return {name: (now - before[name]) / STEPS for name, now in clocks().items()}


def by_process(model: Path, kind: str, capacity: int | None) -> None:
    keys = {} if kind == "row numbers" else {"table*": oo.Keys(capacity=capacity)}
    random, times = np.random.default_rng(0), {BATCH: [], BATCH // 4: []}
    with RayTrainer(model, RULES, loss="bce_with_logits", keys=keys, threads=1) as trainer:
        for _ in range(1 + ROUNDS):
            for batch, own in times.items():
                own.append(fit_times(trainer, data_set(random, kind, STEPS * batch), batch))
    work = kind + (f", capacity {capacity:,}" if capacity else "")
    whole, quarter = (
        {name: statistics.median(turn[name] for turn in own[1:]) for name in own[0]}
        for own in times.values()
    )
    report(f"The driver, on {work}", whole["driver"], "a quarter", quarter["driver"], at_most=1.2)
    for batch, own in zip(times, (whole, quarter), strict=True):
        each = ", ".join(f"{name} {seconds * 1e3:.1f}" for name, seconds in own.items())
        print(f"    ms at batch {batch:,}: {each}", flush=True)


def main() -> None:
    random = np.random.default_rng(0)
    ids, labels = zipf(random, ROWS, (BATCHES, TABLES, BATCH)), random.random((BATCHES, BATCH, 1))
    labels, cores = labels.round().astype(np.float32), thread_counts()[-1]
    feeds = [{f"ids{i}": column for i, column in enumerate(batch)} for batch in ids]

    def stepping(trainer: oo.Trainer) -> Any:
        return lambda call: trainer.step(feeds[call % BATCHES], labels[call % BATCHES])

    with tempfile.TemporaryDirectory() as folder:
        for rows in (4 * ROWS, ROWS):
            model = click_model.write_model(Path(folder), rows, 1)
            with Counted(model, RULES, loss="bce_with_logits", split="always") as trainer:
                stepping(trainer)(0)
                before = trainer.counts()
                list(map(stepping(trainer), range(BATCHES)))
                calls, moved = (trainer.counts() - before) / BATCHES
            print(
                f"{TABLES} tables of {rows:,} rows: {calls:g} calls and {moved / 1e6:.2f} MB a step"
            )
        for kind, capacity in IDS:
            by_process(model, kind, capacity)
        sharded = RayTrainer(model, RULES, loss="bce_with_logits")
        alone = oo.Trainer(model, RULES, loss="bce_with_logits", threads=cores)
    steps = {"ours": stepping(sharded), "Trainer": stepping(alone)}
    if importlib.util.find_spec("torchrec"):
        import torchrec_peer

        steps["TorchRec on gloo"] = torchrec_peer.on_two_ranks(ROWS, ids, labels, cores)
    times = interleave(steps)
    work, ours = f"Recommender on Ray, batch {BATCH:,}", times.pop("ours")
    for peer, theirs in times.items():
        report(work, ours, peer, theirs, at_most=2.5 if peer == "Trainer" else None)


if __name__ == "__main__":
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    main()
