"""The Python branches that only a GPU takes, on the stand-in. test_cuda.py needs a real card."""

import gc
import threading

import numpy as np
import pytest
from cases import RULES, assert_matches, batch, gradient, normal, snapshot, tower
from reference import Reference
from stand_in_gpu import Array

import ort_optim as oo
from ort_optim.runtime import selfcheck

pytestmark = pytest.mark.usefixtures("stand_in")


@pytest.mark.parametrize("kernels", ["fused", "portable"])
def test_another_librarys_arrays_are_updated_in_place_and_converted_by_it(kernels, stand_in):
    table = Array(stand_in, np.zeros((4, 2), np.float32))
    optimizer = oo.Optimizer({"t": table}, oo.SGD(lr=1), device="cuda", kernels=kernels)
    indices, values = Array(stand_in, np.int32([[3], [3]])), Array(stand_in, [[[1.0, 2]], [[3, 4]]])
    optimizer.step({"t": oo.SparseGrad(indices, values)})
    optimizer.step({"t": oo.SparseGrad(Array(stand_in, np.int64([])), [])})
    assert optimizer.params["t"] is table
    assert table.memory.tolist() == [[0, 0]] * 3 + [[-4, -6]]
    assert not stand_in.contexts


def test_a_host_array_is_uploaded_and_left_alone():
    weights = np.ones(3, np.float32)
    optimizer = oo.Optimizer({"w": weights}, oo.SGD(lr=1), device="cuda")
    optimizer.step({"w": [1, 2, 3]})
    assert (weights.tolist(), np.asarray(optimizer.params["w"]).tolist()) == ([1] * 3, [0, -1, -2])


def test_every_call_waits_for_the_stream_that_writes_its_arrays(stand_in, tmp_path):
    weights, grad = (Array(stand_in, np.zeros(3, np.float32)) for _ in range(2))
    optimizer = oo.Optimizer({"w": weights}, oo.SGD(lr=1), device="cuda")
    grad.fill_later(1)
    optimizer.step({"w": grad})
    assert weights.memory.tolist() == [-1] * 3
    weights.fill_later(10)
    optimizer.step({"w": np.ones(3)})
    assert weights.memory.tolist() == [9] * 3

    weights.fill_later(5)
    optimizer.save(tmp_path / "run")
    for overwrite in (
        lambda: optimizer.load(tmp_path / "run"),
        lambda: optimizer.params.__setitem__("w", [5, 5, 5]),
    ):
        weights.fill_later(0)
        overwrite()
        stand_in.finish(Array.STREAM)
        assert weights.memory.tolist() == [5] * 3


def test_a_second_card(stand_in):
    weights = Array(stand_in, np.zeros(2, np.float32), card=1)
    optimizer = oo.Optimizer({"w": weights}, oo.SGD(lr=1), device="cuda:1", kernels="fused")
    optimizer.step({"w": [1, 2]})
    assert (weights.memory.tolist(), stand_in.sessions[-1]["device_id"]) == ([-1, -2], "1")


def test_arrays_in_the_wrong_place_are_refused(stand_in):
    gpu = Array(stand_in, np.zeros((4, 2), np.float32))
    with pytest.raises(ValueError, match="'w' is on a GPU"):
        oo.Optimizer({"w": gpu}, oo.SGD())
    with pytest.raises(ValueError, match="'w' is on cuda:0, and the optimizer on cuda:1"):
        oo.Optimizer({"w": gpu}, oo.SGD(), device="cuda:1")
    with pytest.raises(ValueError, match="no device 'cuda:2'"):
        oo.Optimizer({"w": gpu}, oo.SGD(), device="cuda:2")
    optimizer = oo.Optimizer({"w": gpu}, oo.SGD(), device="cuda")
    with pytest.raises(IndexError, match="index 4, at position 1"):
        optimizer.step({"w": oo.SparseGrad(Array(stand_in, [0, 4]), np.ones((2, 2)))})
    gpu.read_only = True
    with pytest.raises(ValueError, match="'w' is read-only"):
        oo.Optimizer({"w": gpu}, oo.SGD(), device="cuda")


