"""The kernels of a model's layers against PyTorch, on every instruction set and sanitized."""

import functools
from pathlib import Path

import native_hosts
import numpy as np
import pytest
from cases import normal
from peers import assert_near, torch

F = torch.nn.functional


TARGETS = [*native_hosts.CPUS, "avx512-stand-in"]
# By target, the tiles of bfloat16 products that it has.
TILES = {"avx512": ["avx512", "amx"], "avx512-stand-in": ["avx512", "amx"], "neon": ["bfmmla"]}
FLAGS = {"avx512": "avx512_bf16", "amx": "amx_bf16"}


@pytest.fixture(scope="module", params=native_hosts.each_on_one_process(TARGETS))
def call(request, tmp_path_factory):
    return functools.partial(
        native_hosts.call, native_hosts.command_for(request.param, tmp_path_factory)
    )


@pytest.fixture(
    scope="module",
    params=native_hosts.each_on_one_process(
        [f"{target}+{tiles}" for target in TARGETS for tiles in TILES.get(target, ["emulated"])]
    ),
)
def call_in_bfloat16(request, tmp_path_factory):
    target, tiles = request.param.split("+")
    command, environment = native_hosts.command_for(target, tmp_path_factory)
    if target == "avx512" and FLAGS[tiles] not in Path("/proc/cpuinfo").read_text():
        pytest.skip(f"this machine cannot run {FLAGS[tiles]}")
    host = command, environment | {"ORT_OPTIM_BFLOAT16": tiles}
    return functools.partial(native_hosts.call, host, bfloat16=1)


@pytest.fixture(
    scope="module", params=native_hosts.each_on_one_process([*TARGETS, "cuda-stand-in", "gpu"])
)
def call_anywhere(request, tmp_path_factory):
    """For the kernels that CUDA has too."""
    host = native_hosts.command_for(request.param, tmp_path_factory)
    return functools.partial(native_hosts.call, host)


def rounded(array):
    return torch.tensor(array).bfloat16().double().numpy()


def in_pytorch(function, arrays, random, rounding=lambda array: array):
    """The result, a gradient for it, and the gradients of the arrays."""
    leaves = [torch.tensor(rounding(a), dtype=torch.float64, requires_grad=True) for a in arrays]
    y = function(*leaves)
    g = normal(random, *y.shape)
    return y, g, torch.autograd.grad(y, leaves, torch.tensor(rounding(g)).double())


def drawn(seed):
    random, rank = np.random.default_rng(seed), seed % 3 + 1
    groups, inputs, outputs = [(1, 5, 19), (3, 1, 1), (2, 3, 2), (2, 1, 3)][seed % 4]
    kernel, strides, dilations, pads = (
        random.integers(*r, rank) for r in [(1, 4), (1, 4), (1, 3), (0, 4)]
    )
    x = (2, groups * inputs, *random.integers(5, 9, rank))
    return x, (groups * outputs, inputs, *kernel), strides, dilations, pads


CONVOLUTIONS = [
    *map(drawn, range(12)),
    ((2, 31, 6, 6), (17, 31, 3, 3), [1, 1], [1, 1], [1, 1]),  # Deeper than one block.
    ((3, 7, 32, 32), (4, 7, 1, 1), [1, 1], [1, 1], [0, 0]),  # Whole panels, and a sum in parts.
    ((2, 3, 5, 32), (3, 1, 3, 3), [1, 1], [1, 1], [1, 1]),  # Depthwise, with rows of whole vectors.
]


@pytest.mark.parametrize("case", CONVOLUTIONS)
def test_convolutions(call, case):
    check_convolution(call, case, lambda array: array)


def check_convolution(call, case, rounding):
    random, steps = np.random.default_rng(0), [[int(n) for n in part] for part in case[2:]]
    (x, w), (strides, dilations, pads) = (normal(random, *shape) for shape in case[:2]), steps
    group, convolve = x.shape[1] // w.shape[1], getattr(F, f"conv{x.ndim - 2}d")
    y, g, (dx, dw) = in_pytorch(
        lambda x, w: convolve(x, w, None, strides, pads, dilations, group), [x, w], random, rounding
    )
    for name, inputs, expected in [
        ("Convolution", [x, w, g.shape], y),
        ("ConvolutionInputGradient", [x.shape, w, g], dx),
        ("ConvolutionWeightsGradient", [x, w.shape, g], dw),
    ]:
        [result] = call(name, [np.ravel(steps), *inputs], [expected.shape, None], group=group)
        assert_near(result, expected, 1e-5, name)


