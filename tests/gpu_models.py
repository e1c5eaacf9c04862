"""Models for the tests of GPUs. A case is a model, `Trainer`'s options, and a batch."""

import functools

import numpy as np
import pytest
from small_models import normal, parse

import ort_optim as oo

# With a weight `w` that a node on the CPU reads, even in a CUDA session; and an input.
ON_THE_HOST = {
    "Atan": (
        parse("(float[b, 2] x) => (float[b, 2] y) { a = Atan(w) y = Mul(x, a) }", w=normal(2)),
        normal(3, 2),
    ),
    "ConvTranspose": (
        parse(
            """(float[b, 1, 3, 3] x) => (float[b, 2, 4, 4] y) {
                y = ConvTranspose<pads=[0, 0, 1, 1]>(x, w) }""",
            w=normal(1, 2, 3, 3),
        ),
        normal(3, 1, 3, 3),
    ),
}


def architecture(name):
    from peers import exported, torch
    from zoo import ZOO

    torch.manual_seed(0)
    module, batch = ZOO[name]()
    inputs = batch(3)
    target = torch.randn_like(module(*inputs.values())).numpy()
    model = exported(module.train(), inputs, "older")
    return model, {}, ({key: x.numpy() for key, x in inputs.items()}, target)


def with_loss(loss, target=None, shape="b, 4, 5", weights=None):
    text = f"(float[{shape}] x) => (float[{shape}] y) {{ y = MatMul(x, w) }}"
    x = normal(*[4, 4, 5][-len(shape.split(",")) :])
    return parse(text, w=normal(5, 5)), {"loss": loss}, ({"x": x}, target, weights)


def language_model(form):
    """With adapters, on an exporter's own file."""
    import tempfile
    from pathlib import Path

    import onnx

    shipped = pytest.importorskip("shipped_models")
    with tempfile.TemporaryDirectory() as folder:
        model = onnx.load(shipped.converted("qwen/model.onnx", form, Path(folder)))
    ids = np.arange(3, 21).reshape(2, 9)
    batch = {"input_ids": ids, "attention_mask": np.int64(ids < 19)}
    return model, {"loss": "next_token", "lora": oo.LoRA()}, (batch,)


def on_integers():
    text = """(float[b, 6] x) => (float[b, 6] y) {
        h = MatMul(x, first) q, s, z = DynamicQuantizeLinear(h) p = MatMulInteger(q, codes, z, zero)
        f = Cast<to=1>(p) both = Mul(s, scale) y = Mul(f, both) }"""
    stored = {"codes": np.int8(normal(6, 6) * 30), "zero": np.int8(0), "scale": np.float32(0.01)}
    model = parse(text, first=normal(6, 6), **stored)
    return model, {"lora": oo.LoRA(rank=2)}, ({"x": normal(3, 6)}, normal(3, 6, seed=1))


def layer(body, shape, result, **weights):
    text = f"(float{['b', *shape[1:]]} x) => (y) {{ s = Mul(x, w) {body} }}".replace("'", "")
    model = parse(text, w=normal(*shape[1:]), **weights)
    return model, {}, ({"x": normal(*shape)}, normal(*result, seed=1))


CLASSES, SEQUENCES = np.int64([[0, 4, -100, 2]] * 4), np.int64([[1, 2], [3, -100]] * 2)
ARCHITECTURES = """dlrm dcn sasrec gru4rec bilstm cnn unet resnet mobilenet vit dinov2 wav2vec2
    whisper gpt2 llama t5""".split()  # noqa: SIM905
SMOOTH = oo.Loss("cross_entropy", label_smoothing=0.1, class_weight=[1, 2, 3, 4, 5])
_MAKERS = {
    **{name: (architecture, name) for name in ARCHITECTURES},
    **{name: (with_loss, name, normal(4, 4, 5)) for name in ("mse", "l1", "huber")},
    "bce_with_logits": (with_loss, "bce_with_logits", np.float32(normal(4, 4, 5) > 0)),
    "cross_entropy": (with_loss, "cross_entropy", CLASSES),
    "weighted": (with_loss, SMOOTH, CLASSES[0], "b, 5", np.float32([1, 0, 2, 1])),
    "ctc": (with_loss, "ctc", SEQUENCES),
    "bpr": (with_loss, "bpr", None, "b, 5"),
    "in_batch_softmax": (with_loss, oo.Loss("in_batch_softmax", pairs=True), None, "b, 5"),
    "next_token at 4 bits": (language_model, "q4"),
    "MatMulInteger": (on_integers,),
    "LpPool": (layer, "y = LpPool<kernel_shape=[2], p=3>(s)", (3, 2, 5), (3, 2, 4)),
}
NAMES = [*_MAKERS, "GRU", "dropout"]


@functools.cache
def case(name):
    if name == "GRU":
        body, weights = (
            "y = GRU<hidden_size=3>(s, a, r)",
            {"a": normal(1, 9, 2), "r": normal(1, 9, 3)},
        )
        return layer(body, (4, 3, 2), (4, 1, 3, 3), **weights)
    if name == "dropout":
        return layer("y = Dropout(s, p, on)", (5, 300), (5, 300), p=np.float32(0.3), on=True)
    make, *arguments = _MAKERS[name]
    return make(*arguments)


def assert_trains_as_on_the_cpu(name, tolerance=2e-4, **options):
    model, own, batch = case(name)
    ours, on_cpu = (oo.Trainer(model, oo.SGD(lr=0.01), **own, **each) for each in (options, {}))
    start = {key: np.array(array, np.float32) for key, array in on_cpu.params.items()}
    for _ in range(2):
        assert ours.step(*batch) == pytest.approx(on_cpu.step(*batch), tolerance)
    changes = {key: np.float32(on_cpu.params[key]) - array for key, array in start.items()}
    largest = max(np.abs(change).max() for change in changes.values())
    assert largest > 0
    for key, change in changes.items():
        found = np.asarray(ours.params[key], np.float32) - start[key]
        np.testing.assert_allclose(found, change, 0, 10 * tolerance * largest, err_msg=key)
    return ours, on_cpu
