"""Files as people ship them: losses and gradients against PyTorch, and adapters against PEFT."""

import copy

import numpy as np
import onnx
import onnxruntime
import pytest
from autodiff.harness import assert_close, normal, session

import ort_optim as oo

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")
shipped = pytest.importorskip("shipped_models")

IDS = np.random.default_rng(0).integers(3, shipped.WORDS, (3, 9))
MASK = np.ones_like(IDS)
MASK[1, 6:] = MASK[2, :2] = 0
TEXT = {"input_ids": IDS * MASK, "attention_mask": MASK}
WORDS = {"input_ids": IDS, "attention_mask": 1 + 0 * IDS, "token_type_ids": IDS % 2}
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
    batch = (  # ORT's optimizer counts on padding at the end.
        {
            key: np.where(np.c_[MASK[:, :6] * 0 + 1, MASK[:, 6:]], own, 0)
            for key, own in WORDS.items()
        }
        if name == "bert"
        else {"pixel_values": normal(3, 3, 8, 8)}
    )
    return (batch, CLASSES), "cross_entropy", batch | {"labels": CLASSES}


def backward(module, arguments):
    loss = module(**{key: torch.from_numpy(array) for key, array in arguments.items()}).loss
    loss.backward()
    return loss.item()


def with_weights_of(module, *paths):
    """Give each linear layer what ORT makes of the quantized matrix nearest to its own."""
    found = [matrix for path in paths for matrix in shipped.dequantized(onnx.load(path))]
    for layer in module.modules():
        if isinstance(layer, torch.nn.Linear):
            own = layer.weight.detach().numpy()
            parts = [m[at : at + len(own)] for m in found for at in range(0, len(m), 16)]
            near = [m for m in parts if m.shape == own.shape and np.abs(m - own).max() < 0.05]
            layer.weight = torch.nn.Parameter(torch.from_numpy(near[0] if near else own.copy()))
    if any(node.op_type == "GatherBlockQuantized" for node in onnx.load(paths[0]).graph.node):
        module.get_input_embeddings().weight = module.get_output_embeddings().weight
    return module


def adapted(source, loss, **options):
    """A trainer whose adapters change the model."""
    options = {"lora": oo.LoRA(rank=2, alpha=3)} | options
    trainer = oo.Trainer(source, oo.SGD(lr=0.1), loss=loss, threads=1, **options)
    for seed, name in enumerate(name for name in trainer.params if name.endswith("lora_B")):
        trainer.params[name] = normal(*trainer.params[name].shape, seed=seed) / 8
    return trainer


def assert_trains_as_peft(trainer, module, name, folder, tolerance=2e-4, rename=shipped.newer_name):
    """Returns PEFT's model."""
    batch, _, arguments = case(name)
    trainer.export_adapter(folder / "adapter", rename=rename)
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
    module = with_weights_of(shipped.module(name, **shipped.FOR_OPTIMUM), path)
    for kernels in ("fused", "portable") if name == "llama" else ("fused",):
        trainer = adapted(path, case(name)[1], kernels=kernels)
        tolerance = 2e-2 if "16" in form else 2e-4
        assert_trains_as_peft(trainer, copy.deepcopy(module), name, tmp_path, tolerance)
    assert "Attention" in trainer.summary()


@pytest.mark.parametrize(
    ("name", "precision"),
    [*((name, "int4") for name in DECODERS), ("llama", "fp32"), ("qwen", "fp16")],
)
def test_genais_files_train_as_under_peft(name, precision, tmp_path):
    path = shipped.built_by_genai(name, precision, tmp_path)
    trainer = adapted(path, "next_token")
    module = with_weights_of(shipped.module(name, **shipped.FOR_GENAI), path)
    # The builder rounds the scale of Gemma's embedding to three digits.
    tolerance = 3e-2 if precision == "fp16" else 5e-3 if "gemma" in name else 2e-4
    assert_trains_as_peft(trainer, module, name, tmp_path, tolerance)


