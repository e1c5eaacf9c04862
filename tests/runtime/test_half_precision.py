"""float16 and bfloat16 storage, with float32 arithmetic."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from cases import RULES, gradient, normal, snapshot
from ml_dtypes import bfloat16, finfo
from reference import Reference

import ort_optim as oo

NO_BFLOAT16 = onnxruntime.__version__.startswith("1.19")
needs_bfloat16 = pytest.mark.skipif(NO_BFLOAT16, reason="this ONNX Runtime cannot bind bfloat16")


@pytest.fixture(params=[np.float16, pytest.param(bfloat16, marks=needs_bfloat16)])
def dtype(request):
    return np.dtype(request.param)


def wide(array):
    return np.asarray(array).astype(np.float64)


def stored(values, dtype, backend, **options):
    """`values` as a step writes them: zero weights, less a rate of 1 times their negatives."""
    rule = oo.SGD(lr=1, rounding=options.pop("rounding", "stochastic"))
    weights = np.zeros(values.shape, dtype)
    optimizer = oo.Optimizer({"w": weights}, rule, nonfinite="allow", **backend, **options)
    optimizer.step({"w": -values})
    return wide(optimizer.params["w"])


def every_finite_value(dtype):
    values = np.arange(0x7C00 if dtype == np.float16 else 0x7F80, dtype=np.uint16).view(dtype)
    return np.concatenate([values, -values]).astype(np.float32)


@pytest.mark.parametrize("rounding", ["nearest", "stochastic"])
@pytest.mark.parametrize(
    "rule", ["adagrad", "rowwise-decoupled-max-norm", "ensemble-counter", "adamw"]
)
def test_each_step_lands_beside_the_exact_result(rule, rounding, dtype, backend):
    random = np.random.default_rng(0)
    rule = replace(RULES[rule], rounding=rounding)
    shapes = {"dense": (7, 37), "sum": (7, 40)}
    params = {kind: normal(random, *shape).astype(dtype) for kind, shape in shapes.items()}
    references = {kind: Reference(wide(weights), rule) for kind, weights in params.items()}
    optimizer = oo.Optimizer(params, rule, **backend)
    last_place = float(finfo(dtype).eps) * (0.5 if rounding == "nearest" else 1)
    for _ in range(4):
        grads = {kind: gradient(random, kind, shape) for kind, shape in shapes.items()}
        optimizer.step(grads)
        for kind, reference in references.items():
            reference.step(grads[kind])
            actual = wide(optimizer.params[kind])
            np.testing.assert_allclose(actual, reference.w, rtol=last_place, atol=1e-5)
            reference.w = actual
            for slot, expected in reference.state.items():
                state = np.asarray(optimizer.state[kind][slot])
                assert state.dtype.itemsize >= 4
                np.testing.assert_allclose(state, expected, rtol=1e-4, atol=1e-5)


def test_nearest_matches_numpy_at_every_tie(dtype, backend):
    exact = every_finite_value(dtype)
    ties = (exact[:-1] / 2 + exact[1:] / 2).astype(np.float32)
    values = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    actual = stored(values, dtype, backend, rounding="nearest")
    np.testing.assert_array_equal(actual, wide(values.astype(dtype)))


def test_stochastic_rounding_leaves_exact_values_alone(dtype, backend):
    values = every_finite_value(dtype)
    np.testing.assert_array_equal(stored(values, dtype, backend), values)


def test_stochastic_rounding_is_unbiased(dtype, backend):
    info = finfo(dtype)
    eps, tiny = float(info.eps), float(info.smallest_subnormal)
    for low, gap in [(1, eps), (2 - eps, eps), (-8, 4 * eps), (3 * tiny, tiny)]:
        actual = stored(np.full(40_000, low + 0.25 * gap, np.float32), dtype, backend)
        assert set(actual) == {low, low + gap}
        assert np.mean(actual > low) == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize(("rounding", "expected"), [("nearest", 1.0), ("stochastic", 0.98)])
def test_small_updates_survive_only_stochastic_rounding(rounding, expected, dtype, backend):
    rule = oo.SGD(lr=1e-4, rounding=rounding)
    optimizer = oo.Optimizer({"t": np.ones((3, 2000), dtype)}, rule, **backend)
    for _ in range(200):
        optimizer.step({"t": oo.SparseGrad([1], np.ones((1, 2000), np.float32))})
    table = wide(optimizer.params["t"])
    np.testing.assert_allclose(table.mean(axis=1), [1, expected, 1], atol=1e-3)
    if rounding == "stochastic":  # Independent draws spread as a binomial count does.
        gap = float(finfo(dtype).eps) / 2
        chance = 1e-4 / gap
        assert table[1].std() == pytest.approx(gap * np.sqrt(200 * chance * (1 - chance)), rel=0.1)


def test_draws_depend_on_the_seed_and_not_on_the_path(dtype, backend):
    values = normal(np.random.default_rng(0), 50, 43)
    first = stored(values, dtype, backend, seed=5)
    np.testing.assert_array_equal(first, stored(values, dtype, {"kernels": "portable"}, seed=5))
    assert 0.25 < np.mean(first != stored(values, dtype, backend, seed=6)) < 0.42  # A third.


@needs_bfloat16
@pytest.mark.parametrize("kind", ["dense", "sparse"])
@pytest.mark.parametrize("mode", ["counter", "iteration", "table"])
@pytest.mark.parametrize("weight_type", [np.float32, np.float16])
def test_bfloat16_slow_copy(weight_type, mode, kind, backend):
    rule = replace(RULES[f"ensemble-{mode}"], slow_dtype="bfloat16")

    def run(options):
        random = np.random.default_rng(0)
        weights = normal(random, 30, 21).astype(weight_type)
        reference = Reference(wide(weights), rule)
        optimizer = oo.Optimizer({"t": weights}, rule, **options)
        for _ in range(7):
            grad = gradient(random, kind, (30, 21))
            optimizer.step({"t": grad})
            reference.step(grad)
        assert optimizer.state["t"]["slow"].dtype == bfloat16
        np.testing.assert_allclose(wide(optimizer.params["t"]), reference.w, atol=0.05)
        return wide(optimizer.state["t"]["slow"])

    # The same draws everywhere: paths differ only where float32 arithmetic tips a rounding.
    assert np.mean(run(backend) == run({"kernels": "portable"})) > 0.99


def test_a_refused_step_changes_no_half(dtype, backend):
    weights = normal(np.random.default_rng(0), 5, 9).astype(dtype)
    optimizer = oo.Optimizer({"w": weights}, oo.Adagrad(), nonfinite="skip", **backend)
    before = snapshot(optimizer)
    assert not optimizer.step({"w": np.full((5, 9), np.nan)})
    assert snapshot(optimizer) == before


@pytest.mark.skipif(not NO_BFLOAT16, reason="this ONNX Runtime binds bfloat16")
def test_an_old_runtime_refuses_bfloat16():
    with pytest.raises(ValueError, match=r"'w' is bfloat16.*1\.19"):
        oo.Optimizer({"w": np.ones(2, bfloat16)}, oo.Adagrad())
    with pytest.raises(ValueError, match="'slow' of 'w' is bfloat16"):
        oo.Optimizer(
            {"w": np.ones(2, np.float32)}, oo.EnsembleRowwiseAdagrad(slow_dtype="bfloat16")
        )
