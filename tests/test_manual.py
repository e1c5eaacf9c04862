"""Every snippet of the manual runs. `test_NAME` has the Python of page NAME."""

import re
import shlex
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest
from checkpoint import test_ort_training
from manual import BATCH, PAGES, STARS, Page, like_a_checkout, snippets
from small_models import normal, parse
from table_models import recommender, served

import ort_optim as oo
from ort_optim.cli import main

# tests/distributed/test_ray.py and tests/hosts/test_manual.py
ELSEWHERE = {"python": {"ray"}, "js": {"javascript"}, "c": {"cpp"}}


@pytest.fixture(autouse=True)
def _in_a_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(like_a_checkout(tmp_path))


@pytest.fixture
def page(request):
    return Page(request.node.name.removeprefix("test_"))


@pytest.mark.parametrize("language", ELSEWHERE)
def test_no_page_is_left_out(language):
    here = {name for name in PAGES if language == "python" and f"test_{name}" in globals()}
    assert {name for name in PAGES if snippets(name, language)} == here | ELSEWHERE[language]


def test_the_commands():
    lines = "".join(text for name in PAGES for text in snippets(name, "sh")).replace("\\\n", "")
    commands = [shlex.split(line, comments=True) for line in lines.splitlines()]
    ours = [words[1:] for words in commands if words[:1] == ["ort-optim"] and "cuda" not in words]
    assert len(ours) > 3
    if find_spec("pyarrow"):
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.table(BATCH | {"rating": STARS}), "ratings.parquet")
    else:
        ours = [words for words in ours if words[0] != "train"]
    for words in ours:
        assert main(words) == 0, words


def test_the_configuration():
    Path("config.json").write_text(*snippets("cli", "json"))
    assert main(["export", "examples/ratings.onnx", "--config", "config.json", "-o", "out"]) == 0


def test_readme(page):
    page.run().run()
    np.testing.assert_allclose(served("trained.onnx", BATCH), STARS, atol=0.05)
    assert np.flatnonzero(page["table"].any(axis=1)).tolist() == [3, 7]
    assert not page.left


def test_rules(page):
    assert oo.Trainer("examples/ratings.onnx", page.run()["rules"]).state["items"].keys() > {"slow"}
    np.testing.assert_allclose(page.run()["opt"].params["w"], [-1, 1, 0], atol=1e-4)
    assert not page.left


def test_autodiff(page):
    assert page.run()["prepare"]("trained.onnx").weights["weight"] == pytest.approx(3, abs=1e-4)
    assert not page.left


def test_schedules(page):
    cycle = page.run().run()["cycle"]
    assert (cycle(500), cycle.momentum(500)) == pytest.approx((0.255, 0.85))
    assert page["opt"].get_learning_rate() == 0.05
    assert not page.left


def test_bundle(page):
    assert not page.run().left
    assert Path("bundle/manifest.json").is_file()


def test_tables(page):
    assert page.run()["trainer"].ids("items").tolist() == ["tea"]
    assert not page.run().left
    assert list(Path("tables").iterdir()) == []


def test_serving(page):
    onnx.save(recommender(width=16), "model.onnx")
    request = {"user": [1], "item": [2**62]}
    expected = page.run()["trainer"].predict(request)
    assert served("small.onnx", request) == pytest.approx(expected, abs=0.1)
    assert page.run()["scores"] == pytest.approx(
        page["trainer"].predict({"user": [1], "item": [2]})
    )
    assert not page.left


def lookups(table="table", outputs=1):
    """Saves `model.onnx`, and gives batches for it."""
    text = f"""(int64[b] ids) => (float[b, {outputs}] y) {{
        rows = Gather({table}, ids) y = MatMul(rows, head)
    }}"""
    onnx.save(parse(text, **{table: normal(9, 4)}, head=normal(4, outputs)), "model.onnx")
    return [(np.arange(6), normal(6, outputs))] * 20


def test_trainer(page):
    pandas = pytest.importorskip("pandas")
    batches = [(ids, target.argmax(1)) for ids, target in lookups("embedding", 3)]
    page.run(batches=batches)
    np.testing.assert_allclose(served("trained.onnx", {"ids": page["ids"]}), page["scores"], 1e-5)

    model = parse("(float[b, 2] features) => (float[b] y) { y = MatMul(features, w) }", w=normal(2))
    x, trainer = normal(40, 2), oo.Trainer(model, oo.Adagrad(lr=0.5), loss="bce_with_logits")
    columns = {"age": x[:, 0], "price": x[:, 1], "features": list(x), "weight": 2}
    frame = pandas.DataFrame(columns | {"clicked": x[:, 0] > 0})
    assert page.run(trainer=trainer, frame=frame)["trainer"].step_count == 2
    page.run(batches=[(frame[:30], "clicked")], held_out=[(frame[30:], "clicked")])
    assert page["history"]["val_auc"][-1] > 0.9
    assert not page.left


def test_losses(page):
    errors = abs(served("examples/ratings.onnx", {"user": [0, 1], "item": [7, 3]}) - [4.5, 2])
    assert page.run()["loss"] == pytest.approx(np.mean(0.5 * (errors - 0.25)))

    text = """(float[b, 2] x) => (float[b] click, float[b] watch_time, float penalty) {
        click = MatMul(x, w) watch_time = Neg(click) penalty = ReduceSumSquare<keepdims=0>(w)
    }"""
    onnx.save(parse(text, w=normal(2)), "model.onnx")
    labels = {"clicked": [0, 1, 1], "seconds": [3, 0, 9]}
    own = page.run(oo=oo, rules=oo.SGD(), inputs={"x": normal(3, 2)}, **labels)["trainer"].losses
    expected = own["click"] + 0.1 * own["watch_time"] + 1e-4 * own["penalty"]
    assert page["total"] == pytest.approx(expected)

    ids, target = lookups()[0]
    error = target - served("model.onnx", {"ids": ids})
    loss = page.run()["trainer"].step({"ids": ids}, target)
    assert loss == pytest.approx(np.maximum(0.9 * error, -0.1 * error).mean())
    assert not page.left


def test_fine_tuning(page):
    """tests/test_examples.py has the real model."""
    text = """(int64[b, n] ids) => (float[b, n, 16] last_hidden_state) {
        rows = Gather(table, ids) last_hidden_state = MatMul(rows, w)
    }"""
    onnx.save(parse(text, table=normal(9, 16), w=normal(16, 16)), "minilm-q4.onnx")
    inputs = {"ids": np.arange(8).reshape(4, 2)}
    page.run(oo=oo, batches=[(inputs, np.arange(4))] * 50)
    assert served("classifier.onnx", inputs).argmax(1).tolist() == [0, 1, 2, 3]

    pytest.importorskip("peft")
    shipped, ids = pytest.importorskip("shipped_models"), np.arange(8).reshape(2, 4)
    shipped.converted("llama/model.onnx", "q4", ".").rename("model_q4.onnx")
    assert page.run(texts=[ids] * 30, tokenizer=lambda ids, **_: {"input_ids": ids})["loss"] < 3.8
    for name in ("encoder_model.onnx", "decoder_model_merged.onnx"):
        shipped.exported(f"whisper/fp32/{name}", ".").rename(name)
    page.run(audio=normal(2, 8, 3000), ids=ids)
    assert served("encoder.onnx", {"input_features": page["audio"]}).shape == (2, 1500, 32)
    assert not page.left


def test_optimizer(page):
    np.testing.assert_allclose(page.run()["params"]["bias"], -0.01, 1e-5)
    assert np.flatnonzero(page.run()["params"]["items"].any(1)).tolist() == [3, 7, 9]
    np.zeros((5, 64), np.float32).tofile("table.bin")
    page.run(np=np, oo=oo, rows=5)["opt"].step({"items": oo.SparseGrad([2], np.full((1, 64), 3))})
    assert np.fromfile("sums.bin", np.float32)[::64].tolist() == [0, 0, 9, 0, 0]
    assert not page.left


def test_checkpoints(page):
    first, params = oo.Optimizer({"w": normal(3)}, oo.Adam()), {"w": np.zeros(3, np.float32)}
    first.step({"w": normal(3)})
    page.run(oo=oo, opt=first, params=params, rules=oo.Adam())
    np.testing.assert_array_equal(params["w"], first.params["w"])
    assert page.run()["summary"].metadata["step_count"] == 1
    assert not page.left


