"""The forms that graphs take for CUDA, beside the CPU's. Without a card, the CPU runs both."""

import numpy as np
import pytest
from gpu_models import NAMES, ON_THE_HOST, assert_trains_as_on_the_cpu, case
from small_models import normal

import ort_optim as oo


@pytest.fixture(params=[pytest.param("card", marks=pytest.mark.cuda), "stand_in"])
def gpu(request):
    if request.param == "stand_in":
        request.getfixturevalue("stand_in")
    return request.param


LARGER = ["mobilenet", "dinov2", "whisper", "t5", "gpt2", "resnet"]  # They have no further forms.


@pytest.mark.parametrize("name", [name for name in NAMES if name not in LARGER])
def test_it_trains_as_on_the_cpu(gpu, name):
    assert_trains_as_on_the_cpu(name, device="cuda")


@pytest.mark.cuda
@pytest.mark.parametrize("name", LARGER)
def test_larger_models_do_too(name):
    assert_trains_as_on_the_cpu(name, 2e-2 if name == "mobilenet" else 2e-4, device="cuda")


@pytest.mark.parametrize("name", ["dlrm", "gru4rec", "bilstm", "GRU", "ctc", "unet", "dropout"])
def test_a_captured_step_does_too(gpu, name):
    assert_trains_as_on_the_cpu(name, device="cuda", cuda_graph=True)


def test_gradients_stay_on_the_card_until_they_are_applied(gpu):
    model, _, batch = case("dcn")
    ours, on_cpu = (oo.Trainer(model, oo.SGD(lr=0.1), device=d) for d in ("cuda", "cpu"))
    gradients = ours.gradients(*batch)[1]
    arrays = [g.values if isinstance(g, oo.SparseGrad) else g for g in gradients.values()]
    assert all(hasattr(array, "__cuda_array_interface__") for array in arrays)
    assert ours.apply(gradients)
    on_cpu.step(*batch)
    for name, expected in on_cpu.params.items():
        np.testing.assert_allclose(ours.params[name], expected, atol=1e-5)


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:.*cannot run this model's")
@pytest.mark.parametrize("kernels", ["fused", "portable"])
@pytest.mark.parametrize("name", ON_THE_HOST)
def test_each_step_reads_the_current_weights(name, kernels):
    model, x = ON_THE_HOST[name]
    ours, on_cpu = (
        oo.Trainer(model, oo.SGD(lr=0.2), device=device, kernels=kernels)
        for device in ("cuda", "cpu")
    )
    target = normal(*on_cpu.predict({"x": x}).shape, seed=1)
    for _ in range(4):
        assert ours.step({"x": x}, target) == pytest.approx(on_cpu.step({"x": x}, target), 1e-4)
    np.testing.assert_allclose(ours.predict({"x": x}), on_cpu.predict({"x": x}), atol=1e-4)
