"""Each operator's rule against PyTorch, with sizes that are fixed and sizes that are not."""

import re
from ast import literal_eval
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
from autodiff.harness import Step, assert_close, normal, parse
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from ort_optim.autodiff.derivatives import DERIVATIVES
from ort_optim.autodiff.derivatives.registry import BAG

torch = pytest.importorskip("torch")
F = torch.nn.functional


def check(body, reference, operands, opset=18, dynamic=False):
    """`body` computes y from a, b, c...; a list in its inputs, or a number, becomes a constant."""
    arrays = {
        name: normal(*operand, seed=seed) if isinstance(operand, tuple) else np.float32(operand)
        for seed, (name, operand) in enumerate(zip("abcde", operands, strict=False))
    }
    leaves = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in arrays.values()]
    y = reference(*leaves)
    upstream = normal(*y.shape, seed=9)
    expected_loss = (y * torch.tensor(upstream)).sum()
    expected_loss.backward()

    constants = {}

    def lift(match):
        value = np.array(literal_eval(match[0]), np.int64 if match[0] == "[]" else None)
        name = f"k{len(constants)}"
        constants[name] = value.astype(np.float32) if value.dtype.kind == "f" else value
        return name

    literal = r"\[\[.*?\]\]|\[.*?\]|(?<!\w)-?\d[\d.]*|True|False"
    body = re.sub(r"\([^)]*\)", lambda call: re.sub(literal, lift, call[0]), body)
    inputs, feeds, sources = ["float" + dims(upstream.shape) + " upstream"], {}, []
    for name, array in arrays.items():
        if dynamic and array.ndim:
            inputs.append(f"int64[{array.ndim}] {name}_shape")
            feeds[f"{name}_shape"] = np.array(array.shape)
            sources.append(f"{name} = Reshape({name}_weight, {name}_shape)")
        else:
            sources.append(f"{name} = Identity({name}_weight)")
    text = f"""({", ".join(inputs)}) => (float loss) {{
        {" ".join(sources)} {body.replace(";", " ")}
        product = Mul(y, upstream) loss = ReduceSum<keepdims=0>(product)
    }}"""
    weights = {f"{name}_weight": array for name, array in arrays.items()}
    step = Step(parse(text, opset, **weights, **constants), "loss", trainable=list(weights))
    loss, gradients = step({"upstream": upstream, **feeds})
    assert_close(loss, expected_loss)
    for name, leaf in zip(weights, leaves, strict=True):
        assert_close(gradients.get(name, 0 * weights[name]), leaf.grad, name=name)


def dims(shape):
    return str(list(shape)) if shape else ""


REAL = torch.view_as_real
X, CUBE = (3, 4), (2, 3, 4)
POSITIVE = np.abs(normal(3, 4)) + 0.5
UNIT = np.tanh(normal(3, 4)) * 0.9
TIES = [[1, 1, 0, -2], [0, 0, 3, 3], [2, -1, 0.5, 4]]
INDICES = [[2, 0], [-1, 2]]
LABELS = torch.tensor([1, -100, 3])

UNARY = {
    **{name: getattr(torch, name.lower()) for name in ("Neg", "Abs", "Exp", "Erf", "Sin", "Cos")},
    **{name: getattr(torch, name.lower()) for name in ("Atan", "Sinh", "Cosh", "Tanh", "Sigmoid")},
    **{name: getattr(F, name.lower()) for name in ("Relu", "Elu", "Selu", "Celu", "Softplus")},
    **{name: getattr(F, name.lower()) for name in ("Softsign", "HardSwish", "Mish")},
    "Dropout": lambda a: a,
    "LeakyRelu": F.leaky_relu,
    "Transpose": torch.t,
    "Trilu": torch.triu,
    "ReduceMean": lambda a: a.mean().reshape(1, 1),
}
REDUCTIONS = {
    "Sum": torch.sum,
    "Mean": torch.mean,
    "Max": torch.amax,
    "Min": torch.amin,
    "LogSumExp": torch.logsumexp,
    "SumSquare": lambda a, axes: (a * a).sum(axes),
    "L1": lambda a, axes: a.abs().sum(axes),
    "L2": lambda a, axes: torch.linalg.vector_norm(a, dim=axes),
}
EQUATIONS = {
    "bij,bjk->bik": [CUBE, (2, 4, 5)],
    "bij,bkj->bik": [CUBE, (1, 5, 4)],
    "...j,kj": [CUBE, (5, 4)],
    "ij,k->i": [X, (5,)],
    "ijk->ik": [CUBE],
    "bi,ij,bj->b": [(2, 3), X, (2, 4)],
}
PRODUCTS = [
    [X, (4, 5)], [CUBE, (4, 5)], [(4,), (4, 5)], [(4,), (4,)], [CUBE, (4,)], [(3,), CUBE],
    [(5, 3), CUBE], [(2, 1, 3, 4), (5, 4, 2)],
]  # fmt: skip