@pytest.mark.parametrize("shape", [(9, 4), (3, 2, 5, 7), (2, 2, 4500)])
@pytest.mark.parametrize("limits", [{}, {"low": 0, "open": 1}, {"low": -0.5, "high": 1}])
def test_batch_norm(call, shape, limits):
    random, channels = np.random.default_rng(0), shape[1]
    inputs = [normal(random, *shape) + 20, normal(random, channels), normal(random, channels)]

    def function(x, scale, bias):
        y = F.batch_norm(x, None, None, scale, bias, True, eps=0.01)
        return y.clamp(limits.get("low", -np.inf), limits.get("high"))

    y, g, gradients = in_pytorch(function, inputs, random)
    options, each = {"epsilon": 0.01, **limits}, (1, channels, 1)
    result, *statistics = call("BatchNorm", inputs, [shape, each, each], **options)
    assert_near(result, y, 1e-5)
    flat = np.float64(inputs[0]).reshape(shape[0], channels, -1)
    assert_near(statistics, [f(flat, (0, 2), keepdims=True) for f in (np.mean, np.var)], 1e-6)
    results = call(
        "BatchNormGradient", [*inputs, *statistics, g], [a.shape for a in inputs], **options
    )
    for actual, expected in zip(results, gradients, strict=True):
        assert_near(actual, expected, 1e-4)


@pytest.mark.parametrize("shape", [(3,), (2, 5, 37), (700, 64)])
def test_layer_norm(call, shape):
    random, width = np.random.default_rng(0), shape[-1]
    inputs = [normal(random, *shape) + 5, normal(random, width), normal(random, width)]
    y, g, gradients = in_pytorch(lambda x, *rest: F.layer_norm(x, [width], *rest), inputs, random)
    results = call("LayerNorm", inputs, [shape])
    results += call("LayerNormGradient", [*inputs[:2], g], [*(a.shape for a in inputs), None])
    for actual, expected in zip(results, [y, *gradients], strict=True):
        assert_near(actual, expected, 1e-5)


@pytest.mark.parametrize(("turn_a", "turn_b"), [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (31, 5, 70), (50, 401, 133), (7, 9, 450), (3, 0, 5), (0, 4, 3), (5, 1, 9)]
)
def test_matrix_products(call, sizes, turn_a, turn_b):
    random, (rows, depth, columns) = np.random.default_rng(0), sizes
    a, b, bias = (
        normal(random, rows, depth),
        normal(random, depth, columns),
        normal(random, columns),
    )
    inputs = [a.T.copy() if turn_a else a, b.T.copy() if turn_b else b, bias][: 3 - turn_a]
    alone, shared = (
        call("MatrixProduct", inputs, [(rows, columns)], transA=turn_a, transB=turn_b, workers=n)[0]
        for n in (1, 5)
    )
    assert_near(alone, np.float64(a) @ b + (0 if turn_a else bias), 1e-5)
    np.testing.assert_array_equal(shared, alone)


@pytest.mark.parametrize(("turn_a", "turn_b"), [(0, 0), (0, 1), (1, 0)])
@pytest.mark.parametrize("sizes", [(1, 1, 1), (33, 64, 80), (50, 401, 133), (3, 0, 5), (5, 9, 450)])
def test_products_in_bfloat16(call_in_bfloat16, sizes, turn_a, turn_b):
    random, (rows, depth, columns) = np.random.default_rng(0), sizes
    a, b, bias = (normal(random, *shape) for shape in [(rows, depth), (depth, columns), [columns]])
    inputs = [a.T.copy() if turn_a else a, b.T.copy() if turn_b else b, bias]
    options = {"transA": turn_a, "transB": turn_b, "summed": "ba"[turn_a]}
    shapes = [(rows, columns), [rows if turn_a else columns]]
    alone, shared = (
        call_in_bfloat16("MatrixProduct", inputs, shapes, workers=n, **options) for n in (1, 5)
    )
    assert_near(alone[0], rounded(a) @ rounded(b) + bias, 1e-5)  # Unrounded, it is 1e-3 away.
    assert_near(alone[1], a.sum(1) if turn_a else b.sum(0), 1e-5)
    assert all(map(np.array_equal, shared, alone))


