"""The kernels on every instruction set, under sanitizers, and with CUDA's lanes emulated."""

import os
import re
import subprocess
from dataclasses import replace

import native_hosts
import numpy as np
import pytest
from cases import KINDS, RULES, gradient, normal
from contracts import Driver
from ml_dtypes import finfo
from reference import Reference, summed_rows

import ort_optim as oo
from ort_optim import kernels
from ort_optim.graph.build import optimizer_step
from ort_optim.graph.checks import StepOptions
from ort_optim.graph.groups import assign_groups

TARGETS = [
    t + whole for t in (*native_hosts.CPUS, "cuda-stand-in", "gpu") for whole in ("", "+Step")
]


@pytest.fixture(scope="module", params=native_hosts.each_on_one_process(TARGETS))
def host(request, tmp_path_factory):
    """Makes a `Driver` for a graph on these kernels: an exported one, or the runtime's own."""
    target, _, whole = request.param.partition("+")
    command = native_hosts.command_for(target, tmp_path_factory)

    def start(params, rules, weights, **options):
        model = oo.build_graph(params, rules, **options)
        if whole:
            groups = assign_groups({name: param.shape for name, param in params.items()}, rules)
            fused = kernels.load("cpu").operators
            fused -= set() if target in native_hosts.CPUS else {"Lookup"}  # A GPU takes no loans.
            model = optimizer_step(params, groups, StepOptions(**options), fused)
        return Driver(model, weights, native_hosts.runner(model, *command))

    return start


def compare(host, rule, specs, batches, prepare=lambda grad: None):
    random = np.random.default_rng(0)
    params = {name: oo.Param(shape, **KINDS[kind]) for name, (kind, shape) in specs.items()}
    weights = {name: normal(random, *param.shape) for name, param in params.items()}
    references = {name: Reference(array, rule) for name, array in weights.items()}
    driver = host(params, rule, weights)
    for n in batches:
        grads = {name: gradient(random, *spec, n) for name, spec in specs.items()}
        for name, reference in references.items():
            prepare(grads[name])
            reference.step(grads[name])
        assert driver.step(grads) == 0
    for name, reference in references.items():
        driver.assert_matches(name, reference)


@pytest.mark.parametrize("rule", RULES)
def test_rules(host, rule):
    specs = {"a": ("dense", (5, 37)), "b": ("dense", (3, 8)), "c": ("sparse", (6, 20))}
    compare(host, RULES[rule], specs, [9, 4, 9, 5])


@pytest.mark.parametrize("kind", list(KINDS)[1:])
def test_odd_widths_and_an_empty_batch(host, kind):
    specs = {f"w{width}": (kind, (11, width)) for width in (1, 3, 12, 16, 32, 64, 67, 164, 516)}
    compare(host, RULES["rowwise"], specs, [70, 0])


@pytest.mark.parametrize("kind", list(KINDS)[1:])
def test_one_hot_row(host, kind):
    def heat(grad):
        grad.indices[np.arange(len(grad.indices)) % 10 > 0] = 17

    specs = {"narrow": (kind, (300, 3)), "wide": (kind, (300, 8))}
    compare(host, oo.SGD(lr=0.01), specs, [5000, 17], heat)


def test_more_parameters_than_one_launch_takes(host):
    specs = {f"t{i}": (list(KINDS)[1 + i % 4], (5 + i, 4)) for i in range(17)}
    specs |= {f"d{i}": ("dense", (3, 4)) for i in range(17)}
    compare(host, RULES["rowwise"], specs, [6])


def test_a_batch_that_is_sorted_in_pieces(host):
    compare(host, oo.SGD(lr=0.01), {"t": ("sparse", (5000,))}, [70_000])


def test_listed_rows_of_a_dense_gradient_count_once(host):
    driver = host({"t": oo.Param((4, 5), "rows")}, oo.SGD(lr=1), {"t": np.zeros((4, 5), "f")})
    values = np.arange(20.0).reshape(4, 5)
    assert driver.step({"t": oo.SparseGrad([3, 1] * 50, values)}) == 0
    np.testing.assert_array_equal(driver.weights("t"), -values * [[0], [1], [0], [1]])


def test_the_global_norm(host):
    random = np.random.default_rng(0)
    shapes = {"dense": (40_003,), "sum": (40, 6)}
    params = {kind: oo.Param(shape, **KINDS[kind]) for kind, shape in shapes.items()}
    weights = {kind: np.zeros(shape, np.float32) for kind, shape in shapes.items()}
    grads = {"dense": normal(random, 40_003) / 9, "sum": gradient(random, "sum", (40, 6), 200)}
    driver = host(params, oo.SGD(lr=1), weights, clip_norm=2, loss_scale=True)
    assert driver.step(grads, loss_scale=4) == 0
    rows = list(summed_rows(grads["sum"], (40, 6)).values())
    norm = np.hypot(np.linalg.norm(rows), np.linalg.norm(grads["dense"]))
    np.testing.assert_allclose(driver.weights("dense"), -2 / norm * grads["dense"], rtol=1e-5)


