"""Sparse steps on the CPU, beside FBGEMM and PyTorch."""

from __future__ import annotations

import itertools
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import limits
import numpy as np
import peers
import torch
from harness import Step, interleave, report, zipf

import ort_optim as oo
from ort_optim.torch import Optimizer as TorchOptimizer

ENTRIES, BATCHES, LR = 16_384, 64, 0.01


@dataclass
class Work:
    """A table, and enough batches that no contender sees one twice."""

    rows: int
    width: int = 64
    bag: int = 1
    dtype: str = "float32"
    uniform: bool = False

    def __str__(self) -> str:
        pooled = f", bags of {self.bag}" if self.bag > 1 else ""
        half = "" if self.dtype == "float32" else f", {self.dtype}"
        return (
            f"{self.rows:,} x {self.width}{pooled}{half}, {'uniform' if self.uniform else 'Zipf'}"
        )

    @cached_property
    def indices(self) -> np.ndarray:
        random, shape = np.random.default_rng(0), (BATCHES, ENTRIES // self.bag * self.bag)
        return (
            random.integers(0, self.rows, shape) if self.uniform else zipf(random, self.rows, shape)
        )

    @cached_property
    def offsets(self) -> np.ndarray:
        return np.arange(ENTRIES // self.bag + 1) * self.bag

    @cached_property
    def values(self) -> np.ndarray:
        return np.random.default_rng(1).standard_normal((ENTRIES // self.bag, self.width), "f")

    def ours(self, rule: Any, threads: int, kernels: str = "fused", **options: Any) -> Step:
        table = np.full((self.rows, self.width), 0.1, self.dtype)
        optimizer = oo.Optimizer({"t": table}, rule, kernels=kernels, threads=threads, **options)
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
    _confirm_generated_kernels(threads)
    cases = itertools.product((16, 64, 256), (1, 20), (100_000, 4_000_000), (False, True))
    plain = (Work(rows, width, bag, uniform=uniform) for width, bag, rows, uniform in cases)
    for work in itertools.chain(plain, [Work(4_000_000, dtype="float16")]):
        steps = {"ours": work.ours(rule, threads), "peer": work.fbgemm()}
        steps["unchecked"] = work.ours(rule, threads, nonfinite="allow")
        if threads == 1 and work.dtype == "float32":
            steps["memory"] = limits.traffic(work.rows, work.values, work.indices)
        seconds = interleave(steps)
        del steps
        for side, target in [("ours", 1.1 if threads == 1 else 1.8), ("unchecked", 1.5)]:
            share = seconds.get("memory", 0) / seconds[side]
            title = f"{side}, {work}" + (f" ({share:.0%} of limit)" if share else "")
            is_at_limit = side == "unchecked" and share >= 0.75
            report(
                title, seconds[side], "FBGEMM", seconds["peer"],
                faster=None if is_at_limit else target,
            )  # fmt: skip


def _confirm_generated_kernels(threads: int) -> None:
    program = f"""from sparse_steps import *
torch.set_num_threads({threads})
print(interleave({{"": Work(100_000).fbgemm()}}, rounds=3)[""])"""
    usual = {name: value for name, value in os.environ.items() if name != "FBGEMM_NO_ASMJIT"}
    generated, plain = (
        float(
            subprocess.check_output(
                [sys.executable, "-c", program], cwd=Path(__file__).parent, env=env
            )
        )
        for env in (os.environ, usual | {"FBGEMM_NO_ASMJIT": "1"})
    )
    verdict = "are in use" if plain > 1.5 * generated else "are NOT in use, so ratios flatter us"
    print(
        f"FBGEMM takes {generated * 1e3:.2f} ms at 100,000 x 64, and {plain * 1e3:.2f} ms with "
        f"FBGEMM_NO_ASMJIT=1: its generated kernels {verdict}"
    )


def many_tables(threads: int) -> dict[str, Step]:
    """FBGEMM has all the tables in one module."""
    random, batch, width = np.random.default_rng(0), 2048, 32
    sizes = np.geomspace(1000, 1_000_000, 26).astype(int).tolist()
    indices = np.stack([zipf(random, rows, (BATCHES, batch)) for rows in sizes], 1)
    values = random.standard_normal((len(sizes), batch, width), "f")
    params = {f"t{i}": np.full((rows, width), 0.1, "f") for i, rows in enumerate(sizes)}
    optimizer = oo.Optimizer(params, oo.RowwiseAdagrad(lr=LR), kernels="fused", threads=threads)

    def ours(call: int) -> None:
        grads = map(oo.SparseGrad, indices[call % BATCHES], values)
        optimizer.step(dict(zip(params, grads, strict=True)))

    module = peers.fbgemm_tables([(rows, width) for rows in sizes], LR)
    offsets, joined = torch.arange(indices[0].size + 1), torch.from_numpy(np.hstack(list(values)))
    outputs = [module(torch.from_numpy(ids.ravel()), offsets) for ids in indices]
    return {
        "ours": ours,
        "peer": lambda n: outputs[n % BATCHES].backward(joined, retain_graph=True),
    }


def tables(threads: int) -> None:
    seconds = interleave(many_tables(threads))
    report(
        "rowwise, 26 tables of 1k to 1M x 32",
        seconds["ours"],
        "FBGEMM",
        seconds["peer"],
        faster=1.5 if threads == 1 else 2,
    )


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


def in_pytorch(threads: int) -> None:
    """`step()` alone, on the gradients that `nn.Embedding(sparse=True)` made beforehand."""

    def stepper(work: Work, make: Callable[[Any], torch.optim.Optimizer]) -> Step:
        table = torch.nn.Embedding.from_pretrained(
            torch.full((work.rows, 64), 0.1), False, sparse=True
        )
        optimizer, values = make(table.parameters()), torch.from_numpy(work.values)
        grads = [
            torch.autograd.grad(table(torch.from_numpy(indices)), table.weight, values)[0]
            for indices in work.indices
        ]

        def step(call: int) -> None:
            table.weight.grad = grads[call % BATCHES]
            optimizer.step()

        return step

    makers = {
        "ours": lambda params: TorchOptimizer(params, oo.Adagrad(lr=LR), kernels="fused"),
        "peer": lambda params: torch.optim.Adagrad(params, lr=LR),
    }
    for work in (Work(100_000), Work(4_000_000)):
        seconds = interleave({name: stepper(work, make) for name, make in makers.items()})
        report(f"torch.Optimizer, {work}", seconds["ours"], "PyTorch", seconds["peer"], faster=5)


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