@pytest.mark.parametrize("case", [CONVOLUTIONS[index] for index in (0, 2, 4, 12, 13)])
def test_convolutions_in_bfloat16(call_in_bfloat16, case):
    check_convolution(call_in_bfloat16, case, rounded)


@pytest.mark.parametrize("name", ["relu", "gelu"])
def test_what_a_product_does_on_the_way(call, name):
    random, shape = np.random.default_rng(0), (53, 203)
    a, b, x = normal(random, 53, 400), normal(random, 400, 203) / 20, normal(random, *shape)
    c, product = np.float64(a) @ b, functools.partial(call, "MatrixProduct", workers=3)
    activate = getattr(F, name)
    y = activate(torch.tensor(c))
    assert_near(product([a, b], [shape], activation=name)[0], y, 1e-5)
    assert_near(product([a, b], [shape, shape], activation=name, apart=1), [c, y.numpy()], 1e-5)
    leaf = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    [dx] = torch.autograd.grad(activate(leaf), leaf, torch.tensor(c))
    assert_near(product([a, b, x], [shape], activation=name, back=1, absent=4)[0], dx, 1e-5)
    for summed, expected in [("a", a.sum(1)), ("b", b.sum(0))]:
        results = product([a.T.copy(), b], [shape, expected.shape], transA=1, summed=summed)
        assert_near(results[0], c, 1e-5)
        assert_near(results[1], expected, 1e-5)


def test_softmax_gradient(call_anywhere):
    x = normal(np.random.default_rng(0), 3, 4, 37)
    y, g, [dx] = in_pytorch(lambda x: x.softmax(-1), [x], np.random.default_rng(1))
    y = np.float32(y.detach())
    y[0, 0], dx[0, 0] = np.nan, 0
    assert_near(call_anywhere("SoftmaxGradient", [y, g], [x.shape])[0], dx, 1e-5)


def test_activations(call):
    x = np.float32([*np.linspace(-15, 15, 3001), 1e30, -1e30, np.nan])
    y, g, [dx] = in_pytorch(F.gelu, [x], np.random.default_rng(0))
    np.testing.assert_allclose(call("Gelu", [x], [x.shape])[0], y.detach(), 1e-6, 1e-6)
    np.testing.assert_allclose(call("GeluGradient", [x, g], [x.shape])[0], dx, 1e-6, 2e-6)
    np.testing.assert_array_equal(call("ReluGradient", [x, g], [x.shape])[0], np.where(x > 0, g, 0))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("width", [3, 64, 181])
def test_lookups_side_by_side(call_anywhere, dtype, width):
    random = np.random.default_rng(0)
    table, ids = normal(random, 9, width).astype(dtype), random.integers(-9, 9, 40)
    weights, offsets, rows = normal(random, 40), [0, 0, 7, 8, 40], np.float32(table)[ids]
    expected = [(rows * weights[:, None])[slice(*offsets[i : i + 2])].sum(0) for i in range(4)]
    sums = functools.partial(call_anywhere, "LookupBags")
    assert_near(sums([table, ids, offsets, weights], [(4, width)])[0], expected, 1e-5)
    sums([table, ids, [-5, 2**40, 3]], [(2, width)])  # It stays within its arrays.
    dense, parts = normal(random, 4, 4), {"parts": 3, "part0.inputs": 1, "part1.inputs": 4}
    inputs = [dense, table, ids, offsets, weights, table, ids[:4]]
    [joined] = sums(inputs, [(4, 4 + 2 * width)], **parts, **{"part2.inputs": 2})
    assert_near(joined, np.hstack([dense, expected, rows[:4]]), 1e-5)


def test_lookups_check_their_ids(call):
    table, ids, width = normal(np.random.default_rng(0), 9, 181), [8, -9, 3], 181
    assert_near(call("Lookup", [table, ids], [(3, width)])[0], table[ids], 0)
    with pytest.raises(AssertionError, match="idx=9"):
        call("LookupBags", [table, [9], [0, 1]], [(1, width)])