def test_bad_gradients_change_nothing(host):
    params = {f"p{i}": oo.Param((5,)) for i in range(3)} | {"t": oo.Param((4, 2), "pooled")}
    weights = {name: np.ones(param.shape, np.float32) for name, param in params.items()}
    driver = host(params, oo.Adagrad(), weights)
    good = {name: np.ones(5) for name in params}
    for status, indices, offsets, value in [
        (303, [0, 4], [0, 1, 2], 1),
        (303, [-(2**62), 0], [0, 1, 2], 1),
        (304, [0, 1], [0, 2**40, 2], 1),
        (304, [0, 1], [-9, 1, 2], 1),
        (304, [0, 1], [0], 1),
        (306, [0, 1], [0, 1, 2], np.nan),
        (307, [1, 1], [0, 1, 2], 1.5e19),
    ]:
        grad = oo.SparseGrad(indices, np.full((len(offsets) - 1, 2), value), offsets=offsets)
        assert driver.step(good | {"t": grad}) == status
    assert all((driver.weights(name) == 1).all() for name in params)


@pytest.mark.parametrize("size", [1, 20_000])  # Alone, a value takes the scalar path.
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_rounding(host, dtype, size):
    random = np.random.default_rng(0)
    start = (normal(random, size) * np.exp(random.uniform(-18, 9, size))).astype(dtype)
    change = (start.astype(np.float32) * normal(random, size) / 3).astype(np.float32)
    exact = start.astype(np.float32) - change
    rules = {name: oo.SGD(lr=1, rounding=name) for name in ("nearest", "stochastic")}
    driver = host(
        dict.fromkeys(rules, oo.Param([size], dtype=dtype)), rules, dict.fromkeys(rules, start)
    )
    assert driver.step(dict.fromkeys(rules, change)) == 0
    assert driver.weights("nearest").tobytes() == exact.astype(dtype).tobytes()
    info, drawn = finfo(dtype), driver.weights("stochastic").astype(np.float32)
    np.testing.assert_allclose(
        drawn, exact, rtol=float(info.eps), atol=float(info.smallest_subnormal)
    )
    if dtype == "float16":  # The same draws as the portable graph.
        portable = oo.Optimizer(
            {"stochastic": start.copy()}, rules["stochastic"], kernels="portable"
        )
        portable.step({"stochastic": change})
        assert np.mean(portable.params["stochastic"] == drawn) > 0.999


def test_a_bfloat16_slow_copy(host):
    rule = replace(RULES["ensemble-table"], slow_dtype="bfloat16")
    weights = normal(np.random.default_rng(0), 5, 7).astype(np.float16)
    driver, reference = (
        host({"t": oo.Param((5, 7), dtype="float16")}, rule, {"t": weights}),
        Reference(weights, rule),
    )
    for _ in range(4):
        driver.step({"t": np.ones((5, 7))})
        reference.step(np.ones((5, 7)))
    np.testing.assert_allclose(driver.weights("t"), reference.weights, atol=0.03)


@pytest.mark.slow
def test_the_cuda_library_was_built_if_nvcc_is_here():
    native_hosts.require("nvcc")
    if os.environ.get("ORT_OPTIM_CUDA") == "0":
        pytest.skip("ORT_OPTIM_CUDA=0")
    assert kernels.load("cuda").variant == "cuda"
    assert b"libcuda" not in oo.library_path().read_bytes()


def test_the_widest_instruction_set_is_chosen():
    if "ORT_OPTIM_ISA" in os.environ or not os.path.exists("/proc/cpuinfo"):
        pytest.skip("needs Linux, and no set forced")
    with open("/proc/cpuinfo") as file:
        flags = set(file.read().split())
    sets = {"avx512f": "avx512", "avx2": "avx2", "asimd": "neon"}
    assert kernels.load("cpu").variant == next((sets[f] for f in sets if f in flags), "baseline")


@pytest.mark.slow
def test_our_declarations_match_onnx_runtimes_header():
    if "ORT_INCLUDE_DIR" not in os.environ:
        pytest.skip("needs ORT_INCLUDE_DIR, the folder with onnxruntime_c_api.h")
    fields = """version:version name:GetName provider:GetExecutionProviderType
        input_type:GetInputType input_count:GetInputTypeCount output_type:GetOutputType
        output_count:GetOutputTypeCount destroy:KernelDestroy create:CreateKernelV2
        input_characteristic:GetInputCharacteristic output_characteristic:GetOutputCharacteristic
        input_memory_type:GetInputMemoryType variadic_input_min_arity:GetVariadicInputMinArity
        variadic_input_homogeneous:GetVariadicInputHomogeneity compute:KernelComputeV2
        variadic_output_min_arity:GetVariadicOutputMinArity start_version:GetStartVersion
        variadic_output_homogeneous:GetVariadicOutputHomogeneity end_version:GetEndVersion
        infer_output_shape:InferOutputShapeFn aliasing:GetMayInplace"""
    source = """
        #include <onnxruntime_c_api.h>
        #include "ort_api.h"
        using namespace ort_optim::ort;
        #define AT(n, name, ...) static_assert(offsetof(OrtApi, name) == n * sizeof(void*));
        ORT_OPTIM_API(AT)
        static_assert(kVariadic == INPUT_OUTPUT_VARIADIC);
        static_assert(offsetof(ApiBase, get_api) == offsetof(OrtApiBase, GetApi));
    """ + re.sub(
        r"(\w+):(\w+)",
        r"static_assert(offsetof(CustomOp, \1) == offsetof(OrtCustomOp, \2));",
        fields,
    )
    includes = [f"-I{os.environ['ORT_INCLUDE_DIR']}", f"-I{native_hosts.SOURCES}"]
    command = ["c++", "-std=c++17", "-fsyntax-only", *includes, "-x", "c++", "-"]
    result = subprocess.run(command, input=source, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr
