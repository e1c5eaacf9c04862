"""Two towers: their loss beside PyTorch, and metrics beside scikit-learn and TorchRec."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from peers import assert_near, torch
from small_models import normal, parse
from table_models import served

import ort_optim as oo
from ort_optim.trainer import ranking

sklearn = pytest.importorskip("sklearn.metrics")
USERS, ITEMS = normal(6, 4, seed=1), normal(9, 4, seed=2)
BATCH = {"user": np.int64([0, 1, 2, 3, 4, 5]), "item": np.int64([7, 2, 7, 0, 7, 2])}
TOWERS = ["p", "q"]


def towers():
    text = """(int64[b] user, int64[b] item) => (float[b, 4] p, float[b, 4] q) {
        p = Gather(users, user) q = Gather(items, item) }"""
    return parse(text, users=USERS, items=ITEMS)


def expected_loss(counts, smoothing):
    users, items = (torch.tensor(x, requires_grad=True) for x in (USERS, ITEMS))
    scores, losses = users[BATCH["user"]] @ items[BATCH["item"]].T / 0.5 - np.log(counts), []
    for row, item in enumerate(BATCH["item"]):
        kept = [row, *np.flatnonzero(BATCH["item"] != item)]
        losses.append(
            torch.nn.functional.cross_entropy(
                scores[row, kept], torch.tensor(0), label_smoothing=smoothing
            )
        )
    (loss := torch.stack(losses).mean()).backward()
    return loss.item(), users.grad, items.grad


@pytest.mark.parametrize("kind", ["rows", "strings", "another column"])
@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_duplicates_are_left_out_and_frequencies_corrected_for(kind, smoothing):
    counts, names = torch.tensor([30.0, 4, 30, 1, 30, 4]), np.array([*"abcdefghi"], object)
    options = {"items": "sku"} if kind == "another column" else {}
    loss = oo.Loss(
        "in_batch_softmax", output=TOWERS, temperature=0.5, frequencies="seen",
        label_smoothing=smoothing, **options,
    )  # fmt: skip
    keys = {"items": oo.Keys(ids=names)} if kind == "strings" else {}
    trainer = oo.Trainer(towers(), oo.SGD(lr=1), loss=loss, keys=keys)
    batch = BATCH | {"seen": counts} | ({"sku": BATCH["item"] + 100} if options else {})
    batch |= {"item": names[BATCH["item"]]} if keys else {}
    value, *gradients = expected_loss(counts, smoothing)
    assert trainer.step(batch) == pytest.approx(value, 1e-5)
    for name, start, gradient in zip(("users", "items"), (USERS, ITEMS), gradients, strict=True):
        assert_near(trainer.params[name], start - gradient.numpy(), 1e-5)
    with pytest.raises(ValueError, match="frequencies of in_batch_softmax must be above 0"):
        trainer.step(batch | {"seen": counts - 1})


def test_an_export_takes_no_input_of_the_loss(tmp_path):
    loss = oo.Loss("in_batch_softmax", output=TOWERS, frequencies="seen")
    trainer = oo.Trainer(towers(), oo.SGD(), loss=loss, keys={"items": oo.Keys(ids=range(9))})
    trainer.export(tmp_path / "model.onnx")
    np.testing.assert_array_equal(served(tmp_path / "model.onnx", BATCH), USERS)


def measured(trainer, batches, metrics):
    trainer.set_learning_rate(0)
    history = trainer.fit(batches[:1], validation=batches, metrics=metrics)
    return [history[f"val_{name}"][0] for name in metrics]


def as_scikit_learn(scores, classes):
    relevant, labels = np.eye(scores.shape[1])[classes], range(scores.shape[1])
    return [
        sklearn.top_k_accuracy_score(classes, scores, k=2, labels=labels),
        sklearn.ndcg_score(relevant, scores, k=2),
        sklearn.label_ranking_average_precision_score(relevant, scores),
    ]


@pytest.mark.parametrize("size", [2, 6])
def test_towers_rank_all_the_distinct_items_whatever_the_batches(size):
    trainer = oo.Trainer(towers(), oo.SGD(), loss=oo.Loss("in_batch_softmax", output=TOWERS))
    batches = [{name: x[i : i + size] for name, x in BATCH.items()} for i in range(0, 6, size)]
    items, classes = np.unique(BATCH["item"], return_inverse=True)
    expected = as_scikit_learn(USERS @ ITEMS[items].T, classes)
    assert measured(trainer, batches, ["recall@2", "ndcg@2", "mrr"]) == pytest.approx(expected)


def scoring(loss, end="Identity"):
    text = f"(float[b, 5] x) => (float[b, 5] y) {{ s = Add(x, w) y = {end}(s) }}"
    return oo.Trainer(parse(text, w=np.zeros(5, "f")), oo.SGD(), loss=loss)


@pytest.mark.parametrize("end", ["Identity", "Softmax"])
def test_classes(end):
    scores, classes = normal(40, 5), np.arange(40) % 5
    batches = [({"x": scores[p]}, classes[p]) for p in (slice(7), slice(7, None))]
    batches.append(({"x": scores[:2]}, [-100] * 2))
    log_loss = sklearn.log_loss(classes, torch.tensor(scores).double().softmax(1))
    found = measured(
        scoring("cross_entropy", end), batches, ["recall@2", "ndcg@2", "mrr", "log_loss"]
    )
    assert found == pytest.approx([*as_scikit_learn(scores, classes), log_loss], 1e-5)


@pytest.mark.parametrize("end", ["Identity", "Sigmoid"])
def test_clicks_beside_torchrec(end):
    ndcg = pytest.importorskip("torchrec.metrics.ndcg")
    scores, clicks = normal(30, 5), np.float32(normal(30, 5, seed=1) > 0)
    clicks[:, 0] = np.maximum(clicks[:, 0], clicks.sum(1) == 0)
    probabilities = torch.tensor(scores).sigmoid().reshape(1, -1)
    states = ndcg._get_ndcg_states(
        labels=torch.tensor(clicks).reshape(1, -1), predictions=probabilities,
        weights=torch.ones(1, 150), session_ids=torch.arange(150)[None] // 5,
        exponential_gain=False, k=3, report_ndcg_as_decreasing_curve=False,
    )  # fmt: skip
    top = np.take_along_axis(clicks, (-scores).argsort(1)[:, :3], 1)
    expected = [
        ndcg._compute_ndcg(sum_ndcg=states["sum_ndcg"], num_sessions=states["num_sessions"]).item(),
        (top.sum(1) / clicks.sum(1)).mean(),
        sklearn.log_loss(clicks.ravel(), probabilities.ravel()),
    ]
    batches = [({"x": scores}, clicks)]
    found = measured(scoring("bce_with_logits", end), batches, ["ndcg@3", "recall@3", "log_loss"])
    assert found == pytest.approx(expected, 1e-5)


@given(st.integers(0, 999), st.integers(1, 7))
def test_graded_relevance_and_ties(seed, k):
    scores, gains = np.random.default_rng(seed).integers(0, 3, (2, 4, 6))
    gains[:, 0] += 1
    rows, columns = np.nonzero(gains)
    found = ranking.of_each_query(f"ndcg@{k}", scores, rows, columns, gains[rows, columns])
    assert found.mean() == pytest.approx(sklearn.ndcg_score(gains, scores, k=k))


def test_a_constant_model_scores_as_chance_does():
    batches = [({"x": np.zeros((4, 5))}, [0, 0, 0, 0])]
    assert measured(scoring("cross_entropy"), batches, ["recall@2"]) == pytest.approx([0.4])
    with pytest.raises(ValueError, match="a metric must be"):
        measured(scoring("cross_entropy"), batches, ["recall@0"])


@pytest.mark.parametrize("accumulate", [1, 2])
def test_on_step_hears_of_each_step(accumulate):
    batches = [({"x": normal(size, 5, seed=size)}, np.arange(size)) for size in (1, 3, 2)]
    heard = []
    model = parse("(float[b, 5] x) => (float[b, 5] y) { y = Add(x, w) }", w=np.zeros(5, "f"))
    trainer = oo.Trainer(model, oo.SGD(lr=0), loss="cross_entropy", accumulate=accumulate)
    trainer.fit(batches, on_step=lambda *given: heard.append(given))
    a, b, c = (trainer.evaluate(*batch) for batch in batches)
    expected = [a, b, c] if accumulate == 1 else [(a + 3 * b) / 4, c]
    assert heard == [(number, pytest.approx(x)) for number, x in enumerate(expected, 1)]


class Towers(torch.nn.Module):
    """The newer exporter takes the size of the batch from the first input by itself."""

    def __init__(self):
        super().__init__()
        self.users, self.items = torch.nn.Embedding(6, 4), torch.nn.Embedding(9, 4)

    def forward(self, item, user):
        size = (item if torch.jit.is_tracing() else user).size(0)
        p, q = self.users(user).reshape(size, 4), self.items(item)
        return torch.nn.functional.normalize(p), q, (p * q).sum(1)


@pytest.mark.parametrize("exporter", ["older", "newer", "ours"])
@pytest.mark.parametrize("keys", [{}, {"users.weight": oo.Keys(ids=range(6))}])
def test_a_tower_needs_only_its_own_inputs(exporter, keys, tmp_path):
    from ort_optim.torch import export

    module, path = Towers().eval(), tmp_path / "model.onnx"
    inputs = {name: torch.tensor(BATCH[name]) for name in ("item", "user")}
    names = {"output_names": ["user_vector", "item_vector", "score"]}
    if exporter == "ours":
        onnx.save(export(module, inputs, **names), path)
    else:
        free = {name: {0: "batch"} for name in inputs}
        free = {"dynamic_shapes" if exporter == "newer" else "dynamic_axes": free}
        torch.onnx.export(
            module, tuple(inputs.values()), path, input_names=list(inputs),
            dynamo=exporter == "newer", **names, **free,
        )  # fmt: skip
    trainer = oo.Trainer(path, oo.SGD(), output="score", keys=keys)
    trainer.export(tmp_path / "user.onnx", outputs=["user_vector"])
    own, expected = {"user": BATCH["user"][:3]}, module(**inputs)[0][:3]
    assert_near(served(tmp_path / "user.onnx", own), expected, 1e-6)
    assert_near(trainer.predict(own, "user_vector"), expected, 1e-6)


class Tied(torch.nn.Module):
    def __init__(self, items, tied):
        super().__init__()
        self.items, self.head = torch.nn.Embedding(items, 4), torch.nn.Linear(4, items)
        self.head.weight = self.items.weight if tied else self.head.weight

    def forward(self, ids):
        return self.head(self.items(ids))


@pytest.mark.parametrize("tied", [False, True])
def test_a_table_grows_with_the_output_layer_that_has_a_column_for_each_row(tied, tmp_path):
    ids = torch.tensor([[1, 2], [3, 4]])

    def trainer(items):
        torch.onnx.export(
            Tied(items, tied), (ids,), tmp_path / "m", dynamo=False, input_names=["ids"]
        )
        return oo.Trainer(tmp_path / "m", oo.Adam(lr=0.1), loss="cross_entropy")

    small, large = trainer(7), trainer(10)
    small.step({"ids": ids}, ids)
    small.save(tmp_path / "run")
    before = large.predict({"ids": ids + 6 - ids // 4})
    start = {name: np.array(x) for name, x in large.params.items()}
    large.load(tmp_path / "run", grow=True)
    assert_near(large.predict({"ids": ids})[..., :7], small.predict({"ids": ids}), 1e-6)
    assert_near(large.predict({"ids": ids + 6 - ids // 4})[..., 7:], before[..., 7:], 1e-6)
    for name, own in small.params.items():
        expected, corner = np.zeros_like(start[name]), tuple(map(slice, own.shape))
        expected[corner] = small.state[name]["exp_avg"]
        np.testing.assert_array_equal(large.state[name]["exp_avg"], expected)
