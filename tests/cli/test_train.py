"""`ort-optim train`, on files as people store them."""

import gzip

import numpy as np
import onnx
import pytest
from small_models import normal, parse
from table_models import ratings, recommender, served

import ort_optim as oo
from ort_optim.cli import main

pa = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")
INPUTS, STARS = ratings(0, 50)
TABLE = pa.table(INPUTS | {"rating": STARS, "note": ['a, "b"\nc'] * 50})
FLAGS = "--target rating --loss mse --rule Adagrad,lr=0.1 --batch-size 8 -o out.onnx"


@pytest.fixture
def train(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(recommender(), "model.onnx")
    parquet.write_table(TABLE, "data.parquet", row_group_size=7)

    def run(words, status=0, flags=FLAGS):
        found, output = (
            main(["train", "model.onnx", *words.split(), *flags.split()]),
            capsys.readouterr(),
        )
        assert found == status, output.err
        return output.err if status else output.out

    return run


def as_csv(separator=",", end="\n"):
    rows = [["user", "item", "rating", "note"]]
    rows += [[*map(str, row), '"a, ""b""\nc"'] for row in zip(*INPUTS.values(), STARS, strict=True)]
    return "".join(separator.join(row) + end for row in rows).encode()


FILES = {
    "a.csv": as_csv(),
    "a.CSV": b"\xef\xbb\xbf" + as_csv(end="\r\n"),
    "a.csv --separator ;": as_csv(";"),
    "a.tsv.gz --separator tab": gzip.compress(as_csv("\t")),
    "data.parquet": None,
}


@pytest.mark.parametrize("words", FILES)
def test_each_file_trains_as_a_trainer_does(train, words, tmp_path):
    if FILES[words]:
        (tmp_path / words.split()[0]).write_bytes(FILES[words])
    output = train(f"{words} --shuffle 0 --epochs 2 --validation data.parquet --metric rmse")
    trainer = oo.Trainer(recommender(), oo.Adagrad(lr=0.1))
    for start in [*range(0, 50, 8)] * 2:
        trainer.step({n: x[start : start + 8] for n, x in INPUTS.items()}, STARS[start : start + 8])
    expected = trainer.predict(INPUTS)
    np.testing.assert_allclose(served("out.onnx", INPUTS), expected, atol=1e-6)
    assert f"val_rmse {np.sqrt(np.mean((expected - STARS) ** 2)):.4g}\nwrote out.onnx" in output


@pytest.mark.parametrize("buffer", [1, 20, 1000])
def test_each_epoch_has_every_row_once_in_another_order(train, buffer, monkeypatch, tmp_path):
    seen, step = [], oo.Trainer._step
    monkeypatch.setattr(
        oo.Trainer,
        "_step",
        lambda self, *given: (seen.append(given[0]["rating"].to_pylist()), step(self, *given))[1],
    )
    parquet.write_to_dataset(TABLE[20:], "folder", partition_cols=["user"])
    parquet.write_table(TABLE[:20].cast(TABLE.schema.set(0, pa.field("user", pa.int32()))), "first")
    train(f"first folder --epochs 2 --shuffle {buffer}")
    assert list(map(len, seen)) == [*[8] * 6, 2] * 2
    first, second = (np.concatenate(part).tolist() for part in (seen[:7], seen[7:]))
    assert sorted(first) == sorted(second) == sorted(STARS)
    assert STARS.tolist() != first != second


def test_a_stopped_run_goes_on_exactly(train, monkeypatch):
    words = "data.parquet --epochs 3 --keys *,capacity=20 --checkpoint-every 2 --checkpoint"
    train(f"{words} whole")
    expected, step = served("out.onnx", INPUTS), oo.Trainer._step

    def stopping(self, *given):
        if self.step_count == 10:
            raise KeyboardInterrupt
        return step(self, *given)

    with monkeypatch.context() as patched:
        patched.setattr(oo.Trainer, "_step", stopping)
        train(f"{words} run", 130)
    assert train(f"{words} run").startswith("epoch 2/3")
    np.testing.assert_array_equal(served("out.onnx", INPUTS), expected)


def test_towers_on_lists_strings_and_several_columns(train):
    torch = pytest.importorskip("torch")

    class Towers(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.users, self.tags = torch.nn.Embedding(2, 16), torch.nn.EmbeddingBag(2, 16)
            self.head = torch.nn.Linear(2, 16)

        def forward(self, user, facts, tags, offsets):
            return self.users(user) + self.head(facts), self.tags(tags, offsets)

    names, ids = ["user", "facts", "tags", "offsets"], torch.tensor([0, 1])
    torch.onnx.export(
        Towers(), (ids, torch.ones(2, 2), ids, ids), "model.onnx", dynamo=False, input_names=names,
        output_names=["p", "q"], dynamic_axes={name: {0: name} for name in names},
    )  # fmt: skip
    users = np.arange(40) % 8
    tags = [[f"tag {user}", "any"][: 1 + user % 2] for user in users]
    columns = {
        "who": np.uint64(users) + np.uint64(2**63),
        "tags": tags,
        "a": users / 8,
        "b": users * 0,
    }
    parquet.write_table(pa.table(columns | {"film": users}), "data.parquet")
    flags = """--loss in_batch_softmax,items=film,temperature=2 --prediction p --prediction q
        --rule RowwiseAdagrad,lr=0.5 --keys *s.weight --input user=who --input facts=a,b
        --validation data.parquet --metric recall@1 --epochs 30 --outputs q --tables int8
        -o q.onnx"""
    assert train("data.parquet", flags=flags).endswith("val_recall@1 1\nwrote q.onnx\n")
    assert served("q.onnx", {"tags": np.array(["any", "new"], object), "offsets": [0, 1]})[0].any()


@pytest.mark.parametrize(
    ("contents", "words", "message"),
    [
        (as_csv(";"), "a.csv", "a.csv: CSV parse error"),
        (
            b"user;item;rating\n1;2;3",
            "a.csv",
            "'user' is missing; it has 'user;item;rating'; is --sep",
        ),
        (b"user,film,rating\n1,2,3", "a.csv", "'item' is missing; it has 'user', 'film', 'rating'"),
        (b"user,item,rating,item\n1,2,3,4", "a.csv", "multiple columns named item"),
        (
            b"user,item,rating\n1,2,3\n1,2,\n1,2,3",
            "a.csv",
            "'rating' has a null in row 2 of 'a.csv'",
        ),
        (
            b"user;item;rating\n1;2;3,5",
            "a.csv --separator ;",
            "'rating' must be numbers, but has '3,5'",
        ),
        (
            b"user,item,rating\n1,18446744073709551615,3",
            "a.csv --keys items",
            "'item' has no exact integer in row 1 of 'a.csv'; for hashes",
        ),
        (b"user,item,rating\n1,2,3\n1,2,inf", "a.csv", "'rating' is infinite in row 2 of 'a.csv'"),
        (b"user,item,rating\n1,x,3", "a.csv --column-type item=int64", "column 'item'"),
        (b"user,item,rating\n", "a.csv", "'a.csv' has no rows"),
        ("user,item,rating\n1,2,3".encode("utf-16"), "a.csv", "a.csv: "),
        (b"user,item,rating\n1,2,3", "a.parquet", "Parquet magic bytes not found"),
        (b"user,item,rating\n1,99,3", "a.csv", "index 99 is out of range for 'items'"),
        (None, "absent.csv", "absent.csv: No such file"),
        (None, "data.parquet --checkpoint data.parquet", "would overwrite the input"),
        (None, "data.parquet --outputs z", "--outputs must be"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(train, contents, words, message, tmp_path):
    if contents:
        (tmp_path / words.split()[0]).write_bytes(contents)
    assert message in train(words, 1)
    assert not (tmp_path / "out.onnx").exists()


def test_a_csv_column_takes_the_type_that_it_is_given(train, tmp_path):
    onnx.save(
        parse("(int64[b] zip) => (float[b] y) { y = Gather(t, zip) }", t=normal(2) * 0),
        "model.onnx",
    )
    (tmp_path / "a.csv").write_text("zip,rating\n007,1\n7,-1\n")
    train("a.csv --keys t --column-type zip=string")
    found = served("out.onnx", {"zip": np.array(["007", "7"], object)})
    np.testing.assert_allclose(found, [0.1, -0.1], 1e-5)
