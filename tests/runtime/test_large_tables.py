"""A sparse step costs what it touches, however large the table."""

import subprocess
import sys

import numpy as np
import pytest

import ort_optim as oo


@pytest.mark.parametrize("shape", [(2**25 + 3, 64), (2**32 + 3,)], ids=str)
@pytest.mark.parametrize("kernels", ["fused", "portable"])
def test_past_two_to_the_31_elements(kernels, shape, tmp_path):
    # Sparse files: only the pages that the step touches take any room.
    table = np.memmap(tmp_path / "table", np.float32, "w+", shape=shape)
    sums = np.memmap(tmp_path / "sums", np.float32, "w+", shape=shape[0])
    rule, state = oo.RowwiseAdagrad(lr=0.5), {"t": {"sum": sums}}
    optimizer = oo.Optimizer({"t": table}, rule, kernels=kernels, state=state)
    last = shape[0] - 1
    optimizer.step({"t": oo.SparseGrad([last, 1, last] * 30, np.ones((90, *shape[1:])))})
    rows = [0, 1, 2, last - 1, last]
    np.testing.assert_allclose(table[rows].reshape(5, -1).mean(axis=1), [0, -0.5, 0, 0, -0.5], 1e-6)
    np.testing.assert_allclose(sums[rows], [0, 900, 0, 0, 3600], 1e-6)


PEAK_GROWTH = """
import resource, sys
import numpy as np, ort_optim as oo

def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024

def run(rows):
    rules = {
        "adagrad": oo.Adagrad(),
        "half": oo.RowwiseAdagrad(),
        "ensemble": oo.EnsembleRowwiseAdagrad(step_ema=1, warm_start=False),
        "table": oo.EnsembleRowwiseAdagrad(mode="table", warm_start=False),
    }
    # Untouched zeros take no memory, and a copy of them would.
    params = {n: np.zeros((rows, 64), np.float16 if n == "half" else np.float32) for n in rules}
    optimizer = oo.Optimizer(params, rules, kernels=sys.argv[1], clip_norm=1)
    for _ in range(2):
        optimizer.step(dict.fromkeys(rules, oo.SparseGrad([0, 5, 0], np.ones((3, 64)))))

run(8)
before = peak()
run(2_000_000)
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
@pytest.mark.parametrize("kernels", ["fused", "portable"])
def test_no_table_is_copied(kernels):
    mebibytes = subprocess.check_output([sys.executable, "-c", PEAK_GROWTH, kernels])
    assert int(mebibytes) < 64  # The smallest table is 244.
