import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from cases import gradient, normal
from reference import Reference

import ort_optim as oo
from ort_optim.rules import RULES

FOLDER = Path(__file__).parents[2] / "graphs"
STALE = "run `python graphs/generate.py`"

generate = SimpleNamespace(**runpy.run_path(str(FOLDER / "generate.py")))
MODELS = generate.models()


def listing(folder):
    return {path.name for path in folder.glob("*.onnx*")}


def test_every_rule_has_graphs():
    assert {type(rule) for rule in generate.RULES.values()} == set(RULES.values())


def test_no_file_is_stale():
    names = {stem + suffix for stem in MODELS for suffix in (".onnx", ".onnxtxt")}
    assert listing(FOLDER) == names, STALE
    for stem, model in MODELS.items():
        binary = (FOLDER / f"{stem}.onnx").read_bytes()
        current = onnx.ModelProto.FromString(binary) == model
        assert current, f"{stem}.onnx: {STALE}"
        heading, text = (FOLDER / f"{stem}.onnxtxt").read_text("utf-8").split("\n", 1)
        assert heading + "\n" == generate.heading(binary, text), f"{stem}.onnxtxt: {STALE}"


def test_regenerating_removes_only_old_graphs(tmp_path):
    for name in ("gone.dense.onnx", "gone.dense.onnxtxt", "notes.txt"):
        (tmp_path / name).touch()
    generate.main(tmp_path)
    assert listing(tmp_path) == listing(FOLDER)
    assert (tmp_path / "notes.txt").exists()


@pytest.mark.parametrize("stem", MODELS)
def test_a_graph_steps_tables_of_any_size(stem):
    name, kind = stem.split(".")
    session = onnxruntime.InferenceSession(
        str(FOLDER / f"{stem}.onnx"), providers=["CPUExecutionProvider"]
    )
    (group,) = json.loads(session.get_modelmeta().custom_metadata_map["ort_optim"])["groups"]
    random = np.random.default_rng(0)
    for shape in [(5, 3), (9, 1)]:
        feeds = {"weights": normal(random, *shape), "learning_rate": np.array(0.3, np.float32)}
        reference = Reference(feeds["weights"], generate.RULES[name])
        for slot, start in reference.state.items():
            feeds[f"weights.{slot}"] = start.astype(
                "i8" if slot in ("counter", "prev_iter") else "f4"
            )
        if group["momentum"] is not None:
            feeds["momentum"] = np.array(group["momentum"], np.float32)
        updated = ["weights", *(f"weights.{slot}" for slot in reference.state)]

        for step in (1, 2, 3):
            grad = gradient(random, {"pooled": "sum"}.get(kind, kind), shape)
            if kind == "dense":
                feeds["weights.grad"] = grad
            else:
                feeds |= {"weights.grad.indices": grad.indices, "weights.grad.values": grad.values}
            if kind == "pooled":
                feeds["weights.grad.offsets"] = grad.offsets
                grad = oo.SparseGrad(grad.indices, grad.values, offsets=grad.offsets)
            feeds["step"] = np.array(step, np.int64)
            results = session.run([f"{tensor}.new" for tensor in updated], feeds)
            feeds |= zip(updated, results, strict=True)
            reference.step(grad, lr=0.3)

        expected = [reference.weights, *reference.state.values()]
        for tensor, values in zip(updated, expected, strict=True):
            np.testing.assert_allclose(feeds[tensor], values, rtol=2e-5, atol=2e-5, err_msg=tensor)
