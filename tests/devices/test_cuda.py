"""What only a GPU can show: other libraries' arrays, streams, capture, and large batches."""

import threading

import numpy as np
import pytest
from cases import RULES, assert_matches, gradient, normal, snapshot
from reference import Reference

import ort_optim as oo

pytestmark = pytest.mark.cuda


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    if not module.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return module


@pytest.fixture(params=["fused", "portable"])
def on_gpu(request):
    return {"device": "cuda:0", "kernels": request.param}


class InterfaceOnly:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


def test_pytorch_tensors_go_in_without_a_copy(torch, on_gpu):
    table = torch.nn.Parameter(torch.zeros(4, 3, device="cuda"))
    half = torch.zeros(9, dtype=torch.bfloat16, device="cuda")[1:]  # Not aligned for wide loads.
    optimizer = oo.Optimizer({"t": table, "h": half}, oo.SGD(lr=1), **on_gpu)
    indices = torch.tensor([[3], [3]], dtype=torch.int32, device="cuda")
    values = torch.arange(6.0, dtype=torch.float64, device="cuda").reshape(3, 1, 2).permute(2, 1, 0)
    optimizer.step({"t": oo.SparseGrad(indices, values), "h": torch.ones(9, device="cuda")[1:]})
    assert optimizer.params["t"] is table
    assert table.tolist() == [[0, 0, 0]] * 3 + [[-1, -5, -9]]
    assert half.tolist() == [-1] * 8


def test_cupy_and_the_array_interface(on_gpu):
    cupy = pytest.importorskip("cupy")
    a, b = cupy.zeros((2, 3), "float32"), cupy.zeros((2, 3), "float32")
    optimizer = oo.Optimizer({"a": a, "b": InterfaceOnly(b)}, oo.Adagrad(lr=1), **on_gpu)
    grad = cupy.arange(1, 7, dtype="float32").reshape(3, 2).T
    optimizer.step({"a": grad, "b": InterfaceOnly(cupy.ascontiguousarray(-grad))})
    assert (a.tolist(), b.tolist()) == ([[-1] * 3] * 2, [[1] * 3] * 2)
    sums = cupy.asarray(optimizer.state["a"]["sum"])
    assert sums.tolist() == [[1, 9, 25], [4, 16, 36]]
    optimizer.state["a"]["sum"] = grad
    assert sums.tolist() == grad.tolist()


def test_a_step_waits_for_the_stream_that_writes_its_arrays(torch, on_gpu):
    weights, grad = torch.zeros(1000, device="cuda"), torch.zeros(1000, device="cuda")
    optimizer = oo.Optimizer({"w": weights}, oo.SGD(lr=1), **on_gpu)
    optimizer.step({"w": grad})
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        grad.fill_(1)
        optimizer.step({"w": grad})
        assert weights.tolist() == [-1] * 1000
        torch.cuda._sleep(200_000_000)
        weights.fill_(10)
        optimizer.step({"w": np.ones(1000)})
        assert weights.tolist() == [9] * 1000


def test_arrays_in_the_wrong_place_are_refused(torch):
    gpu = torch.zeros(4, 2, device="cuda")
    with pytest.raises(ValueError, match="'w' is on a GPU"):
        oo.Optimizer({"w": gpu}, oo.SGD())
    with pytest.raises(ValueError, match="'w' is not contiguous"):
        oo.Optimizer({"w": gpu.T}, oo.SGD(), device="cuda")
    with pytest.raises(TypeError, match="'w' is float64"):
        oo.Optimizer({"w": gpu.double()}, oo.SGD(), device="cuda")
    with pytest.raises(ValueError, match="no device 'cuda:99'"):
        oo.Optimizer({"w": gpu}, oo.SGD(), device="cuda:99")
    optimizer = oo.Optimizer({"w": gpu}, oo.SGD(), device=gpu.device)
    with pytest.raises(IndexError, match="index 4, at position 1"):
        optimizer.step({"w": oo.SparseGrad(torch.tensor([0, 4], device="cuda"), gpu[:2])})


@pytest.mark.parametrize("rule", ["adagrad-options", "ensemble-counter", "ensemble-table", "adamw"])
def test_a_captured_step_follows_new_data_rates_shapes_and_threads(rule):
    random = np.random.default_rng(0)
    params = {kind: normal(random, 50, 12) for kind in ("dense", "sparse", "mean-padded")}
    references = {kind: Reference(weights, RULES[rule]) for kind, weights in params.items()}
    optimizer = oo.Optimizer(params, RULES[rule], device="cuda", kernels="fused", cuda_graph=True)
    for step, n in enumerate([300, 300, 7, 300, 300, 7]):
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


def test_portable_graphs_are_captured_when_dense_and_refused_when_sparse(torch):
    options = {"device": "cuda", "kernels": "portable", "cuda_graph": True}
    optimizer = oo.Optimizer({"w": np.zeros((2, 2), np.float32)}, oo.SGD(lr=1), **options)
    for value in (1.0, 2.0, 4.0):
        optimizer.step({"w": torch.full((2, 2), value, device="cuda")})
    with pytest.raises(ValueError, match="cannot capture the portable step of 'w'"):
        optimizer.step({"w": oo.SparseGrad([0], [[1, 1]])})
    np.testing.assert_array_equal(optimizer.params["w"], np.full((2, 2), -7))


def test_a_million_indices_repeat_exactly_and_agree_with_the_cpu():
    random = np.random.default_rng(0)
    weights = normal(random, 50_000, 24)
    grad = oo.SparseGrad(random.zipf(1.2, 1_200_000) % 50_000, normal(random, 1_200_000, 24))

    def run(device):
        optimizer = oo.Optimizer({"t": weights.copy()}, oo.RowwiseAdagrad(lr=0.5), device=device)
        optimizer.step({"t": grad})
        assert optimizer.kernels == "fused"
        return np.asarray(optimizer.params["t"])

    first = run("cuda")
    np.testing.assert_array_equal(first, run("cuda"))
    np.testing.assert_allclose(first, run("cpu"), atol=1e-4)


@pytest.mark.parametrize("kernels", ["fused", "portable"])
def test_past_two_to_the_31_elements(torch, kernels):
    if torch.cuda.mem_get_info()[0] < 10 * 2**30:
        pytest.skip("needs 10 GiB of GPU memory")
    table = torch.zeros(2**25 + 3, 64, device="cuda")
    optimizer = oo.Optimizer(
        {"t": table}, oo.RowwiseAdagrad(lr=0.5), device="cuda", kernels=kernels
    )
    optimizer.step({"t": oo.SparseGrad([2**25 + 2], np.ones((1, 64)))})
    assert table[-2:].mean(dim=1).tolist() == [0, -0.5]
