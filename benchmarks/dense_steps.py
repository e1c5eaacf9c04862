"""Dense Adagrad on the CPU, beside PyTorch's fused step."""

from __future__ import annotations

import numpy as np
import peers
import torch
from harness import Step, interleave, report

import ort_optim as oo

# A step reads the gradient, and reads and writes the weights and the accumulator.
BYTES_AN_ELEMENT = 20


def contenders(
    count: int, size: int, threads: int, nonfinite: str = "raise", fresh: bool = False
) -> dict[str, Step]:
    random = np.random.default_rng(0)
    grads = {f"p{i}": random.standard_normal(size, "f") for i in range(count)}
    params = {name: np.full(size, 0.1, "f") for name in grads}
    optimizer = oo.Optimizer(
        params, oo.Adagrad(), kernels="fused", threads=threads, nonfinite=nonfinite
    )
    peer = peers.dense_adagrad([torch.from_numpy(grad) for grad in grads.values()], fused=True)
    # An array that comes twice in a row stays bound. Other views of it count as new arrays.
    turns = [grads, {name: grad[:] for name, grad in grads.items()} if fresh else grads]
    return {"ours": lambda call: optimizer.step(turns[call % 2]), "peer": peer}


def dense(threads: int) -> None:
    size = 2**24
    # The yardstick has the step's pattern of reads and writes in place, and next to no arithmetic.
    a, b = (torch.from_numpy(np.full(2 * size, 0.1, "f")) for _ in range(2))
    steps = contenders(1, size, threads, "allow") | {"memory": lambda _: a.add_(b)}
    seconds = interleave(steps)
    report(
        'dense, 16M elements, nonfinite="allow"',
        seconds["ours"],
        "PyTorch",
        seconds["peer"],
        faster=1,
    )
    moved, limit = size * BYTES_AN_ELEMENT / seconds["ours"], 3 * a.nbytes / seconds["memory"]
    print(f"  {moved / 1e9:.1f} GB/s, {moved / limit:.0%} of the {limit / 1e9:.1f} GB/s of a += b")

    for count, size, fresh, target in [
        (1, 2**24, False, None),
        (1, 4096, False, 3),
        (1, 4096, True, 3),
        (100, 4096, False, 3),
        (100, 4096, True, 3),
    ]:
        steps = contenders(count, size, threads, fresh=fresh)
        seconds = interleave(steps, calls=8 if size > 4096 else 200)
        work = f"dense, {count} x {size:,} elements{', new arrays each step' if fresh else ''}"
        report(work, seconds["ours"], "PyTorch", seconds["peer"], faster=target)
