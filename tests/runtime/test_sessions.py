"""Many sets of parameters, the threads that serve them, and forked children."""

import gc
import os
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

import ort_optim as oo
from ort_optim.devices import ort
from ort_optim.runtime import sessions

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, or forks")


@pytest.fixture
def opened(monkeypatch):
    """Weak references to every session opened."""
    references, original = [], ort.open_session

    def record(*arguments):
        session = original(*arguments)
        references.append(weakref.ref(session))
        return session

    monkeypatch.setattr(ort, "open_session", record)
    return references


def in_turn(count, rounds, size=4, **options):
    params = {f"p{i}": np.zeros(size, np.float32) for i in range(count)}
    optimizer = oo.Optimizer(params, oo.SGD(lr=1), **options)
    for _ in range(rounds):
        for name in params:
            optimizer.step({name: np.full(size, -1, np.float32)})
    assert {value for array in params.values() for value in np.unique(array)} == {rounds}
    return optimizer


def thread_count():
    return len(os.listdir("/proc/self/task"))


@linux
@pytest.mark.parametrize("kernels", ["fused", "portable"])
def test_many_sets_in_turn_open_a_session_each_and_share_their_threads(kernels, opened):
    before = thread_count()
    optimizer = in_turn(60, 3, size=300_000, kernels=kernels, threads=8)
    assert (len(opened), optimizer.step_count) == (60, 180)
    assert thread_count() - before <= 7


@linux
def test_large_portable_steps_have_few_pools():
    before = thread_count()
    optimizer = in_turn(6, 1, size=2**20, kernels="portable", threads=8)
    assert 7 <= thread_count() - before <= 7 * sessions.POOLS
    assert optimizer.step_count == 6


def test_past_the_budget_memory_is_bounded_and_most_steps_still_find_their_session(
    opened, monkeypatch
):
    monkeypatch.setattr(sessions, "BUDGET", 0)
    optimizer = in_turn(sessions.ROOMY + 1, 20)
    gc.collect()
    assert sum(session() is not None for session in opened) == sessions.ROOMY
    assert len(opened) < optimizer.step_count / 4


def test_optimizers_on_several_threads_share_the_kernels_threads():
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(4) as pool:
        runs = [pool.submit(in_turn, 2, 50, 200_000, threads=n) for n in (2, 3, 5, 8)]
    assert [run.result().step_count for run in runs] == [100] * 4


FORKING = """
import ctypes, gc, os, signal, sys, threading
import numpy as np, ort_optim as oo

import onnxruntime
gc.freeze()  # Else each child would copy all that is imported, to collect it.
kernels, action, path, served = sys.argv[1:]
grads = {"w": np.full(2**18, -1, np.float32)}
optimizer = oo.Optimizer({"w": np.zeros(2**18, "f")}, oo.SGD(lr=1), kernels=kernels, threads=4)
optimizer.step(grads)
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 4
replica = oo.Replica(served, sess_options=options)
stop = threading.Event()

def train():
    while not stop.is_set():
        optimizer.step(grads)

if action == "beside a thread":
    threading.Thread(target=train).start()
# This stands in for the destructor that waits for ORT's telemetry thread, which is off in tests.
libc = ctypes.CDLL(None)
libc.on_exit(libc.abort, None)
codes = set()
for _ in range(8 if action == "beside a thread" else 1):
    if not os.fork():
        signal.alarm(10)
        try:
            if action != "drop":
                optimizer.step(grads)
                optimizer.save(path)
                assert set(np.unique(optimizer.params["w"])) == {optimizer.step_count}
        except RuntimeError as error:
            assert action == "beside a thread" and "forked in the middle" in str(error)
        if action != "exit":
            del optimizer, replica
            gc.collect()
        sys.exit(7)
    codes.add(os.waitstatus_to_exitcode(os.wait()[1]))
stop.set()
optimizer.step(grads)
print(codes, flush=True)
os._exit(0)
"""


@linux
@pytest.mark.parametrize("kernels", ["fused", "portable"])
@pytest.mark.parametrize("action", ["drop", "exit", "beside a thread"])
def test_a_forked_child_steps_and_ends_cleanly(kernels, action, tmp_path):
    command = [sys.executable, "-W", "ignore", "-c", FORKING, kernels, action, tmp_path / "run"]
    command.append(Path(__file__).parents[1] / "data/keys-v2.onnx")
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.stdout == "{7}\n", result.stderr


def test_a_forked_child_is_refused_its_parents_gpu(stand_in, monkeypatch):
    optimizer = oo.Optimizer({"w": np.zeros(2, np.float32)}, oo.SGD(), device="cuda")
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(RuntimeError, match="a forked child cannot use its parent's GPU"):
        optimizer.step({"w": [1, 1]})
    del optimizer
    gc.collect()
    assert stand_in.allocations
