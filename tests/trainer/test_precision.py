"""Products in fewer bits, beside PyTorch with the same operands rounded, and beside autocast."""

import os
import subprocess
import sys

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from peers import assert_near, exported, torch
from stand_in_gpu import overflow_in_float16

import ort_optim as oo
from ort_optim.graph import scaler
from ort_optim.runtime.gradients import on_host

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


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_a_gpus_casts_round_as_autocast_does(precision):
    """On ONNX's own evaluator, since ORT's CPU provider lacks these products, or widens them."""
    module, x, target = network()
    module, dtype = module[3:], getattr(torch, precision)
    x = torch.randn(9, 120)
    model = exported(module, {"x": x}, "older")
    trainer = oo.Trainer(model, oo.SGD(), precision=precision, device="cuda", kernels="portable")
    batch, engine = trainer._batch({"x": x}, target, None), trainer._engine
    graph = engine.program(batch.plan).gradients()
    values = (
        engine.values(batch.feeds, (), False) | engine.scalars() | {"loss_scale": np.array(8, "f")}
    )
    feeds = {name: np.asarray(on_host(values[key])) for name, key in graph.inputs.items()}
    evaluator = ReferenceEvaluator(graph.model)
    results = dict(
        zip(map(graph.outputs.get, evaluator.output_names), evaluator.run(None, feeds), strict=True)
    )
    exact = gradients_of(module, x, target)
    with torch.autocast("cpu", dtype):
        autocast = gradients_of(module, x, target)
    for name, expected in exact.items():
        found, theirs = results[f"pending/0/dense/{name}"], (autocast[name] - expected).norm()
        assert found.dtype == np.float32
        assert theirs / 5 < np.linalg.norm(found - expected.numpy()) < 2 * theirs


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_loss_scale_of_float16_follows_grad_scaler_and_is_saved(
    accumulate, monkeypatch, tmp_path
):
    overflow_in_float16(monkeypatch)
    monkeypatch.setattr(scaler, "GROWTH_INTERVAL", 3)
    torch.manual_seed(0)
    module, x = nn.Linear(6, 4, bias=False), torch.randn(5, 6)
    model = exported(module, {"x": x}, "older")
    ours, again = (
        oo.Trainer(
            model, oo.SGD(lr=0.01), precision="float16", device="cuda", accumulate=accumulate
        )
        for _ in range(2)
    )
    peer, optimizer = (
        torch.amp.GradScaler("cpu", growth_interval=3),
        torch.optim.SGD(module.parameters(), 0.01),
    )
    scales = []
    for size in [0, 0, 300, 300, 0, 0, 0, 0, 0, 300, 0]:
        target, before = torch.full((5, 4), size), ours.skipped_steps
        with torch.autocast("cpu", torch.float16):
            loss = nn.functional.mse_loss(module(x).float(), target.float())
        peer.scale(loss).backward()
        peer.step(optimizer), peer.update(), optimizer.zero_grad()
        ours.save(tmp_path / "run")
        again.load(tmp_path / "run")
        for trainer in (ours, again):
            trainer.step({"x": x}, target)
            assert trainer.apply() == (accumulate > 1 and trainer.skipped_steps == before)
            assert trainer.loss_scale == peer.get_scale()
            assert_near(np.asarray(trainer.params["weight"]), module.weight, 1e-3)
        scales.append(ours.loss_scale)
    assert set(np.sign(np.diff(scales))) == {-1, 0, 1}
    with pytest.raises(ValueError, match="loss is not finite"):
        ours.step({"x": x}, target * np.nan)
