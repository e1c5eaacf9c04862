"""What differs between systems and compilers: text, pipes, threads, and the instruction set."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from small_models import parse

import ort_optim as oo
from ort_optim import kernels
from ort_optim.printing import ProgressBar

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, timeout=300, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_kernels_use_the_widest_instruction_set_that_numpy_finds():
    has = pytest.importorskip("numpy._core._multiarray_umath").__cpu_features__
    sets = {"AVX512F": "avx512", "AVX2": "avx2", "ASIMD": "neon"}
    widest = next((name for feature, name in sets.items() if has.get(feature)), "baseline")
    assert kernels.load("cpu").variant == (os.environ.get("ORT_OPTIM_ISA") or widest)


def test_the_command_takes_and_prints_names_that_its_output_cannot_spell(tmp_path):
    (folder := tmp_path / "mes données 表").mkdir()
    shutil.copy(ROOT / "examples/ratings.onnx", model := folder / "modèle.onnx")
    program = shutil.which("ort-optim", path=sysconfig.get_path("scripts"))
    options = ["--rule", "SGD", "--loss", "mse", "--target", "bundle", "-o", folder / "sortie"]
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    printed = run(program, "export", model, *options, env=environment)
    assert "mes données \\u8868" in printed.decode("cp1252")
    assert (folder / "sortie/manifest.json").is_file()


def test_the_command_is_quiet_when_its_reader_has_gone():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "ort_optim", "inspect", ROOT / "examples/ratings.onnx"]
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (1, b"")


def test_progress_shows_on_a_console_that_knows_only_the_carriage_return(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    bar, shown = ProgressBar("epoch", None), ""
    bar.update(1, {"loss": 0.1234})
    bar.update(2, {"loss": 1}, last=True)
    for text in capsys.readouterr().err.removesuffix("\n").split("\r"):
        shown = text + shown[len(text) :]
    assert shown.rstrip() == "epoch  2  loss 1"


AT_EXIT = """
import atexit, sys, threading, numpy as np, ort_optim as oo
optimizer = oo.Optimizer({"w": np.zeros(2**20, "f")}, oo.SGD(lr=1), kernels="fused", threads=4)
grads = {"w": np.full(2**20, -1, "f")}
for _ in range(3):
    thread = threading.Thread(target=optimizer.step, args=[grads])
    thread.start(), thread.join()
atexit.register(lambda: (optimizer.step(grads), optimizer.save(sys.argv[1])))
"""


def test_a_program_ends_cleanly_with_the_kernels_threads_awake(tmp_path):
    run(sys.executable, "-c", AT_EXIT, tmp_path / "run")
    optimizer = oo.Optimizer({"w": np.zeros(2**20, "f")}, oo.SGD(lr=1))
    optimizer.load(tmp_path / "run")
    assert (optimizer.params["w"] == 4).all()


# ORT unloads a library with the last session that has it. Idle threads wake after two seconds.
UNLOADING = """
import sys, time, numpy as np, onnxruntime as ort
options = ort.SessionOptions()
options.register_custom_ops_library(sys.argv[1])
session = ort.InferenceSession(sys.argv[2], options)
print(session.run(None, {"one": np.array(1, "f"), "x": np.ones(2**20, "f")})[0][1])
del session, options
time.sleep(2.5)
"""


def test_another_host_may_close_its_sessions_while_the_kernels_threads_live(tmp_path):
    text = """(float one, float[n] x) => (float[r] report) {
        report = ort_optim.CheckGradient<threads=4, norm=1, parameter=0>(one, x, x) }"""
    model = parse(text)
    model.opset_import.add(domain="ort_optim", version=1)
    (path := tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    assert float(run(sys.executable, "-c", UNLOADING, oo.library_path(), path)) == 2**20
