"""Steps that take many parameters together: one `Step` node, or stacks in a portable graph."""

import numpy as np
import pytest
from cases import KINDS, RULES, assert_matches, gradient, normal, snapshot
from hypothesis import given
from hypothesis import strategies as st
from reference import Reference

import ort_optim as oo


def run(rule, specs, entries, seed=0, **options):
    random = np.random.default_rng(seed)
    params = {f"p{i}": normal(random, *shape) for i, (_, shape) in enumerate(specs)}
    optimizer, steps = oo.Optimizer({n: p.copy() for n, p in params.items()}, rule, **options), []
    for _ in range(3):
        steps.append({f"p{i}": gradient(random, *spec, entries) for i, spec in enumerate(specs)})
        optimizer.step(steps[-1])
    return optimizer, params, steps


@pytest.mark.parametrize("rule", RULES)
def test_a_mixture_matches_the_reference(rule, backend):
    specs = [("dense", (1 + i, 3)) for i in range(9)] + [("dense", (2 + i,)) for i in range(9)]
    specs += [(kind, (7, 16)) for kind in KINDS] + [("dense", (3, 3000))]
    order = np.random.default_rng(0).permutation(len(specs))
    optimizer, params, steps = run(RULES[rule], [specs[i] for i in order], 90, **backend)
    for name, start in params.items():
        reference = Reference(start, RULES[rule])
        for grads in steps:
            reference.step(grads[name])
        assert_matches(optimizer, name, reference, 2e-4)


@given(
    st.sampled_from(list(RULES)),
    st.lists(
        st.tuples(st.sampled_from(list(KINDS)), st.sampled_from([1, 16, 50, 64, 200])),
        min_size=1,
        max_size=4,
    ),
    st.integers(0, 3000),
)
def test_one_pass_equals_two_on_any_number_of_threads(rule, tables, entries):
    specs = [(kind, (900, width)) for kind, width in tables]
    # A limit that is never reached still has the sums written first.
    ways = [{"threads": 1}, {"threads": 3}, {"threads": 2, "clip_norm": 1e30}]
    first, *others = (
        snapshot(run(RULES[rule], specs, entries, kernels="fused", **way)[0]) for way in ways
    )
    assert all(other == first for other in others)


def test_a_large_batch_and_a_row_wider_than_a_block():
    for spec, entries in [(("sparse", (3000, 2)), 70_000), (("sum", (5, 5000)), 9)]:
        optimizer, params, steps = run(oo.SGD(lr=0.01), [spec], entries, kernels="fused", threads=2)
        reference = Reference(params["p0"], oo.SGD(lr=0.01))
        for grads in steps:
            reference.step(grads["p0"])
        assert_matches(optimizer, "p0", reference)


@pytest.mark.parametrize(
    ("values", "weights", "scale", "total"),
    [
        ([1e30, -1e30, 2], [1, 1, 1], 1, 2),  # Huge, but their sum is not.
        ([1, 1, np.nan], [1, 1, 1], 1, None),
        ([1e19, 1e19, 0], [1, 1, 1], 1, None),  # Only the sum's square overflows.
        ([1e-25, 0, 0], [1e38, 1, 1], 1e-9, None),
        ([0, 1, 1], [np.inf, 1, 1], 1, None),
    ],
)
def test_huge_values_are_judged_by_their_sums(values, weights, scale, total, backend):
    params = {name: np.zeros((4, 1), np.float32) for name in "ab"}
    optimizer = oo.Optimizer(params, oo.SGD(lr=1), nonfinite="skip", loss_scale=scale, **backend)
    grad = oo.SparseGrad([2] * 3, np.float32(values)[:, None], weights=np.float32(weights))
    if backend["device"] == "cpu" or total is None:  # A GPU adds in another order.
        assert optimizer.step({"a": oo.SparseGrad([0], [[scale]]), "b": grad}) == bool(total)
        assert np.asarray(optimizer.params["a"])[0] == -bool(total)
        assert np.asarray(optimizer.params["b"])[2] == -(total or 0)


@pytest.mark.parametrize(
    ("faults", "named"),
    [({3: np.nan, 7: np.inf}, 3), ({2: 1e30, 9: np.nan}, 9), ({0: 1e30, 5: 1e30}, 0)],
)
def test_a_refusal_names_the_first_parameter_with_the_lowest_cause(faults, named, backend):
    params = {f"p{i}": np.ones((i + 1, 2), np.float32) for i in range(10)}
    optimizer = oo.Optimizer(params, oo.Adagrad(), **backend)
    before, grads = snapshot(optimizer), {name: np.ones_like(p) for name, p in params.items()}
    for index, value in faults.items():
        grads[f"p{index}"].flat[-(index % 2)] = value
    with pytest.raises(ValueError, match=f"'p{named}'"):
        optimizer.step(grads)
    assert snapshot(optimizer) == before


def test_the_global_norm_covers_them_all(backend):
    params = {f"p{i}": np.zeros(10, np.float32) for i in range(10)}
    optimizer = oo.Optimizer(params, oo.SGD(lr=1), clip_norm=1, loss_scale=4, **backend)
    optimizer.step({name: np.full(10, 12, np.float32) for name in params})
    np.testing.assert_allclose([np.asarray(p) for p in optimizer.params.values()], -0.1, 1e-5)
