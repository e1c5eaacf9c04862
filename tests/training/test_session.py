import gc

import numpy as np
import onnxruntime
import pytest
from cases import assert_matches, normal, snapshot
from reference import Reference
from training.sessions import (
    Session,
    api,
    assert_close,
    embedding_model,
    embedding_weights,
    mse_gradients,
    predict,
)

import ort_optim as oo
from ort_optim.training import Optimizer, generate_artifacts

START = embedding_weights(np.random.default_rng(0))
# With weight decay, a row that is touched by mistake moves.
TABLE_RULES = {
    "adagrad": oo.Adagrad(lr=0.2, weight_decay=0.1),
    "rowwise": oo.RowwiseAdagrad(lr=0.2, weight_decay=0.1),
    "ensemble": oo.EnsembleRowwiseAdagrad(
        lr=0.2, weight_decay=0.1, mode="counter", step_ema=2, step_swap=3
    ),
}
DENSE_RULE = oo.Adagrad(lr=0.05)
RULES = {"table": TABLE_RULES["ensemble"], "*": DENSE_RULE}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("artifacts")
    generate_artifacts(
        embedding_model(START),
        frozen_params=["frozen"],
        loss="mse",
        artifact_directory=folder,
        nominal_checkpoint=True,
    )
    return folder


@pytest.fixture
def session(folder):
    return Session(folder)


def batch(seed, size=8):
    random = np.random.default_rng(seed)
    return random.integers(0, 12, size), normal(random, size, 3)


def train(session, optimizer, seeds):
    for seed in seeds:
        ids, target = batch(seed)
        session.backward(ids, target)
        assert optimizer.step(rows={"table": ids})


@pytest.mark.parametrize("kernels", ["fused", "portable"])
@pytest.mark.parametrize("listed", [True, False], ids=["rows", "dense"])
@pytest.mark.parametrize("rule", TABLE_RULES.values(), ids=TABLE_RULES)
def test_accumulated_batches_with_repeats_match_the_reference(session, rule, listed, kernels):
    optimizer = Optimizer(session.module, {"table": rule, "*": DENSE_RULE}, kernels=kernels)
    references = {name: Reference(START[name], DENSE_RULE) for name in ("dense", "bias")}
    references["table"] = Reference(START["table"], rule)
    for step in range(10):
        weights = START | {name: reference.weights for name, reference in references.items()}
        batches = [batch([step, part], size=15 - 5 * part) for part in range(1 + step % 3)]
        parts = [mse_gradients(weights, *each) for each in batches]
        ids = np.concatenate([part["table"].indices for part in parts])
        values = np.concatenate([part["table"].values for part in parts])
        summed = np.zeros(START["table"].shape)
        np.add.at(summed, ids, values)
        references["table"].step(oo.SparseGrad(ids, values) if listed else summed)
        for name in ("dense", "bias"):
            references[name].step(sum(part[name] for part in parts))

        for each in batches:
            session.module(*each)
        optimizer.step(rows={"table": [ids for ids, _ in batches]} if listed else None)
        session.module.lazy_reset_grad()

    assert optimizer.kernels == kernels
    assert_close(session.weights(), {name: r.weights for name, r in references.items()})
    for name, reference in references.items():
        assert_matches(optimizer, name, reference)
    assert (session.weights()["table"][12:] == START["table"][12:]).all() == listed


def test_only_listed_rows_change_and_gradients_stay(session):
    optimizer = Optimizer(session.module, RULES)
    session.backward(np.array([1, 2, 3]), np.ones((3, 3), np.float32))
    gradient = session.state.parameters["table"].grad.copy()
    optimizer.step(rows={"table": [[2], onnxruntime.OrtValue.ortvalue_from_numpy(np.r_[7, 2, 2])]})
    changed = (session.weights()["table"] != START["table"]).any(axis=1)
    assert np.flatnonzero(changed).tolist() == [2, 7]
    np.testing.assert_array_equal(optimizer.state["table"]["counter"], changed)
    np.testing.assert_array_equal(session.state.parameters["table"].grad, gradient)


def test_frozen_parameters_keep_their_bits_and_get_no_state(session):
    optimizer = Optimizer(session.module, TABLE_RULES["adagrad"])
    train(session, optimizer, range(3))
    assert session.bytes()["frozen"] == START["frozen"].tobytes()
    assert set(optimizer.state) == set(optimizer.params) == {"table", "dense", "bias"}


def test_export_and_orts_checkpoint_hold_the_trained_weights(session, tmp_path):
    optimizer = Optimizer(session.module, RULES)
    train(session, optimizer, range(3))
    trained = START | dict(optimizer.params)
    assert not np.allclose(trained["dense"], START["dense"])

    api.CheckpointState.save_checkpoint(session.state, tmp_path / "checkpoint")
    for name, parameter in api.CheckpointState.load_checkpoint(tmp_path / "checkpoint").parameters:
        np.testing.assert_array_equal(parameter.data, trained[name])
    session.module.export_model_for_inferencing(tmp_path / "model.onnx", ["y"])
    ids = np.arange(20)
    (y,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"ids": ids})
    np.testing.assert_allclose(y, predict(trained, ids), atol=1e-5)