@pytest.mark.parametrize("name", [*DECODERS, "bert", "vit"])
def test_every_weight_gets_pytorchs_gradient(name, tmp_path):
    (batch, loss, arguments), module = case(name), shipped.module(name, **shipped.FOR_OPTIMUM)
    path = shipped.exported(f"{name}/fp32/model.onnx", tmp_path)
    trainer = oo.Trainer(path, oo.SGD(lr=1), loss=loss, recompute=name != "vit")
    assert_steps_as(trainer, module, batch, arguments)


def assert_steps_as(trainer, module, batch, arguments):
    """Under SGD at a rate of 1. Weights are told by their values, since exporters rename them."""
    before = {key: np.array(values) for key, values in trainer.params.items()}
    assert_close(trainer.step(*batch), backward(module, arguments))
    for key, weights in module.named_parameters():
        shift = "Gemma" in type(module).__name__ and "norm" in key  # The exporter has added it.
        if weights.requires_grad:
            [(ours, turn)] = {
                own: turn
                for own, values in before.items()
                for turn in (np.transpose, np.asarray)
                if np.array_equal(turn(values).squeeze(), weights.detach().squeeze() + shift)
            }.items()
            change = turn(before[ours] - trainer.params[ours]).reshape(weights.shape)
            if key.endswith(("embed_tokens.weight", "word_embeddings.weight")):
                change[0] = weights.grad[0]  # The older exporter drops `padding_idx`.
            np.testing.assert_allclose(change, weights.grad, atol=1e-5, err_msg=key)


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.inner = model

    def forward(self, input_ids, attention_mask):
        return self.inner(input_ids, attention_mask=attention_mask, use_cache=False).logits


def logits_of(module, ids=IDS):
    return module(torch.from_numpy(ids)).logits


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_adapters_find_their_modules_behind_the_newer_exporters_names(dtype, tmp_path):
    path, module = tmp_path / "model.onnx", shipped.module("qwen")
    torch.onnx.export(
        Logits(copy.deepcopy(module)).to(dtype).eval(), tuple(map(torch.from_numpy, TEXT.values())),
        path, input_names=list(TEXT), output_names=["logits"], verbose=False,
    )  # fmt: skip
    trainer = adapted(path, "next_token")
    assert any(name.startswith("val_") for name in trainer.params if "lora" in name)
    tolerance = 2e-4 if dtype == torch.float32 else 5e-2
    assert_trains_as_peft(trainer, module, "qwen", tmp_path, tolerance, lambda name: name[6:])
    other = oo.Trainer(path, oo.SGD(), loss="next_token", lora=oo.LoRA(rank=2))
    other.load_adapter(tmp_path / "adapter")  # The wrapper's name is not in the way.
    assert_close(other.evaluate(TEXT), trainer.evaluate(TEXT))


def from_peft(module, folder, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, lora_alpha=5, init_lora_weights=False, **options)
    theirs = peft.get_peft_model(module, config).eval()
    theirs.save_pretrained(folder)
    return theirs


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "v_proj"]},
        {"target_modules": "all-linear", "use_rslora": True},
        {
            "target_modules": ["k_proj", "up_proj"],
            "rank_pattern": {"k_proj": 1},
            "alpha_pattern": {"up_proj": 2},
        },
    ],
)
def test_pefts_adapters_load_and_generate_in_genai(options, tmp_path):
    genai = pytest.importorskip("onnxruntime_genai")
    path = shipped.built_by_genai("qwen", "fp32", tmp_path)
    theirs = from_peft(shipped.module("qwen", **shipped.FOR_GENAI), tmp_path / "peft", **options)
    trainer = adapted(path, "next_token", lora=oo.LoRA(rank=3))
    trainer.load_adapter(tmp_path / "peft")
    assert_close(trainer.predict({"input_ids": IDS}), logits_of(theirs))
    expected = theirs.generate(torch.from_numpy(IDS[:1]), max_length=20, eos_token_id=None)[0]

    def generated(adapter=None):
        model = genai.Model(str(path.parent))
        options = genai.GeneratorParams(model)
        options.set_search_options(max_length=20, do_sample=False)
        generator = genai.Generator(model, options)
        if adapter:
            (adapters := genai.Adapters(model)).load(str(adapter), "ours")
            generator.set_active_adapter(adapters, "ours")
        generator.append_tokens(IDS[0])
        while not generator.is_done():
            generator.generate_next_token()
        return list(generator.get_sequence(0))

    plain = generated()
    trainer.export_adapter(adapter := tmp_path / "ours.onnx_adapter", base=path)
    assert generated() == plain != generated(adapter) == expected.tolist()
    trainer.export(path)
    assert generated() == expected.tolist()
    assert not any("lora" in tensor.name for tensor in onnx.load(path).graph.initializer)


