"""The next token's loss in blocks, recomputation, and what a batch may leave out."""

import numpy as np
import pytest
from autodiff.harness import assert_close, normal

import ort_optim as oo
from ort_optim.trainer import memory

torch = pytest.importorskip("torch")
shipped = pytest.importorskip("shipped_models")
cases = pytest.importorskip("trainer.test_shipped_models")
IDS, MASK, TEXT = cases.IDS, cases.MASK, cases.TEXT


@pytest.fixture
def small_blocks(monkeypatch):
    shipped.use_small_blocks(monkeypatch)


def llama(folder, **options):
    path = shipped.exported("llama/fp32/model.onnx", folder)
    return oo.Trainer(path, oo.SGD(lr=1), **{"loss": "next_token"} | options)


@pytest.mark.parametrize("kernels", ["fused", "portable"])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_blocks_give_every_gradient(name, kernels, small_blocks, tmp_path):
    batch, loss, arguments = cases.case(name)
    path = shipped.exported(f"{name}/fp32/model.onnx", tmp_path)
    trainer = oo.Trainer(path, oo.SGD(lr=1), loss=loss, kernels=kernels, recompute=True)
    cases.assert_steps_as(trainer, shipped.module(name, **shipped.FOR_OPTIMUM), batch, arguments)


@pytest.mark.parametrize("kernels", ["fused", "portable"])
@pytest.mark.parametrize("form", ["q4", "fp16", "bnb4"])
def test_blocks_go_through_narrow_matrices(form, kernels, small_blocks, tmp_path):
    path = shipped.converted("qwen/model.onnx", form, tmp_path)
    trainer = cases.adapted(path, "next_token", kernels=kernels, recompute=True)
    module = cases.with_weights_of(shipped.module("qwen"), path)
    cases.assert_trains_as_peft(trainer, module, "qwen", tmp_path, 2e-2 if form == "fp16" else 2e-4)


def test_labels_are_as_hugging_faces(small_blocks, tmp_path):
    trainer, module = llama(tmp_path), shipped.module("llama")
    labels = np.where(np.arange(9) < 4, -100, IDS)
    for ours, theirs in (((), IDS), ((labels,), labels)):
        expected = cases.backward(module, {"input_ids": IDS, "labels": theirs})
        assert_close(trainer.evaluate({"input_ids": IDS}, *ours), expected)
    assert_close(trainer.step({"input_ids": IDS, "labels": labels}), expected)
    assert trainer.step({"input_ids": IDS}, IDS * 0 - 100) == 0
    with pytest.raises((ValueError, IndexError), match="class"):
        trainer.step({"input_ids": IDS}, IDS + shipped.WORDS)
    with pytest.raises(ValueError, match=r"\[batch, tokens\]"):
        trainer.step({"input_ids": IDS[0]})


def test_micro_batches_count_their_tokens(small_blocks, tmp_path):
    whole, parts = llama(tmp_path), llama(tmp_path, accumulate=2, recompute=True)
    whole.step(TEXT)
    for rows in (slice(1), slice(1, 3)):
        parts.step({name: array[rows] for name, array in TEXT.items()})
    for name in whole.params:
        assert_close(parts.params[name], whole.params[name], name=name)


def test_fit_measures_the_next_token(small_blocks, tmp_path):
    trainer = llama(tmp_path)
    history = trainer.fit([TEXT] * 9, validation=[{"input_ids": IDS[:1]}], metrics=["accuracy"])
    guesses = trainer.predict({"input_ids": IDS[:1]}).argmax(-1)
    assert history["val_accuracy"] == [np.mean(guesses[0, :-1] == IDS[0, 1:])]


def test_recomputation_draws_the_same_dropout(tmp_path):
    module = torch.nn.Sequential(
        *(
            own
            for _ in range(9)
            for own in (torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Dropout())
        )
    )
    from ort_optim.torch import export

    model, batch = export(module, (torch.zeros(2, 8),)), ({"input": normal(5, 8)}, normal(5, 8))
    (loss, kept), (again, recomputed) = (
        oo.Trainer(model, oo.SGD(), recompute=flag).gradients(*batch) for flag in (False, True)
    )
    assert loss == again
    for name in kept:
        assert_close(recomputed[name], kept[name], name=name)


def test_what_a_step_keeps_is_in_proportion_to_the_tokens(monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "host_memory", lambda: 0)

    def needed(trainer, tokens):
        with pytest.raises(MemoryError, match=r"recompute=True.*accumulate=") as caught:
            trainer.step({"input_ids": np.ones((1, tokens), int)})
        number, unit = str(caught.value).split("over ")[1].split(",")[0].split()
        return float(number) * 1000 ** "BKMG".index(unit[0].upper())

    plain, recomputing = llama(tmp_path), llama(tmp_path, recompute=True)
    assert needed(plain, 8000) == pytest.approx(2 * needed(plain, 4000), 0.02)
    assert needed(recomputing, 4000) < needed(plain, 4000) / 2
    assert plain.step_count == 0


def test_blocks_take_weights_and_smoothing(small_blocks, tmp_path):
    trainer = llama(tmp_path, loss=oo.Loss("next_token", label_smoothing=0.1))
    logits, weights = cases.logits_of(shipped.module("llama")), abs(normal(3, 9))
    each = torch.nn.functional.cross_entropy(
        logits[:, :-1].mT, torch.tensor(IDS[:, 1:]), reduction="none", label_smoothing=0.1
    )
    expected = (each * torch.tensor(weights[:, 1:])).mean()
    assert_close(trainer.step({"input_ids": IDS}, sample_weight=weights), expected)


def test_a_gpu_gives_the_same_loss(stand_in, tmp_path):
    path = shipped.converted("llama/model.onnx", "q4", tmp_path)
    trainer = cases.adapted(path, "next_token", recompute=True, device="cuda")
    assert_close(trainer.step(TEXT), cases.adapted(path, "next_token").step(TEXT))
