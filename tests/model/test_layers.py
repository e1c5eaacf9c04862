"""Each layer becomes one node, however it is spelt, and trains as in its own framework."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from autodiff.harness import Step, assert_close
from hypothesis import given
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator
from small_models import normal, parse

import ort_optim as oo
from ort_optim.autodiff import prepare

DATA = Path(__file__).parents[1] / "data"


def found(model, **options):
    return dict(prepare(model, **options).training.layers())


def test_a_transformer_block_from_keras(tmp_path):
    """The file is Keras 3.16's own export. The losses and the prediction are from its SGD."""
    model, recorded = DATA / "keras_block.onnx", np.load(DATA / "keras_block.npz")
    assert found(model) == {"LayerNorm": 2, "RMSNorm": 1, "Attention": 1, "Gelu": 1}
    trainer, inputs = oo.Trainer(model, oo.SGD(lr=0.1)), {"x": recorded["x"]}
    losses = [trainer.step(inputs, recorded["target"]) for _ in range(4)]
    np.testing.assert_allclose(losses, recorded["losses"], 1e-4)
    trainer.export(tmp_path / "trained.onnx")
    [y] = onnxruntime.InferenceSession(tmp_path / "trained.onnx").run(None, inputs)
    assert_close(y, recorded["prediction"])
    lines = trainer.summary().partition("Whole layers")[2].splitlines()
    assert ["LayerNorm", "2"] in [line.split() for line in lines]


@pytest.mark.parametrize(
    ("node", "opset", "expected"),
    [
        ("Gelu(h)", 20, "Gelu"),
        ("RMSNormalization(h, scale)", 23, "RMSNorm"),
        ("Attention<q_num_heads = 2, kv_num_heads = 2, is_causal = 1>(h, h, h)", 23, "Attention"),
        ("Attention<q_num_heads = 2, kv_num_heads = 2>(h, h, h, mask)", 23, "Attention"),
        ("RotaryEmbedding<num_heads = 2>(h, cos, sin, at)", 23, "RotaryEmbedding"),
        ("com.microsoft.BiasGelu(h, scale)", 18, "Gelu"),
        ("com.microsoft.FastGelu(h)", 18, "Gelu"),
        ("com.microsoft.SkipLayerNormalization(h, x, scale, scale)", 18, "LayerNorm"),
        ("com.microsoft.SkipSimplifiedLayerNormalization(h, x, scale)", 18, "RMSNorm"),
        ("com.microsoft.Attention<num_heads = 2>(h, qkv, offsets, lengths)", 18, "Attention"),
        (
            "com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>(h, x, h)",
            18,
            "Attention",
        ),
        ("com.microsoft.RotaryEmbedding(h, at, cos, sin)", 18, "RotaryEmbedding"),
    ],
)
def test_operators(node, opset, expected):
    weights = {"w": normal(8, 8), "scale": normal(8), "qkv": normal(8, 24), "offsets": normal(24)}
    text = f"""(float[b, n, 8] x, int64[b, n] at, int32[b] lengths, bool[b, 1, n, n] mask)
    => (float[b, n, 8] y) {{
        h = MatMul(x, w) y = {node}
    }}"""
    model = parse(text, opset=opset, **weights, cos=normal(9, 2), sin=normal(9, 2))
    assert found(model) == {expected: 1}


def test_onnxs_attention_gives_zeros_for_a_row_that_sees_nothing():
    text = """(float[b, 1, n, 4] x, bool[n, n] mask) => (float[b, 1, n, 4] y) {
        h = MatMul(x, w) y = Attention(h, h, h, mask)
    }"""
    x, w, target = normal(2, 1, 3, 4), normal(4, 4), normal(2, 1, 3, 4, seed=1)
    step = Step(parse(text, opset=23, w=w))
    # The second row sees the first position alone, and the others see nothing.
    loss, gradients = step({"x": x, "mask": np.arange(9).reshape(3, 3) == 3}, target)
    error = np.array([[0], [1], [0]]) * (x @ w)[:, :, :1] - target
    assert loss == pytest.approx(np.mean(error**2), 1e-5)
    assert_close(gradients["w"], x[:, 0, 0].T @ error[:, 0, 1] * 2 / error.size)


ATTENTION = """t = Transpose<perm = [0, 2, 1]>(k) p = MatMul(q, t) s = Mul(p, half)
    m = Add(s, bias) a = Softmax(m) y = MatMul(a, v)"""
ROTARY = """l = Slice(q, zero, two, last) r = Slice(q, two, four, last) n = Neg(r)
    c = Concat<axis = -1>(n, l) a = Mul(q, k) b = Mul(c, v) y = Add(a, b)"""
RMS = """s = Mul(q, q) m = ReduceMean(s, last) p = Add(m, half) r = Sqrt(p)
    z = Div(q, r) y = Mul(scale, z)"""
SWIGLU = "s = Sigmoid(q) a = Mul(q, s) t = Tanh(k) y = Mul(a, t)"


