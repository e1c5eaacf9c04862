"""Time contenders in turns within one run, and print ratios against their targets."""

from __future__ import annotations

import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np

Step = Callable[[int], object]


def thread_counts() -> list[int]:
    """One thread, and every core that this process may use."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return sorted({1, cores or 1})


def interleave(
    steps: Mapping[str, Step], rounds: int = 6, calls: int = 8, warm_up: bool = True
) -> dict[str, float]:
    """Each step's median seconds. A step gets the number of its call, to pick its input by.

    Each round gives every contender a turn of `calls` timed calls. A turn starts with a pause,
    so that the last one's threads have stopped spinning, and an untimed call. Steps that take
    seconds need no such `warm_up`, nor a first round that is not timed.
    """
    seconds = defaultdict(list)
    for turn in range(not warm_up, rounds + 1):
        for name, step in steps.items():
            time.sleep(0.03)
            for call in range(not warm_up, calls + 1):
                start = time.perf_counter()
                step(turn * (calls + 1) + call)
                if turn and call:
                    seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(samples) for name, samples in seconds.items()}


def report(
    work: str,
    ours: float,
    peer: str,
    theirs: float,
    *,
    faster: float | None = None,
    at_most: float | None = None,
) -> None:
    """One line. The target is `faster` times as fast as the peer, or `at_most` times its time."""
    if at_most is not None:
        ratio, met = f"{ours / theirs:.2f}x the time", ours / theirs <= at_most
        target = f"at most {at_most:g}x"
    else:
        ratio, met = f"{theirs / ours:.2f}x as fast", faster is None or theirs / ours >= faster
        target = "" if faster is None else f"{faster:g}x"
    verdict = f"  [target {target}: {'met' if met else 'MISSED'}]" if target else ""
    print(
        f"{work:<64}{ours * 1e3:9.3f} ms | {peer} {theirs * 1e3:.3f} ms | {ratio}{verdict}",
        flush=True,
    )


def zipf(random: np.random.Generator, rows: int, shape: tuple[int, ...]) -> np.ndarray:
    """Row numbers with Zipf(1.05) frequencies, the popular ones scattered over the table."""
    cumulative = np.cumsum(np.arange(1, rows + 1, dtype=np.float64) ** -1.05)
    ranks = np.searchsorted(cumulative, random.random(shape) * cumulative[-1])
    return random.permutation(rows)[ranks]
