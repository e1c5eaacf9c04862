"""How batches are shared among workers and shards, which here live in the test's own process."""

import pickle
import warnings

import numpy as np
import pytest
import routes
from small_models import normal, parse
from stand_in_gpu import overflow_in_float16
from table_models import Admissions, assert_alike, everything, ratings, raw, recommender

import ort_optim as oo

pytest.importorskip("ray")
pyarrow = pytest.importorskip("pyarrow")

from ort_optim.distributed import RayTrainer, engine  # noqa: E402
from ort_optim.distributed.datasets import Reading, Span  # noqa: E402
from ort_optim.distributed.directory import by_hash  # noqa: E402
from ort_optim.tables.ids import from_arrow  # noqa: E402

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("error:each batch")]

RULE = oo.Adagrad(lr=0.1, eps=1e-2)
# One table is read through two inputs, one of them in part, and another by row numbers.
SHARED = """(int64[b] user, int64[b] item, int64[b, 3] seen) => (float[b] y) {
    one = Constant<value_ints=[1]>()  three = Constant<value_ints=[3]>()
    last = Slice(seen, one, three, one)  h = Gather(items, last)  s = ReduceSum<keepdims=0>(h, one)
    p = Gather(users, user)  q = Gather(items, item)  r = Add(q, s)  both = Mul(p, r)
    y = MatMul(both, head)
}"""


def shared():
    return parse(SHARED, users=normal(7, 3), items=normal(9, 3, seed=1), head=normal(3))


def named(numbers, strings):
    return np.char.mod("é-and-more-%d", numbers).astype(object) if strings else raw(numbers)


def visits(random, size, strings=False, items=60):
    item, seen = (named(random.integers(0, items, own), strings) for own in (size, (size, 3)))
    inputs = {"user": random.integers(0, 7, size), "item": item, "seen": seen}
    return inputs, random.standard_normal(size).astype(np.float32)


def outcome(call, *arguments):
    try:
        return pytest.approx(call(*arguments), rel=1e-3, abs=1e-5)
    except (ValueError, TypeError, IndexError) as error:
        return repr(error)


def assert_both(ours, usual, method, *arguments):
    actual, expected = (outcome(getattr(own, method), *arguments) for own in (ours, usual))
    assert getattr(actual, "expected", actual) == expected
    assert ours.ids("items").tolist() == usual.ids("items").tolist()


@pytest.mark.parametrize("case", routes.CASES.values(), ids=routes.CASES)
def test_it_takes_the_steps_that_a_trainer_takes(case, tmp_path):
    warnings.filterwarnings("ignore", "each batch goes .* since BatchNorm")
    with case.trainer(RayTrainer) as ours:
        ours.save(tmp_path / "start")
        for ours._accumulate, step in enumerate([routes.plain, routes.then_an_empty_one], 1):
            ours.load(tmp_path / "start")
            routes.assert_equal_to_the_plain_step(routes.outcome(ours, case, step), case)


@pytest.mark.parametrize("seed", range(6))
def test_new_ids_get_the_rows_that_a_dictionary_gives(seed, monkeypatch):
    """With so little to spare, shards often offer too few rows to evict."""
    monkeypatch.setattr(engine, "SPARE", 1)
    random, strings = np.random.default_rng(seed), seed % 2
    limits = {"capacity": 24, "min_count": 1 + seed % 3}
    expected, keys = Admissions(**limits), {"items": oo.Keys(**limits)}
    ours = RayTrainer(shared(), RULE, workers=2 + seed % 2, shards=2 + seed, keys=keys)
    for _ in range(40):
        inputs, target = visits(random, random.integers(1, 9), strings)
        expected.step([*inputs["item"], *inputs["seen"][:, 1:].flat])
        ours.step(inputs, target)
        assert ours.ids("items").tolist() == expected.ids


