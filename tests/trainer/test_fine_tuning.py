"""Adapters and new heads, against PyTorch and NumPy."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from small_models import normal, parse

import ort_optim as oo

torch = pytest.importorskip("torch")
peers = pytest.importorskip("peers")
DATA = Path(__file__).parents[1] / "data"
X, Y = normal(5, 3, 32), normal(5, 2)


class Net(torch.nn.Module):
    """Its layers export as MatMul, and as Gemm."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.q_proj, self.mid, self.out = (
            torch.nn.Linear(*s) for s in [(32, 16), (16, 16), (16, 2)]
        )

    def forward(self, x):
        return self.out(self.mid(self.q_proj(x).tanh()).tanh().mean(1))


def exported(way="ours", **options):
    return peers.exported(Net(), {"x": torch.tensor(X)}, way, **options)


def run(model, **feeds):
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"]).run(
        None, feeds
    )[0]


def beside_pytorch(trainer, weights, tolerance):
    """Three steps of SGD(lr=0.3), with alpha / rank = 3 on those `weights` that have adapters."""
    starts = {name: np.array(trainer.params[name]) for name in trainer.state}
    leaves = {name: torch.tensor(array, requires_grad=True) for name, array in starts.items()}
    by_shape = {
        (leaves[n[:-1] + "B"].shape[0], a.shape[1]): n[:-1]
        for n, a in leaves.items()
        if n[-1] == "A"
    }
    optimizer, net = torch.optim.SGD(leaves.values(), lr=0.3), Net()
    for _ in range(3):
        adapted = {
            name: w + 3 * leaves[stem + "B"] @ leaves[stem + "A"]
            if (stem := by_shape.get(tuple(w.shape)))
            else w
            for name, w in weights.items()
        }
        loss = torch.nn.functional.mse_loss(
            torch.func.functional_call(net, adapted, torch.tensor(X)), torch.tensor(Y)
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        assert trainer.step({"x": X}, Y) == pytest.approx(loss.item(), tolerance)
    for name, leaf in leaves.items():
        change = leaf.detach().numpy() - starts[name]
        np.testing.assert_allclose(
            trainer.params[name] - starts[name], change, 0, tolerance * abs(change).max() + 1e-7
        )


def lora_trainer(model, targets=("*",), alpha=6, **options):
    lora = oo.LoRA(rank=2, alpha=alpha, targets=targets)
    return oo.Trainer(model, oo.SGD(lr=0.3), lora=lora, **options)


@pytest.mark.parametrize(
    ("way", "options"),
    [
        ("ours", {}),
        ("older", {"do_constant_folding": True, "opset_version": 11}),
        ("newer", {"optimize": True}),
    ],
)
def test_adapters_train_as_in_pytorch_and_merge(way, options, backend, tmp_path):
    model = exported(way, **options)
    trainer = lora_trainer(model, ["*q_proj*", "*out*"], **backend)
    assert len(trainer.state) == 4
    np.testing.assert_allclose(trainer.predict({"x": X}), run(model, x=X), atol=1e-6)
    beside_pytorch(trainer, Net().state_dict(), 1e-4)
    trainer.export(tmp_path / "m.onnx")
    merged = onnx.load(tmp_path / "m.onnx")
    onnx.checker.check_model(merged, full_check=True)
    assert [n.op_type for n in merged.graph.node] == [n.op_type for n in model.graph.node]
    notes = [entry for entry in merged.metadata_props if entry.key != "ort_optim.export"]
    assert notes == list(model.metadata_props)
    assert {t.name for t in merged.graph.initializer} == {t.name for t in model.graph.initializer}
    np.testing.assert_allclose(run(merged, x=X), trainer.predict({"x": X}), atol=1e-5)


def quantized(kind, folder):
    """By ONNX Runtime's own tools: 8 bits give DynamicQuantizeLinear and MatMulInteger."""
    onnx.save(exported("older", do_constant_folding=True), folder / "float.onnx")
    if kind == "dynamic":
        quantize = pytest.importorskip("onnxruntime.quantization").quantize_dynamic
        quantize(folder / "float.onnx", folder / "q.onnx", per_channel=True, reduce_range=True)
        return folder / "q.onnx"
    tools = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer")
    form = tools.QuantFormat.QDQ if kind == "qdq" else tools.QuantFormat.QOperator
    quantizer = tools.MatMulNBitsQuantizer(
        str(folder / "float.onnx"), bits=4, block_size=16, quant_format=form
    )
    quantizer.process()
    quantizer.model.save_model_to_file(str(folder / "q.onnx"))
    return folder / "q.onnx"


@pytest.mark.parametrize(("kind", "tolerance"), [("dynamic", 0.05), ("packed", 0.2), ("qdq", 0.2)])
def test_adapters_stay_beside_quantized_weights(kind, tolerance, tmp_path):
    """The tolerance is for the rounding of the weights, which PyTorch has unrounded."""
    path = quantized(kind, tmp_path)
    trainer = lora_trainer(path)
    assert len(trainer.state) == 6
    beside_pytorch(trainer, Net().state_dict(), tolerance)
    trainer.export(tmp_path / "m.onnx")
    np.testing.assert_allclose(run(tmp_path / "m.onnx", x=X), trainer.predict({"x": X}), atol=0.01)
    before, after = (
        {
            t.name: onnx.numpy_helper.to_array(t).tobytes()
            for t in onnx.load(p).graph.initializer
            if t.data_type != 1
        }
        for p in (path, tmp_path / "m.onnx")
    )
    assert before.items() <= after.items()
    again = lora_trainer(tmp_path / "m.onnx", ["*q_proj*"])
    assert all((again.params[name] == trainer.params[name]).all() for name in again.state)


def test_a_tied_weight_keeps_its_adapter_and_a_shared_one_merges(tmp_path):
    text = """(int64[b] ids) => (float[b, 6] y) { x = Gather(table, ids)  a = MatMul(x, shared)
        t = Transpose(a)  c = Gemm<transA = 1, alpha = 0.5>(t, shared)
        y = Gemm<transB = 1>(c, table) }"""
    model, ids = parse(text, table=normal(6, 4) / 2, shared=normal(4, 4) / 2), np.arange(6)
    trainer = lora_trainer(model, clip_norm=0.3)
    for _ in range(3):
        trainer.step({"ids": ids}, normal(6, 6))
    trainer.export(tmp_path / "m.onnx")
    names = {t.name for t in onnx.load(tmp_path / "m.onnx").graph.initializer}
    assert names == {"table", "shared", "table.lora_A", "table.lora_B"}
    np.testing.assert_allclose(
        run(tmp_path / "m.onnx", ids=ids), trainer.predict({"ids": ids}), atol=1e-5
    )


def tied():
    text = """(int64[b] ids) => (float[b, 6] y) {
        x = Gather(table, ids)  y = Gemm<transB = 1>(x, table) }"""
    return parse(text, table=normal(6, 4) / 2)


@pytest.mark.parametrize("how", [{}, {"weights_only": True}])
def test_a_checkpoint_of_another_alpha_is_refused(how, tmp_path):
    trainer, other, ids = lora_trainer(tied()), lora_trainer(tied(), alpha=1), {"ids": np.arange(6)}
    trainer.step(ids, normal(6, 6) / 9)
    trainer.save(tmp_path / "c", **how)
    other.export(tmp_path / "m.onnx")
    before, replica = other.predict(ids), oo.Replica(tmp_path / "m.onnx")
    with pytest.raises(ValueError, match=r"adapters of 'table' already.*pass alpha=1$"):
        lora_trainer(tmp_path / "m.onnx")
    again = lora_trainer(tmp_path / "m.onnx", alpha=1)
    message = r"'table.lora_.' has alpha / rank = 3.0 in the checkpoint, and 0.5 in the model"
    for own in (other, again):
        with pytest.raises(ValueError, match=message):
            own.load(tmp_path / "c", **how)
        np.testing.assert_array_equal(own.predict(ids), before)
    with pytest.raises(ValueError, match=message):
        replica.apply(tmp_path / "c")
    np.testing.assert_allclose(replica.run(None, ids)[0], before, atol=1e-6)


def test_a_checkpoint_loads_where_either_side_does_not_know_alpha(tmp_path):
    trainer, other, ids = lora_trainer(tied()), lora_trainer(tied()), {"ids": np.arange(6)}
    trainer.step(ids, normal(6, 6) / 9)
    trainer.save(tmp_path / "c")
    plain = oo.Optimizer({n: np.array(other.params[n]) for n in other.state}, oo.SGD(lr=0.3))
    plain.load(tmp_path / "c")
    plain.save(tmp_path / "c")
    other.load(tmp_path / "c")
    np.testing.assert_array_equal(other.predict(ids), trainer.predict(ids))


def test_adapters_of_a_half_precision_model_are_float32():
    text = "(float16[b, 4] x) => (float16[b, 2] y) { y = MatMul(x, w) }"
    trainer = lora_trainer(parse(text, w=normal(4, 2).astype("f2")), clip_norm=0.1)
    losses = [trainer.step({"x": normal(5, 4)}, Y) for _ in range(9)]
    assert (trainer.params["w.lora_B"].dtype, losses[-1] < losses[0]) == (np.float32, True)


def test_a_target_that_matches_nothing_is_refused():
    with pytest.raises(ValueError, match=r"target '\*k_proj\*' matches none .*q_proj.weight"):
        lora_trainer(exported("older"), ["*k_proj*"])
    with pytest.raises(TypeError, match="list of names"):
        oo.LoRA(targets="*q_proj*")


BACKBONE = """(float[b, n, 4] x, int64[b, n] attention_mask, float[b] labels)
    => (float[b, n, 3] out, float[b] rest) {
    hidden = MatMul(x, w)  out = MatMul(hidden, old)  rest = Neg(labels) }"""
MASK = np.array([[1, 1, 0], [1, 0, 0]])


@pytest.mark.parametrize("opset", [9, 11, 13, 18])
@pytest.mark.parametrize(
    ("options", "pool"),
    [
        ({}, lambda h: (h * MASK[..., None]).sum(1) / MASK.sum(1, keepdims=True)),
        ({"pooling": "first"}, lambda h: h[:, 0]),
        ({"pooling": None}, lambda h: h),
        ({"axis": 1, "features": 3, "mask": False}, lambda h: h.mean(2)),
        ({"axis": 1, "features": 3, "pooling": None}, lambda h: h.transpose(0, 2, 1)),
    ],
)
def test_a_head_pools_and_drops_what_follows(options, pool, opset):
    backbone = parse(BACKBONE, opset, w=normal(4, 5), old=normal(5, 3))
    original = backbone.SerializeToString()
    model = oo.with_head(backbone, "hidden", outputs=7, **options)
    onnx.checker.check_model(model, full_check=True)
    weights = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}
    assert (set(weights), backbone.SerializeToString()) == (
        {"w", "head.weight", "head.bias"},
        original,
    )
    feeds = {"x": normal(2, 3, 4)} | ({} if options else {"attention_mask": MASK})
    expected = pool(feeds["x"] @ weights["w"]) @ weights["head.weight"].T + weights["head.bias"]
    np.testing.assert_allclose(run(model, **feeds), expected, atol=1e-5)
    assert set(lora_trainer(model).state) == {"w.lora_A", "w.lora_B", "head.weight", "head.bias"}


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_head_on_an_image_model_learns_alone():
    module = torch.nn.Sequential(
        torch.nn.Conv2d(2, 6, 3), torch.nn.ReLU(), torch.nn.Conv2d(6, 1, 1)
    )
    images = normal(8, 2, 5, 5)
    backbone = peers.exported(module, {"input": torch.tensor(images)}, "ours")
    value = next(node.output[0] for node in backbone.graph.node if node.op_type == "Relu")
    trainer = oo.Trainer(oo.with_head(backbone, value, 1), oo.SGD(lr=0.1), train_only=["head.*"])
    features = module[:2](torch.tensor(images)).mean((2, 3)).detach().numpy()
    error = features @ trainer.params["head.weight"][0] + trainer.params["head.bias"] - 1
    grads = trainer.gradients({"input": images}, np.ones(8))[1]
    np.testing.assert_allclose(grads["head.weight"][0], error @ features / 4, atol=1e-5)
    assert set(grads) == {"head.weight", "head.bias"}


