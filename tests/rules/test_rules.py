"""Every rule, on every path, against recorded peers, PyTorch and the NumPy reference."""

import json
from pathlib import Path

import numpy as np
import pytest
from cases import KINDS, RULES, assert_matches, gradient, normal
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from reference import Reference

import ort_optim as oo

VECTORS = [
    json.loads(line)
    for name in ("adagrad", "rowwise_adagrad")
    for line in (Path(__file__).parents[1] / "data" / f"{name}.jsonl").read_text().splitlines()
]


@pytest.mark.parametrize("case", VECTORS, ids=lambda case: f"{case['rule']}-{case['name']}")
def test_recorded_peers(case, backend):
    rule = getattr(oo, case["rule"])(**case["options"])
    optimizer = oo.Optimizer({"w": np.array(case["initial"], np.float32)}, rule, **backend)
    for step in case["steps"]:
        fields = {key: value for key, value in step.items() if key != "lr"}
        optimizer.set_learning_rate(step["lr"])
        optimizer.step({"w": oo.SparseGrad(**fields) if "indices" in step else step["values"]})
    np.testing.assert_allclose(optimizer.params["w"], case["weights"], rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(optimizer.state["w"]["sum"], case["sum"], rtol=1e-5)


def run_beside_reference(rule, specs, backend, seed=0, steps=8):
    """`specs` maps names to (gradient kind, shape)."""
    random = np.random.default_rng(seed)
    params = {name: normal(random, *shape) for name, (_, shape) in specs.items()}
    references = {name: Reference(weights, rule) for name, weights in params.items()}
    optimizer = oo.Optimizer(params, rule, **backend)
    for _ in range(steps):
        grads = {name: gradient(random, *spec) for name, spec in specs.items()}
        assert optimizer.step(grads)
        for name, reference in references.items():
            reference.step(grads[name])
    for name, reference in references.items():
        assert_matches(optimizer, name, reference, 1e-4)


@pytest.mark.parametrize("rule", RULES)
def test_rule_table(rule, backend):
    specs = {kind: (kind, (11, 21)) for kind in KINDS}
    specs |= {
        f"{kind}{shape}": (kind, shape)
        for kind in ("dense", "sparse")
        for shape in [(13,), (5, 3, 4), (6, 136)]
    }
    run_beside_reference(RULES[rule], specs, backend)


@pytest.mark.parametrize("rule", ["adagrad-options", "adamw", "sgd-nesterov"])
def test_scalar_parameter(rule, backend):
    run_beside_reference(RULES[rule], {"w": ("dense", ())}, backend)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rule=st.sampled_from(list(RULES)),
    kind=st.sampled_from(list(KINDS)),
    rows=st.integers(1, 40),
    row=st.lists(st.integers(1, 70), max_size=1) | st.lists(st.integers(1, 5), max_size=3),
    seed=st.integers(0, 99),
)
def test_any_shape(backend, rule, kind, rows, row, seed):
    run_beside_reference(RULES[rule], {"w": (kind, (rows, *row))}, backend, seed, steps=4)


@pytest.mark.parametrize("kind", ["sparse", "sum", "mean-padded"])
@pytest.mark.parametrize(("rows", "width"), [(3, 8), (70_000, 5)])
def test_large_batches_lose_no_repeats_on_many_threads(kind, rows, width, backend):
    random = np.random.default_rng(0)
    rule = oo.SGD(lr=1e-3)
    weights = normal(random, rows, width)
    reference = Reference(weights, rule)
    optimizer = oo.Optimizer({"w": weights}, rule, threads=8, **backend)
    grad = gradient(random, kind, weights.shape, n=40_000)
    grad.indices[::3] = 2
    optimizer.step({"w": grad})
    reference.step(grad)
    assert_matches(optimizer, "w", reference)


def test_a_zero_gradient_touches_its_row(backend):
    rule = oo.RowwiseAdagrad(lr=0.5, weight_decay=0.5, weight_decay_mode="decoupled")
    optimizer = oo.Optimizer({"w": np.ones((3, 2), np.float32)}, rule, **backend)
    optimizer.step({"w": oo.SparseGrad([1], [[0, 0]])})
    np.testing.assert_array_equal(optimizer.params["w"], [[1, 1], [0.75, 0.75], [1, 1]])


@pytest.mark.parametrize(
    "rule", [oo.Adagrad, oo.RowwiseAdagrad, oo.Adam, oo.AdamW, oo.PartialRowwiseAdam]
)
def test_zero_eps_and_zero_gradient_give_no_nan(rule, backend):
    weights = np.ones((2, 3), np.float32)
    optimizer = oo.Optimizer({"w": weights}, rule(lr=10, eps=0, weight_decay=0), **backend)
    optimizer.step({"w": np.zeros((2, 3))})
    np.testing.assert_array_equal(optimizer.params["w"], np.ones((2, 3)))