def test_porting(page):
    torch = pytest.importorskip("torch")
    fbgemm = pytest.importorskip("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    onnx.save(test_ort_training.model(), "model.onnx")
    Path("checkpoint").symlink_to(test_ort_training.FOLDER / "AdamW")
    assert page.run()["trainer"].step_count == 3

    weight = torch.nn.Parameter(torch.ones(2, 4))
    weight.grad, peer = torch.full((2, 4), 3.0), torch.optim.Adagrad([weight])
    peer.step()
    assert (page.run(peer=peer, weight=weight)["opt"].state["items"]["sum"] == 9).all()
    peer = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(2, 4, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)],
        optimizer=fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD,
    )
    peer(torch.tensor([1]), torch.tensor([0, 1])).backward(torch.full((1, 4), 2.0))
    assert page.run(peer=peer, steps_taken=1)["opt"].state["items"]["sum"].tolist() == [0, 4]

    torchrec = pytest.importorskip("torchrec")
    from torchrec.modules.fused_embedding_modules import fuse_embedding_optimizer

    table = torchrec.EmbeddingBagConfig(9, 4, "tags", feature_names=["tags"])
    tables = torchrec.EmbeddingBagCollection([table], device=torch.device("meta"))
    rule, cpu = torchrec.optim.RowWiseAdagrad, torch.device("cpu")
    peer, head = fuse_embedding_optimizer(tables, rule, {"lr": 0.1}, cpu), torch.nn.Linear(4, 1)

    def step(ids, lengths):
        bags = torchrec.KeyedJaggedTensor(
            ["tags"], torch.tensor(ids), lengths=torch.tensor(lengths)
        )
        logits = head(peer(bags).values())[:, 0]
        loss = torch.nn.BCEWithLogitsLoss()(logits, torch.tensor([1.0, 0, 1]))
        loss.backward()
        return loss.item()

    step([1, 2, 2, 7], [1, 1, 2])
    page.run(peer=peer, head=head, steps_taken=1)
    assert page["loss"] == pytest.approx(step([1, 4, 2], [2, 0, 1]), 1e-5)
    theirs = peer.state_dict()["embedding_bags.tags.weight"]
    np.testing.assert_allclose(page["trainer"].params["tags.weight"], theirs, atol=1e-5)
    assert not page.left


def test_pytorch(page):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    model, criterion = torch.nn.Sequential(), torch.nn.MSELoss()
    model.add_module("embedding", torch.nn.Embedding(9, 4, sparse=True))
    model.add_module("head", torch.nn.Linear(4, 1))
    ids, target = torch.arange(6), torch.ones(6, 1)
    before = criterion(model(ids), target)
    page.run(model=model, criterion=criterion, batches=[(ids, target)] * 50)
    assert criterion(model(ids), target) < before / 2

    pytest.importorskip("accelerate", reason="needs Hugging Face's Trainer")

    class WithItsLoss(torch.nn.Embedding):
        def forward(self, ids, labels):
            return {"loss": criterion(super().forward(ids).sum(1), labels)}

    model, dataset = WithItsLoss(9, 4, sparse=True), [{"ids": 1, "labels": 99.0}] * 8
    before = model.weight.detach().clone()
    page.run(model=model, rules=oo.SGD(lr=1), dataset=dataset)
    # Three steps of length 1, at rates that fall in a line.
    moved = (model.weight.detach() - before).norm(dim=1)
    np.testing.assert_allclose(moved, np.eye(9)[1] * (1 + 2 / 3 + 1 / 3), 1e-5)
    assert not page.left


def test_models(page):
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxscript", reason="PyTorch's newer exporter needs onnxscript")
    module, ids, offsets = torch.nn.EmbeddingBag(9, 4), torch.arange(5), torch.tensor([0, 2])
    trainer = oo.Trainer(page.run(module=module, ids=ids, offsets=offsets)["model"], oo.SGD())
    ours = trainer.predict({"input": ids, "offsets": offsets})
    np.testing.assert_allclose(ours, module(ids, offsets).detach(), atol=1e-6)
    assert not page.left


def test_training_sessions(page):
    pytest.importorskip("onnxruntime.training.api")
    ids, target = page.run(batches=lookups())["batches"][0]
    before, after = (
        np.mean((served(name, {"ids": ids}) - target) ** 2)
        for name in ("model.onnx", "trained.onnx")
    )
    assert after < before / 2
    assert page.run()["optimizer"].step_count == 21

    page.run(batches=lookups()).run()  # In an app.
    assert page["module"](ids, target) < before / 2
    assert not page.left


def test_every_link_leads_somewhere():
    def anchors(path):
        titles = re.findall(r"^#+ (.*)", path.read_text(), re.M)
        return {"", *(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)}

    for page in PAGES.values():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (page, target)