def test_one_base_model_runs_adapter_files_of_any_rank_and_alpha(tmp_path):
    path = shipped.converted("bert/model.onnx", "q4", tmp_path)
    base, batch = tmp_path / "base.onnx", case("bert")[0]
    for number, lora in enumerate((oo.LoRA(rank=2), oo.LoRA(rank=3, alpha=1))):
        trainer = adapted(path, "cross_entropy", lora=lora, train_only=["classifier.*"])
        trainer.step(*batch)
        trainer.export_adapter(file := tmp_path / "a.onnx_adapter", base=None if number else base)
        adapter, options = onnxruntime.LoraAdapter(), onnxruntime.RunOptions()
        adapter.Load(str(file))
        options.add_active_adapter(adapter)
        assert_close(session(base).run(None, batch[0], options)[0], trainer.predict(batch[0]))
    other = adapted(path, "cross_entropy", lora=oo.LoRA(rank=4))
    other.load_adapter(file)
    assert_close(other.predict(batch[0]), trainer.predict(batch[0]))
    # A head goes to PEFT and back too.
    module = with_weights_of(shipped.module("bert"), path)
    assert_trains_as_peft(trainer, module, "bert", tmp_path)
    other = adapted(path, "cross_entropy", lora=oo.LoRA(rank=4))
    other.load_adapter(tmp_path / "adapter")
    assert_close(other.predict(batch[0]), trainer.predict(batch[0]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_modules": ["q_proj"], "use_dora": True}, "not plain LoRA.*use_dora"),
        ({"target_modules": ["q_proj", "up_proj"]}, "up_proj.*among the LoRA's targets"),
        (
            {"target_modules": ["q_proj"], "rank_pattern": {"1.self_attn.q_proj": 4}},
            r"LoRA\(rank=4",
        ),
    ],
)
def test_an_adapter_that_does_not_fit_changes_nothing(options, message, tmp_path):
    from_peft(shipped.module("llama"), tmp_path / "peft", **options)
    path = shipped.exported("llama/fp32/model.onnx", tmp_path)
    trainer = adapted(path, "next_token", lora=oo.LoRA(rank=2, targets=["q_proj"]))
    before = trainer.evaluate(TEXT)
    with pytest.raises(ValueError, match=message):
        trainer.load_adapter(tmp_path / "peft")
    assert trainer.evaluate(TEXT) == before


def whisper(form, decoder, folder):
    names = "whisper/encoder_model.onnx", f"whisper/{decoder}.onnx"
    return [shipped.converted(name, form, folder) for name in names]