@pytest.mark.parametrize(
    ("rows", "columns", "depth", "groups"), [(1, 1, 1, 1), (53, 70, 24, 2), (300, 300, 8, 2)]
)
@pytest.mark.parametrize("masks", ["none", "biased", "causal"])
def test_attention(call, rows, columns, depth, groups, masks):
    random, options = (
        np.random.default_rng(0),
        {"scale": 0.3, "rank": 4, "groups": groups, "shared": 1},
    )
    shapes = (2, groups, rows, depth), (2, 1, columns, depth), (2, 1, columns, depth + 3)
    operands = [normal(random, *shape) for shape in (*shapes, (2, groups, rows, columns))]
    dropout, others = 1, []
    if masks == "biased":
        dropout = np.float32(random.random((2, 1, rows, columns)) < 0.7)
        others, options["absent"] = [operands[3], dropout], 1 << 4
    elif masks == "causal":
        operands[3] = np.float32(np.where(np.tri(rows, columns), 0, -np.inf))
        others = [np.arange(columns, dtype="f")[None], np.arange(rows, dtype="f")[:, None]]
        options["absent"] = 0b10111 << 3

    def attend(q, k, v, mask):
        return (0.3 * q @ k.mT + mask * (masks != "none")).softmax(-1) * torch.tensor(dropout) @ v

    y, g, gradients = in_pytorch(attend, operands, random)
    assert_near(call("Attention", [*operands[:3], *others], [y.shape], **options)[0], y, 1e-5)
    options |= {"biased": int(masks == "biased"), "absent": options.get("absent", 0) << 1}
    gradients = gradients[: 3 + options["biased"]]
    inputs, shapes = [g, *operands[:3], *others], [own.shape for own in gradients]
    for pair in zip(call("AttentionGradient", inputs, shapes, **options), gradients, strict=True):
        assert_near(*pair, 1e-5)


@pytest.mark.parametrize("turned", [0, 1])
@pytest.mark.parametrize("form", ["float16", 4, 8])
def test_narrow_products(call, form, turned):
    random, (rows, columns) = np.random.default_rng(0), (41, 450)
    a, options = normal(random, 7, columns if turned else rows), {"transB": turned}
    addend = normal(random, 7, rows if turned else columns)
    if form == "float16":
        inputs = [matrix := normal(random, rows, columns).astype(form), addend]
    else:
        codes = random.integers(0, 2**form, (rows, 15, 32), np.uint8)
        scales, zeros = (normal(random, rows, 15, 1) for _ in range(2))
        matrix = ((codes - zeros) * scales).reshape(rows, -1)[:, :columns]
        inputs = [
            codes if form == 8 else codes[..., ::2] | codes[..., 1::2] << 4,
            addend,
            scales,
            zeros,
        ]
        options |= {"rows": rows, "columns": columns, "bits": form, "block": 32}
    [result] = call("NarrowProduct", [a, *inputs], [addend.shape], **options)
    assert_near(result, np.float64(a) @ (matrix.T if turned else matrix) + addend, 1e-5)


def test_the_other_layers_of_a_language_model(call):
    random = np.random.default_rng(0)
    x, gate, cos, sin = (normal(random, *shape) for shape in [(3, 5, 38)] * 2 + [(5, 38)] * 2)
    classes = random.integers(0, 38, (3, 5, 1))
    for name, inputs, function, options in [
        ("RMSNorm", [x, cos[0]], lambda x, w: F.rms_norm(x, [38], w, 1e-5), {}),
        ("GatedActivation", [gate, x], lambda a, b: F.silu(a) * b, {"activation": "silu"}),
        ("Gelu", [x], lambda x: F.gelu(x, approximate="tanh"), {"approximate": 1}),
        ("CrossEntropy", [x], lambda x: -x.log_softmax(2).gather(2, torch.tensor(classes)), {}),
    ]:
        y, g, gradients = in_pytorch(function, inputs, random)
        shapes = [own.shape for own in inputs] + [(38,), None] * (name == "RMSNorm")
        inputs += [classes] * (name == "CrossEntropy")
        results = call(name, inputs, [y.shape], **options)
        results += call(f"{name}Gradient", [*inputs, g], shapes, **options)
        for pair in zip(results, [y, *gradients], strict=False):
            assert_near(*pair, 1e-5, name)
    y, g, [dx] = in_pytorch(
        lambda x: (
            x * torch.tensor(cos) + torch.cat([-x[..., 19:], x[..., :19]], 2) * torch.tensor(sin)
        ),
        [x],
        random,
    )
    assert_near(call("RotaryEmbedding", [x, cos, sin], [x.shape])[0], y, 1e-6)
    assert_near(call("RotaryEmbedding", [g, cos, sin], [x.shape], back=1)[0], dx, 1e-6)
