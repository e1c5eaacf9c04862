"""The JavaScript and C++ examples against NumPy. `ORT_OPTIM_REQUIRE=1` forbids skipping them."""

import json
import os
import runpy
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from reference import Reference

import ort_optim as oo
from ort_optim.cli import main

ROOT = Path(__file__).parents[1]
JS = ROOT / "examples" / "js"
ROWWISE = ROOT / "graphs" / "rowwise_adagrad.sparse.onnx"


def require(present, what):
    if not present:
        required = os.environ.get("ORT_OPTIM_REQUIRE") == "1"
        (pytest.fail if required else pytest.skip)(f"needs {what}")


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True)


def printed(*command):
    result = run(*command)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def assert_three_steps(lines, rule):
    reference = Reference(np.arange(1, 9).reshape(4, 2), rule)
    grad = oo.SparseGrad([2, 0, 2], np.array([[1, -2], [0.5, 0.25], [3, 1]], np.float32))
    for line, rate in zip(lines, (0.1, 0.1, 0.5), strict=True):
        reference.step(grad, lr=rate)
        np.testing.assert_allclose(line["weights"], reference.weights.ravel(), rtol=1e-5)


@pytest.fixture(scope="module")
def node():
    require(shutil.which("node"), "Node")
    require((JS / "node_modules").is_dir(), "`npm ci --prefix examples/js`")
    return shutil.which("node")


def test_javascript_steps_a_ready_graph(node):
    assert_three_steps(printed(node, JS / "step.mjs"), oo.RowwiseAdagrad())


def test_javascript_starts_state_from_the_contract(node, tmp_path):
    options = {"step_ema": 1, "step_swap": 2, "initial_accumulator_value": 0.5}
    rule = oo.EnsembleRowwiseAdagrad(**options)
    onnx.save(oo.build_graph({"weights": oo.Param((4, 2), "sparse")}, rule), tmp_path / "g.onnx")
    assert_three_steps(printed(node, JS / "step.mjs", tmp_path / "g.onnx"), rule)


def test_javascript_trains_with_an_exported_step(node, tmp_path):
    runpy.run_path(str(JS / "make_model.py"))["main"](tmp_path)
    model, graph, batches = (tmp_path / n for n in ("model.onnx", "train.onnx", "batches.json"))
    flags = "--target train-step --loss mse --rule RowwiseAdagrad,lr=0.3 --group bias AdamW,lr=0.1"
    assert main(["export", str(model), *flags.split(), "-o", str(graph)]) == 0
    losses = [line["loss"] for line in printed(node, JS / "train.mjs", graph, batches)]

    rules = [oo.RowwiseAdagrad(lr=0.3), oo.RowwiseAdagrad(lr=0.3), oo.AdamW(lr=0.1)]
    starts = map(onnx.numpy_helper.to_array, onnx.load(model).graph.initializer)
    users, items, bias = map(Reference, starts, rules)
    expected = []
    for batch in json.loads(batches.read_text()):
        user, item = batch["inputs"]["user"], batch["inputs"]["item"]
        taste, traits = users.w[user], items.w[item]
        error = (taste * traits).sum(axis=1) + bias.w - batch["target"]
        expected.append(np.mean(error**2))
        slope = 2 * error[:, None] / len(error)
        users.step(oo.SparseGrad(user, slope * traits))
        items.step(oo.SparseGrad(item, slope * taste))
        bias.step(slope.sum(axis=0))
    np.testing.assert_allclose(losses, expected, rtol=1e-3)
    assert losses[-1] < losses[0] / 100


@pytest.fixture(scope="module")
def cpp_example(tmp_path_factory):
    if (Path(onnxruntime.__file__).parent / "training" / "api").is_dir():
        pytest.skip("the training wheel has no libonnxruntime to link against")
    libraries = list(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*"))
    require(libraries, "libonnxruntime.so in the onnxruntime wheel")
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    require(compiler, "a C++ compiler")
    headers = Path(os.environ.get("ORT_INCLUDE_DIR", ""))
    require((headers / "onnxruntime_c_api.h").is_file(), "ORT's C headers in ORT_INCLUDE_DIR")

    folder = tmp_path_factory.mktemp("cpp")
    library = folder / "libonnxruntime.so.1"  # The name that the loader asks for.
    library.symlink_to(libraries[0])
    flags = ["-std=c++17", "-Wall", "-Wextra", "-Werror", "-isystem", headers]
    inputs = [ROOT / "examples" / "cpp" / "step.cpp", library, f"-Wl,-rpath,{folder}"]
    result = run(compiler, *flags, *inputs, "-o", folder / "step")
    assert result.returncode == 0, result.stderr
    return folder / "step"


def test_cpp_steps_a_ready_graph_in_place(cpp_example):
    assert_three_steps(printed(cpp_example, ROWWISE, oo.library_path()), oo.RowwiseAdagrad())


def test_cpp_runs_the_fused_kernels(cpp_example, tmp_path):
    model = onnx.load(ROWWISE)
    del model.functions[:]
    onnx.save(model, tmp_path / "bare.onnx")
    lines = printed(cpp_example, tmp_path / "bare.onnx", oo.library_path())
    assert_three_steps(lines, oo.RowwiseAdagrad())
