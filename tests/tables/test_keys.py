"""Tables that take raw ids, beside tables on row numbers and a plain dictionary."""

import cProfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from cases import RULES
from hypothesis import given
from hypothesis import strategies as st
from small_models import normal, parse
from table_models import (
    Admissions,
    assert_alike,
    everything,
    ratings,
    raw,
    raw_ratings,
    recommender,
    served,
)

import ort_optim as oo
from ort_optim.tables import waiting

DATA = Path(__file__).parents[1] / "data"
ADAGRAD = oo.Adagrad(lr=0.3, initial_accumulator_value=0.25)


def lookup(rows=4, width=2):
    text = f"(int64[b] ids) => (float[b, {width}] y) {{ y = Gather(table, ids) }}"
    return parse(text, table=normal(rows, width))


def keyed(model=None, rule=ADAGRAD, options=None, **keys):
    return oo.Trainer(model or lookup(), rule, keys={"table": oo.Keys(**keys)}, **options or {})


def step(trainer, ids, value=1.0):
    return trainer.step({"ids": ids}, np.full((len(ids), 2), value, np.float32))


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("names", [raw, lambda rows: np.array([f"é{row}" for row in rows])])
def test_raw_ids_train_as_their_rows_would(rule, names):
    keys = {"items": oo.Keys(ids=names([0, 1, 2]))}
    ours = oo.Trainer(recommender(), RULES[rule], keys=keys, clip_norm=0.7)
    plain, expected = oo.Trainer(recommender(), RULES[rule], clip_norm=0.7), Admissions([0, 1, 2])
    for seed in range(7):
        inputs, target = ratings(seed, 5)
        expected.step(inputs["item"].tolist())
        rows = [expected.ids.index(id) for id in inputs["item"]]
        loss = ours.step(inputs | {"item": names(inputs["item"])}, target)
        assert loss == pytest.approx(plain.step(inputs | {"item": rows}, target), rel=1e-5)
    assert ours.ids("items").tolist() == names(expected.ids).tolist()
    assert_alike(ours, plain)


