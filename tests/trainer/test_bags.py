"""`nn.EmbeddingBag` and other lookups, from each exporter, against PyTorch."""

import numpy as np
import onnx
import onnxruntime
import pytest
from default_exports import Net, assert_trains_alike, default_export
from peers import exported, torch, train_beside
from small_models import normal, parse

import ort_optim as oo
from ort_optim.autodiff.forward import prepared
from ort_optim.model.roles import ModelOptions
from ort_optim.model.writing import keep_outputs

nn = torch.nn
WAYS = ["older", "newer", "ours"]


class Bags(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.table, self.head = nn.EmbeddingBag(11, 4, **options), nn.Linear(4, 2)

    def forward(self, ids, offsets=None, weights=None):
        return self.head(self.table(ids, offsets, weights))


def ragged(size, last=False, weighted=False):
    lengths = torch.randint(1, 5, (size,))
    lengths[torch.randint(size, ())] = 0
    offsets = torch.cat([torch.zeros(1, dtype=torch.int64), lengths.cumsum(0)])
    lengths[0] += 2
    offsets[1:] += 2
    batch = {"ids": torch.randint(11, (lengths.sum(),)), "offsets": offsets[: size + last]}
    return batch | ({"weights": torch.randn(len(batch["ids"]))} if weighted else {})


def row_of(trainer, name):
    return next(line for line in trainer.summary().splitlines() if name in line.split())


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("mode", ["sum", "mean", "max", "weighted"])
@pytest.mark.parametrize("layout", ["offsets", "last", "matrix"])
def test_bags(way, mode, layout, tmp_path):
    torch.manual_seed(0)
    weighted = mode == "weighted"
    module = Bags(mode="sum" if weighted else mode, include_last_offset=layout == "last")

    def batch(size):
        if layout != "matrix":
            return ragged(size, layout == "last", weighted)
        ids = {"ids": torch.randint(11, (size, 3))}
        return ids | ({"weights": torch.randn(size, 3)} if weighted else {})

    if layout == "matrix":
        forward = module.forward
        module.forward = (
            (lambda ids, weights: forward(ids, None, weights))
            if weighted
            else lambda ids: forward(ids)
        )
    trainer = train_beside(module, exported(module, batch(4), way), batch, tmp_path)
    assert ("sparse" if mode == "max" else "sparse, pooled") in row_of(trainer, "table.weight")


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_after_the_exporters_optimizer(mode, tmp_path):
    torch.manual_seed(0)
    module = Bags(mode=mode)
    train_beside(module, exported(module, ragged(4), "newer", optimize=True), ragged, tmp_path)


@pytest.mark.parametrize("way", ["newer", "ours"])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_padding_in_bags(way, mode, tmp_path):
    torch.manual_seed(0)
    module = Bags(mode=mode, padding_idx=2)
    nn.init.normal_(module.table.weight)

    def batch(size):
        inputs = ragged(size)
        inputs["ids"][::2] = 2
        return inputs

    train_beside(module, exported(module, batch(4), way), batch, tmp_path)


@pytest.mark.parametrize("offsets", [[1, 2], [0, 3, 2], [0, 9]])
def test_bad_offsets_are_refused(offsets, backend):
    module = Bags(mode="sum")
    trainer = oo.Trainer(exported(module, ragged(4), "older"), oo.RowwiseAdagrad(), **backend)
    inputs = {"ids": np.arange(4), "offsets": np.array(offsets)}
    with pytest.raises(ValueError, match="offsets"):
        trainer.step(inputs, np.zeros((len(offsets), 2), np.float32))
    with pytest.raises(ValueError, match="offsets"):
        trainer.predict(inputs)
    assert trainer.step_count == 0
    np.testing.assert_array_equal(trainer.params["table.weight"], module.table.weight.detach())


class Lookup(nn.Module):
    def __init__(self, change=None, **options):
        super().__init__()
        self.table, self.change = nn.Embedding(7, 3, **options), change
        nn.init.normal_(self.table.weight)

    def forward(self, ids):
        return self.change(self.table.weight)[ids] if self.change else self.table(ids)


def ids(size):
    return {"ids": torch.randint(7, (size, 4))}


@pytest.mark.parametrize("way", ["older", "ours"])
@pytest.mark.parametrize("change", [lambda w: 2.5 * w, lambda w: (w / 3).float()])
def test_a_scaled_table_stays_sparse(way, change, tmp_path):
    torch.manual_seed(0)
    module = Lookup(change)
    trainer = train_beside(module, exported(module, ids(4), way), ids, tmp_path)
    assert "sparse" in row_of(trainer, "table.weight")


@pytest.mark.parametrize("way", ["newer", "ours"])
def test_the_padding_row_stays(way, tmp_path):
    torch.manual_seed(0)
    module = Lookup(padding_idx=1)
    trainer = train_beside(module, exported(module, ids(4), way), ids, tmp_path)
    assert "padding_idx=1" in row_of(trainer, "table.weight")


def test_dense_lets_decay_reach_every_row():
    module = Lookup()
    rule = oo.SGD(lr=0.5, weight_decay=0.2)
    trainer = oo.Trainer(exported(module, ids(4), "older"), rule, dense=["table.*"])
    trainer.step({"ids": np.zeros((1, 4), int)}, np.zeros((1, 4, 3), np.float32))
    expected = 0.9 * module.table.weight.detach()[1:]
    np.testing.assert_allclose(np.asarray(trainer.params["table.weight"])[1:], expected, 1e-6)


@pytest.mark.filterwarnings("error")
def test_negative_ids(backend):
    module = Lookup()
    model, start = exported(module, ids(4), "older"), module.table.weight.detach().numpy()
    trainer = oo.Trainer(model, oo.SGD(lr=1), **backend)
    batch = {"ids": np.array([[0, 1, 2, -1]])}, np.zeros((1, 4, 3), np.float32)
    for call in (trainer.step, trainer.evaluate, trainer.gradients):
        with pytest.raises(IndexError, match=r"'table\.weight' is negative"):
            call(*batch)
    for bad in (-1, len(start)):
        with pytest.raises(IndexError, match=r"'table\.weight'"):
            trainer.predict({"ids": np.array([[0, 1, 2, bad]])})
    np.testing.assert_array_equal(trainer.params["table.weight"], start)
    trainer = oo.Trainer(model, oo.SGD(lr=1), negative_ids="wrap", **backend)
    trainer.step(*batch)
    trainer.step(*batch)
    last = np.asarray(trainer.params["table.weight"])[-1]
    np.testing.assert_allclose(last, start[-1] * (5 / 6) ** 2, 1e-5)


@pytest.mark.parametrize("source", ["w", "h"])
@pytest.mark.parametrize(
    ("lookup", "shape"),
    [("Gather<axis=-1>", (2,)), ("GatherElements<axis=1>", (2, 1)), ("GatherND", (1, 2))],
)
def test_the_graph_for_a_gpu_checks_each_index_itself(lookup, shape, source):
    graph = f"{{ h = Mul(x, w) picked = {lookup}({source}, at) y = ReduceSum<keepdims=0>(picked) }}"
    model = parse(f"(float[b, n] x, int64{list(shape)} at) => (float y) {graph}", w=normal(2, 3))
    forward = prepared(model, ModelOptions(negative_ids="wrap"), device="cuda")
    [check], flags = forward.checks, forward.model
    flags.graph.value_info.append(onnx.helper.make_tensor_value_info(check.flag, 9, []))
    keep_outputs(flags, [check.flag])
    session = onnxruntime.InferenceSession(flags.SerializeToString())
    for index in range(-5, 5):
        given = {"x": normal(2, 3), "w": normal(2, 3), "at": np.reshape([1, index], shape)}
        feeds = {value.name: given[value.name] for value in session.get_inputs()}
        assert session.run(None, feeds)[0] == (not -3 <= index < 3)


@pytest.mark.parametrize("way", ["newer", "ours"])
def test_indexing_counts_from_the_end_as_in_pytorch(way):
    module = Net(lambda m, x: m.p[x], p=nn.Parameter(torch.randn(5, 2)))
    batch = lambda: torch.tensor([[0, -1], [-5, 3]] * 2)  # noqa: E731
    trainer = oo.Trainer(default_export(module, batch, way), oo.SGD(lr=0.1))
    assert_trains_alike(trainer, module, batch)
