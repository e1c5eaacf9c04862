"""Products in fewer bits, beside PyTorch with the same operands rounded, and beside autocast."""

import os
import subprocess
import sys

import numpy as np
import pytest
from peers import assert_near, exported, torch

import ort_optim as oo

# The kernels read it once. tests/kernels compares the instructions of real processors.
os.environ["ORT_OPTIM_BFLOAT16"] = "emulated"
nn = torch.nn


def network():
    torch.manual_seed(0)
    layers = [nn.Conv1d(3, 20, 3), nn.GELU(), nn.Flatten(), nn.Linear(120, 40), nn.GELU()]
    return nn.Sequential(*layers, nn.Linear(40, 5)), torch.randn(9, 3, 8), torch.randn(9, 5)


def gradients_of(module, x, target):
    loss = nn.functional.mse_loss(module(x).float(), target)
    names, leaves = zip(*module.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, leaves), strict=True))


def with_rounded_products(module, dtype):
    """Each product reads rounded operands, forward and backward, and sums in float32."""

    def rounded(x):
        return x + (x.to(dtype).float() - x).detach()

    def forward(x):
        for layer in module:
            if not hasattr(layer, "weight"):
                x = layer(x)
                continue
            product = nn.functional.conv1d if isinstance(layer, nn.Conv1d) else nn.functional.linear
            x = product(rounded(x), rounded(layer.weight))
            x.register_hook(rounded)
            x = x + layer.bias.reshape(-1, *[1] * (x.ndim - 2))
        return x

    forward.named_parameters = module.named_parameters
    return forward


@pytest.mark.parametrize("recompute", [False, True])
def test_bfloat16_rounds_the_operands_of_products_and_nothing_else(recompute):
    module, x, target = network()
    model = exported(module, {"x": x}, "older")
    trainer = oo.Trainer(model, oo.SGD(lr=1), precision="bfloat16", recompute=recompute)
    found, exact = trainer.gradients({"x": x}, target)[1], gradients_of(module, x, target)
    expected = gradients_of(with_rounded_products(module, torch.bfloat16), x, target)
    with torch.autocast("cpu", torch.bfloat16):
        autocast = gradients_of(module, x, target)
    for name, gradient in found.items():
        errors = [np.linalg.norm(gradient - own[name].numpy()) for own in (expected, exact)]
        assert errors[0] < errors[1] / 10
        assert errors[1] < 1.2 * (autocast[name] - exact[name]).norm()
    assert_near(trainer.predict({"x": x}), module(x), 1e-6)
    trainer.step({"x": x}, target)
    for name, weights in module.named_parameters():
        assert trainer.params[name].dtype == np.float32
        assert_near(trainer.params[name], weights.detach().numpy() - found[name], 1e-7)


def test_a_processor_without_bfloat16_warns_once_and_keeps_to_float32():
    program = """
import warnings, ort_optim as oo
warnings.simplefilter("always")
from small_models import normal, parse
model = parse("(float[n, 9] x) => (float[n, 7] y) { y = MatMul(x, w) }", w=normal(9, 7))
for precision in ("bfloat16", "bfloat16", "float32"):
    trainer = oo.Trainer(model, oo.SGD(), precision=precision)
    print(trainer.step({"x": normal(5, 9)}, normal(5, 7)))
"""
    result = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | {"ORT_OPTIM_BFLOAT16": "none", "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        check=True,
    )
    assert result.stderr.count("so products are computed in float32") == 1
    first, _, plain = map(float, result.stdout.split())
    assert first == pytest.approx(plain, rel=1e-6)
