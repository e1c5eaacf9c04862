"""ORT's own CUDA provider, on libraries that do nothing. Placement, binding and copies are real.

`scripts/test --all` installs `onnxruntime-gpu` into the folder that `ORT_GPU_PACKAGE` names.
"""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
from gpu_models import NAMES, ON_THE_HOST, case

import ort_optim as oo
from ort_optim.kernels import MissingKernelsError

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("real provider")]

HERE = Path(__file__).parent
WAYS = {
    "accumulated": {"accumulate": 2},
    "gradients": {"call": "gradients"},
    **{name: {"precision": name} for name in ("tf32", "bfloat16", "float16")},
}
IN_EACH_WAY = [(name, way) for name in ("dcn", "unet", "sasrec") for way in WAYS]


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    if not (package := os.environ.get("ORT_GPU_PACKAGE")):
        pytest.skip("needs onnxruntime-gpu in the folder ORT_GPU_PACKAGE")
    try:
        oo.library_path("cuda")
    except MissingKernelsError:
        pytest.skip("needs the CUDA kernels, and so nvcc")
    folder, (model, x) = tmp_path_factory.mktemp("cuda"), ON_THE_HOST["Atan"]
    cases = {name: (case(name), {}) for name in NAMES} | {"Atan": ((model, {}, ({"x": x}, x)), {})}
    cases |= {f"{name} captured": (own, {"cuda_graph": True}) for name, (own, _) in cases.items()}
    cases |= {f"{name} {way}": (case(name), WAYS[way]) for name, way in IN_EACH_WAY}
    (folder / "cases").write_bytes(pickle.dumps(cases))
    subprocess.run([sys.executable, HERE / "stand_in_libraries.py", package, folder], check=True)
    paths = [package, str(HERE.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "LD_LIBRARY_PATH": str(folder),
    }
    command = [sys.executable, HERE / "on_the_real_provider.py", "cases"]
    return json.loads(subprocess.check_output(command, env=environment, cwd=folder))


@pytest.mark.parametrize("name", [*NAMES, *map(" ".join, IN_EACH_WAY)])
def test_no_tensor_goes_to_the_host(found, name):
    assert (found[name].get("ToHost"), found[name].get("warnings")) == (0, []), found[name]
    assert found[name]["FromHost"] <= 8  # Those are sizes.


@pytest.mark.parametrize("name", NAMES)
def test_a_step_of_fixed_shapes_is_captured(found, name):
    assert found[f"{name} captured"] == {"ToHost": 0, "FromHost": 0, "warnings": []}


def test_an_operator_that_stays_on_the_cpu_is_named(found):
    [warning] = found["Atan"]["warnings"]
    assert "cannot run this model's 'Atan'" in warning
    assert "cannot capture this step: the CPU runs its 'Atan'" in found["Atan captured"]["error"]
