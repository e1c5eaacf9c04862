"""The runtime: in-place steps, groups, rates, state, threads, and what people ordinarily pass."""

import inspect
import threading
import weakref

import numpy as np
import pytest
from cases import RULES, assert_matches, gradient, normal, snapshot, tower
from reference import Reference

import ort_optim as oo
from ort_optim.devices import ort


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.fixture
def sessions(monkeypatch):
    """Weak references to every session opened."""
    opened, original = [], ort.open_session

    def record(*arguments):
        session = original(*arguments)
        opened.append(weakref.ref(session))
        return session

    monkeypatch.setattr(ort, "open_session", record)
    return opened


def test_public_names():
    assert set(oo.__all__) == {
        "Adagrad", "RowwiseAdagrad", "EnsembleRowwiseAdagrad", "SGD",
        "Adam", "AdamW", "PartialRowwiseAdam", "OrtAdamW",
        "CounterRowwiseAdagrad", "CowClipRowwiseAdagrad", "GlobalDecayRowwiseAdagrad",
        "Optimizer", "SparseGrad", "Trainer", "build_graph", "Param", "library_path",
        "OneCycle", "LinearLR", "WarmupLR", "WarmupDecayLR", "WarmupCosineLR", "LRRangeTest",
        "schedule_from_config", "Loss", "LoRA", "with_head", "joined", "Keys", "Replica",
    }  # fmt: skip


@pytest.mark.parametrize("kernels", ["fused", "portable"])
def test_the_callers_own_array_is_updated(kernels):
    table = ones(3, 2)
    optimizer = oo.Optimizer({"t": table}, oo.SGD(lr=0.25), kernels=kernels)
    optimizer.step({"t": oo.SparseGrad([2, 2], ones(2, 2))})
    np.testing.assert_array_equal(table, [[1, 1], [1, 1], [0.5, 0.5]])
    assert optimizer.params["t"] is table
    assert (optimizer.kernels, optimizer.device) == (kernels, "cpu")


def test_groups_mix_rules_and_the_first_match_wins(backend):
    random = np.random.default_rng(0)
    rules = {"emb.*": RULES["ensemble-counter"], "w[0]": RULES["adamw"], "*": RULES["adagrad"]}
    params = {name: normal(random, 5, 3) for name in ("bias", "emb.a", "w[0]", "emb.b")}
    chosen = {"bias": "*", "emb.a": "emb.*", "w[0]": "w[0]", "emb.b": "emb.*"}
    references = {name: Reference(params[name], rules[chosen[name]]) for name in params}
    optimizer = oo.Optimizer(params, rules, **backend)
    for step in range(6):  # The kind of gradient may change from step to step.
        grads = {name: gradient(random, ["dense", "sum"][step % 2], (5, 3)) for name in params}
        optimizer.step(grads)
        for name, reference in references.items():
            reference.step(grads[name])
    for name, reference in references.items():
        assert_matches(optimizer, name, reference)


def test_many_parameters_report_the_right_one(backend):
    params = {f"p{i}": ones(2) for i in range(140)}
    optimizer = oo.Optimizer(params, oo.SGD(lr=1), clip_norm=280**0.5 / 2, **backend)
    with pytest.raises(ValueError, match="'p133'"):
        optimizer.step({name: ones(2) for name in params} | {"p133": [np.nan, 0]})
    optimizer.step({name: ones(2) for name in params})
    np.testing.assert_allclose([np.asarray(w) for w in optimizer.params.values()], 0.5, rtol=1e-5)


def test_a_parameter_without_a_gradient_is_left_alone(backend):
    rule = oo.EnsembleRowwiseAdagrad(mode="table", step_ema=1, weight_decay=0.5, warm_start=False)
    optimizer = oo.Optimizer({"a": ones(2, 2), "b": ones(2, 2)}, rule, **backend)
    before = snapshot(optimizer)[1]
    for grads in ({"a": ones(2, 2)}, {"a": ones(2, 2), "b": None}, {}):
        optimizer.step(grads)
    count, after = snapshot(optimizer)
    assert count == 3
    assert {key for key in after if after[key] != before[key]} == {"a", ("a", "sum"), ("a", "slow")}


