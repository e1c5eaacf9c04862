"""Loading a model, choosing its parameters, and writing it back."""

import tracemalloc

import numpy as np
import onnx
import pytest
from autodiff.harness import assert_close, normal, parse, session

from ort_optim.autodiff import prepare
from ort_optim.model import storage

LINEAR = """(float[n, 40] x) => (float[n] y) {
    p = MatMul(x, w) q = Add(p, b) s = Mul(q, half) y = ReduceSum<axes=[1], keepdims=0>(s) }"""
X = normal(2, 40)


def linear():
    return parse(LINEAR, 11, w=normal(40, 500), b=normal(500), half=np.float32(0.5))


def test_weights_are_separate_and_the_model_is_untouched():
    model = linear()
    before = model.SerializeToString()
    forward = prepare(model)
    assert (forward.model.ir_version, forward.model.opset_import[0].version) == (9, 18)
    assert forward.model.ByteSize() < 1000
    [y] = session(forward.model).run(None, {"x": X, **forward.weights})
    assert_close(y, (X @ normal(40, 500) + normal(500)).sum(1) / 2)
    for array in forward.weights.values():
        assert array.flags.c_contiguous and array.ctypes.data % 64 == 0
        array[...] = 0
    assert model.SerializeToString() == before


def test_an_initializer_listed_as_an_input_is_not_data():
    model = linear()
    model.graph.input.append(onnx.helper.make_tensor_value_info("b", 1, [500]))
    assert [value.name for value in prepare(model).inputs] == ["x"]


def with_initializers(arrays, producer=""):
    model = parse("(float[n] x) => (float[n] y) { y = Neg(x) }", **arrays)
    model.producer_name = producer
    return model


@pytest.mark.parametrize(
    ("name", "value", "producer", "is_parameter"),
    [
        ("eps", 1e-5, "", False),
        ("global_bias", 0.0, "", True),
        ("b", [0.0], "", True),
        ("temperature", 2.0, "pytorch", True),
        ("onnx::Mul_12", [8.0], "pytorch", False),
        ("onnx::MatMul_12", [[1.0, 2.0]], "pytorch", True),
        ("const_fold_opt__7", [0.5], "tf2onnx", False),
        ("/layer/Constant_3_output_0", [1.0, 2.0], "pytorch", False),
        ("causal", [0, -np.inf], "", False),
    ],
)
def test_constants_are_not_trained_unless_asked(name, value, producer, is_parameter):
    model = with_initializers({name: np.float32(value)}, producer)
    assert (name in prepare(model).trainable) == is_parameter
    assert prepare(model, trainable=[name]).trainable == (name,)


def test_running_statistics_stay_fixed_even_when_shared_with_a_parameter():
    text = "(float[n, 2] x) => (float[n, 2] y) { y = BatchNormalization(x, ones, b, mean, ones) }"
    zeros = np.zeros(2, np.float32)
    forward = prepare(parse(text, ones=zeros + 1, b=zeros, mean=zeros), batch_norm="frozen")
    assert forward.trainable == ("ones", "b")
    [y] = session(forward.model).run(None, {"x": X[:, :2].copy(), "ones": zeros + 4, "b": zeros})
    assert_close(y, 4 * X[:, :2])


def test_frozen_takes_globs_and_exact_names():
    model = with_initializers(dict.fromkeys(["a.0", "a.1", "w[x]", "z"], normal(2)))
    forward = prepare(model, ["a.*", "w[x]"])
    assert (forward.trainable, len(forward.weights)) == (("z",), 4)
    with pytest.raises(ValueError, match=r"frozen 'b\*' matches none.*'a\.0'"):
        prepare(model, ["b*"])
    with pytest.raises(TypeError, match="list of names"):
        prepare(model, "z")


@pytest.mark.parametrize("limit", [storage.PROTOBUF_LIMIT, 10_000])
def test_save_keeps_the_structure_and_goes_external_past_the_limit(limit, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "PROTOBUF_LIMIT", limit)
    model, path, trained = linear(), tmp_path / "model.onnx", normal(500, 40, seed=1).T
    prepare(model).save(path, {"w": trained})
    files = ["model.onnx", "model.onnx.data"] if limit == 10_000 else ["model.onnx"]
    assert sorted(file.name for file in tmp_path.iterdir()) == files
    saved = onnx.load(path)
    assert (saved.opset_import, saved.graph.node) == (model.opset_import, model.graph.node)
    assert_close(session(path).run(None, {"x": X})[0], (X @ trained + normal(500)).sum(1) / 2)
    np.testing.assert_array_equal(prepare(path).weights["w"], trained)


def test_save_refuses_other_weights(tmp_path):
    forward = prepare(linear())
    with pytest.raises(ValueError, match="no weight 'v'"):
        forward.save(tmp_path / "model.onnx", {"v": normal(2)})
    with pytest.raises(ValueError, match=r"'b' must be float32 of shape \(500,\)"):
        forward.save(tmp_path / "model.onnx", {"b": normal(2)})


def external(path, table):
    text = "(int64[n] ids) => (float[n, 64] y) { y = Gather(table, ids) }"
    onnx.save(parse(text, table=table), path, save_as_external_data=True, location="weights")
    return path


def test_external_data_is_never_held_twice(tmp_path):
    table = normal(50_000, 64)
    path = external(tmp_path / "model.onnx", table)
    tracemalloc.start()
    try:
        forward = prepare(path)
        forward.save(tmp_path / "saved.onnx", external_data=True)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert table.nbytes < peak < 1.1 * table.nbytes
    np.testing.assert_array_equal(forward.weights["table"], table)


def test_bad_external_data_is_refused(tmp_path):
    path = external(tmp_path / "model.onnx", normal(100, 64))
    model = onnx.load(path, load_external_data=False)
    with pytest.raises(ValueError, match="pass the model's path"):
        prepare(model)
    (tmp_path / "weights").write_bytes(bytes(100))
    with pytest.raises(ValueError, match="does not hold the 25600 bytes of 'table'"):
        prepare(path)
    model.graph.initializer[0].external_data[0].value = "../weights"
    path.write_bytes(model.SerializeToString())
    with pytest.raises(ValueError, match="outside the model's folder"):
        prepare(path)


@pytest.mark.parametrize(
    ("opset", "body", "message"),
    [
        (6, "y = Neg(x)", "opset 6; export it at 7 or later"),
        (999, "y = Neg(x)", "needs a newer onnx"),
        (18, "y = Gelu(x)", "does not exist in opset 18"),
        (18, "y = Neg(z)", "reads 'z' before it has a value"),
    ],
)
def test_a_model_that_cannot_reach_our_opset_is_refused(opset, body, message):
    with pytest.raises(ValueError, match=message):
        prepare(parse(f"(float[n] x) => (float[m] y) {{ {body} }}", opset, pads=[1, 1]))


def test_what_is_not_a_model_is_refused(tmp_path):
    with pytest.raises(TypeError, match="its bytes or a path, got dict"):
        prepare({})
    (tmp_path / "model.onnx").write_text("not a model")
    with pytest.raises(ValueError, match="is not an ONNX model"):
        prepare(tmp_path / "model.onnx")
