"""Our optimizer models, run by ORT's stock `Optimizer`."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from cases import RULES, normal
from reference import Reference
from training.sessions import Session, api, assert_close, probe_model

import ort_optim as oo
from ort_optim.training import generate_artifacts, on_device

FIXTURE = Path(__file__).with_name("data")
ENSEMBLE = RULES["ensemble-iteration"]


def generate(folder, shapes, rules, **options):
    random = np.random.default_rng(0)
    weights = {name: normal(random, *shape) for name, shape in shapes.items()}
    generate_artifacts(
        probe_model(weights), list(weights), optimizer=rules, artifact_directory=folder, **options
    )
    return weights


def gradients(weights, seed):
    """About half of the rows are zero, and with every seventh seed all."""
    random = np.random.default_rng(seed)
    drawn = {name: normal(random, *array.shape) for name, array in weights.items()}
    for array in drawn.values():
        array[random.random(array.shape[:1]) < (1 if seed % 7 == 6 else 0.5)] = 0
    return drawn


def as_seen_by(rule, gradient):
    if not rule.rowwise:
        return gradient
    rows = np.flatnonzero(gradient.reshape(len(gradient), -1).any(axis=1))
    return oo.SparseGrad(rows, gradient[rows])


def train(session, optimizer, weights, seeds):
    for seed in seeds:
        session.backward(*gradients(weights, seed).values())
        optimizer.step()


def expected(weights, rules, seeds, factor=1):
    """`rules` has one for each parameter."""
    references = {name: Reference(array, rules[name]) for name, array in weights.items()}
    for seed in seeds:
        for name, gradient in gradients(weights, seed).items():
            references[name].step(as_seen_by(rules[name], gradient), rules[name].lr * factor)
    return {name: reference.weights for name, reference in references.items()}


def reloaded(session, folder, with_state=True):
    api.CheckpointState.save_checkpoint(session.state, folder / "saved", with_state)
    return Session(folder, "saved")


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_fifty_steps_with_a_reload_match_our_sparse_step(tmp_path, rule):
    width = 3 if hasattr(rule, "counter_halflife") else 2  # The least that holds its state.
    weights = generate(tmp_path, {"table": (9, 5), "cube": (4, 1, width)}, rule)
    session = Session(tmp_path)
    optimizer = session.stock_optimizer(rule.lr)
    train(session, optimizer, weights, range(23))
    session = reloaded(session, tmp_path)
    train(session, session.stock_optimizer(rule.lr), weights, range(23, 50))

    ours = oo.Optimizer({n: array.copy() for n, array in weights.items()}, rule, kernels="portable")
    for seed in range(50):
        ours.step({n: as_seen_by(rule, g) for n, g in gradients(weights, seed).items()})
    assert_close(session.weights(), ours.params)
    assert_close(session.weights(), expected(weights, dict.fromkeys(weights, rule), range(50)))


def test_the_rate_reads_back_scales_every_group_and_is_not_saved(tmp_path):
    rules = {
        "table": replace(ENSEMBLE, lr=0.1),
        "bias": oo.Adagrad(lr=0.02),
        "scalar": oo.Adagrad(lr=0.3),
        "column": replace(ENSEMBLE, mode="table"),
        "vector": oo.RowwiseAdagrad(lr=0.1),
    }
    shapes = {"table": (6, 3), "bias": (6,), "scalar": (), "column": (6, 1), "vector": (3,)}
    weights = generate(tmp_path, shapes, rules)
    session = Session(tmp_path)
    optimizer = session.stock_optimizer(0.5)
    assert optimizer.get_learning_rate() == 0.5
    train(session, optimizer, weights, range(10))
    assert_close(session.weights(), expected(weights, rules, range(10), factor=5))

    session = reloaded(session, tmp_path)
    optimizer = api.Optimizer(tmp_path / "optimizer_model.onnx", session.module)
    assert optimizer.get_learning_rate() == pytest.approx(0.001)
    before = session.bytes()
    with pytest.raises(RuntimeError, match=r"Set it after every load: the rule's is 0\.1"):
        train(session, optimizer, weights, [10])
    assert session.bytes() == before


@pytest.fixture(scope="module")
def lookalikes(tmp_path_factory):
    """Twelve parameters of one shape under four rules: 1 in 369,600 orders would be right."""
    kinds = [ENSEMBLE, oo.Adagrad(lr=0.3), oo.Adagrad(lr=0.1), RULES["rowwise-l2"]]
    rules = {f"w{index}": kinds[index % 4] for index in range(12)}
    folder = tmp_path_factory.mktemp("lookalikes")
    return folder, rules, generate(folder, dict.fromkeys(rules, (4, 3)), rules)


def test_parameters_of_one_shape_get_their_own_rules(lookalikes):
    folder, rules, weights = lookalikes
    session = Session(folder)
    assert session.bytes() == {name: array.tobytes() for name, array in weights.items()}
    optimizer = session.stock_optimizer(0.3)
    train(session, optimizer, weights, range(5))
    session = reloaded(session, folder)
    train(session, session.stock_optimizer(0.3), weights, range(5, 10))
    assert_close(session.weights(), expected(weights, rules, range(10)))


def test_lost_tags_are_detected(lookalikes):
    folder, _, weights = lookalikes
    session = reloaded(Session(folder), folder, with_state=False)
    with pytest.raises(RuntimeError, match="has lost its tag"):
        train(session, session.stock_optimizer(0.3), weights, [0])
    assert_close(session.weights(), weights, tolerance=0)


def test_another_models_parameters_are_detected(tmp_path):
    generate(tmp_path / "other", {"w": (3, 2)}, oo.Adagrad())
    weights = generate(tmp_path, {"w": (2, 3)}, None)
    shutil.copy(tmp_path / "other/optimizer_model.onnx", tmp_path)
    session = Session(tmp_path)
    with pytest.raises(RuntimeError, match="shape that this model was not made for"):
        train(session, session.stock_optimizer(0.1), weights, [0])


@pytest.mark.parametrize("nonfinite", ["raise", "skip"])
def test_a_bad_step_changes_no_weight_state_or_count(tmp_path, nonfinite):
    rules = {"table": ENSEMBLE, "bias": RULES["adagrad-options"]}
    weights = generate(tmp_path, {"table": (5, 2), "bias": (3,)}, rules, nonfinite=nonfinite)
    session = Session(tmp_path)
    optimizer = session.stock_optimizer(0.3)
    faults = [(name, value, 0.3) for name in weights for value in (np.nan, -np.inf, 1e30)]
    faults += [("bias", 1, lr) for lr in (np.nan, np.inf, -0.1)]
    for seed, (name, value, lr) in enumerate(faults):
        bad = gradients(weights, seed)
        bad[name].flat[-1] = value
        session.backward(*bad.values())
        optimizer.set_learning_rate(lr)
        if nonfinite == "raise":
            with pytest.raises(RuntimeError, match="the step was not applied"):
                optimizer.step()
        else:
            optimizer.step()
        optimizer.set_learning_rate(0.3)
        train(session, optimizer, weights, [seed])
    assert_close(session.weights(), expected(weights, rules, range(len(faults))))


def test_a_step_past_the_counters_range_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(on_device, "LAST_COUNTED_STEP", 3)
    weights = generate(tmp_path, {"table": (5, 2)}, ENSEMBLE)
    session = Session(tmp_path)
    optimizer = session.stock_optimizer(0.3)
    with pytest.raises(RuntimeError, match="counters are float32"):
        train(session, optimizer, weights, range(4))
    assert_close(session.weights(), expected(weights, {"table": ENSEMBLE}, range(3)))


def test_the_ort_format_runs(tmp_path):
    rules = {"table": RULES["ensemble-table"], "bias": RULES["adagrad"]}
    weights = generate(tmp_path, {"table": (5, 2), "bias": (3,)}, rules, ort_format=True)
    session = Session(tmp_path, suffix="ort")
    train(session, session.stock_optimizer(0.3), weights, range(8))
    assert_close(session.weights(), expected(weights, rules, range(8)))


@pytest.mark.parametrize(
    ("shapes", "rules", "message"),
    [
        ({"bias": (4,)}, ENSEMBLE, "'bias' does not fit.*'counter'.*Adagrad"),
        ({"w": (4, 1)}, replace(ENSEMBLE, mode="counter"), "'w' does not fit"),
        ({"w": (4, 3)}, replace(ENSEMBLE, slow_dtype="bfloat16"), "'w' keeps 'slow' as bfloat16"),
        ({"a": (4, 2), "b": (4, 2)}, {"a": ENSEMBLE, "b": oo.Adagrad()}, "'a' fills.*from 'b'"),
        ({"a": (4,), "b": (4,)}, {"a": oo.Adagrad(), "b": oo.AdamW()}, "'b' fills.*from 'a'"),
        ({"w": (4,)}, {"w": oo.Adagrad(lr=oo.OneCycle(0.1, 1))}, "group 'w' has a schedule"),
    ],
)
def test_what_cannot_fit_is_refused_by_name(tmp_path, shapes, rules, message):
    with pytest.raises(ValueError, match=message):
        generate(tmp_path, shapes, rules)
    assert not list(tmp_path.iterdir())


def test_a_filled_nominal_checkpoint_trains(tmp_path):
    weights = generate(tmp_path, {"table": (5, 2)}, ENSEMBLE, nominal_checkpoint=True)
    session = Session(tmp_path, "nominal_checkpoint")
    buffer = Session(tmp_path).module.get_contiguous_parameters()
    session.module.copy_buffer_to_parameters(buffer, trainable_only=False)
    train(session, session.stock_optimizer(0.3), weights, range(5))
    assert_close(session.weights(), expected(weights, {"table": ENSEMBLE}, range(5)))


def test_a_nominal_checkpoint_is_refused_where_tags_are_needed(tmp_path):
    rules = {"a": oo.Adagrad(lr=0.1), "b": oo.Adagrad(lr=0.2)}
    with pytest.raises(ValueError, match=r"'a', 'b'.*nominal"):
        generate(tmp_path, dict.fromkeys(rules, (4,)), rules, nominal_checkpoint=True)


def test_a_version_1_checkpoint_resumes(tmp_path):
    """The stored checkpoint was saved with its optimizer state, after the seeds 0 to 4."""
    rules = {"a": ENSEMBLE, "b": RULES["rowwise-l2"], "c": RULES["adagrad-options"]}
    weights = generate(tmp_path, {"a": (4, 3), "b": (4, 3), "c": (2,)}, rules)
    model = onnx.load(tmp_path / "optimizer_model.onnx")
    onnx.checker.check_model(model)
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert metadata == json.loads((FIXTURE / "metadata-v1.json").read_text())

    shutil.copy(FIXTURE / "checkpoint-v1", tmp_path)
    session = Session(tmp_path, "checkpoint-v1")
    train(session, session.stock_optimizer(0.3), weights, range(5, 10))
    assert_close(session.weights(), expected(weights, rules, range(10)))
