"""`ort_optim.torch.export` loses nothing that training needs."""

import copy

import onnxruntime
import pytest
from peers import assert_near, torch, train_beside

import ort_optim as oo

pytest.importorskip("onnxscript", reason="PyTorch's newer exporter needs onnxscript")
from ort_optim.torch import export

nn = torch.nn


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(9, 4, padding_idx=0), nn.Linear(4, 9, bias=False)
        self.head.weight = self.words.weight
        self.first, self.second = nn.LayerNorm(4), nn.LayerNorm(4)
        self.fixed = nn.Linear(4, 4).requires_grad_(False)
        self.moving, self.still = nn.BatchNorm1d(4), nn.BatchNorm1d(4).eval()
        self.still.running_var += 1
        self.off = nn.Dropout(0.5).eval()
        self.register_buffer("offset", torch.randn(4))

    def forward(self, ids):
        x = self.first(self.words(ids) + self.offset).mean(1)
        return self.head(self.second(self.off(self.still(self.fixed(self.moving(x))))))


def batch(size):
    return {"ids": torch.randint(9, (size, size + 1))}


@pytest.mark.filterwarnings("error::UserWarning")
def test_nothing_is_lost_and_nothing_changes(tmp_path):
    torch.manual_seed(0)
    module, example = Everything(), batch(3)
    before, random = copy.deepcopy(module), torch.get_rng_state()
    model = export(module, example)
    torch.testing.assert_close(module.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [m.training for m in module.modules()] == [m.training for m in before.modules()]
    assert torch.get_rng_state().equal(random)

    trainer = train_beside(module, model, batch, tmp_path)
    assert set(trainer.state) == {n for n, p in module.named_parameters() if p.requires_grad}
    rows = {line.split()[0]: line for line in trainer.summary().splitlines() if line.strip()}
    assert "dense; tied, with 2 readers" in rows["words.weight"]
    assert "requires no gradient" in rows["fixed.bias"]
    assert "no parameter" in rows["offset"]
    assert "moved by each step" in rows["moving.running_mean"]


def test_an_example_of_one_sample_leaves_the_batch_free():
    module, x = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2)), torch.randn(5, 3)
    model = export(module, x[:1])
    assert_near(oo.Trainer(model, oo.SGD()).predict({"input": x}), module(x), 1e-5)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    assert_near(session.run(None, {"input": x.numpy()})[0], module(x), 1e-5)


@pytest.mark.parametrize(
    ("module", "cause"),
    [(nn.BatchNorm1d(2, momentum=None), "momentum"), (nn.Embedding(3, 2, max_norm=1), "max_norm")],
)
def test_what_onnx_cannot_say_is_refused(module, cause):
    with pytest.raises(ValueError, match=cause):
        export(nn.Sequential(module), torch.zeros(2, 2))