def test_a_head_needs_a_value_with_features():
    backbone = parse(BACKBONE, w=normal(4, 5), old=normal(5, 3))
    for value, options, message in [
        ("hid", {}, "no node makes 'hid'.*'hidden'"),
        ("rest", {}, "of rank 1"),
        ("hidden", {"axis": 1}, "pass features="),
    ]:
        with pytest.raises(ValueError, match=message):
            oo.with_head(backbone, value, 2, **options)


def test_the_output_layer_is_left_out_unless_a_checkpoint_has_its_adapter():
    """The fixture is one step of 137839d under `LoRA(rank=2)`, which then took every matrix."""
    trainer = oo.Trainer(DATA / "adapted-v1.onnx", oo.AdamW(lr=0.1), lora=oo.LoRA(rank=2))
    assert [name for name in trainer.state if name.endswith("A")] == ["first.weight.lora_A"]
    trainer.load(DATA / "adapted-v1.safetensors")
    assert len(trainer.state) == 4
    trainer.step({"x": X[0]}, Y[:3])
    np.testing.assert_allclose(trainer.predict({"x": X[0]}), np.load(DATA / "adapted-v1.npy"), 1e-4)


class Detector(torch.nn.Module):
    """As Silero's: a network for each sampling rate."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.slow, self.fast = (
            torch.nn.Sequential(torch.nn.Linear(32, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
            for _ in range(2)
        )

    def forward(self, x, rate):
        return self.fast(x) if bool(rate > 8000) else self.slow(x)


@pytest.mark.parametrize("stored", ["outside", "initializers", "constants"])
def test_weights_inside_a_branch_train_and_take_adapters(stored, tmp_path):
    module, x, y, path = Detector(), X[:, 0], Y, tmp_path / "model.onnx"
    example = torch.tensor(x), torch.tensor(1)
    torch.onnx.export(
        torch.jit.script(module), example, path, input_names=["x", "rate"], dynamo=False
    )
    graph = (model := onnx.load(path)).graph
    for branch in graph.node[-1].attribute if stored != "outside" else ():
        for tensor in [
            t for t in graph.initializer if any(t.name in n.input for n in branch.g.node)
        ]:
            if stored == "constants":
                branch.g.node.insert(
                    0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor)
                )
            else:
                branch.g.initializer.append(tensor)
            graph.initializer.remove(tensor)
    trainer, optimizer = (
        oo.Trainer(model, oo.SGD(lr=0.3)),
        torch.optim.SGD(module.parameters(), 0.3),
    )
    adapted = oo.Trainer(model, oo.SGD(lr=0.3), lora=oo.LoRA(rank=2))
    assert sorted(adapted.state) == [
        f"{n}.0.weight.lora_{m}" for n in ("fast", "slow") for m in "AB"
    ]
    assert adapted._forward.roles.added >= adapted.state.keys()  # Older checkpoints lack them.
    for rate in (8000, 16000, 8000):
        batch = {"x": x, "rate": np.array(rate)}
        optimizer.zero_grad()
        (loss := ((module(example[0], rate) - torch.tensor(y)) ** 2).mean()).backward()
        optimizer.step()
        assert trainer.step(batch, y) == pytest.approx(loss.item(), 1e-5)
        assert adapted.step(batch, y) > adapted.evaluate(batch, y)
    for own in (trainer, adapted):
        own.export(path)
        np.testing.assert_allclose(run(str(path), **batch), own.predict(batch), atol=1e-6)
    assert "lora" not in str(onnx.load(path).graph)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_head_learns_on_a_statically_quantized_model(form, tmp_path):
    from onnxruntime import quantization

    torch.manual_seed(0)
    layers = torch.nn.Conv2d(2, 6, 3), torch.nn.ReLU(), torch.nn.Conv2d(6, 8, 3), torch.nn.ReLU()
    last = torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(8, 5)
    images, labels = normal(4, 2, 7, 7), np.array([0, 1, 2, 1])
    given, path, batches = tmp_path / "float.onnx", tmp_path / "model.onnx", iter([{"x": images}])
    torch.onnx.export(
        torch.nn.Sequential(*layers, *last),
        (torch.tensor(images),),
        given,
        input_names=["x"],
        dynamo=False,
    )
    reader = type("Reader", (), {"get_next": lambda _: next(batches, None)})()
    quantization.quantize_static(given, path, reader, quantization.QuantFormat[form])
    for value in (
        "/3/Relu_output_0" if form == "QDQ" else "/2/Conv_output_0",
        "/5/Flatten_output_0",
    ):
        model = oo.with_head(path, value, 3)
        features = torch.tensor(run(oo.with_head(path, value), x=images))
        exact = torch.nn.Sequential(*layers, *last[:2])(torch.tensor(images))
        torch.testing.assert_close(features, exact, atol=0.02, rtol=0)
        for options in ({}, {"train_only": ["head.*"]}):
            trainer = oo.Trainer(model, oo.SGD(lr=1), loss="cross_entropy", **options)
            weight, bias = (
                torch.tensor(np.array(trainer.params[f"head.{n}"])) for n in ("weight", "bias")
            )
            logits = features @ weight.requires_grad_().T + bias
            torch.nn.functional.cross_entropy(logits, torch.tensor(labels)).backward()
            found = trainer.gradients({"x": images}, labels)[1]
            np.testing.assert_allclose(found["head.weight"], weight.grad, atol=1e-3)


@pytest.mark.parametrize(
    ("kind", "way"), [("max", "newer"), ("attention", "older"), ("attention", "ours")]
)
def test_graph_networks_train_as_in_pytorch_geometric(kind, way):
    layers = pytest.importorskip("torch_geometric.nn")

    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.first = torch.nn.Linear(32, 6)
            self.second = (
                layers.SAGEConv(6, 2, "max")
                if kind == "max"
                else layers.GATConv(6, 1, 2, add_self_loops=way == "older")
            )

        def forward(self, x, links):
            return self.second(self.first(x).tanh(), links)

    module, links = Network(), np.array([[0, 1, 2, 3, 3, 4, 2], [1, 0, 1, 1, 2, 2, 0]])
    batch = {"x": X[:, 0], "links": links}
    tensors = {name: torch.tensor(array) for name, array in batch.items()}
    trainer = oo.Trainer(peers.exported(module, tensors, way), oo.SGD(lr=0.3))
    optimizer = torch.optim.SGD(module.parameters(), 0.3)
    for _ in range(3):
        optimizer.zero_grad()
        (loss := ((module(**tensors) - torch.tensor(Y)) ** 2).mean()).backward()
        optimizer.step()
        assert trainer.step(batch, Y) == pytest.approx(loss.item(), 1e-5)
