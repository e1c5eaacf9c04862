"""`device="webgpu"` beside the CPU, on Chromium's software adapter."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import routes
from cases import RULES, assert_matches, gradient, normal
from gpu_models import assert_trains_as_on_the_cpu, case
from reference import Reference
from small_models import parse
from table_models import assert_alike, everything, ratings, raw_ratings, recommender, served

import ort_optim as oo
from ort_optim.devices.webgpu import MirroredArray

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("webgpu")]
pytest.importorskip("onnxruntime_ep_webgpu")
ADAPTER = Path("/usr/lib/chromium/vk_swiftshader_icd.json")


@pytest.fixture(autouse=True)
def software_adapter(monkeypatch):
    if not ADAPTER.exists():
        pytest.skip("needs Debian's chromium and libvulkan1")
    monkeypatch.setenv("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    monkeypatch.setenv("VK_ICD_FILENAMES", str(ADAPTER))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "name",
    [
        "dlrm",
        "cnn",
        "unet",
        "llama",
        "gru4rec",
        "next_token at 4 bits",
        "dropout",
        "weighted",
        "ctc",
    ],
)
def test_it_trains_as_on_the_cpu_with_few_copies(name, monkeypatch, tmp_path):
    open_session, graphs = onnxruntime.InferenceSession.__init__, []

    def saving(session, model, options, **others):
        options.optimized_model_filepath = str(tmp_path / "placed.onnx")
        open_session(session, model, options, **others)
        if "WebGpuExecutionProvider" in session.get_providers():
            graphs.append(onnx.load(tmp_path / "placed.onnx").graph)

    monkeypatch.setattr(onnxruntime.InferenceSession, "__init__", saving)
    trainer, _ = assert_trains_as_on_the_cpu(name, device="webgpu")
    monkeypatch.delattr(onnxruntime, "copy_tensors")  # No weights move for a further step.
    trainer.step(*case(name)[2])
    [binding] = (runner.binding for runner in trainer._sessions.kept())
    given = {**binding._inputs, **binding._outputs}
    copies = [own for own in binding._on_device if not isinstance(given[own], MirroredArray)]
    copies = [own for own in copies if given[own].size]
    copies += [node.name for node in graphs[-1].node if node.op_type.startswith("Memcpy")]
    # Images and a target of floats are two inputs.
    most = {"llama": 4, "next_token at 4 bits": 4, "cnn": 5, "unet": 5}.get(name, 8)
    assert len(copies) <= most, copies


@pytest.mark.parametrize("rule", RULES)
def test_each_rule(rule):
    random, kinds = np.random.default_rng(0), {"a": "dense", "b": "sparse", "c": "mean-padded"}
    weights = {name: normal(random, 6, 4) for name in kinds}
    optimizer = oo.Optimizer(weights, RULES[rule], device="webgpu")
    references = {name: Reference(array, RULES[rule]) for name, array in weights.items()}
    for size in (9, 0, 4, 5):
        gradients = {name: gradient(random, kind, (6, 4), size) for name, kind in kinds.items()}
        optimizer.step(gradients)
        for name, reference in references.items():
            reference.step(gradients[name])
    for name, reference in references.items():
        assert_matches(optimizer, name, reference)


@pytest.mark.parametrize("name", routes.CASES)
def test_accumulation_and_the_other_routes(name):
    own = routes.CASES[name]
    trainer = own.trainer(device="webgpu", accumulate=2)
    routes.assert_equal_to_the_plain_step(
        routes.outcome(trainer, own, routes.then_an_empty_one), own
    )


def test_a_refused_step_changes_nothing():
    trainer = oo.Trainer(recommender(), oo.Adam(lr=0.1), device="webgpu")
    inputs, target = ratings(0)
    trainer.step(inputs, target)
    before = everything(trainer)
    for error, message, batch in [
        (IndexError, "index 9 is out of range for 'items'", (inputs | {"item": [9] * 8}, target)),
        (IndexError, f"index {2**32} is out", (inputs | {"item": [2**32] * 8}, target)),
        (IndexError, "is negative", (inputs | {"user": [-1] * 8}, target)),
        (ValueError, "loss is not finite", (inputs, target * np.inf)),
    ]:
        with pytest.raises(error, match=message):
            trainer.step(*batch)
    np.testing.assert_equal(everything(trainer), before)


@pytest.mark.parametrize(
    "options", [{}, {"host_tables": ["items"]}, {"keys": {"items": oo.Keys()}}]
)
def test_a_run_passes_between_devices(options, tmp_path):
    ours, on_cpu, other = (
        oo.Trainer(recommender(), oo.Adam(lr=0.1), device=device, **options)
        for device in ("webgpu", "cpu", "cpu")
    )
    batch = raw_ratings if "keys" in options else ratings
    on_cpu.step(*batch(0))
    on_cpu.save(tmp_path / "run")
    ours.load(tmp_path / "run")
    for trainer in (ours, on_cpu):
        trainer.step(*batch(1))
        trainer.params["head"] = np.float32([1, 2, 3])
        assert trainer.apply(trainer.gradients(*batch(2))[1])
    ours.save(tmp_path / "run")
    other.load(tmp_path / "run")
    assert_alike(other, on_cpu)
    ours.export(tmp_path / "model.onnx")
    inputs = batch(2)[0]
    for found in (ours.predict(inputs), served(tmp_path / "model.onnx", inputs)):
        np.testing.assert_allclose(found, on_cpu.predict(inputs), atol=1e-5)


def test_a_models_own_integers_keep_their_64_bits():
    text = """(int64[b] id) => (float[b, 2] y) {
        spread = Mul(id, prime) row = Mod(spread, rows) y = Gather(table, row) }"""
    model = parse(text, table=np.eye(7, 2, dtype="f") + 1, prime=1_000_003, rows=7)
    ours, on_cpu = (oo.Trainer(model, oo.SGD(lr=0.5), device=d) for d in ("webgpu", "cpu"))
    for trainer in (ours, on_cpu):
        trainer.step({"id": [2**40 + 1, 5, 2**33]}, np.zeros((3, 2)))
    assert_alike(ours, on_cpu)


def test_an_operator_that_stays_on_the_cpu_is_named():
    model = parse(
        "(float[b, 1, 2, 2] x) => (y) { s = Hardmax(x) y = Mul(s, w) }", w=np.ones(2, "f")
    )
    with pytest.warns(UserWarning, match="webgpu cannot run this model's 'Hardmax'"):
        oo.Trainer(model, oo.SGD(), device="webgpu").predict({"x": np.ones((1, 1, 2, 2))})


@pytest.mark.parametrize("allowed", ["0", "1"])
def test_no_adapter_is_an_error(allowed):
    program = "import numpy, ort_optim as oo; oo.Optimizer({}, oo.SGD(), device='webgpu')"
    environment = {"VK_ICD_FILENAMES": "none", "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": allowed}
    result = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | environment, capture_output=True
    )
    assert b"RuntimeError: device='webgpu' finds no adapter" in result.stderr
