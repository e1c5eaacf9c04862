import functools
import os

# Before ONNX Runtime is imported, here or by a test's subprocess.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")  # PyTorch's threads spin, against other tests.

import pytest
import stand_in_gpu
from hypothesis import settings

from ort_optim.runtime.selection import open_device

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("quick")


@functools.cache
def why_no_gpu():
    try:
        open_device("cuda")
    except RuntimeError as error:
        return str(error).partition(",")[0]
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and why_no_gpu():
        pytest.skip(why_no_gpu())


@pytest.fixture
def stand_in(monkeypatch):
    """The driver of a stand-in for a GPU, to which `device="cuda"` then leads."""
    yield from stand_in_gpu.install(monkeypatch)


def _path(device, kernels):
    marks = [pytest.mark.cuda] if device == "cuda" else []
    return pytest.param((device, kernels), id=f"{device}-{kernels}", marks=marks)


_PATHS = [_path(d, k) for d in ("cpu", "cuda") for k in ("fused", "portable")]


@pytest.fixture(params=[*_PATHS, _path("stand_in", "fused")])
def backend(request):
    """`device=` and `kernels=` for each way to run a step."""
    device, kernels = request.param
    if device == "stand_in":
        request.getfixturevalue("stand_in")
    return {"device": "cpu" if device == "cpu" else "cuda", "kernels": kernels}
