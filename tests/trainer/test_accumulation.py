"""Micro-batches against one large batch, and `gradients` with `apply` against `step`."""

from pathlib import Path

import numpy as np
import pytest
from cases import assert_same_run, batch, snapshot, tower
from hypothesis import given, settings
from hypothesis import strategies as st
from small_models import normal, parse, tiny_gradients

import ort_optim as oo
from ort_optim.runtime.checkpoint import read_summary

DATA = Path(__file__).parents[1] / "data"
MODEL = """(int64[b] ids, int64[b] labels, float[b] keep)
    => (float[b, 3] scores, float[b] value, float own) {
    rows = Gather(table, ids)  scores = MatMul(rows, head)  value = MatMul(rows, line)
    square = Mul(value, value)  %s }"""
OWN = {
    "mean": "own = ReduceMean<keepdims = 0>(square)",
    "sum": "own = ReduceSum<keepdims = 0>(square)",
    "library": "own = SoftmaxCrossEntropyLoss<ignore_index = -100>(scores, labels)",
    "masked": """kept = Mul(square, keep)  top = ReduceSum<keepdims = 0>(kept)
        n = ReduceSum<keepdims = 0>(keep)  one = Constant<value_float = 1.0>()
        safe = Max(n, one)  own = Div(top, safe)""",
    "mixed": """a = ReduceMean<keepdims = 0>(square)  c = ReduceSumSquare<keepdims = 0>(rows)
        d = ReduceSumSquare<keepdims = 0>(table)  k = Constant<value_float = 0.1>()
        cd = Add(c, d)  e = Mul(k, cd)  own = Sub(a, e)""",
}
CLASSES = oo.Loss("cross_entropy", output="scores", class_weight=[1, 5, 0.3])
LOSSES = {
    "huber": oo.Loss("huber", output="value"),
    "classes": CLASSES,
    "both": [CLASSES, oo.Loss("mse", output="value", weight=0.3)],
    "function": oo.Loss(lambda p, y: abs(p - y).mean() + (p * p).sum() / 9, output="value"),
} | dict.fromkeys(OWN, "own")


def trainer_for(case, **options):
    weights = {"table": normal(10, 4), "head": normal(4, 3), "line": normal(4)}
    model = parse(MODEL % OWN.get(case, OWN["mean"]), **weights)
    rule = oo.SGD(lr=0.05, momentum=0.5, weight_decay=0.1)
    return oo.Trainer(model, rule, loss=LOSSES[case], **options)


def arguments(case, rows):
    random = np.random.default_rng(0)
    labels = np.where(np.arange(12) % 3 == 1, -100, random.integers(0, 3, 12))[rows]
    keep = (np.arange(12) % 4 > 0).astype("f")[rows]
    inputs, y = (
        {"ids": random.integers(0, 7, 12)[rows], "labels": labels, "keep": keep},
        normal(12)[rows],
    )
    target = {"classes": labels, "both": [labels, y]}.get(case, None if case in OWN else y)
    return inputs, target, abs(y) if case in ("huber", "both") else None


def assert_same(first, second):
    assert first.step_count == second.step_count
    for name, weights in first.params.items():
        np.testing.assert_allclose(
            np.asarray(weights), np.asarray(second.params[name]), atol=2e-6, rtol=1e-5
        )


@pytest.mark.parametrize("case", LOSSES)
@settings(max_examples=4)
@given(st.lists(st.integers(0, 12), min_size=2, max_size=2).map(sorted))
def test_unequal_micro_batches_equal_one_large_batch(case, cuts):
    if case == "library":  # Its own loss is NaN where it counts no label.
        cuts = [1, 5]
    whole, pieces = (trainer_for(case, accumulate=n, clip_norm=20, loss_scale=8) for n in (1, 3))
    for _ in range(2):
        whole.step(*arguments(case, np.arange(12)))
        for rows in np.split(np.arange(12), cuts):
            pieces.step(*arguments(case, rows))
        assert_same(whole, pieces)


@pytest.mark.parametrize("case", LOSSES)
def test_a_validation_loss_is_that_of_one_large_batch(case):
    trainer, parts = (
        trainer_for(case),
        [arguments(case, r) for r in np.split(np.arange(12), [1, 1, 8])],
    )
    history = trainer.fit(parts[:1], validation=parts)
    assert history["val_loss"] == pytest.approx(
        [trainer.evaluate(*arguments(case, np.arange(12)))], 1e-5
    )