def test_a_resumed_run_equals_an_unbroken_one(folder, tmp_path):
    rules = {**RULES, "*": oo.Adagrad(lr=oo.OneCycle(0.01, 0.3, cycle_first_step_size=4))}
    first, second = Session(folder), Session(folder)
    unbroken, resumed = (Optimizer(each.module, rules) for each in (first, second))
    train(first, unbroken, range(3))
    unbroken.save(tmp_path / "run.safetensors")
    train(first, unbroken, range(3, 7))
    resumed.load(tmp_path / "run.safetensors")
    train(second, resumed, range(3, 7))
    assert snapshot(resumed) == snapshot(unbroken)
    assert second.bytes() == first.bytes()


def test_the_rate_and_clipping_take_effect(session):
    optimizer = Optimizer(session.module, oo.SGD(lr=0.1), clip_norm=0.01)
    optimizer.set_learning_rate(0.5)
    assert optimizer.get_learning_rate() == 0.5
    train(session, optimizer, [0])
    moves = [(session.weights()[name] - START[name]).ravel() for name in START]
    assert np.linalg.norm(np.concatenate(moves)) == pytest.approx(0.5 * 0.01, rel=1e-3)


def set_by_data(session):
    for name, array in START.items():
        session.state.parameters[name].data = array


def set_by_buffer(session):
    flat = np.concatenate([array.ravel() for array in START.values()])
    buffer = onnxruntime.OrtValue.ortvalue_from_numpy(flat)._ortvalue
    session.module.copy_buffer_to_parameters(buffer, trainable_only=False)


@pytest.mark.parametrize("reset", [set_by_data, set_by_buffer])
def test_weights_set_through_ort_are_the_ones_stepped(session, reset):
    optimizer = Optimizer(session.module, oo.SGD(lr=0.1))
    train(session, optimizer, [0])
    expected = session.bytes()
    reset(session)
    assert session.bytes() != expected
    train(session, optimizer, [0])
    assert session.bytes() == expected


def test_it_stays_with_its_module_when_the_state_gets_another(folder, session):
    control = Session(folder)
    train(control, Optimizer(control.module, RULES), range(2))
    optimizer = Optimizer(session.module, RULES)
    api.Module(folder / "training_model.onnx", session.state)
    gc.collect()
    train(session, optimizer, range(2))
    assert session.bytes() == control.bytes()


def test_a_nominal_checkpoint_must_be_filled_first(folder):
    nominal, control = Session(folder, "nominal_checkpoint"), Session(folder)
    with pytest.raises(ValueError, match="copy_buffer_to_parameters"):
        Optimizer(nominal.module, RULES)
    set_by_buffer(nominal)
    for session in (nominal, control):
        train(session, Optimizer(session.module, RULES), range(2))
    assert nominal.bytes() == control.bytes()


@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        ({"table": [0, 20]}, IndexError, "index 20.*'table'"),
        ({"table": [0.5]}, TypeError, "indices of 'table' must be integers"),
        ({"table": [np.array([1]), np.array([0.5])]}, TypeError, "must be integers"),
        ({"frozen": [0]}, ValueError, "'frozen', which is frozen"),
        ({"tabel": [0]}, ValueError, "'tabel', which is not a parameter"),
        ([0, 1], TypeError, "rows must map"),
    ],
)
def test_bad_rows_change_nothing(session, rows, error, message):
    optimizer = Optimizer(session.module, RULES)
    session.backward(*batch(0))
    before = snapshot(optimizer)
    with pytest.raises(error, match=message):
        optimizer.step(rows=rows)
    assert snapshot(optimizer) == before


def test_a_gradient_that_is_not_finite_changes_nothing(session):
    before = session.bytes()
    session.backward(np.array([1]), np.full((1, 3), np.nan, np.float32))
    with pytest.raises(ValueError, match="not finite"):
        Optimizer(session.module, RULES).step()
    assert Optimizer(session.module, RULES, nonfinite="skip").step(rows={"table": [1]}) is False
    assert session.bytes() == before


def test_habits_from_orts_optimizer_get_advice(session):
    with pytest.raises(TypeError, match=r"\(module, rules\)"):
        Optimizer("optimizer_model.onnx", session.module)
    with pytest.raises(TypeError, match="module's device"):
        Optimizer(session.module, RULES, device="cpu")
    with pytest.raises(AttributeError, match=r"ort_optim\.LinearLR"):
        api.LinearLRScheduler(Optimizer(session.module, RULES), 10, 100, 0.1)