def test_rates_take_effect_at_the_next_step_in_the_same_session(backend, sessions):
    rules = {"a": oo.SGD(lr=0.5), "*": oo.SGD(lr=0.25)}
    optimizer = oo.Optimizer({"a": ones(1), "b": ones(1)}, rules, **backend)

    def step():
        optimizer.step({"a": [1], "b": [1]})
        return [np.asarray(weights).item() for weights in optimizer.params.values()]

    assert step() == [0.5, 0.75]
    with pytest.raises(ValueError, match="group="):
        optimizer.get_learning_rate()
    optimizer.set_learning_rate(np.float32(2), group="*")
    assert (optimizer.get_learning_rate("a"), optimizer.get_learning_rate(group="*")) == (0.5, 2)
    assert step() == [0, -1.25]
    optimizer.set_learning_rate(lambda taken: taken * 10)
    assert optimizer.get_learning_rate() == 20
    assert step() == [-20, -21.25]
    optimizer.set_learning_rate(np.array(0.1))
    assert optimizer.get_learning_rate() == 0.1
    assert len(sessions) == 1


def test_the_first_update_uses_a_schedule_at_zero():
    weights = np.zeros(1, np.float32)
    optimizer = oo.Optimizer({"w": weights}, oo.SGD(lr=oo.OneCycle(1, 3, cycle_first_step_size=2)))
    positions = [optimizer.step({"w": [-1]}) and weights.item() for _ in range(6)]
    assert positions == [1, 3, 6, 8, 9, 10]


def test_batch_sizes_share_a_session(sessions):
    optimizer = oo.Optimizer({"t": ones(40, 2)}, oo.SGD(lr=1))
    sizes = [3, 9000, 0, 3, 5, 9000]
    for n in sizes:
        optimizer.step({"t": oo.SparseGrad(np.zeros(n, int), ones(n, 2))})
    assert optimizer.params["t"][0, 0] == 1 - sum(sizes)
    assert len(sessions) == 1


def test_weights_and_state_can_be_replaced(backend):
    optimizer = oo.Optimizer({"w": ones(2)}, oo.Adagrad(lr=1, lr_decay=1), **backend)
    optimizer.step({"w": [1, 1]})
    optimizer.params["w"] = [10, 20]
    optimizer.state["w"]["sum"] = np.array([9.0, 0.0])
    optimizer.step_count = 3
    optimizer.step({"w": [4, 2]})
    np.testing.assert_allclose(optimizer.params["w"], [10 - 0.8 / 4, 20 - 1 / 4])
    with pytest.raises(ValueError, match=r"\['sum'\] has shape \(2,\), got \(1,\)"):
        optimizer.state["w"]["sum"] = [1]
    with pytest.raises(ValueError, match="there is no params"):
        optimizer.params["x"] = [1, 1]


