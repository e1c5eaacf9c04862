import functools

import pytest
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


def _path(device, kernels):
    marks = [pytest.mark.cuda] if device == "cuda" else []
    return pytest.param(
        {"device": device, "kernels": kernels}, id=f"{device}-{kernels}", marks=marks
    )


@pytest.fixture(params=[_path(d, k) for d in ("cpu", "cuda") for k in ("fused", "portable")])
def backend(request):
    """`device=` and `kernels=` for each of the four ways to run a step."""
    return request.param