@pytest.mark.parametrize("seed", range(8))
def test_any_history_is_that_of_a_trainer(seed, tmp_path):
    random, strings = np.random.default_rng(seed), seed % 2
    keys = oo.Keys(
        ids=named([5, 70], strings) if seed % 3 == 0 else None,
        capacity=[None, 26][seed > 1],
        min_count=1 + seed // 2 % 2,
    )
    options = {"keys": {"items": keys}, "accumulate": 1 + seed // 4 * 2, "clip_norm": 2.0}
    workers, shards = random.integers(1, 5, 2).tolist()
    ours = RayTrainer(shared(), RULE, workers=workers, shards=shards, **options)
    usual, heir = (oo.Trainer(shared(), RULE, **options) for _ in range(2))
    ours.save(tmp_path / "start")
    heir.load(tmp_path / "start")
    for turn in range(50):
        inputs, target = visits(random, random.integers(1, 7), strings)
        if strings and turn % 2:
            inputs["item"] = pyarrow.array(inputs["item"])
        match random.integers(12):
            case 0:
                assert_both(ours, usual, "step", inputs, np.r_[target[1:], np.nan])
            case 1:
                assert_both(ours, usual, "step", *visits(random, 14, strings, items=1000))
            case 2:
                assert_both(ours, usual, "evaluate", inputs, target)
                assert_both(ours, usual, "predict", inputs)
            case 3 if len(usual.ids("items")):
                assert_both(ours, usual, "step", *visits(random, 6, not strings))
            case 4:
                assert ours.apply() == usual.apply()
                for trainer in (ours, usual):
                    trainer.apply(trainer.gradients(inputs, target)[1])
            case 5:
                ours.save(path := tmp_path / str(turn), changes_only=True)
                heir.load(path)
                assert everything(heir, "items") == everything(ours, "items")
            case 6:
                ours.save(path := tmp_path / str(turn))
                heir.load(path)
                heir.save(tmp_path / "file")
                for trainer in (ours, heir):
                    trainer.load(tmp_path / "file")
            case _:
                assert_both(ours, usual, "step", inputs, target)
    assert usual.step_count > 5
    assert_alike(ours, usual, 1e-3)


@pytest.mark.parametrize("ids", [None, [7, 3]])
def test_the_padding_gets_no_row_or_else_keeps_its_own(ids):
    model, random = recommender(), np.random.default_rng(0)
    note = "call_function[target=torch.ops.aten.embedding.default](args = (%items, %item, 0))"
    model.graph.node[1].metadata_props.add(key="pkg.torch.onnx.fx_node", value=note)
    keys = {"items": oo.Keys(ids=ids, capacity=8)}
    ours, usual = (kind(model, RULE, keys=keys) for kind in (RayTrainer, oo.Trainer))
    for seed in range(30):
        inputs, target = ratings(seed, random.integers(4, 10), items=20)
        assert_both(ours, usual, "step", inputs, target)
        assert ours.ids("items")[0] == 7 if ids else 0 not in ours.ids("items")
    assert_alike(ours, usual, 1e-4)


def test_micro_batches_with_a_dense_gradient_for_a_sharded_table_are_refused(tmp_path):
    usual = oo.Trainer(recommender(), RULE, accumulate=2, dense=["items"])
    usual.step(*ratings(0))
    usual.save(tmp_path / "c")
    ours = RayTrainer(recommender(), RULE, accumulate=2)
    ours.load(tmp_path / "c")
    with pytest.raises(ValueError, match="dense gradient for 'items', which is sharded"):
        ours.step(*ratings(1))


def test_a_trainers_changes_load_on_shards(tmp_path):
    random, keys = np.random.default_rng(0), {"items": oo.Keys(capacity=15, min_count=2)}
    ours, usual = (kind(shared(), RULE, keys=keys) for kind in (RayTrainer, oo.Trainer))
    for turn in range(8):
        usual.step(*visits(random, 5, items=25))
        usual.save(tmp_path / str(turn), changes_only=turn > 0)
        ours.load(tmp_path / str(turn))
        assert everything(ours, "items") == everything(usual, "items")
    for _ in range(5):
        assert_both(ours, usual, "step", *visits(random, 5, items=25))


def test_a_file_of_changes_holds_few_rows(tmp_path):
    ours = RayTrainer(recommender(items=9000), RULE)
    ours.save(tmp_path / "whole")
    ours.step(*ratings(0, items=9000))
    ours.save(tmp_path / "changes", changes_only=True)
    assert sum(file.stat().st_size for file in (tmp_path / "changes").iterdir()) < 9000


def test_a_save_in_the_middle_of_a_step_is_of_the_step_before(tmp_path):
    """A schedule is called once the shards have given rows to the batch's ids."""
    random, keys = np.random.default_rng(0), {"items": oo.Keys(capacity=16)}
    ours, usual = (kind(shared(), RULE, keys=keys) for kind in (RayTrainer, oo.Trainer))
    heir, held_out, seen = oo.Trainer(shared(), RULE, keys=keys), visits(random, 6), []

    def rate(step):
        if ours._store.journal and len(seen) == step:
            seen.append(None)
            ours.save(tmp_path / "c")
            seen[-1] = ours.evaluate(*held_out)
        return 0.1

    ours.set_learning_rate(rate)
    for _ in range(5):
        before, loss = everything(ours, "items"), usual.evaluate(*held_out)
        assert_both(ours, usual, "step", *visits(random, 5))
        heir.load(tmp_path / "c", weights_only=True)
        assert (heir.ids("items").tolist(), seen[-1]) == (before[2][0], pytest.approx(loss, 1e-4))
        assert np.asarray(heir.params["items"]).tobytes() == before[1]["items"]
    assert_alike(ours, usual, 1e-4)


def test_micro_batches_whose_step_is_skipped_leave_the_shards_as_they_were():
    ours = RayTrainer(recommender(), RULE, accumulate=2, nonfinite="skip")
    before = everything(ours)
    ours.set_learning_rate(lambda step: float("nan"))
    for seed in range(2):
        ours.step(*ratings(seed))
    assert (ours.skipped_steps, everything(ours)) == (1, before)


def test_every_process_and_type_of_column_sends_a_string_to_one_shard():
    random = np.random.default_rng(0)
    texts = [
        f"{'é' * random.integers(12)}{i}@example.com"[: random.integers(40)] for i in range(4000)
    ]
    expected = by_hash(np.array(texts[3:], object), 5)
    for kind in ("string", "large_string"):
        actual = by_hash(from_arrow(pyarrow.array(texts, kind)[3:]), 5)
        assert all(map(np.array_equal, actual, expected))
    for ids in (np.array(sorted(set(texts)), object), np.arange(4000) * 5, np.arange(4000) << 40):
        assert min(map(len, by_hash(ids, 5))) > len(ids) / 6


def tables(columns, size):
    table = pyarrow.table({name: list(a) if np.ndim(a) > 1 else a for name, a in columns.items()})
    return [table.slice(start, size) for start in range(0, len(table), size)]


def spans(ray, batches, weight=None):
    """Those tables as `fit` gets a data set's batches, here of two blocks each."""
    reading = Reading(0, "y", weight, (), True, True)
    halves = ([table[:3], table[3:]] for table in batches)
    return [(Span(reading, [(ray.put(t), range(len(t))) for t in own]),) for own in halves]


def log(size, strings=False):
    inputs, target = visits(random := np.random.default_rng(0), size, strings)
    return inputs | {"y": target, "w": random.random(size)}


@pytest.mark.parametrize(("strings", "weight"), [(False, None), (True, "w")])
def test_workers_read_a_set_as_a_trainer_reads_its_tables(in_process, strings, weight, tmp_path):
    batches, keys = tables(log(41, strings), 10), {"items": oo.Keys(capacity=35)}
    ours, usual = (
        RayTrainer(shared(), RULE, workers=3, keys=keys),
        oo.Trainer(shared(), RULE, keys=keys),
    )
    dealt, read = spans(in_process, batches, weight), [(own, "y", weight) for own in batches]
    options = {"epochs": 2, "metrics": "rmse"}
    actual = ours.fit(dealt, validation=dealt, checkpoint=tmp_path / "c", **options)
    for name, values in usual.fit(read, validation=read, **options).items():
        assert actual[name] == pytest.approx(values, 1e-4)
    assert_alike(ours, usual, 1e-4)
    # A finished run knows its data again, in either kind of trainer.
    assert usual.fit(read, validation=read, checkpoint=tmp_path / "c", **options) == actual
    with pytest.raises(ValueError, match="these batches are not those of its last epoch"):
        ours.fit(dealt[1:], validation=dealt, checkpoint=tmp_path / "c", **options)


@pytest.mark.parametrize(
    "columns",
    [
        {"user": [0] * 8 + [None, 1]},
        {"user": [0] * 9 + [9]},
        {"seen": [[1, 2, 3]] * 5 + [[1, 2]] * 5},
        {"y": [0.0] * 9 + [np.inf]},
        {"item": ["tea"] * 10},
    ],
)
def test_a_bad_batch_of_a_set_is_refused_as_a_trainer_refuses_it(in_process, columns):
    keys, good = {"items": oo.Keys()}, tables(log(10), 10)
    bad = [pyarrow.table(good[0].to_pydict() | columns)]
    ours, usual = (kind(shared(), RULE, keys=keys) for kind in (RayTrainer, oo.Trainer))
    ours.fit(spans(in_process, good))
    usual.step(good[0], "y")
    before, expected = everything(ours, "items"), outcome(usual.step, bad[0], "y")
    assert "Error" in expected and outcome(ours.fit, spans(in_process, bad)) == expected
    assert everything(ours, "items") == before


def test_a_set_trains_a_model_whose_ranks_only_a_batch_tells(in_process):
    text = """(int64[b] item) => (float[?] y) {
        q = Gather(items, item)  s = MatMul(q, head)  t = Squeeze(s)  y = Mul(t, gain)
    }"""
    model = parse(text, items=normal(9, 3), head=normal(3, 1), gain=normal(1))
    inputs, target = ratings(0, 25)
    batches = tables({"item": inputs["item"], "y": target}, 8)
    ours, usual = RayTrainer(model, RULE, split="always"), oo.Trainer(model, RULE)
    assert usual._plans.usual is None
    ours.fit(spans(in_process, batches), epochs=2)
    usual.fit([(own, "y") for own in batches], epochs=2)
    assert_alike(ours, usual, 1e-4)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("keys", [None, oo.Keys(), oo.Keys(capacity=2000, min_count=2)])
def test_what_the_driver_reads_does_not_grow_with_the_batch(in_process, keys, accumulate):
    model, read, get = recommender(items=9000), [], in_process.get
    ours = RayTrainer(model, RULE, keys=keys and {"items": keys}, accumulate=accumulate)

    def counting(sent):
        for own in sent if isinstance(sent, list) else ():  # A worker gets one block at a time.
            read[-1] += len(own.data) + sum(map(len, own.buffers))
        return get(sent)

    in_process.get = counting
    for seed, size in enumerate([400, 400, 1000]):
        inputs, target = ratings(seed, 4 * size, items=9000)
        read.append(0)
        ours.fit(spans(in_process, tables(inputs | {"y": target}, size)))
    assert 0 < read[2] < 1.05 * read[1]


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ("t = Transpose(seen) n = Abs(t) h = Gather(items, n) s = ReduceSum(h, zero)", "a sample"),
        ("g = Gather(items, all) m = ReduceSum(g, zero) s = Add(m, p)", "count the same ids"),
    ],
)
def test_a_batch_stays_whole_if_its_parts_would_admit_other_ids(nodes, reason):
    text = f"""(int64[b] user, int64[b, 3] seen, int64[2] all) => (float[b] y) {{
        zero = Constant<value_ints=[0]>()  p = Gather(users, user)  {nodes}
        both = Mul(p, s)  y = MatMul(both, head)
    }}""".replace("ReduceSum", "ReduceSum<keepdims=0>")
    model = parse(text, users=normal(7, 3), items=normal(9, 3), head=normal(3))
    keys, (inputs, target) = {"items": oo.Keys(min_count=2)}, ratings(0)
    batch = {"user": inputs["user"], "seen": np.arange(24).reshape(8, 3) % 7, "all": [4, 5]}
    ours, usual = (kind(model, RULE, keys=keys) for kind in (RayTrainer, oo.Trainer))
    with pytest.warns(UserWarning, match=f"one worker, since .*{reason}"):
        assert_both(ours, usual, "step", batch, target)


