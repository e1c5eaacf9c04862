"""Install in each way that users do, outside the checkout, and train there."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
QUICK = {"ORT_OPTIM_CUDA": "0"}  # The CPU's kernels come from ORT_OPTIM_BUILD_CACHE, if it is set.


def python(*arguments, cwd, **environment):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | QUICK | environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def install(source, folder, **environment):
    """Returns a function that runs Python with that installation first on its path."""
    site = folder / "site"
    python(
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-cache-dir",
        "--target",
        site,
        source,
        cwd=folder,
        **environment,
    )
    shutil.copytree(ROOT / "examples", folder / "examples")
    return lambda *arguments: python(*arguments, cwd=folder, PYTHONPATH=str(site))


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    pytest.importorskip("build.__main__")
    folder = tmp_path_factory.mktemp("sdist")
    python("-m", "build", "--sdist", "--outdir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.tar.gz"))


@pytest.mark.parametrize("way", ["sdist", "git"])
def test_the_example_runs_on_fused_kernels(way, sdist, tmp_path):
    if way == "sdist":
        python("-m", "pip", "wheel", "--no-deps", "--no-cache-dir", sdist, cwd=tmp_path)
        source = next(tmp_path.glob("*.whl"))
        assert re.fullmatch(r"ort_optim-[\d.]+-py3-none-(?!any)\w+\.whl", source.name)
    else:
        if not (ROOT / ".git").exists():
            pytest.skip("this is not a git checkout")
        source = f"git+{ROOT.as_uri()}"
    run = install(source, tmp_path)
    assert "on fused kernels" in run("examples/recommender.py", "--epochs", 1).stdout
    assert f"from {tmp_path / 'site'}" in run("-m", "ort_optim", "doctor").stdout


def test_without_a_compiler_it_says_so_once_and_runs_portable(sdist, tmp_path):
    run = install(sdist, tmp_path, CXX=str(tmp_path / "no-compiler"))
    program = """
import numpy as np, ort_optim as oo
for _ in range(2):
    optimizer = oo.Optimizer({"w": np.ones(1, "f")}, oo.SGD(lr=1))
    optimizer.step({"w": [3]})
    print(optimizer.kernels, optimizer.params["w"])
try:
    oo.Optimizer({"w": np.ones(1, "f")}, oo.SGD(), kernels="fused")
except RuntimeError as error:
    print(error)
"""
    result = run("-W", "always", "-c", program)
    assert result.stdout.startswith("portable [-2.]\nportable [-2.]\n")
    assert "C++17 compiler" in result.stdout
    assert result.stderr.count("without its fused CPU kernels") == 1


def test_an_old_nvcc_gives_a_warning_and_the_cpu_library(tmp_path):
    if not (nvcc := shutil.which("nvcc")) or not shutil.which("cmake"):
        pytest.skip("needs nvcc and cmake")
    old = tmp_path / "nvcc"
    old.write_text(f"""#!/bin/sh
case "$*" in
    --version) {nvcc} --version | sed 's/release [0-9.]*, V[0-9.]*/release 11.5, V11.5.119/' ;;
    *compute_90*) exit 1 ;;
    *) exec {nvcc} "$@" ;;
esac
""")
    old.chmod(0o755)
    result = subprocess.run(
        ["cmake", "-S", ROOT, "-B", tmp_path / "build"],
        env={name: value for name, value in os.environ.items() if name != "CUDAARCHS"}
        | {"CUDACXX": str(old), "ORT_OPTIM_CUDA": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert "nvcc 11.5 is older than 11.8" in result.stderr
    targets = {path.stem for path in (tmp_path / "build/CMakeFiles").glob("ort_optim_*.dir")}
    assert targets == {"ort_optim_cpu"}