# fmt: off
CASES = [
    ("y = Asinh(a)", torch.asinh, [X]),
    ("y = Acosh(a)", torch.acosh, [POSITIVE + 1]),
    ("y = Atanh(a)", torch.atanh, [UNIT]),
    ("y = Clip(a, b, c)", torch.clamp, [TIES, 1.0, 1.0]),
    ("y = Clip(a, b, c)", torch.clamp, [TIES, 2.0, 0.0]),
    ("y = Squeeze(a, [])", lambda a: a.squeeze(), [(3, 1, 4)]),
    ("y = LpNormalization<axis=0>(a)", lambda a: F.normalize(a, dim=0), [X]),
    ("y = LpNormalization<p=1>(a)", lambda a: F.normalize(a, p=1, dim=-1), [CUBE]),
    ("y = Compress<axis=1>(a, [True, False, True])", lambda a: a[:, [0, 2]], [X]),
    ("y = Compress(a, [False, True, True])", lambda a: a.flatten()[1:3], [X]),
    ('y = DepthToSpace<blocksize=2, mode="CRD">(a)',
     lambda a: F.pixel_shuffle(a, 2), [(2, 8, 3, 2)]),
    ("y = LRN<size=3, alpha=0.5>(a)", lambda a: F.local_response_norm(a, 3, 0.5), [(2, 5, 3, 2)]),
    ("y = GlobalMaxPool(a)", lambda a: F.adaptive_max_pool1d(a, 1), [[TIES]]),
    ("y = MaxPool<kernel_shape=[2]>(a)", lambda a: F.max_pool1d(a, 2, 1), [[TIES]]),
    (
        'p = Einsum<equation="bqd,bkd->bqk">(a, b); y = ReduceMean<keepdims=0>(p, [0])',
        lambda a, b: torch.einsum("bqd,bkd->bqk", a, b).mean(0),
        [(1, 3, 4), (8, 5, 4)],
    ),
    (
        "s = SplitToSequence<axis=1>(a, 3); p = SequenceAt(s, 0); q = SequenceAt(s, 1);"
        "y = Mul(p, q)",
        lambda a: a[:, :3] * a[:, 3:],
        [X],
    ),
    (
        "s = SplitToSequence<keepdims=0>(a); p = SequenceAt(s, 2); t = SequenceConstruct(p, b); "
        "u = SequenceInsert(t, b, 0); y = ConcatFromSequence<axis=0, new_axis=1>(u)",
        lambda a, b: torch.stack([b, a[2], b]),
        [X, (4,)],
    ),
    ("s = SplitToSequence<axis=1>(a, [1, 3]); y = SequenceAt(s, -1)", lambda a: a[:, 1:], [X]),
    *((f"y = {name}(a)", function, [X]) for name, function in UNARY.items()),
    *((f"y = {name}(a)", getattr(torch, name.lower()), [POSITIVE])
      for name in ("Sqrt", "Log", "Reciprocal")),
    *((f"y = {name}(a)", getattr(torch, name.lower()), [UNIT]) for name in ("Tan", "Asin", "Acos")),
    *((f"y = Reduce{name}<keepdims=0>(a, [0, -1])", lambda a, f=f: f(a, (0, -1)), [CUBE])
      for name, f in REDUCTIONS.items()),
    *((f"y = Reduce{name}(a, [1])", lambda a, f=f: f(a, 1)[:, None], [TIES])
      for name, f in REDUCTIONS.items()),
    *((f'y = Einsum<equation="{equation}">({", ".join("abc"[: len(shapes)])})',
       lambda *xs, equation=equation: torch.einsum(equation, *xs), shapes)
      for equation, shapes in EQUATIONS.items()),
    *(("y = MatMul(a, b)", torch.matmul, shapes) for shapes in PRODUCTS),
    ("t = Transpose(b); y = MatMul(a, t)", F.linear, [CUBE, (5, 4)]),
    ("y = Gemm(a, b)", torch.mm, [X, (4, 5)]),
    ("y = Gemm<transB=1>(a, b, c)", F.linear, [X, (5, 4), (5,)]),
    ("y = Gemm<transA=1, alpha=2.0, beta=0.5>(a, b, c)",
     lambda a, b, c: 2 * a.T @ b + c / 2, [X, (3, 5), (4, 1)]),
    ("y = Gemm<transA=1, transB=1>(a, b, c)", lambda a, b, c: a.T @ b.T + c, [X, (5, 3), ()]),
    ("y = Add(a, b)", torch.add, [(3, 1), (2, 1, 4)]),
    ("y = Sub(a, b)", torch.sub, [(), X]),
    ("y = Mul(a, a)", lambda a: a * a, [X]),
    ("y = Div(a, b)", torch.div, [(4,), POSITIVE]),
    ("y = Mod<fmod=1>(a, b)", torch.fmod, [normal(4) * 5, POSITIVE]),
    ("y = Sum(a, b, c)", lambda a, b, c: a + b + c, [X, (4,), (3, 1)]),
    ("y = Mean(a, b)", lambda a, b: (a + b) / 2, [X, X]),
    ("y = Pow(a, 2.0)", lambda a: a**2, [X]),
    ("y = Pow(a, 3)", lambda a: a**3, [TIES]),
    ("y = Pow(a, 0.0)", lambda a: a**0, [TIES]),
    ("y = Pow(a, b)", torch.pow, [POSITIVE, (4,)]),
    ("y = Max(a, b)", torch.maximum, [TIES, [1, 0, 2, 3]]),
    ("y = Min(a, b)", torch.minimum, [TIES, [1, 0, 2, 3]]),
    ("y = Clip(a, 0.0, 3.0)", lambda a: a.clamp(0, 3), [np.add(TIES, 0.1)]),
    ("y = Clip(a, , 0.5)", lambda a: a.clamp(max=0.5), [X]),
    ("y = Clip(a, b, c)", torch.clamp, [X, -0.5, 0.3]),
    ("k = Less(a, 0.0); y = Where(k, a, b)", lambda a, b: torch.where(a < 0, a, b), [X, (3, 1)]),
    ("r = Relu(a); y = Sqrt(r)", lambda a: a.relu().sqrt(), [X]),
    ("f = Floor(a); y = Mul(a, f)", lambda a: a * a.floor(), [X]),
    ("h = Cast<to=11>(a); s = Mul(h, h); y = CastLike(s, a)", torch.square, [X]),
    ("y = PRelu(a, b)", F.prelu, [X, (4,)]),
    ("y = HardSigmoid<alpha=0.5>(a)", lambda a: (a / 2 + 0.5).clamp(0, 1), [X]),
    ("y = Softmax<axis=1>(a)", lambda a: a.softmax(1), [CUBE]),
    ("y = LogSoftmax(a)", lambda a: a.log_softmax(-1), [CUBE]),
    ("y = LayerNormalization(a, b, c)",
     lambda a, b, c: F.layer_norm(a, (4,), b, c), [CUBE, (4,), (4,)]),
    ("y = LayerNormalization<axis=1, epsilon=0.1>(a, b)",
     lambda a, b: F.layer_norm(a, X, b, eps=0.1), [CUBE, X]),
    ("y = InstanceNormalization(a, b, c)",
     lambda a, b, c: F.instance_norm(a, weight=b, bias=c), [CUBE, (3,), (3,)]),
    ("y = BatchNormalization(a, b, c, d, e)",
     lambda a, b, c, d, e: ((a.mT - d) / (e + 1e-5).sqrt() * b + c).mT,
     [CUBE, (3,), (3,), (3,), [0.5, 1, 2]]),
    ("y = ReduceSum<noop_with_empty_axes=1>(a, [])", lambda a: a, [X]),
    ("y = ReduceLogSum<keepdims=0>(a, [1])", lambda a: a.sum(1).log(), [POSITIVE]),
    ("y = ReduceL2<keepdims=0>(a, [1])", lambda a: a.norm(dim=1), [[[0, 0], [3, 4]]]),
    ("y = ReduceProd<keepdims=0>(a, [1])", lambda a: a.prod(1), [TIES]),
    ("y = CumSum(a, 1)", lambda a: a.cumsum(1), [X]),
    ("y = CumSum<reverse=1, exclusive=1>(a, 0)", lambda a: a.sum(0) - a.cumsum(0), [X]),
    ("y = GlobalAveragePool(a)", lambda a: a.mean(2, keepdim=True), [CUBE]),
    ("y = Reshape(a, [0, -1])", lambda a: a.reshape(2, -1), [CUBE]),
    ("y = Flatten<axis=2>(a)", lambda a: a.reshape(6, 4), [CUBE]),
    ("s = Squeeze(a); y = Mul(s, b)", lambda a, b: a.squeeze() * b, [(3, 1, 4), (4,)]),
    ("y = Unsqueeze(a, [0, -1])", lambda a: a[None, ..., None], [X]),
    ("y = Transpose<perm=[1, 2, 0]>(a)", lambda a: a.permute(1, 2, 0), [CUBE]),
    ("y = Expand(a, [2, 1, 4])", lambda a: a.expand(CUBE), [(3, 1)]),
    ("y = Tile(a, [2, 3])", lambda a: a.repeat(2, 3), [X]),
    ("y = Concat<axis=-1>(a, b, a)", lambda a, b: torch.cat([a, b, a], 1), [X, (3, 2)]),
    ("p, q, r = Split<axis=1>(a, [1, 2, 1]); y = Mul(p, q)", lambda a: a[:, :1] * a[:, 1:3], [X]),
    ("y = Slice(a, [1, -3], [99, -1], [0, -1])", lambda a: a[1:, :, -3:-1], [CUBE]),
    ("y = Slice(a, [-9], [9223372036854775807])", lambda a: a, [X]),
    ("y = Slice(a, [1], [4], [1], [2])", lambda a: a[:, 1::2], [X]),
    ("y = Slice(a, [-1], [-99], [1], [-1])", lambda a: a.flip(1), [X]),
    ("y = Pad(a, [1, -1, 0, 2])", lambda a: F.pad(a, (-1, 2, 1, 0)), [X]),
    ("y = Pad(a, [1, 2], b, [1])", lambda a, b: F.pad(a - b, (1, 2)) + b, [X, ()]),
    ('y = Pad<mode="reflect">(a, [0, 2, 0, 1])', lambda a: F.pad(a, (2, 1), "reflect"), [X]),
    (f"y = Gather(a, {INDICES})", lambda a: a[torch.tensor(INDICES)], [X]),
    (f"y = Gather<axis=1>(a, {INDICES})", lambda a: a[:, torch.tensor(INDICES)], [CUBE]),
    ("y = Gather<axis=-2>(a, -1)", lambda a: a[:, -1], [CUBE]),
    ("y = GatherElements<axis=1>(a, [[0, 0], [-1, 2]])",
     lambda a: a.gather(1, torch.tensor([[0, 0], [3, 2]])), [X]),
    ("y = GatherND(a, [[1, -1], [0, 1], [1, 2]])", lambda a: a[[1, 0, 1], [2, 1, 2]], [CUBE]),
    ("y = GatherND(a, [[1], [-1]])", lambda a: a[[1, 2]], [X]),
    ("y = GatherND<batch_dims=1>(a, [[2], [0]])", lambda a: a[[0, 1], [2, 0]], [CUBE]),
    ("y, i = TopK(a, [2])", lambda a: a.topk(2).values, [X]),
    ("y = ScatterND(a, [[2], [0]], b)",
     lambda a, b: a.index_copy(0, torch.tensor([2, 0]), b), [X, (2, 4)]),
    ('y = ScatterElements<axis=1, reduction="add">(a, [[1, 1]], b)',
     lambda a, b: a.scatter_add(1, torch.tensor([[1, 1]]), b), [X, (1, 2)]),
    ("y = SoftmaxCrossEntropyLoss<ignore_index=-100>(a, [1, -100, 3])",
     lambda a: F.cross_entropy(a, LABELS), [X]),
    ('y = NegativeLogLikelihoodLoss<ignore_index=-100, reduction="none">(a, [1, -100, 3])',
     lambda a: F.nll_loss(a, LABELS, reduction="none"), [X]),
]

