"""Arrays belong to the caller, who may move, close or refill them."""

import subprocess
import sys
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest
from cases import snapshot

import ort_optim as oo

torch = pytest.importorskip("torch")


def replace_data(model):
    model.weight.data = model.weight.data.clone()


@pytest.fixture(params=["fused", "portable"])
def trained(request):
    """A layer of zeros, its optimizer, and a step that adds one to every weight."""
    model = torch.nn.Linear(300, 200, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = oo.Optimizer(dict(model.named_parameters()), oo.SGD(lr=1), kernels=request.param)
    grads = {"weight": np.full((200, 300), -1, np.float32)}
    return model, optimizer, lambda: optimizer.step(grads)


@pytest.mark.parametrize("move", [torch.nn.Module.share_memory, replace_data])
def test_every_call_follows_a_tensor_that_moves(move, trained, tmp_path):
    model, optimizer, step = trained
    for call, expected in [
        (step, 1),
        (step, 2),
        (lambda: optimizer.params.__setitem__("weight", np.full((200, 300), 7)), 7),
        (lambda: (model.weight.data.fill_(5), optimizer.save(tmp_path / "run")), 5),
        (step, 6),
        (lambda: optimizer.load(tmp_path / "run"), 5),
    ]:
        call()
        assert model.weight.unique().tolist() == [expected]
        replace_data(model)
        optimizer.save(tmp_path / "other")
        move(model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.half(), r"was float32 \(200, 300\), and has become float16"),
        (lambda data: data[:5], r"has become float32 \(5, 300\)"),
        (lambda data: data.view(300, 200).T, "is not C-contiguous"),
    ],
)
def test_a_tensor_that_cannot_be_followed_is_refused_until_it_can(change, message, trained):
    model, optimizer, step = trained
    step()
    data = model.weight.data
    model.weight.data = change(data)
    with pytest.raises(ValueError, match=f"parameter 'weight' .*{message}"):
        step()
    model.weight.data = data
    step()
    assert (optimizer.step_count, data.unique().tolist()) == (2, [2])


def test_a_tensor_whose_storage_was_freed_is_refused(trained):
    model, _, step = trained
    model.weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="'weight' has no memory"):
        step()


def test_tensors_that_come_to_share_memory_are_refused():
    a, b = torch.zeros(2), torch.zeros(2)
    optimizer = oo.Optimizer({"a": a, "b": b}, oo.SGD())
    b.data = a
    with pytest.raises(ValueError, match="share memory"):
        optimizer.step({"a": [1, 1]})


def test_a_numpy_view_of_a_tensor_that_moved_is_refused():
    tensor = torch.zeros(4)
    optimizer = oo.Optimizer({"w": tensor.numpy()[1:]}, oo.SGD())
    tensor.share_memory_()
    with pytest.raises(ValueError, match="'w' is a view of a tensor that has moved"):
        optimizer.step({"w": np.ones(3)})


def test_an_array_cannot_be_resized_under_an_optimizer():
    weights = np.zeros(4, np.float32)
    optimizer = oo.Optimizer({"w": weights}, oo.SGD(lr=1))
    with pytest.raises(ValueError, match="cannot resize"):
        weights.resize(10**6, refcheck=False)
    optimizer.step({"w": np.ones(4)})
    assert weights.tolist() == [-1] * 4


@pytest.mark.parametrize("closed", ["parameter 'w'", "state 'sum' of 'w'"])
def test_a_closed_map_is_refused(closed, tmp_path):
    table, sums = (np.memmap(tmp_path / name, np.float32, "w+", shape=(9, 2)) for name in "ts")
    optimizer = oo.Optimizer({"w": table[1:]}, oo.Adagrad(), state={"w": {"sum": sums[1:]}})
    optimizer.step({"w": np.ones((8, 2))})
    optimizer.save(tmp_path / "run")
    (table if closed == "parameter 'w'" else sums)._mmap.close()
    for call in (
        lambda: optimizer.step({"w": np.ones((8, 2))}),
        lambda: optimizer.save(tmp_path / "run"),
        lambda: optimizer.load(tmp_path / "run"),
        lambda: optimizer.params.__setitem__("w", np.ones((8, 2))),
    ):
        with pytest.raises(ValueError, match=f"{closed} lies in a memory map that was closed"):
            call()