def test_gradients_are_sparse_change_nothing_and_apply_as_a_step(backend):
    first, second = (trainer_for("both", loss_scale=4, clip_norm=1, **backend) for _ in "12")
    given, before = arguments("both", np.arange(12)), snapshot(second)
    loss, grads = second.gradients(*given)
    assert snapshot(second) == before
    assert np.asarray(grads["table"].indices).tolist() == given[0]["ids"].tolist()
    assert loss == pytest.approx(first.step(*given))
    assert second.apply(grads)
    assert_same(first, second)


def test_apply_takes_an_unfinished_step(backend):
    whole, pieces = trainer_for("huber", **backend), trainer_for("huber", accumulate=9, **backend)
    whole.step(*arguments("huber", np.arange(12)))
    for rows in np.split(np.arange(12), [3]):
        pieces.step(*arguments("huber", rows))
    with pytest.raises(ValueError, match="2 micro-batches await"):
        pieces.apply({"line": np.ones(4)})
    assert [pieces.apply(), pieces.apply()] == [True, False]
    assert_same(whole, pieces)


def accumulating(**options):
    rules = {"table": oo.RowwiseAdagrad(lr=0.1), "*": oo.AdamW(lr=0.1)}
    return oo.Trainer(tower()[0], rules, loss="cross_entropy", accumulate=3, **options)


@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize("nonfinite", ["raise", "skip"])
def test_a_refused_micro_batch_changes_nothing(place, nonfinite):
    clean, troubled = accumulating(), accumulating(nonfinite=nonfinite)
    for number in range(3):
        if number == place:
            with pytest.raises(IndexError, match="index 10 is out of range for 'table'"):
                troubled.step({"ids": [10]}, [0])
            for weight, message in [(np.nan, "not finite"), (1e25, "too large")]:
                if nonfinite == "skip":
                    troubled.step({"ids": [1]}, [0], [weight])
                    continue
                with pytest.raises(ValueError, match=message):
                    troubled.step({"ids": [1]}, [0], [weight])
        for trainer in (clean, troubled):
            trainer.step(*batch(number))
    assert snapshot(troubled) == snapshot(clean)
    assert (troubled.step_count, troubled.skipped_steps) == (1, 2 * (nonfinite == "skip"))


def test_a_refused_update_keeps_the_earlier_micro_batches():
    clean, troubled = accumulating(), accumulating()
    troubled.set_learning_rate(lambda _: np.nan)
    for number in range(3):
        if number == 2:
            with pytest.raises(ValueError, match="learning rate"):
                troubled.step(*batch(7))
            troubled.set_learning_rate(0.1)
        for trainer in (clean, troubled):
            trainer.step(*batch(number))
    assert snapshot(troubled) == snapshot(clean)


NOISY = """(int64[b] ids) => (float[b, 4] y) {
    rows = Gather(table, ids)
    normal, m, v = BatchNormalization<training_mode = 1>(rows, scale, bias, mean, variance)
    half = Constant<value_float = 0.5>()  on = Constant<value = bool {1}>()
    y = Dropout(normal, half, on) }"""


def noisy(**options):
    ones, zeros = np.ones(4, "f"), np.zeros(4, "f")
    model = parse(NOISY, table=normal(10, 4), scale=ones, bias=zeros, mean=zeros, variance=ones)
    return oo.Trainer(model, oo.Adagrad(lr=0.1), **options)


def noisy_batch(number):
    return batch(number)[0], normal(6, 4, seed=number)


@pytest.mark.parametrize("stop", [1, 2, 3, 5])
def test_a_checkpoint_between_micro_batches_resumes_exactly(stop, backend, tmp_path):
    unbroken, resumed = noisy(accumulate=3, **backend), noisy(accumulate=3, **backend)
    resumed.step(*noisy_batch(9))  # A load drops this.
    for number in range(6):
        if number == stop:
            unbroken.save(tmp_path / "run")
            resumed.load(tmp_path / "run")
        for trainer in [unbroken, resumed][: 1 + (number >= stop)]:
            trainer.step(*noisy_batch(number))
    assert_same_run(snapshot(resumed), snapshot(unbroken), backend)
    assert read_summary(tmp_path / "run").version == (2 if stop % 3 else 1)


