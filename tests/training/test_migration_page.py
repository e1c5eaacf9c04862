"""The page on moving from ORT's training API gives ORT's numbers."""

import numpy as np
import onnx
import pytest
from cases import normal
from training.sessions import Session, artifacts, assert_close, embedding_model, embedding_weights

import ort_optim as oo


@pytest.mark.parametrize("optimizer", ["AdamW", "OrtAdamW", "SGD"])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("MSELoss", "mse"),
        ("L1Loss", "l1"),
        ("BCEWithLogitsLoss", "bce_with_logits"),
        ("CrossEntropyLoss", "cross_entropy"),
    ],
)
def test_a_script_gives_the_same_numbers(theirs, ours, optimizer, tmp_path):
    random, trained = np.random.default_rng(0), ["table", "dense", "bias"]
    model = embedding_model(embedding_weights(random))
    model.ir_version = 9
    artifacts.generate_artifacts(
        model, trained, ["frozen"], getattr(artifacts.LossType, theirs),
        artifacts.OptimType.SGD if optimizer == "SGD" else artifacts.OptimType.AdamW, tmp_path,
    )  # fmt: skip
    update = onnx.load(tmp_path / "optimizer_model.onnx")
    update.ir_version, update.opset_import[-1].version = 9, min(update.opset_import[-1].version, 18)
    onnx.save(update, tmp_path / "optimizer_model.onnx")
    session = Session(tmp_path)
    peer = session.stock_optimizer(0.01)

    rule, accumulate, tolerance = {
        "AdamW": (oo.AdamW(lr=0.01, eps=1e-6, weight_decay=0), 1, 1e-3),
        "OrtAdamW": (oo.OrtAdamW(lr=0.01), 1, 2e-6),
        "SGD": (oo.SGD(lr=0.02), 2, 2e-6),
    }[optimizer]
    trainer = oo.Trainer(
        model, rule, loss=ours, class_axis=1, train_only=trained, dense=["table"],
        accumulate=accumulate, kernels="portable",
    )  # fmt: skip
    for _ in range(5):
        session.module.lazy_reset_grad()
        for _ in range(accumulate):
            ids, target = random.integers(0, 20, 6), (normal(random, 6, 3) > 0).astype("f")
            target = target.argmax(1) if ours == "cross_entropy" else target
            expected = session.module(ids, target)
            assert trainer.step({"ids": ids}, target) == pytest.approx(expected, 10 * tolerance)
        peer.step()
    assert_close(trainer.params, session.weights(), tolerance)