@pytest.mark.parametrize("scheduled", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adam", {}),
        ("Adam", {"betas": (0.7, 0.9), "eps": 1e-3, "weight_decay": 0.2, "maximize": True}),
        ("AdamW", {}),
        ("AdamW", {"betas": (0.7, 0.9), "eps": 1e-3, "weight_decay": 0.2, "maximize": True}),
        ("SGD", {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
    ],
)
def test_momentum_rules_match_pytorch(name, options, scheduled, backend):
    torch = pytest.importorskip("torch")
    random = np.random.default_rng(0)
    weights = normal(random, 9, 7)
    theirs = torch.tensor(weights, requires_grad=True)
    peer = getattr(torch.optim, name)([theirs], lr=0.1, **options)
    schedule = oo.OneCycle(0.01, 0.2, cycle_first_step_size=5)
    rule = getattr(oo, name)(lr=schedule if scheduled else 0.1, **options)
    optimizer = oo.Optimizer({"w": weights}, rule, **backend)
    for taken in range(14):
        if scheduled:
            group, momentum = peer.param_groups[0], schedule.momentum(taken)
            group["lr"] = schedule(taken)
            group |= (
                {"betas": (momentum, group["betas"][1])}
                if name != "SGD"
                else {"momentum": momentum}
            )
        grad = normal(random, 9, 7)
        theirs.grad = torch.tensor(grad)
        peer.step()
        optimizer.step({"w": grad})
    np.testing.assert_allclose(optimizer.params["w"], theirs.detach(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("rule", "options", "error"),
    [
        (oo.Adagrad, {"lr": -1}, ValueError),
        (oo.Adagrad, {"lr": float("nan")}, ValueError),
        (oo.Adagrad, {"lr": "0.1"}, TypeError),
        (oo.Adagrad, {"eps": 1e39}, ValueError),
        (oo.Adagrad, {"maximize": "no"}, TypeError),
        (oo.Adagrad, {"rounding": "up"}, ValueError),
        (oo.RowwiseAdagrad, {"weight_decay_mode": "L1"}, ValueError),
        (oo.RowwiseAdagrad, {"max_norm": -1}, ValueError),
        (oo.EnsembleRowwiseAdagrad, {"step_ema": 0}, ValueError),
        (oo.EnsembleRowwiseAdagrad, {"step_swap": 2.5}, TypeError),
        (oo.EnsembleRowwiseAdagrad, {"ema_decay": 1.5}, ValueError),
        (oo.EnsembleRowwiseAdagrad, {"mode": "row"}, ValueError),
        (oo.AdamW, {"betas": (0.9, 1.0)}, ValueError),
        (oo.AdamW, {"betas": 0.9}, TypeError),
        (oo.Adam, {"eps": -1}, ValueError),
        (oo.PartialRowwiseAdam, {"betas": (1, 0.5)}, ValueError),
        (oo.SGD, {"nesterov": True}, ValueError),
    ],
)
def test_bad_options_are_refused_by_name(rule, options, error):
    with pytest.raises(error, match=next(iter(options))):
        rule(**options)


@pytest.mark.parametrize(
    ("rule", "options"),
    [
        (oo.CounterRowwiseAdagrad, {"counter_halflife": 3}),
        (
            oo.CounterRowwiseAdagrad,
            {"counter_halflife": 2, "adjustment_iter": 3, "mode": "DECOUPLE"},
        ),
        (oo.CounterRowwiseAdagrad, {"mode": "ADAGRADW"}),
        (oo.CowClipRowwiseAdagrad, {"weight_norm_coefficient": 0.2, "lower_bound": 0.1}),
        (
            oo.CowClipRowwiseAdagrad,
            {
                "counter_halflife": 0,
                "weight_norm_coefficient": 0.0,
                "lower_bound": 2.0,
                "mode": "DECOUPLE",
            },
        ),
    ],
)
def test_counted_rules_match_fbgemm(rule, options, backend):
    torch = pytest.importorskip("torch")
    tables = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    options, is_cowclip = dict(options), rule is oo.CowClipRowwiseAdagrad
    mode = options.pop("mode", "L2")
    kind = tables.CowClipDefinition if is_cowclip else tables.CounterBasedRegularizationDefinition
    definition = kind(tables.CounterWeightDecayMode[mode], **options)
    peer = tables.SplitTableBatchedEmbeddingBagsCodegen(
        [(9, 8, tables.EmbeddingLocation.HOST, tables.ComputeDevice.CPU)],
        optimizer=tables.OptimType.EXACT_ROWWISE_ADAGRAD, learning_rate=0.3, weight_decay=0.2,
        weight_decay_mode=tables.WeightDecayMode["COWCLIP" if is_cowclip else "COUNTER"],
        **{("cowclip" if is_cowclip else "counter_based") + "_regularization": definition},
    )  # fmt: skip
    random, [weights] = np.random.default_rng(0), peer.split_embedding_weights()
    weights.copy_(torch.tensor(start := normal(random, 9, 8)))
    mode = {"DECOUPLE": "decoupled"}.get(mode, mode.lower())
    own = rule(lr=0.3, weight_decay=0.2, weight_decay_mode=mode, **options)
    optimizer = oo.Optimizer({"w": start}, own, **backend)
    for _ in range(9):
        ids, values = random.integers(0, 9, 4), normal(random, 4, 8)
        peer(torch.tensor(ids), torch.arange(5)).backward(torch.tensor(values))
        optimizer.step({"w": oo.SparseGrad(ids, values)})
    np.testing.assert_allclose(np.asarray(optimizer.params["w"]), weights, 1e-4, 1e-5)
    for slot, found in optimizer.state["w"].items():
        np.testing.assert_allclose(np.asarray(found), peer.get_optimizer_state()[0][slot], 1e-5)
