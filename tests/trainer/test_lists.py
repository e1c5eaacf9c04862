"""Columns as they are stored: lists of unequal length, null ids, and unsigned hashes."""

import functools
import io

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from peers import exported, torch
from small_models import normal, parse
from table_models import assert_alike, everything, recommender, served

import ort_optim as oo

pa, pl, pd = map(pytest.importorskip, ("pyarrow", "polars", "pandas"))
nn = torch.nn
TABLES = {
    "lists": dict,
    "arrow": lambda columns: pa.concat_tables([(own := pa.table(columns))[:1], own[1:]]),
    "polars": pl.DataFrame,
    "pandas": pd.DataFrame,
    "pandas from Parquet": lambda columns: pa.table(columns).to_pandas(),
    "pandas on Arrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
}
LISTS, TARGET = [[3, 1, 4], [], [5], None, [2, 6]], normal(5, 3)


class Bags(nn.Module):
    def __init__(self, form, mode="sum", padding=None):
        super().__init__()
        self.form, closed = form, form != "starts"
        self.bag = nn.EmbeddingBag(7, 3, mode=mode, include_last_offset=closed, padding_idx=padding)

    def forward(self, ids, offsets, weights=None):
        if self.form == "lengths":
            offsets = nn.functional.pad(offsets.cumsum(0), (1, 0))
        return self.bag(ids, offsets, weights)


def flat(form, lists):
    lengths = torch.tensor([len(own or ()) for own in lists])
    bounds = nn.functional.pad(lengths.cumsum(0), (1, 0))
    offsets = {"starts": bounds[:-1], "bounds": bounds, "lengths": lengths}[form]
    return {"ids": torch.tensor([x for own in lists for x in own or ()]), "offsets": offsets}


@functools.cache
def bags(exporter, *options):
    torch.manual_seed(0)
    module = Bags(*options)
    return module, exported(module, flat(module.form, LISTS), exporter)


def assert_steps_as_pytorch(trainer, batch, module, inputs, target=TARGET, loss=None):
    expected = (loss or nn.functional.mse_loss)(module(**inputs), torch.as_tensor(target))
    assert trainer.step(*batch) == pytest.approx(expected.item(), 1e-5)


@pytest.mark.parametrize(
    ("exporter", "form", "mode"),
    [
        *((exporter, "starts", "mean") for exporter in ("older", "newer", "ours")),
        *((exporter, "bounds", "max") for exporter in ("older", "newer")),
        ("older", "lengths", "sum"),
    ],
)
def test_a_column_of_lists_feeds_a_bag(exporter, form, mode):
    module, model = bags(exporter, form, mode)
    for table in TABLES.values():
        trainer = oo.Trainer(model, oo.SGD())
        assert_steps_as_pytorch(trainer, (table({"ids": LISTS}), TARGET), module, flat(form, LISTS))


@given(st.lists(st.lists(st.integers(0, 6), max_size=3), min_size=1, max_size=4))
def test_any_lists(lists):
    module, trainer = bags("older", "starts", "mean")[0], bag_trainer()
    inputs = flat("starts", lists)
    expected = module(inputs["ids"].long(), inputs["offsets"]).detach()
    for batch in ({"ids": lists}, pa.table({"ids": pa.array(lists, pa.list_(pa.int32()))})):
        np.testing.assert_allclose(trainer.predict(batch), expected, atol=1e-6)


@functools.cache
def bag_trainer():
    return oo.Trainer(bags("older", "starts", "mean")[1], oo.SGD())


def test_weights_go_with_their_ids():
    module, inputs = Bags("starts"), flat("starts", LISTS) | {"weights": torch.arange(6.0)}
    trainer = oo.Trainer(exported(module, inputs, "older"), oo.SGD())
    columns = {"ids": LISTS, "weights": [[0, 1, 2.0], [], [3], None, [4, 5]]}
    assert_steps_as_pytorch(trainer, (pa.table(columns), TARGET), module, inputs)
    with pytest.raises(ValueError, match="'ids', 'weights' share the offsets"):
        trainer.step(columns | {"weights": [[0, 1], [2], [3], [], [4, 5]]}, TARGET)
    with pytest.raises(ValueError, match="column 'ids' has a null in row 2"):
        trainer.step(
            pa.table({"ids": [[1], [2, 3], [None]], "weights": [[1], [1, 1], [1]]}), TARGET
        )


