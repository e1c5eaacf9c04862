"""Tiny models of the kinds that people ship, and the files that real exporters make of them.

optimum needs an older `transformers` than the tests have, so its files are kept in an archive. To
write that again, run this file where `optimum-onnx` is installed.
"""

import io
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import tokenizers
import torch
import transformers

from ort_optim.autodiff import blockwise
from ort_optim.ir import edges, nodes
from ort_optim.model.layers import attention, products
from ort_optim.recorder import make_model

ARCHIVE = Path(__file__).parent / "data" / "optimum.tar.xz"
WORDS = 64

_LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
_LAYERS |= {"num_attention_heads": 2}
_TEXT = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = {**_LAYERS, **_TEXT, "num_key_value_heads": 1, "head_dim": 16}
_DECODER |= {"max_position_embeddings": 64}
_WHISPER = {
    f"{side}_{option}": size
    for side in ("encoder", "decoder")
    for option, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 64))
}
MODELS = {
    "llama": ("LlamaForCausalLM", {**_DECODER, "tie_word_embeddings": True}),
    "qwen": ("Qwen2ForCausalLM", _DECODER),
    "qwen3": ("Qwen3ForCausalLM", _DECODER),
    "gemma": ("GemmaForCausalLM", _DECODER),
    "gemma2": ("Gemma2ForCausalLM", {
        **_DECODER, "sliding_window": 4, "query_pre_attn_scalar": 16,
        "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0,
    }),
    "bert": ("BertForSequenceClassification", {
        **_LAYERS, **_TEXT, "max_position_embeddings": 64, "num_labels": 3,
        "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0,
    }),
    "vit": ("ViTForImageClassification", {
        **_LAYERS, "image_size": 8, "patch_size": 4, "num_labels": 3,
    }),
    "whisper": ("WhisperForConditionalGeneration", {
        **_TEXT, **_WHISPER, "d_model": 32, "num_mel_bins": 8, "max_target_positions": 32,
        "decoder_start_token_id": 1, "suppress_tokens": None, "begin_suppress_tokens": None,
    }),
}  # fmt: skip
_VIT = [
    *[
        (f"attention.{own[0]}_proj", f"attention.attention.{own}")
        for own in ("query", "key", "value")
    ],
    *[("attention.o_proj", "attention.output.dense"), ("vit.layers.", "vit.encoder.layer.")],
    *[("mlp.fc1", "intermediate.dense"), ("mlp.fc2", "output.dense")],
]
FOR_OPTIMUM = {"attn_logit_softcapping": None}  # Its attention leaves out Gemma 2's cap.
# The model builder takes any layer that is as wide as the vocabulary for the output layer.
FOR_GENAI = {"vocab_size": 96}
_TASKS = {
    "bert": "text-classification",
    "vit": "image-classification",
    "whisper": "automatic-speech-recognition-with-past",
}


def module(name, **changes):
    """Its weights follow from their names, and are exact in every type of 16 bits."""
    kind, options = getattr(transformers, MODELS[name][0]), MODELS[name][1]
    made = kind._from_config(
        kind.config_class(**options | changes), attn_implementation="eager"
    ).eval()
    with torch.no_grad():
        for key, weights in made.named_parameters():
            if key.endswith("encoder.embed_positions.weight"):
                weights.copy_((weights * 4).round() / 4)
                continue
            values = (
                np.random.default_rng(list(older_name(key).encode())).integers(-7, 8, weights.shape)
                / 32
            )
            is_scale = "norm" in key.lower() and key.endswith("weight") and "gemma" not in name
            weights.copy_(torch.from_numpy(values + is_scale))
    return made


def _replaced(name, pairs):
    for old, new in pairs if name.startswith("vit.") else ():
        name = name.replace(old, new)
    return name


def older_name(name):
    """What the `transformers` that optimum needs calls a module."""
    return _replaced(name, _VIT)


def newer_name(name):
    return _replaced(name, (pair[::-1] for pair in _VIT))


def exported(name, folder):
    """Copy one file out of the archive: `llama/fp16/model.onnx`, for example."""
    path = Path(folder) / name.replace("/", "-")
    if not _FILES:
        with tarfile.open(ARCHIVE) as archive:
            _FILES.update({member.name: archive.extractfile(member).read() for member in archive})
    path.write_bytes(_FILES[name])
    return path


_FILES = {}