@pytest.mark.parametrize("rule", ["adam", "ensemble_table"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_every_path_grows_and_evicts_alike(backend, rule, accumulate):
    options = {"keys": {"items": oo.Keys(capacity=16)}, "accumulate": accumulate}
    rule = next(made for name, made in RULES.items() if rule in name.replace("-", "_"))
    ours = oo.Trainer(recommender(), rule, **options, **backend)
    usual = oo.Trainer(recommender(), rule, **options)
    for seed in range(12):
        inputs, target = raw_ratings(seed)
        assert ours.step(inputs, target) == pytest.approx(usual.step(inputs, target), rel=1e-4)
    assert ours.ids("items").tolist() == usual.ids("items").tolist()
    assert ours.params["items"].shape == (16, 3)
    assert_alike(ours, usual, 1e-4)
    np.testing.assert_allclose(ours.predict(inputs), usual.predict(inputs), atol=1e-4)


@given(
    st.lists(st.lists(st.integers(0, 14), min_size=1, max_size=5), min_size=1, max_size=25),
    st.sampled_from([None, 5, 8]),
    st.integers(1, 3),
    st.integers(0, 3),
    st.booleans(),
)
def test_rows_change_hands_as_a_dictionary_says(batches, capacity, min_count, named, texts):
    def names(ids):
        return [str(id) for id in ids] if texts else raw(ids).tolist()

    keys = {"ids": names(range(named)), "capacity": capacity, "min_count": min_count}
    trainer, expected, sums = keyed(rule=oo.Adagrad(lr=0), **keys), Admissions(**keys), {}
    for batch in map(names, batches):
        expected.step(batch)
        step(trainer, batch)
        assert trainer.ids("table").tolist() == expected.ids
        # The rate is 0, so each row's sum tells the gradients that it has had under its id.
        table = trainer.params["table"]
        sums = {id: sums.get(id, 0) for id in expected.ids}
        for row, id in enumerate(expected.ids):
            sums[id] += ((table[row] - 1) * batch.count(id) / len(batch)) ** 2
            np.testing.assert_allclose(trainer.state["table"]["sum"][row], sums[id], 1e-4, 1e-7)


def test_ids_are_admitted_by_input_and_then_row_major():
    text = """(int64[b, 2] first, int64[b, 2] second) => (float[b, 2, 2] y) {
        turned = Transpose(first)
        late = Gather(table, second)
        across = Gather(table, turned)
        early = Transpose<perm=[1, 0, 2]>(across)
        y = Add(late, early)
    }"""
    trainer = keyed(parse(text, table=normal(3, 2)))
    trainer.step({"second": [[5, 1], [6, 7]], "first": [[4, 3], [2, 1]]}, np.zeros((2, 2, 2)))
    assert trainer.ids("table").tolist() == [4, 3, 2, 1, 5, 6, 7]


def test_columns_of_one_input_go_to_their_own_tables(tmp_path):
    text = """(int64[b, 2] pairs) => (float[b, 2] y) {
        user = Gather<axis=1>(pairs, zero)
        item = Gather<axis=1>(pairs, one)
        p = Gather(users, user)
        q = Gather(items, item)
        y = Mul(p, q)
    }"""
    model = parse(text, users=normal(3, 2), items=normal(4, 2), zero=0, one=1)
    trainer = oo.Trainer(model, ADAGRAD, keys={"*s": oo.Keys()})
    pairs = np.array([["ann", "tea"], ["bob", "tea"], ["ann", "ann"]])
    trainer.step({"pairs": pairs}, np.ones((3, 2)))
    assert [trainer.ids(n).tolist() for n in ("users", "items")] == [["ann", "bob"], ["tea", "ann"]]
    trainer.export(tmp_path / "m.onnx")
    expected = trainer.params["users"][[0, 1, 0]] * trainer.params["items"][[0, 0, 1]]
    np.testing.assert_allclose(served(tmp_path / "m.onnx", {"pairs": pairs.astype("O")}), expected)


def test_new_rows_are_seeded_and_of_the_models_scale():
    text = "(int64[b] ids) => (float[b, 2] y) { y = Gather(table, ids) }"
    model = parse(text, table=0.01 * normal(500, 2))

    def grown(size, seed):
        trainer = keyed(model, oo.SGD(lr=0), {"seed": seed})
        for start in range(0, 6000, size):
            step(trainer, raw(range(start, start + size)))
        return trainer.params["table"]

    table = grown(1000, 0)
    np.testing.assert_array_equal(table[:500], 0.01 * normal(500, 2))
    assert table[500:].std() == pytest.approx(0.01, rel=0.1)
    assert len(np.unique(table, axis=0)) == len(table) == 6000
    np.testing.assert_array_equal(grown(300, 0), table)
    assert not np.array_equal(grown(1000, 1), table)


def test_an_id_without_a_row_reads_as_zeros_and_only_training_admits():
    trainer = keyed(ids=[10], min_count=2)
    before = everything(trainer, "table")
    np.testing.assert_array_equal(trainer.predict({"ids": [11, 10]}), [[0, 0], normal(4, 2)[0]])
    assert trainer.evaluate({"ids": [11, 11]}, np.ones((2, 2))) == 1
    trainer.gradients({"ids": [11, 11]}, np.ones((2, 2)))
    assert everything(trainer, "table") == before
    assert step(trainer, [12]) == 1
    assert everything(trainer, "table")[1:] == before[1:]
    step(trainer, [12])
    assert trainer.ids("table").tolist() == [10, 12]


def test_the_counts_take_bounded_memory_and_admit_nothing_early(monkeypatch):
    monkeypatch.setattr(waiting, "ROOM", 8)
    trainer = keyed(min_count=2)
    for start in range(0, 100, 5):
        step(trainer, range(start, start + 5))
    step(trainer, [0, 99])
    assert trainer.ids("table").tolist() == [99]
    assert trainer._store.keys["table"].intake.state()[1] == 8


@pytest.mark.parametrize("options", [{}, {"accumulate": 2}, {"nonfinite": "skip"}])
def test_a_refused_step_admits_counts_and_evicts_nothing(backend, options, tmp_path):
    ours, spared = (keyed(options=options | backend, capacity=6, min_count=2) for _ in range(2))
    for number in range(8):
        ids = [number, number, number + 1, 20 + number, 20 + number]
        try:
            step(ours, [number + 1, 50, 50, 51, 51, 52], np.nan)
        except ValueError:
            assert "nonfinite" not in options
        with pytest.raises(ValueError, match="7 distinct ids for 'table', whose capacity is 6"):
            step(ours, range(7))
        assert step(ours, ids) == step(spared, ids)
        assert everything(ours, "table") == everything(spared, "table")


@pytest.mark.parametrize("texts", [False, True])
@pytest.mark.parametrize("min_count", [1, 2])
def test_gradients_and_apply_make_a_step(min_count, texts):
    keys = {"items": oo.Keys(capacity=12, min_count=min_count)}
    ours, whole = (oo.Trainer(recommender(), oo.AdamW(lr=0.1), keys=keys) for _ in "ab")
    for seed in range(12):
        inputs, target = raw_ratings(seed)
        inputs["item"] = inputs["item"].astype(str) if texts else inputs["item"]
        loss, grads = ours.gradients(inputs, target)
        assert grads["items"].indices.tolist() == inputs["item"].tolist()
        assert ours.apply(grads)
        assert loss == pytest.approx(whole.step(inputs, target))
    assert ours.ids("items").tolist() == whole.ids("items").tolist()
    assert_alike(ours, whole)


def test_gradients_train_their_own_ids_whatever_has_come_between():
    trainer = keyed(rule=oo.SGD(lr=1), options={"nonfinite": "skip"}, ids=[1, 2], capacity=2)
    held, skipped = (trainer.gradients({"ids": [id]}, [[9, 9]])[1] for id in (1, 5))
    step(trainer, [3, 4])
    assert not trainer.apply({"table": oo.SparseGrad(skipped["table"].indices, [[np.nan, 0]])})
    trainer.gradients({"ids": [6]}, [[9, 9]])
    trainer.params["table"][1] = 7
    trainer.apply({"table": oo.SparseGrad(held["table"].indices, 0 * held["table"].values)})
    assert trainer.ids("table").tolist() == [1, 4]
    before = trainer.predict({"ids": [1]})
    trainer.apply(held)
    expected = [before[0] - held["table"].values[0], [7, 7]]
    np.testing.assert_allclose(trainer.predict({"ids": [1, 4]}), expected)


def test_a_load_of_weights_keeps_the_state_of_ids_that_keep_their_rows(tmp_path):
    trainer, other = keyed(), keyed()
    step(trainer, [1, 2, 3])
    step(other, [1, 5])
    other.save(tmp_path / "c", weights_only=True)
    before = trainer.state["table"]["sum"].copy()
    trainer.load(tmp_path / "c", weights_only=True)
    np.testing.assert_array_equal(trainer.state["table"]["sum"], [before[0], *[[0.25] * 2] * 3])
    assert (before[:3] > 0.25).all()


@pytest.mark.parametrize("how", ["weights_only", "step_count"])
def test_a_full_table_evicts_though_the_count_has_gone_back(how, tmp_path):
    trainer = keyed(capacity=4)
    step(trainer, [1, 2, 3, 4])
    trainer.save(tmp_path / "c")
    trainer.step_count = 0
    if how == "weights_only":
        (trainer := keyed(capacity=4)).load(tmp_path / "c", weights_only=True)
    step(trainer, [5])
    assert trainer.ids("table").tolist() == [5, 2, 3, 4]


def test_micro_batches_keep_their_rows_though_the_count_is_set():
    trainer = keyed(options={"accumulate": 2}, capacity=2)
    step(trainer, [1, 2])
    trainer.step_count = 5
    with pytest.raises(ValueError, match="more distinct ids"):
        step(trainer, [3])


def test_the_work_of_opening_and_growing_is_in_proportion_to_the_tables():
    def calls(count):
        names = range(count)
        inputs = ", ".join(f"int64[b] i{k}" for k in names)
        reads = " ".join(f"r{k} = Gather(t{k}, i{k})" for k in names)
        rows = ", ".join(f"r{k}" for k in names)
        text = f"({inputs}) => (float[b, 2] y) {{ {reads} y = Sum({rows}) }}"
        model = parse(text, **{f"t{k}": normal(4, 2) for k in names})
        with cProfile.Profile() as profile:
            trainer = oo.Trainer(model, ADAGRAD, keys={"t*": oo.Keys()})
            trainer.step({f"i{k}": np.arange(9) for k in names}, np.ones((9, 2)))
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(100) < 11 * calls(10)


@pytest.mark.parametrize("names", [raw, lambda rows: [f"\U0001f3ac{row}" for row in rows]])
def test_a_checkpoint_resumes_the_map_its_counts_and_its_ages(names, tmp_path):
    first, second = (keyed(capacity=9, min_count=2) for _ in range(2))
    batches = [names(batch) for batch in np.random.default_rng(0).integers(0, 25, (30, 6))]
    step(second, names([77, 77]))
    for batch in batches[:12]:
        step(first, batch)
    first.save(tmp_path / "c")
    second.load(tmp_path / "c")
    for batch in batches[12:]:
        assert step(first, batch) == step(second, batch)
    assert everything(first, "table") == everything(second, "table")

    plain = oo.Trainer(lookup(9), ADAGRAD)
    with pytest.raises(ValueError, match="belong to raw ids; give the Trainer keys="):
        plain.load(tmp_path / "c")
    with pytest.raises(ValueError, match="there are 9, and its capacity is 5"):
        keyed(capacity=5).load(tmp_path / "c")


@pytest.mark.parametrize("count", [0, 1, 2, 3, 8, 1000])
def test_the_exported_model_finds_rows_on_plain_onnx_runtime(count, tmp_path):
    limits = np.iinfo(np.int64)
    known = np.r_[limits.max, limits.min, 0, raw(range(997))][:count]
    trainer = keyed()
    if count:
        step(trainer, known)
    trainer.export(tmp_path / "m.onnx")
    ids = np.r_[known[::-1], limits.max - 1, limits.min + 1, 5]
    expected = np.r_[trainer.params["table"][:count][::-1], np.zeros((3, 2))]
    np.testing.assert_array_equal(served(tmp_path / "m.onnx", {"ids": ids}), expected)
    assert served(tmp_path / "m.onnx", {"ids": ids[:0]}).shape == (0, 2)

    other = keyed()
    step(other, [6, 5])
    other.export(tmp_path / "other.onnx")
    stored = onnx.load(tmp_path / "other.onnx").graph.initializer
    others = {x.name: onnx.numpy_helper.to_array(x) for x in stored if x.name.startswith("table")}
    replaced = served(tmp_path / "m.onnx", {"ids": np.array([5, 7])} | others)
    np.testing.assert_array_equal(replaced, [other.params["table"][1], [0, 0]])


@pytest.mark.parametrize("file", ["keras_embedding.onnx", "keras_embedding_int64.onnx"])
def test_a_keras_embedding_takes_raw_ids(file, tmp_path):
    plain = oo.Trainer(DATA / file, ADAGRAD)
    [table], [name] = plain._engine.outside.sites.tables, plain._plans.inputs
    sizes = plain._plans.latest.data.declared[name][1]
    rows = np.random.default_rng(0).integers(0, 5, (6, *[size or 3 for size in sizes[1:]]))
    target = np.ones_like(plain.predict({name: rows}))
    ours = oo.Trainer(DATA / file, ADAGRAD, keys={table: oo.Keys(ids=raw(range(5)))})
    for _ in range(3):
        assert ours.step({name: raw(rows)}, target) == pytest.approx(
            plain.step({name: rows}, target)
        )
    ours.export(tmp_path / "m.onnx")
    actual = served(tmp_path / "m.onnx", {name: raw(rows)})
    np.testing.assert_allclose(actual, plain.predict({name: rows}), atol=1e-6)


@pytest.mark.parametrize("way", ["older", "newer", "ours"])
@pytest.mark.parametrize("layer", ["padded", "sum", "mean"])
def test_pytorchs_layers_take_raw_ids(way, layer, tmp_path):
    peers, torch = pytest.importorskip("peers"), pytest.importorskip("torch")

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Embedding(9, 4, padding_idx=0)
            if layer != "padded":
                self.table = torch.nn.EmbeddingBag(9, 4, mode=layer)
            self.head = torch.nn.Linear(4, 1)

        def forward(self, ids):
            return self.head(self.table(ids).sum(1) if layer == "padded" else self.table(ids))

    torch.manual_seed(0)
    module, rows = Model(), torch.randint(0, 9, (6, 3))
    rows[0, 0], names = 0, np.r_[0, raw(range(1, 9))]
    model = peers.exported(module, {"ids": rows}, way)
    if layer == "padded" and way == "older":
        module.table.padding_idx = None  # That file does not record it.
    trainer = oo.Trainer(model, oo.SGD(lr=0.1), keys={"table.weight": oo.Keys(ids=names)})
    optimizer, feeds = torch.optim.SGD(module.parameters(), lr=0.1), {"ids": names[rows.numpy()]}
    for _ in range(3):
        optimizer.zero_grad()
        (loss := (module(rows) - 1).square().mean()).backward()
        optimizer.step()
        assert trainer.step(feeds, np.ones((6, 1))) == pytest.approx(loss.item(), rel=1e-4)
    peers.assert_near(trainer.params["table.weight"], module.table.weight, 1e-5)
    trainer.export(tmp_path / "m.onnx")
    peers.assert_near(served(tmp_path / "m.onnx", feeds), module(rows), 1e-5)


def test_data_frames_give_raw_ids():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"user": [2**62 + 1, 2**62], "item": ["a", "b"], "stars": [1, 2]})
    trainer = oo.Trainer(recommender(), ADAGRAD, keys={"*s": oo.Keys()})
    trainer.step(frame, "stars")
    trainer.step(frame.astype({"item": "category"})[::-1], "stars")
    assert trainer.ids("users").tolist() == [2**62 + 1, 2**62]
    assert trainer.ids("items").tolist() == ["a", "b"]
    assert "2 raw ids" in trainer.summary()
    with pytest.raises((TypeError, ValueError), match="'item'"):
        trainer.step(frame.assign(item=["a", None]), "stars")


