"""Exported models with a hash table of raw ids, or with quantized tables, and their replicas."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from small_models import normal, parse
from table_models import raw, raw_ratings, recommender, served

import ort_optim as oo
from ort_optim.tables import cuckoo

NUMBERS = np.arange(3000)
IDS = {
    "consecutive": NUMBERS,
    "the ends of int64": np.r_[NUMBERS + np.iinfo(np.int64).min, np.iinfo(np.int64).max - NUMBERS],
    "high bits": NUMBERS << 51,
    "pairs": NUMBERS // 50 << 32 | NUMBERS % 50,
    "none": NUMBERS[:0],
}


def reading(table, sizes="b"):
    return parse(f"(int64[{sizes}] ids) => (y) {{ y = Gather(table, ids) }}", table=table)


@pytest.mark.parametrize("ids", IDS.values(), ids=IDS)
def test_an_export_finds_every_id_and_no_other(ids, tmp_path):
    table = np.arange(1, 6001, dtype=np.float32)
    trainer = oo.Trainer(reading(table, "b, n"), oo.SGD(), keys={"table": oo.Keys(ids=ids)})
    trainer.export(path := tmp_path / "model.onnx")
    rows, asked = (
        dict(zip(ids.tolist(), table, strict=False)),
        np.stack([ids, ids ^ 1 << 20, ids * 0]),
    )
    expected = [[rows.get(one, 0) for one in row] for row in asked.tolist()]
    assert served(path, {"ids": asked}).tolist() == expected
    assert served(path, {"ids": np.int64([[0, -1]])}).tolist() == [[rows.get(0, 0), 0]]
    assert "Loop" not in {node.op_type for node in onnx.load(path).graph.node}


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), max_size=6), st.integers(0, 99))
def test_the_hash_table_follows_new_and_evicted_ids(changes, seed):
    random, ids, fresh = np.random.default_rng(seed), raw(range(20)), iter(raw(range(20, 999)))
    slots = cuckoo.built(ids)
    for evicted, added in changes:
        rows = np.r_[random.permutation(len(ids))[:evicted], len(ids) + np.arange(added)]
        old, ids = ids, np.resize(ids, len(ids) + added)
        ids[rows] = [next(fresh) for _ in rows]
        slots = cuckoo.updated(slots, old, ids, rows)
    keys, rows = slots
    assert sorted(zip(rows[rows >= 0], keys[rows >= 0], strict=True)) == list(enumerate(ids))
    for third, factor in enumerate(cuckoo._FACTORS):
        [places] = np.nonzero(rows[third] >= 0)
        assert (keys[third, places] * factor % keys.shape[1]).tolist() == places.tolist()


@pytest.mark.parametrize(("tables", "share"), [("int8", 0.29), ("int4", 0.15)])
def test_tables_are_quantized_as_by_fbgemm(tables, share, tmp_path):
    torch, bits = pytest.importorskip("torch"), "byte" if tables == "int8" else "4bit"
    table = normal(2000, 64) * np.float32(np.logspace(-3, 2, 2000))[:, None]
    table[:2] = [[0], [3]]
    trainer = oo.Trainer(reading(table), oo.SGD())
    trainer.export(whole := tmp_path / "whole.onnx")
    trainer.export(path := tmp_path / "model.onnx", tables=tables)
    pack, unpack = (
        getattr(torch.ops.quantized, f"embedding_bag_{bits}_{x}") for x in ("prepack", "unpack")
    )
    expected, found = (
        unpack(pack(torch.tensor(table))).numpy(),
        served(path, {"ids": NUMBERS[:2000]}),
    )
    assert (np.abs(found - expected) <= 1e-6 * np.abs(table).max(1, keepdims=True)).mean() > 0.9999
    assert path.stat().st_size < share * whole.stat().st_size


@pytest.mark.parametrize("tables", ["int8", "int4"])
@pytest.mark.parametrize("table", [normal(9, 21), normal(9, 4, 5), np.float16(normal(9, 20))])
def test_rows_of_any_shape_and_type(table, tables, tmp_path):
    oo.Trainer(reading(table, "b, n"), oo.SGD()).export(path := tmp_path / "m.onnx", tables=tables)
    for ids in (np.int64([[8, 0], [3, 3]]), np.zeros((0, 2), np.int64)):
        found = served(path, {"ids": ids})
        assert (found.dtype, found.shape) == (table.dtype, table[ids].shape)
        np.testing.assert_allclose(found, table[ids], atol=0.02 if tables == "int8" else 0.2)


def test_what_cannot_be_quantized_is_refused(tmp_path):
    for table, message in [(normal(9, 1), "there is none"), (normal(9, 20) * 1e6, "cannot hold")]:
        with pytest.raises(ValueError, match=message):
            oo.Trainer(reading(table), oo.SGD()).export(tmp_path / "m.onnx", tables="int4")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("tables", [None, "int8", "int4"])
@pytest.mark.parametrize("strings", [False, True])
def test_a_replica_equals_a_fresh_export_after_each_days_changes(tables, strings, tmp_path):
    def batch(seed):
        inputs, target = raw_ratings(seed, 12, items=20 + 10 * seed)
        return inputs | {
            "item": inputs["item"].astype(str).astype(object) if strings else inputs["item"]
        }, target

    keys = {"items": oo.Keys(capacity=30)}
    trainer = oo.Trainer(recommender(width=16), oo.Adagrad(lr=0.1), keys=keys)
    trainer.step(*batch(0))
    trainer.save(tmp_path / "base")
    trainer.export(tmp_path / "first.onnx", tables=tables)
    replica = oo.Replica(tmp_path / "first.onnx")
    for day in range(1, 7):
        trainer.step(*batch(day))
        trainer.save(tmp_path / str(day), changes_only=True, weights_only=True)
        replica.apply(tmp_path / str(day))
        trainer.export(tmp_path / "now.onnx", tables=tables)
        for inputs, _ in map(batch, range(day + 2)):
            np.testing.assert_array_equal(
                replica.run(None, inputs)[0], served(tmp_path / "now.onnx", inputs)
            )
    replica.apply(tmp_path / "base")
    np.testing.assert_array_equal(
        replica.run(None, inputs)[0], served(tmp_path / "first.onnx", inputs)
    )


def test_a_replica_knows_the_frozen_table_that_it_holds_quantized(tmp_path):
    models = [recommender(users=rows, width=16) for rows in (7, 8)]
    ours, other = (oo.Trainer(model, oo.SGD(), frozen=["users"]) for model in models)
    ours.export(tmp_path / "model.onnx", tables="int8")
    replica = oo.Replica(tmp_path / "model.onnx")
    ours.save(tmp_path / "run")
    replica.apply(tmp_path / "run")
    other.save(tmp_path / "run")
    with pytest.raises(ValueError, match="another base model"):
        replica.apply(tmp_path / "run")
