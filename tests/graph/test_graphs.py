"""The graphs that `build_graph` emits, run without our runtime."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from cases import KINDS, RULES, gradient, normal
from contracts import Driver, contract_of, updated_tensors
from onnx.reference import ReferenceEvaluator
from own_rules import OWN_RULES, Lion
from reference import Reference

import ort_optim as oo
from ort_optim.graph import update


def runner(model, engine):
    """Plain `run`, with no output bound onto an input."""
    if engine == "onnx.reference":
        if tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 24):
            pytest.skip("this onnx has a reference that fails on empty tensors")
        session = ReferenceEvaluator(model)
    else:
        options = ort.SessionOptions()
        options.log_severity_level = 4
        if engine == "fused":
            options.register_custom_ops_library(str(oo.library_path()))
        session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    names = [output.name for output in model.graph.output]
    return lambda feeds: dict(zip(names, session.run(None, feeds), strict=True))


@pytest.fixture(params=["portable", "fused", "onnx.reference"])
def engine(request):
    return request.param


@pytest.mark.parametrize("rule", RULES)
def test_every_engine_gives_the_references_numbers(rule, engine):
    random = np.random.default_rng(0)
    specs = {kind: (kind, (6, 5)) for kind in KINDS}
    specs |= {"vector": ("sparse", (6,)), "cube": ("sum", (4, 2, 3))}
    params = {
        name: oo.Param([f"{name}{axis}" for axis in range(len(shape))], **KINDS[kind])
        for name, (kind, shape) in specs.items()
    }
    model = oo.build_graph(params, RULES[rule])
    onnx.checker.check_model(model, full_check=True)
    weights = {name: normal(random, *shape) for name, (_, shape) in specs.items()}
    originals = {name: array.copy() for name, array in weights.items()}
    references = {name: Reference(array, RULES[rule]) for name, array in weights.items()}
    driver = Driver(model, weights, runner(model, engine))
    for n in (5, 0, 9, 1, 4, 7):
        grads = {name: gradient(random, *spec, n) for name, spec in specs.items()}
        assert driver.step(grads) == 0
        for name, reference in references.items():
            reference.step(grads[name])
    for name, reference in references.items():
        driver.assert_matches(name, reference)
        np.testing.assert_array_equal(weights[name], originals[name])


def test_names_versions_and_size():
    params = {"items": oo.Param((400_000_000, 64), gradient="sparse"), "bias": oo.Param((3,))}
    model = oo.build_graph(params, oo.Adagrad())
    assert {value.name for value in model.graph.input} == {
        "learning_rate", "step", "items", "items.sum", "items.grad.indices", "items.grad.values",
        "bias", "bias.sum", "bias.grad",
    }  # fmt: skip
    assert {value.name for value in model.graph.output} == {
        "items.new", "items.sum.new", "bias.new", "bias.sum.new", "status",
    }  # fmt: skip
    assert model.ir_version == 9
    assert {(opset.domain, opset.version) for opset in model.opset_import} == {
        ("", 18),
        ("ort_optim", 1),
    }
    assert model.ByteSize() < 30_000


def test_the_optional_inputs():
    param = oo.Param((9, 4), "pooled", dtype="float16", weighted=True)
    rules = {"t": oo.RowwiseAdagrad(), "*": oo.SGD(momentum=0.9)}
    model = oo.build_graph({"t": param, "b": oo.Param(())}, rules, loss_scale=True, clip_norm=1)
    onnx.checker.check_model(model, full_check=True)
    assert {value.name for value in model.graph.input} == {
        "learning_rate.0", "learning_rate.1", "momentum.1", "step", "loss_scale", "seed",
        "t", "t.sum", "t.grad.indices", "t.grad.offsets", "t.grad.values", "t.grad.weights",
        "b", "b.momentum_buffer", "b.grad",
    }  # fmt: skip


def test_colliding_names_resolve_through_the_metadata(engine):
    names = ["a", "a.sum", "a.new", "a.grad", "step", "status", "constant", "scale"]
    model = oo.build_graph(dict.fromkeys(names, oo.Param((1,))), oo.Adagrad(lr=1))
    onnx.checker.check_model(model, full_check=True)
    weights = {name: np.float32([i]) for i, name in enumerate(names)}
    driver = Driver(model, weights, runner(model, engine))
    assert driver.step({name: [2] for name in names}) == 0
    assert [driver.weights(name).item() for name in names] == list(range(-1, 7))


def pooled(indices=(0, 1), offsets=(0, 2), values=((1, 1),)):
    return SimpleNamespace(indices=indices, offsets=offsets, values=values)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_status_codes(engine):
    params = {"a": oo.Param((2,)), "b": oo.Param((3, 2), "pooled")}
    model = oo.build_graph(params, oo.AdamW(), loss_scale=True, clip_norm=1)
    weights = {"a": np.ones(2, np.float32), "b": np.ones((3, 2), np.float32)}
    driver = Driver(model, weights, runner(model, engine))
    before = {name: tensor.tobytes() for name, tensor in driver.tensors.items()}
    for status, grads, scalars in [
        (1, {}, {"step": 0}),
        (2, {}, {"loss_scale": 0}),
        (2, {}, {"loss_scale": np.inf}),
        (103, {"b": pooled(indices=(0, 3))}, {}),
        (103, {"a": [np.nan, 0], "b": pooled(indices=(0, -1))}, {}),
        (104, {"b": pooled(offsets=(0, 1))}, {}),
        (5, {}, {"learning_rate": np.nan}),
        (5, {}, {"learning_rate": -1}),
        (5, {}, {"momentum": 1}),
        (6, {"a": [np.inf, 0], "b": pooled(values=[[np.nan, 0]])}, {}),
        (106, {"b": pooled(values=[[np.nan, 0]])}, {}),
        (107, {"b": pooled(values=[[1e20, 0]])}, {}),
        (8, {"a": [1.8e19, 1.8e19]}, {}),
    ]:
        assert driver.step({"a": [1, 1], "b": pooled()} | grads, **scalars) == status
        assert {name: tensor.tobytes() for name, tensor in driver.tensors.items()} == before


@pytest.mark.parametrize("engine", ["portable", "fused"])
@pytest.mark.parametrize(
    "wrong",
    [
        {"a.grad": np.ones(1, np.float32)},
        {"b.grad.values": np.ones((1, 2), np.float32)},
        {"b.grad.values": np.ones((2, 1), np.float32)},
        {"b.grad.values": np.ones((4, 1), np.float32)},
        {"b.grad.weights": np.ones(1, np.float32)},
        {"b.sum": np.ones(2, np.float32)},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_sizes_that_symbolic_shapes_let_through_are_errors(wrong, engine):
    params = {"a": oo.Param(["n"]), "b": oo.Param(["rows", "width"], "sparse", weighted=True)}
    model = oo.build_graph(params, oo.RowwiseAdagrad())
    run = runner(model, engine)
    weights = {"a": np.ones(4, np.float32), "b": np.ones((3, 2), np.float32)}
    grads = {"a": np.ones(4), "b": oo.SparseGrad([0, 2], np.ones((2, 2)), weights=[1, 1])}
    assert Driver(model, weights, run).step(grads) == 0
    with pytest.raises(Exception, match=r"has shape|Reshape|out of data bounds"):
        Driver(model, weights, lambda feeds: run(feeds | wrong)).step(grads)


@pytest.mark.parametrize("engine", ["portable", "fused"])
@pytest.mark.parametrize("nonfinite", ["raise", "allow"])
@pytest.mark.parametrize(
    "wrong", ["m.exp_avg", "m.exp_avg_sq", "m.grad", "t.exp_avg", "t.exp_avg_sq"]
)
def test_a_wrong_shape_in_a_host_that_steps_in_place_changes_nothing(wrong, nonfinite, engine):
    kinds = {"a": "dense", "m": "dense", "t": "sparse", "z": "dense"}
    params = {name: oo.Param([f"{name}0", f"{name}1"], kind) for name, kind in kinds.items()}
    model = oo.build_graph(params, oo.PartialRowwiseAdam(), nonfinite=nonfinite)
    options = ort.SessionOptions()
    options.log_severity_level = 4
    if engine == "fused":
        options.register_custom_ops_library(str(oo.library_path()))
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def in_place(feeds):
        feeds[wrong] = feeds[wrong][..., :1].copy()  # It would broadcast.
        binding = session.io_binding()
        for name, array in feeds.items():
            binding.bind_cpu_input(name, array)
        for tensor in updated_tensors(driver.contract):
            array = feeds[tensor["input"]]
            binding.bind_output(
                tensor["output"], "cpu", 0, array.dtype, array.shape, array.ctypes.data
            )
        binding.bind_output("status")
        session.run_with_iobinding(binding)

    driver = Driver(model, {name: np.ones((3, 2), np.float32) for name in params}, in_place)
    driver.tensors = {name: array.copy() for name, array in driver.tensors.items()}
    before = {name: array.tobytes() for name, array in driver.tensors.items()}
    grads = dict.fromkeys(params, np.ones((3, 2))) | {"t": oo.SparseGrad([0], np.ones((1, 2)))}
    with pytest.raises(RuntimeError, match=f"'{wrong[0]}' must have the shape|has shape|Reshape"):
        driver.step(grads)
    assert {name: array.tobytes() for name, array in driver.tensors.items()} == before


@pytest.mark.parametrize("kind", list(oo.rules.RULES.values()))
def test_a_graph_that_lacks_an_option_runs_the_kernel_with_its_default(kind):
    random, rule = np.random.default_rng(0), kind(lr=0.3)
    model = oo.build_graph({k: oo.Param((6, 5), k) for k in ("dense", "sparse")}, rule)
    for node in model.graph.node:
        kept = [a for a in node.attribute if a.name in ("value", "parameter", "groups", "sparse")]
        node.ClearField("attribute")
        node.attribute.extend(kept)
    weights = {name: normal(random, 6, 5) for name in ("dense", "sparse")}
    references = {name: Reference(array, rule) for name, array in weights.items()}
    del model.functions[:]
    driver = Driver(model, weights, runner(model, "fused"))
    for _ in range(3):
        grads = {name: gradient(random, name, (6, 5)) for name in weights}
        assert driver.step(grads) == 0
        for name, reference in references.items():
            reference.step(grads[name])
    for name, reference in references.items():
        driver.assert_matches(name, reference, 2e-5)


def test_more_variants_than_the_library_registers_still_run():
    rules = {f"p{i}": oo.SGD(lr=1, weight_decay=i / 32) for i in range(18)}
    with pytest.warns(UserWarning, match="more than 16 ways"):
        model = oo.build_graph(dict.fromkeys(rules, oo.Param((1,))), rules)
    driver = Driver(model, {name: np.ones(1, np.float32) for name in rules}, runner(model, "fused"))
    driver.step({name: [0] for name in rules})
    assert [driver.weights(name).item() for name in rules] == [1 - i / 32 for i in range(18)]


def optimized(model, folder, library=None):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(folder / "optimized.onnx")
    options.log_severity_level = 3
    if library:
        options.register_custom_ops_library(str(library))
    ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return onnx.load(options.optimized_model_filepath).graph


def test_the_library_takes_over_every_call_of_an_exported_graph(tmp_path):
    params = {kind: oo.Param((6, 5), **spec) for kind, spec in KINDS.items()}
    graph = optimized(oo.build_graph(params, oo.Adagrad()), tmp_path, oo.library_path())
    assert [node.domain for node in graph.node] == ["ort_optim"] * (2 * len(KINDS) + 1)


def unordered_readers(graph, source, target):
    """Nodes that read the memory of `source` but need not finish before `target` is written."""
    producers = {name: node for node in graph.node for name in node.output}
    if (producers[target].op_type, producers[target].input[:1]) == ("Identity", [source]):
        return []
    before, pending = set(), [target]
    while pending:
        if (name := pending.pop()) in producers and name not in before:
            before.update(producers[name].output)
            pending += producers[name].input
    views, readers = {source}, []
    for node in graph.node:
        if node.op_type in ("Reshape", "Squeeze", "Unsqueeze") and node.input[0] in views:
            views.add(node.output[0])
        elif node.op_type != "Shape" and views & set(node.input) and node.output[0] not in before:
            readers.append(node.op_type)
    return readers


@dataclass(frozen=True, kw_only=True)
class Sweeping(Lion):
    """Its sweep reads state that only its update writes."""

    def sweep_due(self, t):
        return t > 0

    def sweep(self, w, state, step):
        return w - state["momentum"], {}


@pytest.mark.parametrize("rule", [*RULES.values(), *OWN_RULES.values(), Sweeping()])
def test_every_read_precedes_the_write_in_place_after_orts_rewrites(rule, tmp_path):
    params = {
        f"{kind}-{dtype}": oo.Param((6, 5), kind, dtype=dtype)
        for kind in ("dense", "sparse")
        for dtype in ("float32", "float16")
    }
    model = oo.build_graph(params, replace(rule, rounding="nearest"))
    graph = optimized(model, tmp_path)
    for tensor in updated_tensors(contract_of(model)):
        assert unordered_readers(graph, tensor["input"], tensor["output"]) == [], tensor["input"]


def test_our_own_rules_need_no_extra_copies(monkeypatch):
    verdicts, judge = [], update.reads_precede_writes
    monkeypatch.setattr(update, "reads_precede_writes", lambda *a: verdicts.append(judge(*a)))
    params = {f"{k}{d}": oo.Param((6, 5), k, dtype=d) for k in ("dense", "sparse") for d in "fe"}
    for rule in RULES.values():
        # The weights of the others depend on a step number that they overwrite.
        if "prev_iter" not in [slot.name for slot in rule.slots()]:
            oo.build_graph(params, rule)
    assert set(verdicts) == {True}


def test_the_order_check_sees_a_race():
    graph = onnx.parser.parse_graph("g (float w) => (float new, float x) {new = Neg(w) x = Abs(w)}")
    assert unordered_readers(graph, "w", "new") == ["Abs"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shape": 5}, "shape"),
        ({"shape": (0, 2)}, "at least 1"),
        ({"shape": (), "gradient": "sparse"}, "no rows"),
        ({"gradient": "csr"}, "gradient"),
        ({"dtype": "float64"}, "dtype"),
        ({"pooling": "mean"}, "pooled"),
        ({"weighted": True}, "weights"),
        ({"padding_idx": 0}, "padding_idx"),
    ],
)
def test_bad_params(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        oo.Param(**{"shape": (3, 2)} | arguments)
