"""Sparse gradients, refusals, and what `differentiate` promises the graph around it."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from autodiff.harness import Step, assert_close, normal, parse, session
from onnx import helper

from ort_optim.autodiff import differentiate, prepare
from ort_optim.recorder import Recorder, make_model, value_info

TABLE = normal(5, 3)


def counts(*ids):
    """The gradient of the sum of the rows at `ids`."""
    rows = np.concatenate([np.ravel(part) for part in ids]) % len(TABLE)
    return np.bincount(rows, minlength=len(TABLE))[:, None] * np.ones_like(TABLE)


def summed(body, inputs="int64[n] ids", opset=18, **initializers):
    """A model whose loss is the sum of the `y` that `body` computes."""
    text = f"({inputs}) => (float loss) {{ {body} loss = ReduceSum<keepdims=0>(y) }}"
    return parse(text, opset, **initializers)


def test_reads_of_one_table_are_joined_and_counted_from_zero():
    body = """alias = Identity(table) a = Gather(table, ids) b = Gather<axis=-2>(alias, pairs)
        y = Add(a, b)"""
    step = Step(summed(body, "int64[n] ids, int32[1, n] pairs", table=TABLE), "loss")
    inputs = {"ids": np.array([4, -1, 0]), "pairs": np.array([[-5, 2, 2]], np.int32)}
    _, indices, values = step.raw(inputs)
    assert sorted(indices) == [0, 0, 2, 2, 4, 4]
    np.testing.assert_array_equal(values, np.ones((6, 3)))


def test_an_empty_batch_has_no_rows():
    step = Step(summed("y = Gather(table, ids)", "int64[n, k] ids", table=TABLE), "loss")
    loss, indices, values = step.raw({"ids": np.zeros((0, 2), np.int64)})
    assert (loss, indices.shape, values.shape) == (0, (0,), (0, 3))


def test_a_table_also_used_densely_is_dense_and_loses_no_repeat():
    body = "r = Gather(table, ids) a = ReduceSum(r) b = ReduceSumSquare(table) y = Add(a, b)"
    step = Step(summed(body, table=TABLE), "loss", threads=4)
    ids = np.random.default_rng(0).integers(-5, 5, 100_000)
    assert not step.sparse
    assert_close(step({"ids": ids})[1]["table"], counts(ids) + 2 * TABLE, 1e-6)


def test_a_sparse_backward_reads_the_table_only_to_gather():
    body = "a = Gather(table, ids) b = Mul(a, a) y = Concat<axis=0>(a, b)"
    model = summed(body, table=normal(1009, 3))
    graph = onnx.shape_inference.infer_shapes(Step(model, "loss").model, data_prop=True).graph
    assert [node.op_type for node in graph.node if "table" in node.input] == ["Gather"]
    sizes = {dim.dim_value for v in graph.value_info for dim in v.type.tensor_type.shape.dim}
    assert 3 in sizes and 1009 not in sizes


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_narrow_table_gets_float32_rows_without_rounding(dtype):
    body = "r = Gather(table, ids) w = Cast<to=1>(r) y = Mul(w, tiny)"
    model = summed(body, table=TABLE.astype(dtype), tiny=np.float32(1.2345678e-9))
    step = Step(model, "loss")
    assert step.forward.weights["table"].dtype == dtype
    # NumPy's bfloat16 cannot be fed to a session, so the table goes back into the graph.
    step.model.graph.input.pop()
    step.model.graph.initializer.append(model.graph.initializer[0])
    step.session = session(step.model)
    _, indices, values = step.raw({"ids": np.array([3])})
    assert indices.tolist() == [3]
    np.testing.assert_array_equal(values, np.full((1, 3), 1.2345678e-9, np.float32), strict=True)


@pytest.mark.parametrize("sizes", [(3, 3), (1, 3), (3, 1), (1, 1)])
def test_axes_with_one_name_may_still_broadcast(sizes):
    body = "a = Gather(left, ids) b = Gather(right, more) y = Add(a, b)"
    step = Step(summed(body, "int64[n] ids, int64[n] more", left=TABLE, right=TABLE), "loss")
    options = onnxruntime.SessionOptions()
    options.enable_mem_reuse = False  # Reuse trusts the names.
    step.session = onnxruntime.InferenceSession(step.model.SerializeToString(), options)
    ids, more = np.arange(sizes[0]), np.arange(sizes[1]) + 2
    _, gradients = step({"ids": ids, "more": more})
    for name, rows in zip(("left", "right"), np.broadcast_arrays(ids, more), strict=True):
        assert_close(gradients[name], counts(rows))


def test_attention_to_nothing_has_a_finite_gradient():
    body = """s = Add(w, mask) p = Softmax(s) bad = IsNaN(p) q = Where(bad, zero, p)
        y = Mul(q, values)"""
    zeros, values = np.zeros((2, 2), np.float32), np.float32([4, 0])
    step = Step(
        summed(body, "float[2, 1] mask", w=zeros, zero=np.float32(0), values=values), "loss"
    )
    _, gradients = step({"mask": np.float32([[0], [-np.inf]])})
    assert_close(gradients["w"], [[1, -1], [0, 0]])


def test_the_scale_multiplies_gradients_and_names_do_not_collide():
    model = summed("scale = Mul(w, w) step = Neg(scale) y = Neg(step)", "", w=TABLE)
    recorder = Recorder(["step"])
    scale = recorder.tensor("scale", np.float32)
    result = differentiate(prepare(model), recorder, "loss", scale=scale)
    assert "step" not in {name for node in recorder.nodes for name in node.output}
    outputs = [value_info(result.loss, []), value_info(result.gradients["w"], TABLE.shape)]
    inputs = [*result.weights, value_info(scale, [])]
    graph = make_model(helper.make_graph(recorder.nodes, "step", inputs, outputs))
    loss, gradient = session(graph).run(None, {"w": TABLE, "scale": np.array(8, np.float32)})
    assert_close(loss, (TABLE**2).sum())
    assert_close(gradient, 16 * TABLE)


def test_a_gradient_is_no_view_of_a_weight_after_the_runtime_simplifies(tmp_path):
    model = parse("() => (float[1] loss) { loss = Mul(a, b) }", a=normal(1), b=normal(1))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "simplified.onnx")
    onnxruntime.InferenceSession(Step(model, "loss").model.SerializeToString(), options)
    graph = onnx.load(tmp_path / "simplified.onnx").graph
    assert {node.op_type for node in graph.node if {"a", "b"} & set(node.input)} == {"Mul"}
    assert sum("a" in node.input for node in graph.node) == 2


def test_only_what_the_loss_needs_is_read_or_trained():
    text = """(float[n, 3] x, float[n, 3] spare) => (float[n, 3] y, float[n, 3] other) {
        k = Greater(x, gate) m = Cast<to=1>(k) p = Mul(x, w) y = Mul(p, m)
        other = Mul(spare, v) }"""
    result = Step(parse(text, w=normal(3), v=normal(3), gate=normal(3)), output="y").recorded
    assert list(result.gradients) == ["w"]
    assert [value.name for value in result.inputs] == ["x"]
    assert [value.name for value in result.weights] == ["w", "gate"]


LOOP = """h = Loop(turns, "", first) <body = b (int64 i, bool c, float[3] v)
    => (bool d, float[3] t) {
        d = Identity(c) m = ReduceMax<axes=[0], keepdims=0>(table) t = Add(v, m) }>"""


@pytest.mark.parametrize(
    ("body", "message", "before"),
    [
        (
            "r = ReduceMax(table) [mystery] h = Unique(r)",
            "Unique node 'mystery': it has no gradient rule",
            ["table"],
        ),
        (LOOP, "Loop node 'h': .* export it unrolled", ["first", "table"]),
        (
            "q, s, z = DynamicQuantizeLinear(first) h = DequantizeLinear(q, s, z)",
            "it quantizes activations",
            ["first"],
        ),
        ('d = Mul(table, first) h = Einsum<equation="ii->i">(d)', "diagonal", ["first", "table"]),
    ],
)
def test_a_refusal_names_the_node_and_what_to_freeze(body, message, before):
    weights = {"first": np.float32([0.1, 0.2, 0.3]), "table": normal(3, 3), "last": normal(3)}
    model = summed(f"{body} y = Add(h, last)", "bool flag", 13, turns=2, **weights)
    with pytest.raises(ValueError, match=message) as refusal:
        Step(model, "loss")
    assert str(refusal.value).endswith(f"freeze the parameters before it: {before}")
    _, gradients = Step(model, "loss", frozen=before)({"flag": np.array(False)})
    assert {name: g.tolist() for name, g in gradients.items()} == {"last": [1, 1, 1]}


def test_a_branch_on_a_known_shape_is_differentiated():
    body = """s = Shape<start=1>(table) flag = Equal(s, three) y = If(flag) <
        then_branch = a () => (float[n, 3] t) { t = Gather(table, ids) },
        else_branch = b () => (float[n, 3] t) { t = Atanh(table) }>"""
    step = Step(summed(body, table=TABLE, three=[3]), "loss")
    assert_close(step({"ids": np.array([1, 1])})[1]["table"], counts([1, 1]))


def test_local_functions_are_inlined_with_their_attributes():
    text = """(float[3] x) => (float loss) {
        a = local.Leaky<slope=0.5>(w) b = local.Leaky(a) loss = ReduceSum<keepdims=0>(b) }
        <domain: "local", opset_import: ["" : 18]>
        Leaky <slope: float = 0.25> (x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }"""
    _, gradients = Step(parse(text, w=np.float32([-1, 1])), "loss")({})
    assert gradients["w"].tolist() == [0.125, 1]


def test_a_frozen_operator_of_another_domain_is_kept():
    model = summed("h = com.microsoft.Gelu(x) y = Mul(h, w)", "float[n, 2] x", w=normal(2))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    _, gradients = Step(model, "loss")({"x": np.float32([[0, 10], [-10, 10]])})
    assert_close(gradients["w"], [0, 20])


def test_two_groups_of_slices_survive_the_runtimes_fusion():
    def halves(x):
        return f"{x}0 = Slice({x}, zero, one, one) {x}1 = Slice({x}, one, two, one)"

    body = f"{halves('a')} {halves('b')} p = Mul(a0, b1) q = Mul(a1, b0) y = Sub(p, q)"
    a, b = normal(3, 2), normal(3, 2, seed=1)
    step = Step(
        summed(f"a = Neg(v) b = Neg(w) {body}", "", v=a, w=b, zero=[0], one=[1], two=[2]), "loss"
    )
    assert_close(step({})[1]["v"], b[:, ::-1] * np.float32([1, -1]))


def test_nothing_to_train():
    with pytest.raises(ValueError, match="nothing to train"):
        Step(summed("y = Gather(table, ids)", table=TABLE), "loss", frozen=["*"])