@pytest.mark.parametrize(
    ("body", "old", "new", "expected"),
    [
        (ATTENTION, "", "", "Attention"),
        (ATTENTION, "Add(s, bias)", "Where(flags, s, half)", "Attention"),
        (ATTENTION, "y = MatMul(a, v)", "o = MatMul(a, v) y = Mul(o, a)", "Attention"),
        (ATTENTION, "Softmax(m)", "Softmax<axis = 1>(m)", None),
        (ATTENTION, "Mul(p, half)", "Tanh(p)", None),
        (ROTARY, "", "", "RotaryEmbedding"),
        (ROTARY, "(n, l)", "(l, n)", None),
        (ROTARY, "Slice(q, zero", "Slice(k, zero", None),
        (RMS, "", "", "RMSNorm"),
        (RMS, "(s, last)", "(s, zero)", None),
        (RMS, "Div(q, r)", "Div(k, r)", None),
        (SWIGLU, "", "", "GatedActivation"),
        (SWIGLU, "Mul(q, s)", "Mul(v, s)", None),
    ],
)
def test_a_near_miss_trains_as_primitives(body, old, new, expected):
    weights = {name: normal(2, 4, 4, seed=i) for i, name in enumerate("qkv")}
    weights |= {"bias": normal(4, 4), "scale": normal(4)}
    bounds = {"zero": [0], "two": [2], "four": [4], "last": [-1]}
    text = f"() => (float[2, 4, 4] y) {{ {body.replace(old, new)} }}"
    constants = {"half": np.float32(0.5), "flags": np.tri(4, dtype=bool), **bounds}
    model, target = parse(text, **weights, **constants), normal(2, 4, 4, seed=9)
    assert found(model) == ({expected: 1} if expected else {})

    def loss(**changes):
        moved = parse(text, **{n: w + changes.get(n, 0) for n, w in weights.items()}, **constants)
        [y] = ReferenceEvaluator(moved).run(None, {})
        return np.mean((y - target).astype(float) ** 2)

    value, gradients = Step(model)({}, target)
    assert value == pytest.approx(loss(), 1e-5)
    for name, gradient in gradients.items():
        along = normal(*gradient.shape, seed=5) / 100
        slope = (loss(**{name: along}) - loss(**{name: -along})) / 2
        assert np.sum(gradient * along) == pytest.approx(slope, 0.01, 2e-6), name


@given(st.lists(st.sampled_from([1, 3]), min_size=4, max_size=4))
def test_any_operand_of_attention_may_be_broadcast(sizes):
    body = "t = Transpose<perm = [0, 2, 1]>(k) p = MatMul(q, t) s = Add(p, m) a = Softmax(s)"
    names = dict(zip("qkvm", sizes, strict=True))
    inputs = ", ".join(f"float[{n}b, 2, 2] {n}x" for n in names)
    scaled = " ".join(f"{n} = Mul({n}x, {n}w)" for n in names)
    weights = {f"{n}w": normal(2, 2, seed=i) for i, n in enumerate(names)}
    model = parse(f"({inputs}) => (y) {{ {scaled} {body} y = MatMul(a, v) }}", **weights)
    assert found(model) == {"Attention": 1}
    feeds = {f"{n}x": normal(size, 2, 2, seed=ord(n)) for n, size in names.items()}
    target = normal(max(sizes), 2, 2)

    def loss(name, change):
        moved = weights | {name: weights[name] + change}
        q, k, v, m = (feeds[f"{n}x"] * moved[f"{n}w"].astype(float) for n in names)
        scores = np.exp(q @ k.transpose(0, 2, 1) + m)
        return np.mean((scores / scores.sum(-1, keepdims=True) @ v - target) ** 2)

    steps = np.eye(4).reshape(4, 2, 2) * 1e-6
    for name, gradient in Step(model)(feeds, target)[1].items():
        assert_close(gradient.ravel(), [(loss(name, h) - loss(name, -h)) / 2e-6 for h in steps])


@given(st.lists(st.integers(1, 4), min_size=2, max_size=2), st.integers(1, 3))
def test_sizes_that_are_products_of_free_ones(sizes, factor):
    text = """(float[a, b, 6] x) => (y) {
        h = Mul(x, w) s = Shape<end = 2>(h) p = ReduceProd(s) rows = Mul(p, factor)
        to = Concat<axis = 0>(rows, rest) r = Reshape(h, to) y = ReduceSum(r, rest)
    }"""
    x, w = normal(*sizes, 6), normal(6)
    target = normal(sizes[0] * sizes[1] * factor, 1)
    loss, gradients = Step(parse(text, w=w, factor=[factor], rest=[-1]))({"x": x}, target)
    error = (x * w).reshape(len(target), -1).sum(1, keepdims=True) - target
    assert loss == pytest.approx(np.mean(error**2), 1e-4)
    spread = np.repeat(2 * error / len(target), 6 // factor).reshape(x.shape)
    assert_close(gradients["w"], (spread * x).sum((0, 1)))


def test_a_deeper_stack_of_masked_attention_adds_no_sums():
    """Sizes that the mask has been broadcast into must still be known to be equal."""

    def sums(depth):
        layers = "".join(
            f"""s{i} = Shape(h{i}) q{i} = Reshape(h{i}, s{i}) t{i} = Transpose<perm=[0, 2, 1]>(q{i})
            p{i} = MatMul(q{i}, t{i}) m{i} = Add(p{i}, mask) a{i} = Softmax(m{i})
            o{i} = MatMul(a{i}, q{i}) h{i + 1} = Add(o{i}, h{i}) """
            for i in range(depth)
        )
        text = f"""(float[b, n, 4] x, float[b, 1, n] mask) => (h{depth}) {{
            h0 = MatMul(x, w) {layers}
        }}"""
        nodes = Step(parse(text, w=normal(4, 4))).model.graph.node
        return sum("noop_with_empty_axes" in str(node) for node in nodes)

    assert sums(4) == sums(2) > 0