OTHER_OPSETS = [
    (9, "y = Slice<starts=[1], ends=[3], axes=[1]>(a)", lambda a: a[:, 1:3], [X]),
    (9, "y = Clip<max=0.5>(a)", lambda a: a.clamp(max=0.5), [X]),
    (7, "y = Pad<pads=[0, 1, 0, 2], value=3.0>(a)", lambda a: F.pad(a, (1, 2), value=3), [X]),
    (7, "y, i = TopK<k=2>(a)", lambda a: a.topk(2)[0], [X]),
    (7, "y = Upsample<scales=[1.0, 1.0, 2.0, 1.5]>(a)",
     lambda a: F.interpolate(a, (6, 6)), [(1, 2, 3, 4)]),
    (9, "y = Scatter<axis=1>(a, [[1], [0], [3]], b)",
     lambda a, b: a.scatter(1, torch.tensor([[1], [0], [3]]), b), [X, (3, 1)]),
    (19, 'y = Pad<mode="wrap">(a, [0, 0, 1, 0, 0, 2])',
     lambda a: F.pad(a, (1, 2), "circular"), [CUBE]),
    (19, "y = AveragePool<kernel_shape=[2], dilations=[2]>(a)",
     lambda a: (a[..., :2] + a[..., 2:]) / 2, [CUBE]),
    (11, "y = Softmax(a)", lambda a: a.flatten(1).softmax(1).reshape(CUBE), [CUBE]),
    (11, "y = LogSoftmax<axis=2>(a)", lambda a: a.log_softmax(2), [CUBE]),
    (11, "y = Unsqueeze<axes=[1]>(a)", lambda a: a[:, None], [X]),
    (11, "y = Dropout<ratio=0.5>(a)", lambda a: a, [X]),
    (12, "p, y = Split<axis=1, split=[1, 3]>(a)", lambda a: a[:, 1:], [X]),
    (13, "y, q = Split<axis=1>(a)", lambda a: a[:, :2], [X]),
    (17, "y = ReduceMax<axes=[1], keepdims=0>(a)", lambda a: a.amax(1), [X]),
    (20, "y = Gelu(a)", F.gelu, [X]),
    (20, 'y = Gelu<approximate="tanh">(a)', lambda a: F.gelu(a, approximate="tanh"), [X]),
    (21, "h = Cast<to=1, saturate=1>(a); y = Reshape(h, [-1])", torch.flatten, [X]),
    (21, "y = GroupNormalization<num_groups=2>(a, b, c)",
     lambda a, b, c: F.group_norm(a, 2, b, c), [(2, 4, 3), (4,), (4,)]),
    *(
        (20, f'y = GridSample<mode="{ours}", padding_mode="{padding}", '
             f"align_corners={corners}>(a, b)",
         partial(F.grid_sample, mode=mode, padding_mode=padding, align_corners=bool(corners)),
         [(2, 2, 3, 4), (2, 3, 2, 2)])
        for ours, mode in (("linear", "bilinear"), ("cubic", "bicubic"), ("nearest", "nearest"))
        for padding, corners in (("zeros", 0), ("border", 1), ("reflection", 0), ("reflection", 1))
    ),
    (16, "y = GridSample(a, b)", partial(F.grid_sample, align_corners=False),
     [(1, 2, 3, 4), (1, 3, 2, 2)]),
    (20, "y = GridSample(a, b)", partial(F.grid_sample, align_corners=False),
     [(2, 2, 3, 4, 2), (2, 1, 3, 2, 3)]),
    (20, "y = AffineGrid(a, [2, 1, 3, 4])",
     lambda a: F.affine_grid(a, (2, 1, 3, 4), False), [(2, 2, 3)]),
    (17, "y = DFT<onesided=1>(a, 8)", lambda a: REAL(torch.fft.rfft(a[..., 0], 8)), [(2, 6, 1)]),
    (20, "y = DFT<inverse=1>(a, 4, 1)",
     lambda a: REAL(torch.fft.ifft(torch.view_as_complex(a), 4, 1)), [(2, 5, 3, 2)]),
    (17, "y = STFT<onesided=1>(a, 2, b)",
     lambda a, b: REAL(torch.stft(a[..., 0], 4, 2, window=b, center=False, return_complex=True).mT),
     [(2, 11, 1), (4,)]),
    (18, "y = Det(a)", torch.linalg.det, [(2, 3, 3)]),
    (18, "y = Col2Im<strides=[2, 1], pads=[1, 0, 1, 0]>(a, [4, 4], [2, 3])",
     lambda a: F.fold(a, 4, (2, 3), stride=(2, 1), padding=(1, 0)), [(2, 12, 6)]),
    *(
        (18, f'y = Scatter{kind}<reduction="{ours}">(a, {indices}, b)',
         lambda a, b, how=how: a.scatter_reduce(0, torch.tensor([[1, 1], [0, 0], [1, 1]]), b, how),
         [[[0, 2], [1, 3]], [[1, 0], [0, 5], [1, 4]]])
        for ours, how in (("max", "amax"), ("min", "amin"), ("mul", "prod"))
        for kind, indices in (("Elements", [[1, 1], [0, 0], [1, 1]]), ("ND", [[1], [-2], [1]]))
    ),
    (23, "y = RMSNormalization(a, b)", lambda a, b: F.rms_norm(a, (4,), b, 1e-5), [CUBE, (4,)]),
    (23, "y = Attention<is_causal=1>(a, b, c)",
     lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), [(2, 2, 3, 4)] * 3),
]
# fmt: on