def test_a_null_in_a_bag_is_its_padding_and_strings_are_ids(tmp_path):
    module, model = bags("ours", "starts", "mean", 0)
    names, lists = ["", *"abcdef"], [[3, None, 4], [None], [5], [], [2, 6]]
    inputs = flat("starts", [[x or 0 for x in own] for own in lists])
    texts = [[x and names[x] for x in own] for own in lists]
    for table in TABLES.values():
        assert_steps_as_pytorch(
            oo.Trainer(model, oo.SGD()), (table({"ids": lists}), TARGET), module, inputs
        )
        trainer = oo.Trainer(model, oo.SGD(lr=0), keys={"*": oo.Keys(ids=["<pad>", *names[1:]])})
        assert_steps_as_pytorch(trainer, (table({"ids": texts}), TARGET), module, inputs)
    trainer.export(tmp_path / "model.onnx")
    ids = np.array(["<pad>", *names[1:]], object)[inputs["ids"]]
    found = served(tmp_path / "model.onnx", {"ids": ids, "offsets": inputs["offsets"].numpy()})
    np.testing.assert_allclose(found, module(**inputs).detach(), atol=1e-6)


class Sequences(nn.Module):
    """It masks its padding, and gives scores at each position, or reads the last."""

    def __init__(self, reads):
        super().__init__()
        self.items, self.places = nn.Embedding(7, 3, padding_idx=0), nn.Parameter(torch.randn(4, 3))
        self.reads, self.gru = reads, nn.GRU(3, 3, batch_first=True) if reads == "state" else None

    def forward(self, ids):
        real = ids > 0 if self.reads == "each" else ids != 0
        x = ((self.items(ids) + self.places[-ids.shape[1] :]) * real[..., None]).cumsum(1)
        return {"each": lambda: x, "last": lambda: x[:, -1], "state": lambda: self.gru(x)[1][0]}[
            self.reads
        ]()


def padded(lists, side, fill=0):
    rows = [
        [[fill] * (4 - len(own or ())), own or []][:: 1 if side == "left" else -1] for own in lists
    ]
    return torch.tensor([first + second for first, second in rows])


@functools.cache
def sequences(exporter, reads):
    torch.manual_seed(0)
    module, ids = Sequences(reads), padded(LISTS, "left")
    if exporter == "ours":
        return module, exported(module, {"ids": ids}, exporter)
    torch.onnx.export(
        module, (ids,), file := io.BytesIO(), dynamo=False, input_names=["ids"],
        dynamic_axes={"ids": {0: "batch"}},
    )  # fmt: skip
    return module, onnx.load_from_string(file.getvalue())


@pytest.mark.parametrize(
    ("exporter", "reads"), [("older", "last"), ("older", "state"), ("ours", "last")]
)
def test_a_model_that_reads_the_last_position_is_padded_on_the_left(exporter, reads):
    module, model = sequences(exporter, reads)
    for table in TABLES.values():
        batch, trainer = (table({"ids": LISTS}), TARGET), oo.Trainer(model, oo.SGD())
        assert_steps_as_pytorch(trainer, batch, module, {"ids": padded(LISTS, "left")})
    trainer = oo.Trainer(sequences("older", "last")[1], oo.SGD())
    with pytest.raises(ValueError, match="more than the 4 items that the model takes in row 1"):
        trainer.predict({"ids": [[1], [1] * 5]})


@pytest.mark.parametrize("side", [None, "left"])
def test_targets_are_padded_as_their_sequences_are(side):
    (module, model), targets = sequences("older", "each"), [[0, 1, 2], [], [1], None, [2, 2]]
    trainer = oo.Trainer(model, oo.SGD(), loss="cross_entropy", class_axis=-1, pad_side=side)
    assert_steps_as_pytorch(
        trainer, (pa.table({"ids": LISTS, "next": targets}), "next"), module,
        {"ids": padded(LISTS, side)}, padded(targets, side, -100),
        lambda scores, target: nn.functional.cross_entropy(scores.transpose(1, 2), target),
    )  # fmt: skip