def converted(name, form, folder):
    """That file in a `form` that optimum writes, or that Transformers.js makes with ORT's tools."""
    from onnxruntime.quantization import matmul_bnb4_quantizer, matmul_nbits_quantizer
    from onnxruntime.transformers import float16, optimizer

    own = form in ("fp16", "bf16") and not name.startswith("whisper")
    path = exported(name.replace("/", f"/{form if own else 'fp32'}/"), folder)
    if own or form == "fp32":
        return path
    model = onnx.load(path)
    if form == "optimized":
        model = optimizer.optimize_model(str(path), num_heads=2, hidden_size=32, opt_level=0).model
    elif form != "fp16":
        if form == "bnb4":
            quantizer = matmul_bnb4_quantizer.MatMulBnb4Quantizer(model, 1, block_size=64)
        else:
            quantizer = matmul_nbits_quantizer.MatMulNBitsQuantizer(
                model, block_size=32, is_symmetric=True
            )
        quantizer.process()
        model = quantizer.model.model
    if form.endswith("16"):
        model = float16.convert_float_to_float16(model, keep_io_types=True)
    onnx.save(model, path)
    return path


def built_by_genai(name, precision, folder, **options):
    """The model builder's file, beside its configuration."""
    from onnxruntime_genai.models import builder

    source, result = Path(folder) / "source", Path(folder) / "genai"
    module(name, **FOR_GENAI).save_pretrained(source)
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({chr(48 + i): i for i in range(WORDS)}, [])
    )
    special = {"pad_token": "0", "bos_token": "1", "eos_token": "2"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(
        source
    )
    result.mkdir()
    provider = "cpu" if precision in ("fp32", "int4") else "cuda"
    arguments = "", str(source), str(result), precision, provider, str(Path(folder) / "cache")
    pairs = [f"{key}={value}" for key, value in {"hf_token": "false", **options}.items()]
    builder.create_model(*arguments, **builder.parse_extra_options(*arguments, pairs))
    return result / "model.onnx"


def use_small_blocks(monkeypatch):
    """So that a tiny model goes through each loop several times."""
    for owner, name, size in (
        *((blockwise, "MANY_CLASSES", 8), (blockwise, "LOGITS", 0), (blockwise, "_FEWEST", 5)),
        *((attention, "_ROWS", 4), (products, "_TILE", 600)),
    ):
        monkeypatch.setattr(owner, name, size)


def dequantized(model):
    """Each matrix of 4 bits as ORT computes with it, a row for each output."""
    stored = {t.name: t for graph in edges.graphs(model.graph) for t in graph.initializer}
    for node in edges.walk(model.graph.node):
        if node.op_type in ("MatMulNBits", "MatMulBnb4"):
            options = nodes.attributes(node) | {"domain": node.domain}
            options.pop("accuracy_level", None)  # That would round the activations to 8 bits.
            arrays = {
                name: onnx.numpy_helper.to_array(stored[name]) for name in node.input[1:4] if name
            }
            tensors = [
                onnx.numpy_helper.from_array(a if a.dtype == np.uint8 else a.astype("f"), name)
                for name, a in arrays.items()
            ]
            x, y = (onnx.helper.make_tensor_value_info(name, 1, None) for name in "xy")
            product = onnx.helper.make_node(node.op_type, ["x", *arrays], ["y"], **options)
            graph = onnx.helper.make_graph([product], "product", [x], [y], tensors)
            session = onnxruntime.InferenceSession(make_model(graph).SerializeToString())
            yield session.run(None, {"x": np.eye(options["K"], dtype="f")})[0].T.copy()


def _write_archive():
    from optimum.exporters.onnx import main_export

    with tempfile.TemporaryDirectory() as root, tarfile.open(ARCHIVE, "w:xz") as archive:
        for name in MODELS:
            module(name).save_pretrained(source := Path(root) / name)
            for dtype in ("fp32", "fp16", "bf16"):
                task = _TASKS.get(name, "text-generation-with-past")
                try:
                    main_export(str(source), source / dtype, task, dtype=dtype, do_validation=False)
                except Exception as error:  # It opens each file in ORT, whose CPU lacks bfloat16.
                    print(name, dtype, str(error)[:200])
                for path in sorted((source / dtype).glob("*.onnx")):
                    data = onnx.load(path).SerializeToString()
                    member = tarfile.TarInfo(str(path.relative_to(root)))
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))


if __name__ == "__main__":
    _write_archive()
