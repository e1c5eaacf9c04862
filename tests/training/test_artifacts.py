from pathlib import Path

import numpy as np
import onnx
import pytest
from cases import normal
from training.sessions import (
    Session,
    artifacts,
    assert_close,
    embedding_model,
    embedding_weights,
    floats,
    mse_gradients,
    predict,
)

import ort_optim as oo
from ort_optim.training import generate_artifacts

START = embedding_weights(np.random.default_rng(0))
IDS = np.array([3, 1, 3, 7])
TARGET = normal(np.random.default_rng(1), 4, 3)
Y = predict(START, IDS).astype(np.float64)
LABELS = np.array([0, 2, 1, 1])
ONE_HOT = np.eye(3, dtype=np.float32)[LABELS]
FILES = {"training_model.onnx", "eval_model.onnx", "optimizer_model.onnx", "checkpoint"}


def generate(folder, model=None, **options):
    defaults = {"loss": "mse", "optimizer": oo.SGD(), "artifact_directory": folder}
    generate_artifacts(model or embedding_model(START), **defaults | options)


@pytest.mark.parametrize(
    ("loss", "target", "value"),
    [
        ("mse", TARGET, np.mean((Y - TARGET) ** 2)),
        ("cross_entropy", LABELS, np.mean(np.log(np.exp(Y).sum(1)) - Y[range(4), LABELS])),
        ("bce_with_logits", ONE_HOT, np.mean(np.logaddexp(0, Y) - ONE_HOT * Y)),
        (artifacts.LossType.L1Loss, TARGET, np.mean(abs(Y - TARGET))),
        (artifacts.onnxblock.loss.MSELoss("sum"), TARGET, np.sum((Y - TARGET) ** 2)),
    ],
    ids=["mse", "cross_entropy", "bce_with_logits", "LossType", "block"],
)
def test_losses(tmp_path, loss, target, value):
    generate(tmp_path, loss=loss)
    assert {path.name for path in tmp_path.iterdir()} == FILES
    module = Session(tmp_path).module
    assert module(IDS, target) == pytest.approx(value, rel=1e-4)
    assert module.eval()(IDS, target) == pytest.approx(value, rel=1e-4)


@pytest.mark.parametrize("opset", [13, 21, onnx.defs.onnx_opset_version()])
def test_a_model_file_trains_and_its_folder_is_left_alone(tmp_path, monkeypatch, opset):
    monkeypatch.chdir(tmp_path)
    model = embedding_model(START, opset)
    model.graph.input.append(floats("bias", [3]))  # As older exporters list initializers.
    onnx.save(model, "temp.onnx", save_as_external_data=True, location="data", size_threshold=0)
    saved = Path("temp.onnx").read_bytes()
    generate(
        "new/folder",
        Path("temp.onnx"),
        requires_grad=["table", "bias"],
        frozen_params=["fro*"],
        prefix="my_",
        additional_output_names=["y"],
    )
    assert Path.cwd() == tmp_path
    assert Path("temp.onnx").read_bytes() == saved

    session = Session(tmp_path / "new/folder", prefix="my_")
    optimizer = session.stock_optimizer(0.5)
    np.testing.assert_allclose(session.backward(IDS, TARGET)[1], Y, atol=1e-5)
    optimizer.step()
    bias = START["bias"] - 0.5 * mse_gradients(START, IDS, TARGET)["bias"]
    assert set(session.weights()) == {"table", "bias", "frozen"}
    assert_close(session.weights(), {"bias": bias})
    assert session.bytes()["frozen"] == START["frozen"].tobytes()


def test_a_layer_normalization_with_one_output_trains(tmp_path):
    model = embedding_model(START)
    model.graph.node[-1].op_type = "LayerNormalization"  # "frozen" becomes its scale.
    model.graph.node[-1].input.append("shift")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(3, np.float32), "shift"))
    generate(tmp_path, model)
    session = Session(tmp_path)
    session.backward(IDS, TARGET)
    hidden = Y - START["frozen"]
    normalized = (hidden - hidden.mean(1, keepdims=True)) / np.sqrt(hidden.var(1)[:, None] + 1e-5)
    error = 2 * (normalized * START["frozen"] - TARGET) / TARGET.size
    gradient = session.state.parameters["frozen"].grad
    np.testing.assert_allclose(gradient, (error * normalized).sum(0), atol=1e-5)


def test_orts_own_adamw_loads(tmp_path):
    generate(tmp_path, optimizer=artifacts.OptimType.AdamW)
    session = Session(tmp_path)
    session.backward(IDS, TARGET)
    session.stock_optimizer(0.1).step()
    np.testing.assert_allclose(abs(session.weights()["bias"] - START["bias"]), 0.1, atol=1e-3)


def test_a_failure_keeps_the_earlier_files(tmp_path):
    generate(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    model = embedding_model(START)
    model.graph.node[-1].op_type = "Mean"
    with pytest.raises(RuntimeError, match="gradient builder has not been registered: Mean"):
        generate(tmp_path, model)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"requires_grad": ["tabel"]}, ValueError, "requires_grad 'tabel' matches none"),
        ({"requires_grad": "table"}, TypeError, "requires_grad must be a list"),
        ({"requires_grad": []}, ValueError, "no parameters to train"),
        ({"requires_grad": ["bias"], "frozen_params": ["bias"]}, ValueError, "both name 'bias'"),
        (
            {"model": embedding_model(START | {"spare": START["bias"]}), "requires_grad": ["*"]},
            ValueError,
            "'spare', which the model does not use",
        ),
        ({"loss": "hinge"}, ValueError, "loss must be one of 'mse'"),
        ({"optimizer": "adagrad"}, TypeError, "needs a rule"),
        ({"nonfinite": "allow"}, ValueError, "nonfinite must be one of"),
        ({"model": 7}, TypeError, "its bytes or a path"),
        (
            {"model": embedding_model(START | {"bias": np.zeros(3, np.float16)})},
            TypeError,
            "'bias' is float16",
        ),
    ],
)
def test_bad_arguments(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        generate(tmp_path, **options)
