"""Whole training steps of `Trainer`, beside PyTorch and ORT's training session."""

from __future__ import annotations

import re
import subprocess
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import click_model
import image_models
import text_model
from harness import Step, interleave, report

from ort_optim import kernels


def compare(
    work: str,
    ours: Callable[..., Step],
    peers: Mapping[str, tuple[Callable[..., Step], float]],
    *arguments: int | str,
    calls: int = 8,
    rounds: int = 6,
) -> None:
    """`peers` maps a name to what builds its step, and how many times as fast we aim to be."""
    builders = {"ours": ours} | {name: build for name, (build, _) in peers.items()}
    seconds = interleave(
        {name: build(*arguments) for name, build in builders.items()}, rounds, calls
    )
    for name, (_, target) in peers.items():
        report(work, seconds["ours"], name, seconds[name], faster=target)
    if arguments[0] == 1 and sys.platform == "linux":
        peaks = (f"{name} {peak_mebibytes(build, arguments):,}" for name, build in builders.items())
        print(f"  peak memory in MiB: {', '.join(peaks)}", flush=True)


def peak_mebibytes(build: Callable[..., Step], arguments: tuple[int | str, ...]) -> int:
    """Of a process of its own that sets up and takes three steps."""
    program = f"""
from {build.__module__} import {build.__name__} as build
step = build(*{arguments})
for call in range(3):
    step(call)
print(open("/proc/self/status").read())
"""
    result = subprocess.run(
        [sys.executable, "-c", program],
        cwd=Path(__file__).parent,
        capture_output=True,
        text=True,
        check=True,
    )
    return int(re.findall(r"VmHWM:\s*(\d+)", result.stdout)[0]) // 1024


def recommender(threads: int) -> None:
    fbgemm = {"PyTorch with FBGEMM": (click_model.pytorch_with_fbgemm, 1.5 if threads == 1 else 2)}
    plain = {"PyTorch": (click_model.pytorch, 2)}
    work = "training step, 8 tables of 1M x 64"
    compare(work, click_model.ours, plain | fbgemm, threads, 1_000_000, 1)
    compare(f"{work}, bags of 20", click_model.ours, fbgemm, threads, 1_000_000, 20, calls=4)


def in_bfloat16(threads: int) -> None:
    """Beside the faster of the peer's two precisions."""
    if not kernels.load("cpu").function("has_bfloat16", "")():
        print("bfloat16 is not measured: this processor has no instructions for it")
        return
    for bag in (1, 20):
        peer = partial(click_model.pytorch, threads, 1_000_000, bag, fbgemm=True)
        ours = click_model.ours(threads, 1_000_000, bag, "bfloat16")
        seconds = interleave({"ours": ours, "float32": peer(), "autocast": peer(autocast=True)})
        best = min(("float32", "autocast"), key=seconds.__getitem__)
        work, name = f"training step in bfloat16, bags of {bag}", f"PyTorch with FBGEMM, {best}"
        report(work, seconds["ours"], name, seconds[best], faster=2 if threads == 1 else 2.5)


def minilm(threads: int) -> None:
    eager = {"PyTorch": (text_model.pytorch, 1.1)}
    compiled = {"torch.compile": (text_model.pytorch_compiled, 1.3)}
    compare(
        "training step, MiniLM, 16 x 32", text_model.ours, eager | compiled, threads, 32, calls=2
    )
    compare(
        "training step, MiniLM, 16 x 128",
        text_model.ours,
        eager | compiled,
        threads,
        128,
        calls=1,
        rounds=3,
    )


def images(threads: int) -> None:
    peers = {
        "PyTorch": (image_models.pytorch, 1),
        "PyTorch, channels last": (image_models.pytorch_channels_last, 1),
    }
    for name in image_models.NAMES:
        compare(
            f"training step, {name}", image_models.ours, peers, threads, name, calls=1, rounds=5
        )


def beside_a_training_session(threads: int) -> None:
    """With smaller tables: a training session's artifacts must stay under 2 GB."""
    title = "ORT's session with AdamW"
    peers = {title: (click_model.training_session, 20.0)}
    compare(
        "training step, 8 tables of 250k x 64",
        click_model.ours,
        peers,
        threads,
        250_000,
        1,
        calls=2,
    )
    peers = {title: (image_models.training_session, 1.3)}
    for name in image_models.NAMES:
        compare(
            f"training step, {name}", image_models.ours, peers, threads, name, calls=1, rounds=3
        )
