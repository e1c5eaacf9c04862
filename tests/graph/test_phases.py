"""A step's phases, run apart."""

import numpy as np
import onnx
import onnxruntime
import pytest
from cases import KINDS, RULES, batch, gradient, normal, tower
from contracts import Driver
from reference import Reference

import ort_optim as oo
from ort_optim import kernels
from ort_optim.autodiff import prepare
from ort_optim.graph.build import optimizer_step
from ort_optim.graph.checks import StepOptions
from ort_optim.graph.groups import assign_groups
from ort_optim.trainer.step_graph import Objective


@pytest.fixture(params=["portable", "fused"])
def fused(request):
    return kernels.load("cpu").operators - {"Step"} if request.param == "fused" else ()


def runner(model, fused):
    options = onnxruntime.SessionOptions()
    if fused:
        options.register_custom_ops_library(str(oo.library_path()))
    else:
        onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )

    def run(values):
        results = session.run(None, {value.name: values[value.name] for value in model.graph.input})
        return values | dict(zip((v.name for v in model.graph.output), results, strict=True))

    return run


def in_sequence(phases, fused, data=None):
    runs = [runner(model, fused) for model in phases.values()]

    def run(values):
        values = values | (data or {})
        for phase in runs:
            values = phase(values)
        return values

    return run


@pytest.mark.parametrize("rule", ["adagrad", "ensemble-table", "partial-adam"])
def test_check_decide_and_apply_make_a_step(rule, fused):
    random = np.random.default_rng(0)
    params = {kind: oo.Param((6, 5), **spec) for kind, spec in KINDS.items()}
    groups = assign_groups(dict.fromkeys(params, (6, 5)), RULES[rule])
    step = optimizer_step(params, groups, StepOptions(loss_scale=True), fused)
    phases = step.phases()
    assert list(phases) == ["check", "decide", "apply"]
    assert not {value.name for value in phases["decide"].graph.input} & set(params)

    weights = {kind: normal(random, 6, 5) for kind in params}
    references = {kind: Reference(array, RULES[rule]) for kind, array in weights.items()}
    driver = Driver(step.model, weights, in_sequence(phases, fused))
    for _ in range(4):
        grads = {kind: gradient(random, kind, (6, 5)) for kind in params}
        assert driver.step(grads | {"sparse": oo.SparseGrad([6], np.ones((1, 5)))}) == 103
        assert driver.step(grads, loss_scale=2) == 0
        for kind, reference in references.items():
            reference.step(grads[kind], transform=lambda g: g / 2)
    for kind, reference in references.items():
        driver.assert_matches(kind, reference)


def test_a_training_step_has_a_lookup_that_needs_no_weights(fused):
    (model, weights), rule = tower(), oo.RowwiseAdagrad(lr=0.3)
    groups = assign_groups({name: array.shape for name, array in weights.items()}, rule)
    step = Objective.of(prepare(model), "cross_entropy").step_graph(groups, StepOptions(), fused)
    phases, data = step.phases(), {"ids": None}
    assert list(phases) == ["lookup", "gradients", "check", "decide", "apply"]
    _, rows = runner(phases["lookup"], fused)({"ids": np.array([3, -1, 3])}).values()
    assert rows.tolist() == [3, 9, 3]

    driver = Driver(step.model, weights, in_sequence(phases, fused, data))
    trainer = oo.Trainer(model, rule, loss="cross_entropy")
    for seed in range(3):
        inputs, target = batch(seed)
        data |= {**inputs, "target": target}
        assert driver.step({}) == 0
        trainer.step(inputs, target)
    for name, expected in trainer.params.items():
        np.testing.assert_allclose(driver.weights(name), expected, atol=1e-5)