def test_a_loss_across_samples_keeps_the_batch_whole_unless_told():
    text = """(int64[b] user, int64[b] item) => (float[b, 3] p, float[b, 3] q) {
        p = Gather(users, user) q = Gather(items, item)
    }"""
    model, inputs = parse(text, users=normal(7, 3), items=normal(9, 3)), ratings(0)[0]
    options = {"loss": oo.Loss("in_batch_softmax", output=["p", "q"])}
    usual = oo.Trainer(model, oo.SGD(lr=0.1), **options)
    halves = oo.Trainer(model, oo.SGD(lr=0.1), accumulate=2, **options)
    with RayTrainer(model, oo.SGD(lr=0.1), shards=1, **options) as ours:
        with pytest.warns(UserWarning, match="each batch goes to one worker"):
            assert ours.step(inputs) == pytest.approx(usual.step(inputs))
        assert_alike(ours, usual)
    with RayTrainer(model, oo.SGD(lr=0.1), shards=1, split="always", **options) as ours:
        ours.step(inputs)
        for half in (slice(4), slice(4, 8)):
            halves.step({name: ids[half] for name, ids in inputs.items()})
        assert_alike(ours, halves)


def test_batch_norm_takes_the_statistics_of_the_whole_batch_unless_told():
    text = """(float[b, 2] x) => (float[b, 2] y) {
        y, m, v = BatchNormalization<training_mode=1, momentum=0.5>(x, scale, bias, mean, var)
    }"""
    ones, x = np.ones(2, np.float32), normal(8, 2)
    model = parse(text, scale=ones, bias=ones * 0.5, mean=ones * 0, var=ones * 2)
    halves = [oo.Trainer(model, oo.SGD(lr=0.1)) for _ in range(2)]
    losses = [
        t.step({"x": x[i : i + 4]}, x[i : i + 4]) for t, i in zip(halves, (0, 4), strict=True)
    ]
    usual = oo.Trainer(model, oo.SGD(lr=0.1))
    with RayTrainer(model, oo.SGD(lr=0.1), shards=1) as ours:
        with pytest.warns(UserWarning, match="one worker, since BatchNorm"):
            assert ours.step({"x": x}, x) == pytest.approx(usual.step({"x": x}, x))
        assert_alike(ours, usual)
    with RayTrainer(model, oo.SGD(lr=0.1), shards=1, split="always") as ours:
        assert ours.step({"x": x}, x) == pytest.approx(np.mean(losses))
        for name, values in ours.params.items():
            np.testing.assert_allclose(values, sum(t.params[name] for t in halves) / 2, 1e-5)