def test_a_full_card_is_a_memory_error_and_dropped_optimizers_free_theirs(stand_in):
    with pytest.raises(MemoryError, match="cuMemAlloc"):
        oo.Optimizer({"w": np.zeros(2**30 + 1, np.float32)}, oo.SGD(), device="cuda")
    optimizer = oo.Optimizer({"w": np.ones(9, np.float32)}, oo.AdamW(), device="cuda")
    optimizer.step({"w": np.ones(9)})
    assert stand_in.allocations
    del optimizer
    gc.collect()
    assert not stand_in.allocations


@pytest.mark.parametrize("rule", ["adagrad-options", "ensemble-table"])
def test_a_captured_step_follows_new_data_rates_shapes_and_threads(rule):
    random = np.random.default_rng(0)
    params = {kind: normal(random, 50, 12) for kind in ("dense", "sparse", "mean-padded")}
    references = {kind: Reference(weights, RULES[rule]) for kind, weights in params.items()}
    optimizer = oo.Optimizer(params, RULES[rule], device="cuda", kernels="fused", cuda_graph=True)
    for step, n in enumerate([900, 900, 7, 900, 900, 7]):
        grads = {kind: gradient(random, kind, (50, 12), n) for kind in params}
        optimizer.set_learning_rate(0.1 * (step + 1))
        if step == 3:
            thread = threading.Thread(target=optimizer.step, args=(grads,))
            thread.start()
            thread.join()
        else:
            optimizer.step(grads)
        for kind, reference in references.items():
            reference.step(grads[kind], lr=0.1 * (step + 1))
    for kind, reference in references.items():
        assert_matches(optimizer, kind, reference, 1e-4)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="'dense' is not finite"):
        optimizer.step(grads | {"dense": np.full((50, 12), np.nan)})
    assert snapshot(optimizer) == before


def test_a_portable_sparse_step_is_not_captured():
    options = {"device": "cuda", "kernels": "portable", "cuda_graph": True}
    optimizer = oo.Optimizer({"w": np.zeros((2, 2), np.float32)}, oo.SGD(lr=1), **options)
    with pytest.raises(ValueError, match="cannot capture the portable step of 'w'"):
        optimizer.step({"w": oo.SparseGrad([0], [[1, 1]])})


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_a_trainer_takes_batches_from_the_gpu(cuda_graph, stand_in):
    on_cpu, on_gpu = (
        oo.Trainer(tower()[0], oo.Adagrad(lr=0.1), loss="cross_entropy", **options)
        for options in ({}, {"device": "cuda", "cuda_graph": cuda_graph})
    )
    for seed, size in enumerate([6, 6, 3, 6]):
        inputs, target = batch(seed, size)
        ids = Array(stand_in, 0 * inputs["ids"])
        stand_in.queues[Array.STREAM].append(lambda: np.copyto(ids.memory, inputs["ids"]))  # noqa: B023
        assert on_gpu.step({"ids": ids}, Array(stand_in, target)) == on_cpu.step(inputs, target)
    np.testing.assert_allclose(on_gpu.predict({"ids": ids}), on_cpu.predict(inputs), 1e-5)


def test_auto_warns_once_and_goes_portable_if_the_fused_kernels_disagree(monkeypatch):
    honest = selfcheck._weights_after_two_steps

    def spoiled(device, library):
        return {name: w + (library is not None) for name, w in honest(device, library).items()}

    monkeypatch.setattr(selfcheck, "_weights_after_two_steps", spoiled)
    with pytest.warns(RuntimeWarning, match="wrong numbers") as caught:
        used = [oo.Optimizer({"w": np.ones(1, "f")}, oo.SGD(), device="cuda").kernels for _ in "ab"]
    assert (used, len(caught)) == (["portable"] * 2, 1)