def test_steps_from_several_threads_all_count(backend):
    optimizer = oo.Optimizer({"t": ones(4, 8)}, oo.SGD(lr=1), **backend)

    def work(row):
        for _ in range(50):
            optimizer.step({"t": oo.SparseGrad([row] * (row + 1), ones(row + 1, 8))})

    threads = [threading.Thread(target=work, args=(row,)) for row in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert optimizer.step_count == 200
    np.testing.assert_array_equal(np.asarray(optimizer.params["t"])[:, 0], [-49, -99, -149, -199])


@pytest.mark.parametrize("rule", ["adagrad", "rowwise-l2", "ensemble-table-late", "adamw"])
def test_fused_results_are_identical_on_any_number_of_threads(rule):
    def run(threads):
        random = np.random.default_rng(0)
        params = {"dense": normal(random, 3001, 37), "sum": normal(random, 3001, 37)}
        optimizer = oo.Optimizer(params, RULES[rule], kernels="fused", threads=threads, clip_norm=1)
        for _ in range(3):
            optimizer.step({kind: gradient(random, kind, (3001, 37), 70_000) for kind in params})
        return snapshot(optimizer)

    assert run(1) == run(2) == run(7)


VALUES = np.arange(12, dtype=np.float32).reshape(4, 3)
ORDINARY = {
    "int32": lambda: oo.SparseGrad(np.array([4, 1, 4, 0], np.int32), VALUES),
    "uint8": lambda: oo.SparseGrad(np.array([4, 1, 4, 0], np.uint8), VALUES),
    "uint64": lambda: oo.SparseGrad(np.array([4, 1, 4, 0], np.uint64), VALUES),
    "lists": lambda: oo.SparseGrad([4, 1, 4, 0], VALUES.tolist()),
    "batch by length": lambda: oo.SparseGrad([[4, 1], [4, 0]], VALUES.reshape(2, 2, 3)),
    "float64": lambda: oo.SparseGrad([4, 1, 4, 0], VALUES.astype(np.float64)),
    "float16": lambda: oo.SparseGrad([4, 1, 4, 0], VALUES.astype(np.float16)),
    "big-endian": lambda: oo.SparseGrad(np.array([4, 1, 4, 0], ">i8"), VALUES.astype(">f4")),
    "strided": lambda: oo.SparseGrad(np.array([0, 4, 1, 4])[::-1], np.asfortranarray(VALUES)),
    "read-only": lambda: oo.SparseGrad([4, 1, 4, 0], np.broadcast_to(VALUES, (4, 3))),
    "bags of one length": lambda: oo.SparseGrad(
        [[4, -1], [1, 1], [-1, 4], [0, -1]], VALUES, pooling="mean", padding_idx=np.array(-1)
    ),
    "dense": lambda: np.array([[9, 10, 11], [3, 4, 5], [0] * 3, [0] * 3, [6, 8, 10]], order="F"),
}


@pytest.mark.parametrize("form", ORDINARY)
def test_ordinary_forms_of_a_gradient(form, backend):
    optimizer = oo.Optimizer({"t": np.zeros((5, 3), np.float32)}, oo.SGD(lr=1), **backend)
    optimizer.step({"t": ORDINARY[form]()})
    expected = [[9, 10, 11], [3, 4, 5], [0, 0, 0], [0, 0, 0], [6, 8, 10]]
    np.testing.assert_array_equal(-np.asarray(optimizer.params["t"]), expected)


def test_a_buffer_that_is_filled_again_between_steps(backend):
    optimizer = oo.Optimizer({"t": np.zeros(3, np.float32)}, oo.SGD(lr=1), **backend)
    buffer, other, strided = ones(3), 100 * ones(3), ones(6)[::2]
    total = 0
    for step, grad in enumerate([buffer] * 3 + [other, buffer, buffer] + [strided] * 3):
        grad += step
        total += grad[0]
        optimizer.step({"t": grad})
    np.testing.assert_array_equal(optimizer.params["t"], [-total] * 3)


def test_gradients_are_not_kept_alive():
    optimizer = oo.Optimizer({"t": ones(50_000)}, oo.SGD())
    grad = ones(50_000)
    optimizer.step({"t": grad})
    reference = weakref.ref(grad)
    del grad
    assert reference() is None


def test_a_large_strided_gradient(backend):
    grad = normal(np.random.default_rng(0), 300, 200).T
    optimizer = oo.Optimizer({"w": np.zeros((200, 300), np.float32)}, oo.SGD(lr=1), **backend)
    optimizer.step({"w": grad})
    np.testing.assert_array_equal(optimizer.params["w"], -grad)


@pytest.mark.parametrize("size", [4, 50_000])
def test_a_gradient_may_be_another_parameter(size, backend):
    optimizer = oo.Optimizer({"a": ones(size), "b": 4 * ones(size)}, oo.SGD(lr=0.5), **backend)
    optimizer.step({"a": optimizer.params["b"], "b": optimizer.params["a"]})
    assert [set(np.asarray(w)) for w in optimizer.params.values()] == [{-1}, {3.5}]


@pytest.mark.parametrize("rule", ["adagrad", "rowwise-decoupled-max-norm", "ensemble-counter"])
def test_an_empty_batch_is_a_step_that_touches_nothing(rule, backend):
    optimizer = oo.Optimizer({"t": ones(3, 2)}, RULES[rule], clip_norm=1, **backend)
    before = snapshot(optimizer)[1]
    for grad in (
        oo.SparseGrad([], []),
        oo.SparseGrad(np.zeros((0, 4), int), np.zeros((0, 4, 2)), weights=[]),
        oo.SparseGrad([], [], offsets=[0]),
        oo.SparseGrad([], ones(2, 2), offsets=[0, 0, 0], pooling="mean"),
        oo.SparseGrad([1, 1], np.full((2, 2), np.nan), padding_idx=1),
    ):
        assert optimizer.step({"t": grad})
    assert snapshot(optimizer) == (5, before)


def test_pytorch_tensors_are_updated_in_place():
    torch = pytest.importorskip("torch")
    table = torch.nn.Embedding(4, 2)
    expected = table.weight.detach().clone()
    expected[3] -= 2
    optimizer = oo.Optimizer(dict(table.named_parameters()), oo.SGD(lr=torch.tensor(1.0)))
    values = torch.ones(2, 2, dtype=torch.bfloat16, requires_grad=True)
    optimizer.step({"weight": oo.SparseGrad(torch.tensor([3, 3], dtype=torch.int32), values)})
    assert torch.equal(table.weight, expected)
    with pytest.raises(TypeError, match="SparseGrad"):
        optimizer.step({"weight": expected.to_sparse()})


@pytest.mark.parametrize("kernels", ["fused", "portable"])
def test_memory_mapped_weights_and_state_train_in_place(kernels, tmp_path):
    table, sums = (np.memmap(tmp_path / name, np.float32, "w+", shape=(9, 2)) for name in "ts")
    state = {"t": {"sum": sums}}
    optimizer = oo.Optimizer({"t": table}, oo.Adagrad(lr=0.5), kernels=kernels, state=state)
    optimizer.step({"t": oo.SparseGrad([8], [[3, -2]])})
    table.flush()
    sums.flush()
    assert np.fromfile(tmp_path / "t", np.float32).tolist() == [0] * 16 + [-0.5, 0.5]
    assert np.fromfile(tmp_path / "s", np.float32).tolist() == [0] * 16 + [9, 4]


def test_colliding_names(backend):
    names = ["a", "a.sum", "a.new", "a.grad", "step", "status", "learning_rate", "scale", "report"]
    optimizer = oo.Optimizer(
        {n: i * ones(2) for i, n in enumerate(names)}, oo.Adagrad(lr=1), **backend
    )
    optimizer.step({name: (i + 1) * ones(2) for i, name in enumerate(names)})
    for i, name in enumerate(names):
        np.testing.assert_allclose(optimizer.params[name], i - 1, atol=1e-6)
        np.testing.assert_array_equal(optimizer.state[name]["sum"], (i + 1) ** 2)


def test_assigning_a_step_option_takes_effect(backend):
    optimizer = oo.Optimizer({"w": np.zeros(2, np.float32)}, oo.SGD(lr=1), **backend)
    for name, value, grad, change in [
        ("seed", 5, [3, 4], [3, 4]),
        ("clip_norm", 2.5, [3, 4], [1.5, 2]),
        ("clip_value", 1.75, [3, 4], [1.5, 1.75]),
        ("clip_norm", None, [3, 4], [1.75, 1.75]),
        ("nonfinite", "skip", [np.nan, 4], [0, 0]),
    ]:
        before = np.array(optimizer.params["w"])
        setattr(optimizer, name, value)
        optimizer.step({"w": grad})
        np.testing.assert_allclose(before - np.asarray(optimizer.params["w"]), change, atol=1e-5)
        assert getattr(optimizer, name) == value
    with pytest.raises(ValueError, match="clip_value must be above 0"):
        optimizer.clip_value = -1
    assert optimizer.clip_value == 1.75


def test_assigning_any_other_option_is_refused_with_the_call_to_use():
    optimizer = oo.Optimizer({"w": ones(2)}, oo.AdamW())
    trainer = oo.Trainer(tower()[0], oo.SGD(), loss="cross_entropy")
    for owner in (optimizer, trainer):
        options = set(inspect.signature(type(owner)).parameters) - {"model"}
        for name in options - {"nonfinite", "clip_norm", "clip_value", "loss_scale", "seed"}:
            with pytest.raises(AttributeError, match=f"{name} cannot be assigned: (pass|assign)"):
                setattr(owner, name, 1)
        with pytest.raises(AttributeError, match="set_learning_rate"):
            owner.lr = 0.1
        with pytest.raises(AttributeError, match="give weight_decay= to the rule"):
            owner.weight_decay = 0.1
        owner.best_loss = 3
        assert owner.best_loss == 3


def test_a_subclass_may_give_an_option_a_meaning():
    class Mine(oo.Optimizer):
        lr = property(oo.Optimizer.get_learning_rate, oo.Optimizer.set_learning_rate)

        def __init__(self, threads):
            self.threads = threads
            super().__init__({"w": ones(1)}, oo.SGD(), threads=threads)

    optimizer = Mine(1)
    optimizer.lr = 0.5
    assert (optimizer.get_learning_rate(), optimizer.threads) == (0.5, 1)


def test_an_exact_name_means_only_itself():
    params = {name: ones(1) for name in ("a[0]", "a0", "b0")}
    rules = {"a[0]": oo.SGD(lr=1), "b[0]": oo.SGD(lr=2), "*": oo.SGD(lr=3)}
    oo.Optimizer(params, rules).step(dict.fromkeys(params, ones(1)))
    assert [array.item() for array in params.values()] == [0, -2, -1]