def test_the_stored_checkpoint_of_version_2_resumes():
    """Written by `fit`, with patience, after batch 1 of its second epoch of `batch(0..2)`."""
    resumed, unbroken = accumulating(), accumulating()
    resumed.load(DATA / "checkpoint-v2.safetensors")
    for number in (0, 1, 2, 0, 1, 2):
        unbroken.step(*batch(number))
    for number in (1, 2):
        resumed.step(*batch(number))
    assert_same(resumed, unbroken)


def test_dropout_and_statistics_in_pieces():
    whole, apart, micro = noisy(), noisy(), noisy(accumulate=2)
    before = snapshot(apart)
    assert apart.evaluate(*noisy_batch(0)) == pytest.approx(
        np.mean((apart.predict(batch(0)[0]) - normal(6, 4)) ** 2)
    )
    grads = apart.gradients(*noisy_batch(0))[1]
    assert snapshot(apart) == before
    apart.apply(grads)
    loss = whole.step(*noisy_batch(0))
    assert_same(whole, apart)

    # Each micro-batch has a mask of its own, and moves the statistics.
    assert micro.step(*noisy_batch(0)) == pytest.approx(loss) != micro.step(*noisy_batch(0))
    np.testing.assert_allclose(
        micro.params["mean"], 0.19 * normal(10, 4)[batch(0)[0]["ids"]].mean(0), 1e-5
    )


def test_bags_and_padding_stay_sparse():
    torch = pytest.importorskip("torch")
    peers = pytest.importorskip("peers")
    module = torch.nn.EmbeddingBag(9, 2, mode="mean", padding_idx=0)
    example = {"input": torch.tensor([1, 0, 3, 3, 5]), "offsets": torch.tensor([0, 2, 2])}
    model, rule = peers.exported(module, example, "ours"), oo.AdamW(lr=0.1, weight_decay=0.5)
    whole, pieces = (oo.Trainer(model, rule, accumulate=n) for n in (1, 3))
    whole.step(example, normal(3, 2))
    for ids, number in (([1, 0], 0), ([], 1), ([3, 3, 5], 2)):
        pieces.step({"input": np.int64(ids), "offsets": [0]}, normal(3, 2)[number, None])
    assert_same(whole, pieces)
    moved = (pieces.params["weight"] != module.weight.detach().numpy()).any(1)
    assert np.flatnonzero(moved).tolist() == [1, 3, 5]


def test_parameters_that_share_one_gradient():
    text = """(float[b, 2] x) => (float[b, 2] y) {
        t = Reshape(c, flat)  s = Sum(a, d, t)  y = Mul(x, s) }"""
    model = parse(text, a=normal(2), d=normal(2, seed=1), c=normal(1, 2), flat=[2])
    whole, pieces = (oo.Trainer(model, oo.SGD(lr=0.1), accumulate=n) for n in (1, 2))
    x, y = normal(7, 2), normal(7, 2, seed=1)
    whole.step({"x": x}, y)
    for rows in (slice(3), slice(3, 7)):
        pieces.step({"x": x[rows]}, y[rows])
    assert_same(whole, pieces)


@pytest.mark.parametrize("way", ["step", "micro-batches", "gradients"])
def test_the_loss_scale_keeps_small_gradients_on_every_route(way, backend):
    """Half way back, the gradient is about 1e-50, which float32 holds only if it is scaled."""
    model, x = tiny_gradients()
    options = {"accumulate": 2 if way == "micro-batches" else 1, "loss_scale": 2.0**60}
    trainer = oo.Trainer(model, oo.SGD(lr=1e20), loss="y", **options, **backend)
    for _ in range(options["accumulate"]):
        trainer.apply(trainer.gradients(x)[1]) if way == "gradients" else trainer.step(x)
    assert np.asarray(trainer.params["w"]) == pytest.approx(-1, 1e-4)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("case", ["huber", "classes", "mean"])
def test_an_empty_batch_adds_nothing_and_makes_no_step(case, accumulate):
    trainer = trainer_for(case, accumulate=accumulate)
    before = snapshot(trainer)
    assert [trainer.step(*arguments(case, np.arange(0))) for _ in range(4)] == [0] * 4
    assert (snapshot(trainer), trainer.skipped_steps) == (before, 0)