def test_lists_and_their_padding():
    lists = pytest.importorskip("trainer.test_lists")
    texts = [own and [x and "abcdefg"[x] for x in [*own, None]] for own in lists.LISTS]
    for _, model in (lists.bags("ours", "starts", "mean", 0), lists.sequences("ours", "last")):
        options = {"keys": {"*.weight": oo.Keys()}}
        usual = oo.Trainer(model, oo.Adagrad(lr=0.1), **options)
        with RayTrainer(model, oo.Adagrad(lr=0.1), **options) as ours:
            for trainer in (ours, usual):
                trainer.step({"ids": texts}, lists.TARGET)
            assert_alike(ours, usual)
            arranged = pickle.loads(pickle.dumps(ours._plans.completed))({"ids": texts})
            assert "" in arranged["ids"]


@pytest.mark.usefixtures("stand_in")
def test_float16_lowers_its_scale_when_a_worker_overflows(monkeypatch):
    overflow_in_float16(monkeypatch)
    monkeypatch.setattr("ort_optim.distributed.trainer.join_or_start", lambda: {"GPU": 2})
    options, (inputs, target) = {"precision": "float16", "device": "cuda"}, ratings(0)
    usual = oo.Trainer(recommender(), oo.SGD(lr=0.01), **options)
    with RayTrainer(recommender(), oo.SGD(lr=0.01), **options) as ours:
        for trainer in (ours, usual):
            for factor in (1e3, 0, 0, 0, 0, 0):
                trainer.step(inputs, target * factor)
        assert 0 < ours.step_count == 6 - ours.skipped_steps < 6
        assert ours.loss_scale == 2 ** (16 - ours.skipped_steps)
        assert ours.gradients(inputs, target)[1].keys() == usual.params.keys()
