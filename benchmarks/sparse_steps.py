"""Sparse steps on the CPU, beside FBGEMM and PyTorch."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import peers
import torch
from harness import Step, interleave, report, zipf

import ort_optim as oo

ENTRIES, BATCHES, LR = 16_384, 64, 0.01


@dataclass
class Work:
    """A table, and enough batches that no contender sees one twice."""

    rows: int
    width: int = 64
    bag: int = 1
    dtype: str = "float32"

    def __str__(self) -> str:
        pooled = f", bags of {self.bag}" if self.bag > 1 else ""
        half = "" if self.dtype == "float32" else f", {self.dtype}"
        return f"{self.rows:,} x {self.width}{pooled}{half}"

    @cached_property
    def indices(self) -> np.ndarray:
        return zipf(np.random.default_rng(0), self.rows, (BATCHES, ENTRIES // self.bag * self.bag))

    @cached_property
    def offsets(self) -> np.ndarray:
        return np.arange(ENTRIES // self.bag + 1) * self.bag

    @cached_property
    def values(self) -> np.ndarray:
        return np.random.default_rng(1).standard_normal((ENTRIES // self.bag, self.width), "f")

    def ours(self, rule: Any, threads: int, kernels: str = "fused") -> Step:
        table = np.full((self.rows, self.width), 0.1, self.dtype)
        optimizer = oo.Optimizer({"t": table}, rule, kernels=kernels, threads=threads)
        for array in optimizer.state["t"].values():
            array += 0  # The peers' state is already in memory.
        offsets = self.offsets if self.bag > 1 else None
        return lambda call: optimizer.step(
            {"t": oo.SparseGrad(self.indices[call % BATCHES], self.values, offsets=offsets)}
        )

    def fbgemm(self) -> Step:
        """Backward and update alone: the forward passes are made beforehand."""
        table = peers.fbgemm_tables([(self.rows, self.width)], LR, self.dtype)
        offsets, values = torch.from_numpy(self.offsets), torch.from_numpy(self.values)
        outputs = [table(torch.from_numpy(indices), offsets) for indices in self.indices]
        return lambda call: outputs[call % BATCHES].backward(values, retain_graph=True)

    def pytorch(self) -> Step:
        table = torch.full((self.rows, self.width), 0.1)
        return peers.sparse_adagrad(
            table, torch.from_numpy(self.indices), torch.from_numpy(self.values), LR
        )


def rowwise(threads: int) -> None:
    rule = oo.RowwiseAdagrad(lr=LR)
    for rows in (100_000, 4_000_000):
        for work, target in [
            (Work(rows), 3),
            (Work(rows, width=16), 2),
            (Work(rows, width=256), 2),
            (Work(rows, bag=20), 2),
            (Work(rows, dtype="float16"), 2),
        ]:
            seconds = interleave({"ours": work.ours(rule, threads), "peer": work.fbgemm()})
            report(f"rowwise, {work}", seconds["ours"], "FBGEMM", seconds["peer"], faster=target)


def adagrad(threads: int) -> None:
    for work in (Work(100_000), Work(4_000_000)):
        steps = {
            "fused": work.ours(oo.Adagrad(lr=LR), threads),
            "portable": work.ours(oo.RowwiseAdagrad(lr=LR), threads, "portable"),
            "peer": work.pytorch(),
        }
        seconds = interleave(steps)
        report(f"Adagrad, {work}", seconds["fused"], "PyTorch", seconds["peer"], faster=3)
        report(
            f"portable rowwise, {work}", seconds["portable"], "PyTorch", seconds["peer"], at_most=2
        )


def ensemble(threads: int) -> None:
    for work in (Work(100_000), Work(4_000_000)):
        rules = {
            m: oo.EnsembleRowwiseAdagrad(lr=LR, mode=m, step_ema=10**6, step_swap=10**6)
            for m in ("counter", "iteration", "table")
        }
        steps = {mode: work.ours(rule, threads) for mode, rule in rules.items()}
        seconds = interleave(steps | {"rowwise": work.ours(oo.RowwiseAdagrad(lr=LR), threads)})
        for mode in rules:
            report(
                f"ensemble ({mode}), {work}",
                seconds[mode],
                "rowwise",
                seconds["rowwise"],
                at_most=1.25,
            )


def scaling(threads: int) -> None:
    rule = oo.RowwiseAdagrad(lr=LR)
    for kernels in ("fused", "portable"):
        sizes = {"small": Work(1_000_000), "large": Work(10_000_000)}
        seconds = interleave(
            {name: work.ours(rule, threads, kernels) for name, work in sizes.items()}
        )
        report(
            f"{kernels} rowwise, {sizes['large']}",
            seconds["large"],
            "1M rows",
            seconds["small"],
            at_most=1.5,
        )