def test_closed_shared_memory_is_refused():
    memory = SharedMemory(create=True, size=16)
    weights = np.ndarray(4, np.float32, memory.buf)
    optimizer = oo.Optimizer({"w": weights}, oo.SGD())
    memory.close()
    memory.unlink()
    for call in (lambda: optimizer.step({}), lambda: oo.Optimizer({"w": weights}, oo.SGD())):
        with pytest.raises(ValueError, match="memory map that was closed"):
            call()


def test_pytorch_learns_of_every_write_and_of_nothing_else(tmp_path):
    params = {name: torch.ones(2, requires_grad=True) for name in ("w", "other")}
    optimizer = oo.Optimizer(params, oo.SGD(), nonfinite="skip")
    optimizer.save(tmp_path / "run")
    for write in (
        lambda: optimizer.step({"w": [1, 1]}),
        lambda: optimizer.load(tmp_path / "run"),
        lambda: optimizer.params.__setitem__("w", [3, 3]),
    ):
        loss = (params["w"] ** 2).sum()
        optimizer.step({"other": [1, 1]})
        optimizer.step({"w": [np.nan, 1]})
        loss.backward(retain_graph=True)
        write()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    def __setitem__(self, key, value):
        raise NotImplementedError


def read_only(values):
    array = np.array(values)
    array.flags.writeable = False
    return OnlyDLPack(array)


def negated(values):
    return torch._neg_view(-torch.tensor(values))


@pytest.mark.parametrize("form", [negated, read_only])
def test_negated_and_read_only_arrays_are_read_rightly_and_never_written(form, backend):
    optimizer = oo.Optimizer({"w": np.zeros(3, np.float32)}, oo.SGD(lr=1), **backend)
    optimizer.params["w"] = form([10.0, 20, 30])
    optimizer.step({"w": form([1.0, 2, 3])})
    optimizer.step({"w": oo.SparseGrad(form([2]), form([4.0]), weights=form([2.0]))})
    assert np.asarray(optimizer.params["w"]).tolist() == [9, 18, 19]
    with pytest.raises(ValueError, match=r"'w' is (a negated view|read-only)"):
        oo.Optimizer({"w": form(np.ones(2, np.float32))}, oo.SGD())


def test_a_gradient_that_pytorch_keeps_no_memory_for():
    optimizer = oo.Optimizer({"w": np.ones(3, np.float32)}, oo.SGD(lr=1))
    before = snapshot(optimizer)[1]
    optimizer.step({"w": torch._efficientzerotensor(3)})
    assert snapshot(optimizer) == (1, before)


# With SGD at rate 1 and a gradient of -1, a step that is applied adds 1 for each of its indices.
REFILLING = """
import sys, threading
import numpy as np, ort_optim as oo

n, role = 2**16, sys.argv[2]
params = {"first": np.zeros(1, "f"), "table": np.zeros((50, 1), "f"), "last": np.zeros(1, "f")}
optimizer = oo.Optimizer(params, oo.SGD(lr=1), kernels=sys.argv[1], threads=1)
arrays = {"indices": np.arange(n) % 50, "offsets": np.arange(n + 1)}
grad = oo.SparseGrad(values=np.full((n, 1), -1, "f"), **arrays)
stop, target = threading.Event(), arrays[role][-2000:-1]
fills = np.repeat([target, target, target, target + 2**40], 50, 0).reshape(4, 50, -1)

def refill():
    view = np.lib.stride_tricks.as_strided(target, fills.shape[1:], (0, 8))
    while not stop.is_set():
        for fill in fills:
            view[...] = fill

thread = threading.Thread(target=refill)
thread.start()
try:
    for _ in range(int(sys.argv[3])):
        params["table"][:] = 0
        try:
            applied = optimizer.step({"first": [-1], "table": grad, "last": [-1]})
        except (IndexError, ValueError):
            applied = False
        assert params["table"].sum() == n * applied
        assert params["first"] == params["last"] == optimizer.step_count
finally:
    stop.set()
"""


@pytest.mark.parametrize("role", ["indices", "offsets"])
@pytest.mark.parametrize(("kernels", "steps"), [("fused", 600), ("portable", 100)])
def test_another_thread_refilling_a_gradient_gives_a_step_or_an_error(kernels, steps, role):
    command = [sys.executable, "-c", REFILLING, kernels, role, str(steps)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
