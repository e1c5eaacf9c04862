"""Clipping and the loss scale, applied after repeated rows are summed."""

import numpy as np
import pytest
from cases import RULES, assert_matches, gradient, normal, snapshot
from reference import Reference, summed_rows

import ort_optim as oo

SHAPE = (9, 20)


@pytest.mark.parametrize("rule", ["sgd", "adagrad-options", "rowwise-l2"])
@pytest.mark.parametrize(
    "options",
    [
        {"clip_norm": 3.0},
        {"clip_norm": 1e4},
        {"clip_value": 0.5},
        {"loss_scale": 8.0},
        {"clip_norm": 3.0, "clip_value": 0.1, "loss_scale": 0.5, "nonfinite": "allow"},
    ],
    ids=str,
)
def test_against_the_reference(rule, options, backend):
    random = np.random.default_rng(0)
    params = {kind: normal(random, *SHAPE) for kind in ("dense", "sparse", "mean-padded")}
    references = {kind: Reference(weights, RULES[rule]) for kind, weights in params.items()}
    optimizer = oo.Optimizer(params, RULES[rule], **options, **backend)
    limit = options.get("clip_value", np.inf)
    for _ in range(3):
        grads = {kind: gradient(random, kind, SHAPE) for kind in params}
        rows = [row for grad in grads.values() for row in summed_rows(grad, SHAPE).values()]
        scale = 1 / optimizer.loss_scale
        scale *= min(1, options.get("clip_norm", np.inf) / (scale * np.linalg.norm(rows) + 1e-6))
        optimizer.step(grads)
        for kind, reference in references.items():
            reference.step(grads[kind], transform=lambda g, s=scale: np.clip(g * s, -limit, limit))
        if "loss_scale" in options:
            optimizer.loss_scale *= 2
    for kind, reference in references.items():
        assert_matches(optimizer, kind, reference)


def test_repeats_are_summed_before_clipping(backend):
    table = np.zeros((2, 2), np.float32)
    optimizer = oo.Optimizer({"t": table}, oo.SGD(lr=1), clip_norm=1, **backend)
    optimizer.step({"t": oo.SparseGrad([0, 0], [[100, 4], [-97, 0]])})
    np.testing.assert_allclose(optimizer.params["t"], [[-0.6, -0.8], [0, 0]], rtol=1e-5)


def test_overflow_is_judged_after_unscaling(backend):
    optimizer = oo.Optimizer({"w": np.zeros(1, np.float32)}, oo.SGD(lr=1), **backend)
    with pytest.raises(ValueError, match="overflows"):
        optimizer.step({"w": [2.0**70]})
    optimizer.loss_scale = 2.0**69
    optimizer.step({"w": [2.0**70]})
    assert np.asarray(optimizer.params["w"]).item() == -2


def test_a_norm_that_overflows_is_refused(backend):
    optimizer = oo.Optimizer({"w": np.ones(9, np.float32)}, oo.SGD(), clip_norm=1, **backend)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="global norm"):
        optimizer.step({"w": np.full(9, 1e19)})
    assert snapshot(optimizer) == before
