"""Files as people ship them: losses and gradients against PyTorch, and adapters against PEFT."""

import copy

import numpy as np
import onnx
import pytest
from autodiff.harness import assert_close, normal

import ort_optim as oo

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")
shipped = pytest.importorskip("shipped_models")

IDS = np.random.default_rng(0).integers(3, shipped.WORDS, (3, 9))
MASK = np.ones_like(IDS)
MASK[1, 6:] = MASK[2, :2] = 0
TEXT = {"input_ids": IDS * MASK, "attention_mask": MASK}
CLASSES = np.array([0, 2, 1])
DECODERS = ("llama", "qwen", "qwen3", "gemma", "gemma2")


def case(name):
    """Our batch and loss, and PyTorch's arguments."""
    if name in DECODERS:
        labels = np.where(MASK * np.c_[MASK[:, :1], MASK[:, :-1]], IDS, -100)
        return (TEXT,), "next_token", TEXT | {"labels": labels}
    if name == "whisper":
        batch = {"input_features": normal(3, 8, 3000), "decoder_input_ids": IDS}
        return (batch,), "next_token", batch | {"labels": np.c_[IDS[:, 1:], [-100] * 3]}
    batch = (
        TEXT | {"token_type_ids": IDS % 2}
        if name == "bert"
        else {"pixel_values": normal(3, 3, 8, 8)}
    )
    return (batch, CLASSES), "cross_entropy", batch | {"labels": CLASSES}


def backward(module, arguments):
    loss = module(**{key: torch.from_numpy(array) for key, array in arguments.items()}).loss
    loss.backward()
    return loss.item()


def with_weights_of(module, *paths):
    """Give each linear layer the values that ORT makes of the quantized matrix nearest to its own."""
    found = [matrix for path in paths for matrix in shipped.dequantized(onnx.load(path))]
    for layer in module.modules():
        if isinstance(layer, torch.nn.Linear):
            own = layer.weight.detach().numpy()
            parts = [m[at : at + len(own)] for m in found for at in range(0, len(m), 16)]
            near = [m for m in parts if m.shape == own.shape and np.abs(m - own).max() < 0.05]
            layer.weight = torch.nn.Parameter(torch.from_numpy(near[0] if near else own.copy()))
    return module


def adapted(source, loss, **options):
    """A trainer whose adapters change the model."""
    options = {"lora": oo.LoRA(rank=2, alpha=3)} | options
    trainer = oo.Trainer(source, oo.SGD(lr=0.1), loss=loss, threads=1, **options)
    for seed, name in enumerate(name for name in trainer.params if name.endswith("lora_B")):
        trainer.params[name] = normal(*trainer.params[name].shape, seed=seed) / 8
    return trainer


def assert_trains_as_peft(trainer, module, name, folder, tolerance=2e-4, **options):
    """Returns PEFT's model."""
    batch, _, arguments = case(name)
    trainer.export_adapter(folder / "adapter", **options)
    theirs = peft.PeftModel.from_pretrained(module, folder / "adapter", is_trainable=True).eval()
    loss, gradients = trainer.gradients(*batch)
    assert_close(loss, backward(theirs, arguments), tolerance)
    expected = {
        p.detach().numpy().tobytes(): p.grad for p in theirs.parameters() if p.requires_grad
    }
    assert len(expected) == len(gradients)
    for key, gradient in gradients.items():
        assert_close(gradient, expected[trainer.params[key].tobytes()], tolerance, key)
    return theirs


FORMS = [
    *((name, "fp16") for name in (*DECODERS, "bert", "vit")),
    *(
        (name, form)
        for name in ("llama", "qwen", "gemma", "bert", "vit")
        for form in ("q4", "q4f16")
    ),
    *[("bert", "bf16"), ("llama", "bnb4"), ("bert", "optimized"), ("llama", "fp32")],
]


@pytest.mark.parametrize(("name", "form"), FORMS)
def test_optimums_files_train_as_under_peft(name, form, tmp_path):
    path = shipped.converted(f"{name}/model.onnx", form, tmp_path)
    module = with_weights_of(shipped.module(name), path)
    for kernels in ("fused", "portable") if name == "llama" else ("fused",):
        trainer = adapted(path, case(name)[1], kernels=kernels)
        tolerance = 2e-2 if "16" in form else 2e-4
        assert_trains_as_peft(trainer, copy.deepcopy(module), name, tmp_path, tolerance)
    assert ("Attention" in trainer.summary()) == (name != "gemma2")


@pytest.mark.parametrize(
    ("name", "precision"),
    [*((name, "int4") for name in DECODERS), ("llama", "fp32"), ("qwen", "fp16")],
)
def test_genais_files_train_as_under_peft(name, precision, tmp_path):
    path = shipped.built_by_genai(name, precision, tmp_path)
    trainer = adapted(path, "next_token")
    module = with_weights_of(shipped.module(name), path)
    assert_trains_as_peft(trainer, module, name, tmp_path, 3e-2 if precision == "fp16" else 2e-4)


@pytest.mark.parametrize("name", [*DECODERS, "bert", "vit"])
def test_every_weight_gets_pytorchs_gradient(name, tmp_path):
    (batch, loss, arguments), module = case(name), shipped.module(name)
    path = shipped.exported(f"{name}/fp32/model.onnx", tmp_path)
    trainer = oo.Trainer(path, oo.SGD(lr=1), loss=loss, recompute=name != "vit")
    assert_steps_as(trainer, module, batch, arguments)


def assert_steps_as(trainer, module, batch, arguments):
    """Under SGD at a rate of 1. Weights are told by their values, since exporters rename them."""
    before = {key: np.array(values) for key, values in trainer.params.items()}
    assert_close(trainer.step(*batch), backward(module, arguments))
    for key, weights in module.named_parameters():
        if weights.requires_grad:
            [(ours, turn)] = {
                own: turn
                for own, values in before.items()
                for turn in (np.transpose, np.asarray)
                if np.array_equal(turn(values).squeeze(), weights.detach().squeeze())
            }.items()
            change = turn(before[ours] - trainer.params[ours]).reshape(weights.shape)
            if key.endswith(("embed_tokens.weight", "word_embeddings.weight")):
                change[0] = weights.grad[0]  # The older exporter drops `padding_idx`.
            np.testing.assert_allclose(change, weights.grad, atol=1e-5, err_msg=key)