@pytest.mark.parametrize("form", ["fp32", "fp16", "q4", "q4f16"])
def test_an_encoder_and_a_merged_decoder_take_adapters_and_export_apart(form, tmp_path):
    # ORT's converter to float16 breaks a merged file.
    paths = whisper(form, "decoder_model" if "16" in form else "decoder_model_merged", tmp_path)
    trainer, tolerance = adapted(oo.joined(*paths), "next_token"), 3e-2 if "16" in form else 2e-4
    module = with_weights_of(shipped.module("whisper"), *paths)
    theirs = assert_trains_as_peft(trainer, module, "whisper", tmp_path, tolerance)
    assert sum("lora_A" in name for name in trainer.params) == 16

    sessions = []
    if "16" in form:
        return
    for part, given in zip(("encoder", "decoder"), paths, strict=True):
        trainer.export(path := tmp_path / f"{part}.onnx", part=part)
        ours, original = (onnx.load(own).graph for own in (path, given))
        for pair in ((ours.input, original.input), (ours.output, original.output)):
            assert all(a.name == b.name for a, b in zip(*pair, strict=True))
        sessions.append(session(path))
    [batch] = case("whisper")[0]
    [states] = sessions[0].run(None, {"input_features": batch["input_features"]})
    feeds = {value.name: np.zeros((3, 2, 0, 16), "f") for value in sessions[1].get_inputs()}
    feeds |= {"input_ids": IDS[:, :-1], "encoder_hidden_states": states}
    feeds |= {"cache_position": np.array([8])} if "cache_position" in feeds else {}
    _, *cache = sessions[1].run(None, feeds | {"use_cache_branch": np.array([False])})
    names = [
        value.name.replace("present", "past_key_values") for value in sessions[1].get_outputs()
    ]
    feeds |= dict(zip(names[1:], cache, strict=True)) | {"input_ids": IDS[:, -1:]}
    last = sessions[1].run(None, feeds | {"use_cache_branch": np.array([True])})[0]
    expected = theirs(**{key: torch.from_numpy(own) for key, own in batch.items()}).logits
    assert_close(last, expected[:, -1:], tolerance)


@pytest.mark.parametrize("decoder", ["decoder_model", "decoder_model_merged"])
def test_all_of_an_encoder_and_a_decoder_trains(decoder, tmp_path):
    batch, loss, arguments = case("whisper")
    model = oo.joined(*whisper("fp32", decoder, tmp_path))
    trainer = oo.Trainer(model, oo.SGD(lr=1), loss=loss)
    assert_steps_as(trainer, shipped.module("whisper"), batch, arguments)


@pytest.mark.parametrize("newer", [False, True])
def test_a_text_encoder_and_its_decoder_share_their_embedding(newer, tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    sizes |= {"attn_implementation": "eager"}
    config = transformers.T5Config(
        vocab_size=shipped.WORDS, dropout_rate=0, use_cache=False, **sizes
    )
    module = transformers.T5ForConditionalGeneration(config).eval()

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.stack = module.encoder

        def forward(self, ids, mask):
            return self.stack(ids, attention_mask=mask)[0]

    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.decoder, self.lm_head = module.decoder, module.lm_head

        def forward(self, ids, states, mask):
            y = self.decoder(ids, encoder_hidden_states=states, encoder_attention_mask=mask)[0]
            return self.lm_head(y / 4)

    ids, mask = map(torch.from_numpy, TEXT.values())
    paths = tmp_path / "encoder.onnx", tmp_path / "decoder.onnx"
    names = ["input_ids", "encoder_hidden_states", "encoder_attention_mask"]
    for path, part, example, inputs, output in (
        (paths[0], Encoder().eval(), (ids, mask), list(TEXT), "last_hidden_state"),
        (paths[1], Decoder().eval(), (ids.clone(), torch.ones(3, 9, 16), mask), names, "logits"),
    ):
        options = {"input_names": inputs, "output_names": [output], "verbose": False}
        torch.onnx.export(part, example, path, dynamo=newer, optimize=False, **options)
    batch, labels = TEXT | {"decoder_input_ids": IDS}, np.c_[IDS[:, 1:], [-100] * 3]
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for _ in range(3):  # Each time from the files that the last one wrote.
        trainer = oo.Trainer(oo.joined(*paths), oo.SGD(lr=0.1), loss="next_token")
        optimizer.zero_grad()
        assert_close(trainer.step(batch), backward(module, batch | {"labels": labels}))
        optimizer.step()
        for path in paths:
            trainer.export(path, part=path.stem)
