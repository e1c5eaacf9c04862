"""`RayTrainer` with 2 workers and 2 shards, beside `Trainer` and TorchRec, on the same cores."""

from __future__ import annotations

import importlib.util
import os
import pickle
import tempfile
import time
from pathlib import Path
from typing import Any

import click_model
import numpy as np
import ray
from click_model import RULES, TABLES
from harness import interleave, report, thread_counts, zipf

import ort_optim as oo
from ort_optim.distributed import RayTrainer

BATCH, BATCHES, ROWS = 16384, 8, 250_000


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
                self.sent += _size(result[0] if method == "run" and type(result) is list else None)
            return result

        def counts(self) -> tuple[int, int]:
            """Bytes are counted where they arrive; for the driver, where they leave."""
            return self.calls, self.received + self.sent

    return Counting


class Counted(RayTrainer):
    _ACTORS = tuple(map(_counting, RayTrainer._ACTORS))

    def counts(self) -> np.ndarray:
        return np.sum(ray.get([link.call("counts") for link in self._links]), 0)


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
    start = time.process_time()
    list(map(steps["ours"], range(4 * BATCHES)))
    print(
        f"The driver computes for {(time.process_time() - start) / 4 / BATCHES * 1e3:.1f} ms a step"
    )


if __name__ == "__main__":
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    main()