def test_adapters_train_beside_frozen_raw_ids(tmp_path):
    text = "(int64[b] ids) => (float[b, 2] y) { rows = Gather(table, ids) y = MatMul(rows, w) }"
    model = parse(text, table=normal(4, 3), w=normal(3, 2))
    trainer = keyed(model, options={"lora": oo.LoRA(rank=1, targets=["w"])}, ids=[7, 8])
    losses = [step(trainer, [7, 8, 9]) for _ in range(5)]
    assert losses[-1] < losses[0]
    assert trainer.ids("table").tolist() == [7, 8]
    trainer.export(tmp_path / "m.onnx")
    ids = {"ids": np.array([8, 9])}
    np.testing.assert_allclose(served(tmp_path / "m.onnx", ids), trainer.predict(ids), atol=1e-5)


def test_patience_ends_on_the_best_epochs_ids():
    trainer, seen = keyed(rule=oo.SGD(lr=0.5), capacity=2), []
    epochs = [[({"ids": ids}, np.ones((2, 2)))] for ids in ([1, 2], [1, 2], [3, 4], [5, 6])]
    trainer.fit(
        epochs.__getitem__, epochs=4, validation=epochs[0], patience=2,
        callback=lambda *_: seen.append(everything(trainer, "table")),
    )  # fmt: skip
    assert everything(trainer, "table") == seen[1] != seen[3]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: keyed(ids=[1, 2, 1]), ValueError, "hold 1 twice"),
        (lambda: keyed(ids=range(5)), ValueError, "5 ids for 'table', and it has 4 rows"),
        (lambda: keyed(ids={1, 2}), TypeError, "in the order of its rows"),
        (lambda: keyed(ids=[0.5]), TypeError, "ids of 'table'"),
        (lambda: keyed(capacity=0), ValueError, "capacity must be at least 1"),
        (lambda: step(keyed(ids=[1]), ["a"]), TypeError, "has int64 ids, and got the string 'a'"),
        (lambda: step(keyed(), ["a", 1]), TypeError, "holds strings, and also 1"),
        (lambda: keyed(options={"dense": ["table"]}), ValueError, "it is in dense="),
        (lambda: oo.Trainer(lookup(), ADAGRAD, keys={"tabel": oo.Keys()}), ValueError, "'table'"),
        (lambda: oo.Trainer(lookup(), ADAGRAD, keys=["table"]), TypeError, "must map names"),
        (
            lambda: oo.Trainer(recommender(), ADAGRAD, keys={"head": oo.Keys()}),
            ValueError,
            "no table",
        ),
    ],
)
def test_mistakes_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()
