"""Steps beside those of another release, for machines on which FBGEMM is no yardstick.

    pip install --no-deps --target FOLDER CHECKOUT_OF_THAT_RELEASE
    python benchmarks/release.py FOLDER

Each release runs in a process of its own, and the two take turns.
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
from functools import partial

import click_model
import dense_steps
import sparse_steps
from harness import interleave, report, thread_counts

import ort_optim as oo

WORK = {
    "recommender": (partial(click_model.ours, rows=1_000_000, bag=1), 1.5),
    "recommender, bags of 20": (partial(click_model.ours, rows=1_000_000, bag=20), 1.5),
    **{
        f"rowwise, {work}": (partial(work.ours, oo.RowwiseAdagrad()), 1.3)
        for width in (16, 64)
        for bag in (1, 20)
        for rows, uniform in ((100_000, False), (4_000_000, True))
        for work in [sparse_steps.Work(rows, width, bag, uniform=uniform)]
    },
    "26 tables": (lambda threads: sparse_steps.many_tables(threads)["ours"], None),
    "a hundred small tensors": (
        lambda threads: dense_steps.contenders(100, 4096, threads, fresh=True)["ours"],
        None,
    ),
}


def serve(threads: int) -> None:
    """Answer the name of some work with the median seconds of a turn at it."""
    latest, step, calls = None, None, iter(range(sys.maxsize))
    for name in map(str.strip, sys.stdin):
        if name != latest:
            latest, step = name, None
            step = WORK[name][0](threads)
        print(interleave({name: lambda _, own=step: own(next(calls))}, 1, 16)[name], flush=True)


def compare(folder: str, threads: int, turns: int = 15) -> None:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [
        subprocess.Popen([sys.executable, __file__, "--serve", str(threads)], env=env, **pipes)
        for env in (os.environ, os.environ | {"PYTHONPATH": folder})
    ]
    for name, (_, target) in WORK.items():
        seconds = []
        for process in processes * turns:
            print(name, file=process.stdin, flush=True)
            seconds.append(float(process.stdout.readline()))
        ours, theirs = (statistics.median(seconds[side::2]) for side in (0, 1))
        report(f"{name}, threads: {threads}", ours, "that release", theirs, faster=target)
    for process in processes:
        process.communicate()


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        serve(int(sys.argv[2]))
    else:
        for count in thread_counts():
            compare(sys.argv[1], count)
