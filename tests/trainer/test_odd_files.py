"""Files that ONNX Runtime runs, and that only some tools write."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from small_models import normal, parse
from table_models import served

import ort_optim as oo
from ort_optim.autodiff import prepare

DATA = Path(__file__).parents[1] / "data"
X = normal(3, 4)


def plain(model, **feeds):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)[0]


@pytest.mark.parametrize(
    "node",
    ["com.microsoft.SkipLayerNormalization(z, x, gamma)", 'LayerNormalization(z, gamma, "")'],
)
def test_an_optional_input_that_is_left_out(node, backend):
    text = f"(float[b, 3, 4] x) => (float[b, 3, 4] y) {{ z = Mul(x, w) y = {node} }}"
    model, x = parse(text, w=normal(4), gamma=normal(4, seed=1)), normal(2, 3, 4)
    loss = oo.Trainer(model, oo.SGD(), **backend).step({"x": x}, x)
    del model.graph.node[1].input[3 if "Skip" in node else 2 :]
    assert loss == pytest.approx(np.mean((plain(model, x=x) - x) ** 2), 1e-4)


def test_onnx_runtime_tells_what_its_own_operators_give():
    text = """(float[b, 4] x) => (float[b, 2] y) {
        q = QuantizeLinear(x, s, z) r = com.microsoft.QLinearSigmoid(q, s, z, s, z)
        f = DequantizeLinear(r, s, z) y = MatMul(f, w) }"""
    model = parse(text, s=np.float32(0.05), z=np.uint8(128), w=np.ones((4, 2), "f"))
    trainer = oo.Trainer(model, oo.SGD(lr=0.1), loss="cross_entropy")
    assert list(trainer.state) == ["w"]
    assert trainer.step({"x": X}, [0, 0, 0]) == pytest.approx(np.log(2))
    assert trainer.step({"x": X}, [0, 0, 0]) < np.log(2)


def test_attention_in_a_local_window():
    if "left_window_size" not in onnx.defs.get_schema("Attention").attributes:
        pytest.skip("this onnx has no such attention")
    text = """(float[b, 1, 5, 2] x) => (float[b, 1, 5, 2] y) {
        q = Mul(x, w)
        y = Attention<is_causal=1, left_window_size=1, softmax_precision=11>(q, x, x) }"""
    x, w = normal(2, 1, 5, 2), normal(2)
    distance = np.arange(5)[:, None] - np.arange(5)
    weights = np.exp((x * w) @ x.swapaxes(2, 3) / 2**0.5) * np.isin(distance, (0, 1))
    expected = np.mean((weights / weights.sum(3, keepdims=True) @ x) ** 2)
    loss = oo.Trainer(parse(text, 25, w=w), oo.SGD()).step({"x": x}, 0 * x)
    assert loss == pytest.approx(expected, 1e-5)


def test_nodes_out_of_order():
    text = """(float[b, 4] x, bool c) => (float[b, 4] y) {
        y = If(c) <then_branch = t () => (float[b, 4] u) { u = Neg(v) v = Abs(z) },
                   else_branch = e () => (float[b, 4] u) { u = Identity(x) }>
        z = Mul(a, w) a = Relu(x) }"""
    model = parse(text, w=normal(4))
    before = model.SerializeToString()
    loss = oo.Trainer(model, oo.SGD()).step({"x": X, "c": True}, X)
    assert loss == pytest.approx(np.mean((abs(np.maximum(X, 0) * normal(4)) + X) ** 2))
    assert model.SerializeToString() == before
    with pytest.raises(ValueError, match="reads 'y' before it has a value"):
        oo.Trainer(parse("(float x) => (float y) { a = Add(x, y) y = Neg(a) }"), oo.SGD())


def test_adapters_that_are_empty_inputs(tmp_path):
    if onnxruntime.__version__.startswith("1.19."):
        pytest.skip("this ONNX Runtime has no adapters, and fails on such a product")
    text = """(float[b, 4] x, float[4, r] down, float[r, 4] up) => (float[b, 4] y) {
        base = MatMul(x, w) d = MatMul(x, down) u = MatMul(d, up) y = Add(base, u) }"""
    model = parse(text, w=normal(4, 4), down=normal(4, 0), up=normal(0, 4))
    trainer = oo.Trainer(model, oo.SGD(lr=0.1), lora=oo.LoRA(rank=2))
    assert list(trainer.state) == ["w.lora_A", "w.lora_B"]
    assert trainer.step({"x": X}, X) == pytest.approx(np.mean((X @ normal(4, 4) - X) ** 2))
    trainer.export(tmp_path / "m.onnx")
    actual = served(tmp_path / "m.onnx", {"x": X, "down": normal(4, 1), "up": normal(1, 4)})
    expected = trainer.predict({"x": X}) + X @ normal(4, 1) @ normal(1, 4)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def four_bits(folder):
    """Returns the matrix. Its scales and its nibbles are both in `data`."""
    levels = np.arange(15).reshape(3, 5) - 7
    model = parse(
        """(float[b, 3] x) => (float[b, 5] y) {
            m = DequantizeLinear(q, s) z = MatMul(x, m) y = Add(z, bias) }""",
        21, s=np.full(5, 0.5, "f"), bias=np.zeros(5, "f"),
    )  # fmt: skip
    model.ir_version, nibbles = 10, np.r_[levels.ravel(), 0] & 15
    packed = (nibbles[::2] | nibbles[1::2] << 4).astype(np.uint8).tobytes()
    model.graph.initializer.add(
        name="q", data_type=onnx.TensorProto.INT4, dims=[3, 5], raw_data=packed
    )
    folder.mkdir()
    onnx.save(
        model, folder / "model", save_as_external_data=True, location="data", size_threshold=0
    )
    return levels / 2


def test_external_data_may_be_linked_as_in_the_hugging_face_cache(tmp_path):
    matrix, snapshot = four_bits(tmp_path / "blobs"), tmp_path / "snapshot"
    (tmp_path / "blobs/data").rename(tmp_path / "blobs/0a1b")
    snapshot.mkdir()
    (snapshot / "model.onnx").symlink_to("../blobs/model")
    (snapshot / "data").symlink_to("../blobs/0a1b")
    trainer = oo.Trainer(snapshot / "model.onnx", oo.SGD())
    np.testing.assert_allclose(trainer.predict({"x": np.eye(3)}), matrix)
    trainer.export(tmp_path / "m.onnx")
    np.testing.assert_allclose(served(tmp_path / "m.onnx", {"x": np.eye(3, dtype="f")}), matrix)


def test_and_nowhere_else(tmp_path):
    four_bits(tmp_path / "folder")
    (tmp_path / "folder/data").rename(tmp_path / "private")
    (tmp_path / "folder/data").symlink_to("../private")
    with pytest.raises(ValueError, match=r"outside the model's folder, in .*private"):
        oo.Trainer(tmp_path / "folder/model", oo.SGD())


def rotary():
    text = """(float[b, 1, 3, 4] x, int64[b, 3] at) => (float[b, 1, 3, 4] y) {
        z = Mul(x, w) y = RotaryEmbedding(z, c, s, at) }"""
    angles = normal(6, 2)
    return parse(text, 23, w=normal(4), c=np.cos(angles), s=np.sin(angles))


def test_the_caches_of_rotary_embedding_are_constants():
    trainer, batch = oo.Trainer(rotary(), oo.Adam()), {"x": normal(1, 1, 3, 4), "at": [[0, 2, 5]]}
    assert list(trainer.gradients(batch, batch["x"])[1]) == ["w"]
    assert "a setting of RotaryEmbedding" in trainer.summary()


def test_a_checkpoint_in_which_they_trained_still_opens():
    """It was written after 4 micro-batches, and the array has what its run then predicted."""
    trainer = oo.Trainer(rotary(), oo.Adam(lr=0.1), accumulate=3)
    with pytest.warns(UserWarning, match="'c', 's' no longer train"):
        trainer.load(DATA / "rotary-v2.safetensors")
    prediction = trainer.predict({"x": normal(1, 1, 3, 4), "at": [[0, 2, 5]]})
    np.testing.assert_allclose(prediction, np.load(DATA / "rotary-v2.npy"), atol=1e-6)
    assert trainer.apply() and trainer.step_count == 2


@pytest.mark.parametrize("per_channel", [False, True])
def test_the_scales_from_quantize_dynamic_are_constants(per_channel, tmp_path):
    quantize = pytest.importorskip("onnxruntime.quantization").quantize_dynamic
    text = "(float[b, 4] x) => (float[b, 4] y) { z = MatMul(x, weight) y = Add(z, bias) }"
    onnx.save(parse(text, weight=normal(4, 4), bias=normal(4)), tmp_path / "m.onnx")
    quantize(tmp_path / "m.onnx", tmp_path / "q.onnx", per_channel=per_channel)
    assert list(oo.Trainer(tmp_path / "q.onnx", oo.SGD()).state) == ["bias"]


@pytest.mark.parametrize("parts", [130, 1100])
def test_the_sizes_of_a_split_stay_inside_an_export_with_external_data(parts, tmp_path):
    names = ", ".join(f"p{i}" for i in range(parts))
    text = f"""(float[{parts}] x) => (float[1] y) {{
        z = Mul(x, w) {names} = Split(z, sizes) y = Add(p0, p{parts - 1}) }}"""
    w, x = normal(parts), normal(parts, seed=1)
    prepare(parse(text, w=w, sizes=np.ones(parts, np.int64))).save(
        tmp_path / "m", external_data=True
    )
    [y] = onnxruntime.InferenceSession(tmp_path / "m").run(None, {"x": x})
    np.testing.assert_allclose(y, (x * w)[[0, -1]].sum(), 1e-6)


def test_so_do_the_scales_of_a_resize(tmp_path, monkeypatch):
    text = """(float[1, 1, 2, 2] x) => (float[1, 1, 4, 4] y) {
        z = Mul(x, w) y = Resize(z, , scales) }"""
    trainer = oo.Trainer(parse(text, w=normal(2), scales=np.float32([1, 1, 2, 2])), oo.SGD())
    feeds = {"x": normal(1, 1, 2, 2)}
    monkeypatch.setattr("ort_optim.model.storage.PROTOBUF_LIMIT", 1)
    trainer.export(tmp_path / "m")
    [y] = onnxruntime.InferenceSession(tmp_path / "m").run(None, feeds)
    np.testing.assert_allclose(y, trainer.predict(feeds))


def dequantized():
    text = """(float[b, 200] x) => (float[b, 200] y) {
        m = DequantizeLinear(q, scale) z = MatMul(x, m) y = Add(z, bias) }"""
    model = parse(text, 21, scale=np.float32(0.5), bias=normal(200))
    model.ir_version = 10
    packed = np.random.default_rng(0).bytes(200 * 100)
    model.graph.initializer.add(
        name="q", data_type=onnx.TensorProto.INT4, dims=[200, 200], raw_data=packed
    )
    return model


@pytest.mark.parametrize("length", ["given", "0", None])
def test_four_bit_weights_come_from_external_data_and_go_there(length, tmp_path):
    model, feeds = dequantized(), {"x": normal(2, 200)}
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)[0]
    onnx.save(model, tmp_path / "in", save_as_external_data=True, size_threshold=100)
    for tensor in model.graph.initializer:
        for entry in [e for e in tensor.external_data if e.key == "length" and length != "given"]:
            tensor.external_data.remove(entry) if length is None else setattr(entry, "value", "0")
    (tmp_path / "in").write_bytes(model.SerializeToString())
    with pytest.raises(ValueError, match="external file; pass the model's path"):
        prepare(model, trainable=["bias"])
    prepare(tmp_path / "in").save(tmp_path / "out", external_data=True)
    assert (tmp_path / "out").stat().st_size < 1000
    actual = onnxruntime.InferenceSession(tmp_path / "out").run(None, feeds)[0]
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("versions", [(11, 13), (13, 11)])
def test_an_opset_that_is_imported_twice_means_what_it_does_to_onnx_runtime(versions, tmp_path):
    text = "(float[b, 2, 3] x) => (float[b, 2, 3] y) { z = Mul(x, w) y = Softmax(z) }"
    model, feeds = parse(text, versions[0], w=normal(3)), {"x": normal(4, 2, 3)}
    model.opset_import.add(domain="", version=versions[1])
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)[0]
    trainer = oo.Trainer(model, oo.SGD())
    trainer.export(tmp_path / "m")
    exported = onnxruntime.InferenceSession(tmp_path / "m").run(None, feeds)[0]
    np.testing.assert_allclose([trainer.predict(feeds), exported], [expected] * 2, 1e-5)
