"""What this machine is, and what its memory allows."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from harness import Step, interleave

from ort_optim import kernels


@functools.cache
def _library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_suffix(".c"), f"{folder}/limits.so"
        flags = ["-O3", "-march=native", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", built], check=True)
        return ctypes.CDLL(built)


def _call(name: str, *arguments: np.ndarray | int) -> Step:
    given = [ctypes.c_int64(a) if isinstance(a, int) else a.ctypes for a in arguments]
    function = getattr(_library(), name)
    return lambda _: function(*given)


def traffic(rows: int, values: np.ndarray, batches: np.ndarray) -> Step:
    """On one thread. The touched rows are found beforehand."""
    width = values.shape[1]
    table, state = np.full((rows, width), 0.1, "f"), np.full(rows, 0.1, "f")
    steps = [
        _call("traffic", values, values.size, table, state, touched, len(touched), width)
        for touched in map(np.unique, batches)
    ]
    return lambda call: steps[call % len(steps)](call)


def _field(path: str, name: str) -> str | None:
    found = Path(path).exists() and re.search(rf"{name}\s*:\s*(.*)", Path(path).read_text())
    return found[1] if found else None


def describe_machine() -> str:
    """A hypervisor can turn store bypass off behind the kernel's back, so it is also timed."""
    places, target = np.arange(2048, dtype=np.uint32), np.zeros(4096, np.uint32)[512:]
    seconds = interleave({k: _call("stores", places, target, 2048, int(k)) for k in "01"}, rounds=2)
    return (
        f"{_field('/proc/cpuinfo', 'model name') or platform.machine()} "
        f"(family {_field('/proc/cpuinfo', 'cpu family')}), {kernels.load('cpu').variant} kernels\n"
        f"Store bypass: {_field('/proc/self/status', 'Speculation_Store_Bypass')}; stores to "
        f"loaded addresses take {seconds['1'] / seconds['0']:.1f} times as long as others"
    )