both_ways = pytest.mark.parametrize("dynamic", [False, True], ids=["fixed", "dynamic"])


@both_ways
@pytest.mark.parametrize(("body", "reference", "operands"), CASES, ids=[c[0] for c in CASES])
def test_rule_matches_pytorch(body, reference, operands, dynamic):
    check(body, reference, operands, dynamic=dynamic)


@both_ways
@pytest.mark.parametrize("case", OTHER_OPSETS, ids=[f"{c[0]}: {c[1]}" for c in OTHER_OPSETS])
def test_other_opsets_keep_their_meaning(case, dynamic):
    opset, body, reference, operands = case
    if opset > onnx.defs.onnx_opset_version():
        pytest.skip(f"this onnx package does not know opset {opset}")
    check(body, reference, operands, opset, dynamic)


def test_every_rule_has_a_case():
    bodies = [case[0] for case in CASES] + [case[1] for case in OTHER_OPSETS]
    covered = {name for body in bodies for name in re.findall(r"= ([A-Z]\w+)", body)}
    covered |= {"DeformConv", "TensorScatter", "OneHot"}  # Among the standard's cases.
    # These have property tests of their own.
    files = ("autodiff/test_layers.py", "trainer/test_fine_tuning.py")
    others = "".join((Path(__file__).parents[1] / name).read_text() for name in files)
    left = {name for name in DERIVATIVES.keys() - covered if name.split(".")[-1] not in others}
    assert {name for name in left if not name.startswith("ort_optim.")} == {BAG}


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(mutually_broadcastable_shapes(num_shapes=3, max_dims=4, max_side=3), st.booleans())
def test_any_broadcast(shapes, dynamic):
    body = "p = Mul(a, b); y = Sub(c, p)"
    check(body, lambda a, b, c: c - a * b, shapes.input_shapes, dynamic=dynamic)


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    mutually_broadcastable_shapes(signature=np.matmul.signature, max_dims=2, max_side=3),
    st.booleans(),
)
def test_any_matmul(shapes, dynamic):
    check("y = MatMul(a, b)", torch.matmul, shapes.input_shapes, dynamic=dynamic)


def test_dropout_in_training_mode_uses_the_mask_of_the_same_run():
    text = """() => (float loss) {
        y, mask = Dropout(w, ratio, training) loss = ReduceSum<keepdims=0>(y) }"""
    model = parse(text, w=np.arange(1, 65, dtype=np.float32), ratio=np.float32(0.75), training=True)
    loss, gradients = Step(model, "loss")({})
    assert set(gradients["w"]) == {0, 4}
    assert loss == gradients["w"] @ np.arange(1, 65)
