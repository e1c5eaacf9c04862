import functools
import gc
import os
import re
import sys
from importlib.util import find_spec
from pathlib import Path

# Before ONNX Runtime is imported, here or by a test's subprocess.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")  # PyTorch's threads spin, against other tests.

import onnxruntime
import pytest
import stand_in_gpu
from hypothesis import settings

from ort_optim.runtime.selection import open_device

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("quick")
gc.set_threshold(50_000, 20, 100)  # PyTorch's exporter makes millions of objects.
if hasattr(os, "register_at_fork"):  # A child would hang in freeing an earlier test's own session.
    os.register_at_fork(after_in_child=gc.freeze)

# What runs again on the lower bounds, by the start of its path. The rest tests our own Python, or
# other programs, and cannot depend on them.
AGAIN = {
    "oldest_packages": (
        *("autodiff/", "training/", "pytorch/test_optimizer", "test_manual"),
        *("trainer/test_arch", "trainer/test_bags", "trainer/test_fine", "trainer/test_half"),
        *("trainer/test_loss", "trainer/test_modes", "trainer/test_numerics", "trainer/test_prob"),
        *("trainer/test_odd", "trainer/test_roles", "trainer/test_trainer"),
    ),
    "oldest_python": (
        *("cli/", "graph/", "model/", "rules/", "schedules/", "test_config", "test_layout"),
        *("checkpoint/test_resuming", "runtime/test_bad", "runtime/test_clipping"),
        *("runtime/test_half", "runtime/test_large", "runtime/test_optimizer"),
        *("tables/test_changes", "tables/test_fixtures", "tables/test_keys", "tables/test_serv"),
        *("trainer/test_acc", "trainer/test_bundle", "trainer/test_export", "trainer/test_random"),
    ),
}

# With ORT_OPTIM_REQUIRE=1, a test that is skipped for any other reason fails.
EXCUSES = "CUDA provider|nvidia-smi|this machine cannot run|this ONNX Runtime|this onnx"
if onnxruntime.__version__.startswith("1.19."):
    EXCUSES += "|could not import|onnxscript|Hugging Face's Trainer"
    EXCUSES += "" if find_spec("torch") else "|onnxruntime-training"  # Which imports PyTorch.
else:
    EXCUSES += "|onnxruntime.training"
if sys.platform == "win32":  # Under scripts/wine, which installs little.
    EXCUSES += "|reads /proc|needs fork|could not import '(torch|pandas|polars)'"


def pytest_itemcollected(item):
    path = item.path.relative_to(Path(__file__).parent).as_posix()
    for mark, starts in AGAIN.items():
        if path.startswith(starts) and "stand_in" not in item.name:
            item.add_marker(mark)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _without_excuse((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _without_excuse((yield))


def _without_excuse(report):
    required = report.skipped and os.environ.get("ORT_OPTIM_REQUIRE") == "1"
    if required and not re.search(EXCUSES, reason := report.longrepr[2]):
        report.outcome, report.longrepr = "failed", f"ORT_OPTIM_REQUIRE=1, and {reason}"
    return report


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