@pytest.mark.parametrize("reads", ["last", "each"])
@pytest.mark.parametrize(
    "names", [["", *"abcdef"], ["<pad>", *"abcdef"], [9, -1, 0, 2**62, 3, 4, 5]]
)
def test_raw_ids_where_the_model_compares_them_with_the_padding(reads, names, tmp_path):
    model, side = sequences("older", reads)[1], "left" if reads == "last" else "right"
    plain = oo.Trainer(model, oo.Adagrad(lr=0.1))
    ours = oo.Trainer(model, oo.Adagrad(lr=0.1), keys={"items*": oo.Keys(ids=names)})
    target, rows = normal(*[5, 4, 3][:: 1 if reads == "each" else 2]), padded(LISTS, side).numpy()
    batch = pa.table({"ids": [own and [names[x] for x in own] for own in LISTS]})
    for _ in range(2):
        assert ours.step(batch, target) == pytest.approx(plain.step({"ids": rows}, target))
    assert_alike(ours, plain)
    ours.export(tmp_path / "model.onnx")
    ids = np.array(names, object if isinstance(names[0], str) else np.int64)[rows]
    expected = plain.predict({"ids": rows})
    np.testing.assert_allclose(served(tmp_path / "model.onnx", {"ids": ids}), expected, atol=1e-6)


def test_the_padding_of_strings_gets_no_row_and_a_history_may_be_empty():
    trainer = oo.Trainer(sequences("ours", "last")[1], oo.SGD(), keys={"items*": oo.Keys()})
    trainer.step({"ids": [["tea", None], ["", "jam", "tea"]]}, normal(2, 3))
    assert trainer.ids("items.weight").tolist() == ["tea", "jam"]
    assert not trainer.predict({"ids": [[]]}).any()


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_a_null_id_is_the_padding_only_where_the_table_has_one(table):
    module, model = one_id()
    batch = table({"input": [3, None, 1, 2, None]}), TARGET
    inputs = {"input": torch.tensor([3, 2, 1, 2, 2])}
    assert_steps_as_pytorch(oo.Trainer(model, oo.SGD()), batch, module, inputs)
    trainer = oo.Trainer(recommender(), oo.SGD())
    before = everything(trainer)
    with pytest.raises(ValueError, match="'item' has a null in row 1"):
        trainer.step(table({"user": [0, 1], "item": [1, None]}), [1, 2])
    assert everything(trainer) == before


@functools.cache
def one_id():
    module = nn.Embedding(7, 3, padding_idx=2)
    return module, exported(module, {"input": torch.tensor([3, 2])}, "ours")


def test_lists_for_a_table_without_padding_are_refused():
    model = parse(
        "(int64[b, n] ids) => (float[b, n] y) { y = Gather(table, ids) }", table=normal(7)
    )
    with pytest.raises(ValueError, match="give their table a padding_idx"):
        oo.Trainer(model, oo.SGD()).predict(pa.table({"ids": [[1], [1, 2]]}))


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_unsigned_hashes_are_ids(table, tmp_path):
    hashes = np.array([2**64 - 1, 2**63, 2**63 + 1, 5], np.uint64)
    trainer = oo.Trainer(recommender(), oo.SGD(lr=0.1), keys={"items": oo.Keys(ids=hashes[:1])})
    trainer.step(batch := table({"user": np.arange(4), "item": hashes}), [1, 2, 3, 4])
    assert trainer.ids("items").view(np.uint64).tolist() == hashes.tolist()
    trainer.export(tmp_path / "model.onnx")
    found = oo.Replica(tmp_path / "model.onnx").run(None, {"user": np.arange(4), "item": hashes})
    np.testing.assert_allclose(found[0], trainer.predict(batch), atol=1e-6)
