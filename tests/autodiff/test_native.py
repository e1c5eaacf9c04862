"""Kernels take the place of the layers that exporters write, and of nothing that only looks so."""

import numpy as np
import pytest
from autodiff.harness import Step, assert_close, normal, parse
from peers import exported, torch, train_beside

from ort_optim import kernels
from ort_optim.autodiff import prepare
from ort_optim.program.objective import Objective
from ort_optim.recorder import Recorder

nn = torch.nn
FUSED = kernels.load("cpu").operators


def kernels_in(model):
    recorder = Recorder()
    Objective.of(prepare(model), "mse").record(recorder, fused=FUSED)
    return {node.op_type for node in recorder.nodes if node.domain}


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.tags = nn.Embedding(9, 6), nn.EmbeddingBag(9, 6, mode="sum")
        self.layers = nn.Sequential(
            *(nn.LayerNorm(6), nn.GELU(), nn.Conv1d(4, 5, 3, bias=False), nn.BatchNorm1d(5)),
            *(nn.ReLU6(), nn.ConvTranspose1d(5, 2, 2, 2), nn.ReLU()),
        )

    def forward(self, ids):
        return self.layers(self.words(ids) + self.tags(ids)[:, None])


@pytest.mark.parametrize(
    ("way", "opset"), [("older", 13), ("older", 17), ("older", 20), ("ours", 0)]
)
def test_each_exporters_layers_become_kernels(way, opset, tmp_path):
    torch.manual_seed(0)
    module = Layers()

    def batch(size):
        return {"ids": torch.randint(9, (size, 4))}

    model = exported(module, batch(3), way, opset_version=opset)
    layers = {"LayerNorm", "Gelu", "BatchNorm"}
    expected = {"Rows", "Lookup", "LookupBags", "ReluGradient", *layers}
    expected |= {f"{name}Gradient" for name in layers}
    assert kernels_in(model) == expected | {name for name in FUSED if "Convolution" in name}
    train_beside(module, model, batch, tmp_path, kernels="fused")


GELU = "s = Div(w, root) e = Erf(s) p = Add(e, one) q = Mul(w, p) y = Mul(q, half)"
NORM = """m = ReduceMean(w, last) c = Sub(w, m) q = Pow(c, two) v = ReduceMean(q, last)
    p = Add(v, half) r = Sqrt(p) z = Div(c, r) s = Mul(z, scale) y = Add(s, bias)"""
BATCH = "n, a, b = BatchNormalization<training_mode=1>(w, scale, bias, mean, var) y = Relu(n)"


@pytest.mark.parametrize(
    ("body", "old", "new", "taken"),
    [
        (GELU, "", "", True),
        (GELU, "w, root", "w, two", False),
        (GELU, "Mul(w, p)", "Mul(s, p)", False),
        (GELU, "y = Mul(q, half)", "t = Mul(q, half) y = Add(t, e)", True),
        (NORM, "", "", True),
        (NORM, "c, two", "w, two", False),
        (NORM, "q, last", "q, first", False),
        (NORM, "y = Add(s, bias)", "t = Add(s, bias) y = Mul(t, r)", True),
        (BATCH, "", "", True),
        (BATCH, "y = Relu(n)", "t = Relu(n) y = Mul(t, n)", True),
    ],
)
def test_near_misses_and_values_with_other_readers(body, old, new, taken):
    numbers = {"root": 2**0.5, "one": 1, "half": 0.5, "two": 2}
    constants = {name: np.float32(value) for name, value in numbers.items()}
    weights = {"w": normal(5, 5), "scale": normal(5), "bias": normal(5, seed=1)}
    others = {"mean": normal(5), "var": np.ones(5, "f"), "last": [-1], "first": [0]}
    model = parse(
        f"() => (float[5, 5] y) {{ {body.replace(old, new)} }}", **constants | weights | others
    )
    assert bool(kernels_in(model)) == taken
    (loss, plain), (fast, fused) = (
        Step(model, fused=f)({}, normal(5, 5, seed=2)) for f in ((), FUSED)
    )
    assert fast == pytest.approx(loss, 1e-5)
    for name, gradient in plain.items():
        assert_close(fused[name], gradient)


@pytest.mark.parametrize("recompute", [False, True])
def test_a_stack_of_linear_layers_is_products_alone(recompute, tmp_path):
    torch.manual_seed(0)
    activations = [nn.ReLU(), nn.GELU(), nn.GELU("tanh"), nn.ReLU(), nn.Identity()]
    module = nn.Sequential(*(own for f in activations for own in (nn.Linear(7, 7), f)))

    def batch(size):
        return {"x": torch.randn(size, 2, 7)}

    model, recorder = exported(module, batch(3), "older"), Recorder()
    Objective.of(prepare(model), "mse").record(recorder, fused=FUSED)
    assert kernels_in(model) == {"MatrixProduct"}
    assert not {"Relu", "MatMul", "Gemm"} & {node.op_type for node in recorder.nodes}
    train_beside(module, model, batch, tmp_path, kernels="fused", recompute=recompute)


@pytest.mark.parametrize(
    ("body", "taken"),
    [
        ("p = MatMul(x, w) y = Add(b, p)", True),
        ("p = MatMul(x, w) q = Add(p, b) y = Mul(p, q)", True),
        ("p = MatMul(x, w) y = Add(p, p)", True),
        ("t = Transpose(v) p = MatMul(x, t) q = Add(p, b) y = Softmax(q)", True),
        ("r = Gather(x, zero) y = Gemm<transB = 1>(r, v, b)", True),
        ("r = Gather(x, zero) t = Transpose(w) y = Gemm<transB = 1>(r, t)", True),
        ("y = MatMul(b, v)", True),
        ("p = MatMul(x, w) q = Add(p, b) r = Relu(q) y = MatMul(r, v)", True),
        ("p = MatMul(x, w) r = Relu(p) q = Mul(r, p) y = MatMul(q, v)", True),
        ("p = MatMul(x, w) r = Relu(p) s = Relu(p) q = Add(r, s) y = MatMul(q, v)", True),
        ("r = Gather(x, zero) y = Gemm<alpha = 2.0>(r, w, b)", False),
        ("y = Gemm<transA = 1>(v, v)", False),
    ],
)
def test_linear_layers(body, taken):
    weights = {"x": normal(2, 3, 33), "w": normal(33, 40), "v": normal(40, 33), "b": normal(40)}
    model = parse(f"() => (y) {{ {body} }}", **{k: a / 4 for k, a in weights.items()}, zero=0)
    assert ("MatrixProduct" in kernels_in(model)) == taken
    plain, fused = (Step(model, fused=f) for f in ((), FUSED))
    target = normal(*(dim.dim_value for dim in plain.recorded.target.type.tensor_type.shape.dim))
    (loss, expected), (fast, found) = plain({}, target), fused({}, target)
    assert (fast, found.keys()) == (pytest.approx(loss, 1e-5), expected.keys())
    for name, gradient in expected.items():
        assert_close(found[name], gradient)
