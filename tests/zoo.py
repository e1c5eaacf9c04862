"""Tiny models of well-known architectures. Each maker returns a module and a maker of batches."""

import pytest

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

ZOO = {}


def model(maker):
    ZOO[maker.__name__] = maker
    return maker


def ids(*shape, low=0):
    return torch.randint(low, 20, shape)


def bags(size):
    """Ids, and the start of each bag. The first bag is empty."""
    lengths = torch.randint(0, 4, (size,)) * (torch.arange(size) > 0) + (torch.arange(size) == 1)
    return ids(int(lengths.sum())), lengths.cumsum(0) - lengths


class DLRM(nn.Module):
    def __init__(self):
        super().__init__()
        self.bottom = nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 4), nn.ReLU())
        self.history, self.tags = nn.EmbeddingBag(20, 4, mode="sum"), nn.EmbeddingBag(20, 4)
        self.top = nn.Sequential(nn.Linear(7, 6), nn.ReLU(), nn.Linear(6, 1))

    def forward(self, dense, history, offsets, tags):
        x = self.bottom(dense)
        fields = torch.stack([x, self.history(history, offsets), self.tags(tags)], 1)
        pairs = torch.bmm(fields, fields.transpose(1, 2))[:, [1, 2, 2], [0, 0, 1]]
        return self.top(torch.cat([x, pairs], 1))


@model
def dlrm():
    return DLRM(), lambda n: dict(
        zip(
            ("dense", "history", "offsets", "tags"),
            (torch.randn(n, 5), *bags(n), ids(n, 3)),
            strict=True,
        )
    )


class DCN(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(20, 3) for _ in range(2))
        self.cross = nn.ModuleList(nn.Linear(6, 6) for _ in range(2))
        self.deep = nn.Sequential(nn.Linear(6, 5, bias=False), nn.BatchNorm1d(5), nn.ReLU())
        self.head = nn.Linear(11, 1)

    def forward(self, fields):
        x = first = torch.cat([t(i) for t, i in zip(self.tables, fields.unbind(1), strict=True)], 1)
        for layer in self.cross:
            x = first * layer(x) + x
        return self.head(torch.cat([x, self.deep(first)], 1)).squeeze(-1)


@model
def dcn():
    return DCN(), lambda n: {"fields": ids(n, 2)}


class SASRec(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.positions = nn.Embedding(20, 8), nn.Embedding(6, 8)
        self.block = nn.TransformerEncoderLayer(8, 2, 12, 0.0, batch_first=True, norm_first=True)
        self.norm = nn.LayerNorm(8)

    def forward(self, history):
        x = self.items(history) * 8**0.5 + self.positions(torch.arange(6))
        x = self.block(x, torch.ones(6, 6, dtype=torch.bool).triu(1))
        return self.norm(x)[:, -1] @ self.items.weight.T


@model
def sasrec():
    return SASRec(), lambda n: {"history": ids(n, 6)}


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.items, self.layer = nn.Embedding(20, 5), layer
        self.head = nn.Linear(4 * (1 + layer.bidirectional), 20)

    def forward(self, history):
        return self.head(self.layer(self.items(history))[0][:, -1])


@model
def gru4rec():
    return Recurrent(nn.GRU(5, 4, 2, batch_first=True)), lambda n: {"history": ids(n, 6)}


@model
def bilstm():
    layer = nn.LSTM(5, 4, batch_first=True, bidirectional=True)
    return Recurrent(layer), lambda n: {"history": ids(n, 6)}


class Named(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, images):
        return self.layers(images)


def images(size, name="images"):
    return lambda n: {name: torch.randn(n, 3, size, size)}


@model
def cnn():
    return Named(
        nn.Conv2d(3, 4, 3, padding="same"), nn.Mish(), nn.MaxPool2d(2, ceil_mode=True),
        nn.Conv2d(4, 8, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 8), nn.SiLU(),
        nn.PixelShuffle(2), nn.AvgPool2d(3, 2, 1, ceil_mode=True), nn.AdaptiveAvgPool2d(1),
        nn.Flatten(), nn.Linear(2, 3),
    ), images(9)  # fmt: skip


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(inputs, outputs):
            conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
            return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.LeakyReLU())

        self.down, self.middle, self.bottom = block(3, 4), block(4, 6), block(6, 6)
        self.grow, self.up, self.out = (
            nn.ConvTranspose2d(12, 4, 2, 2),
            block(8, 4),
            nn.Conv2d(4, 1, 1),
        )

    def forward(self, images):
        a = self.down(images)
        b = self.middle(F.max_pool2d(a, 2))
        c = F.interpolate(self.bottom(F.avg_pool2d(b, 2)), scale_factor=2.0, mode="bilinear")
        return self.out(self.up(torch.cat([self.grow(torch.cat([b, c], 1)), a], 1)))


@model
def unet():
    return UNet(), images(8)


class Wrapped(nn.Module):
    """A model of `transformers`, with one input and one output."""

    def __init__(self, inner, call=lambda inner, x: inner(x)):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, x):
        return self.call(self.inner, x)[0]


def pretrained(family, head, call=None, **options):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{family}Config")(**options)
    for name in vars(config):
        if "drop" in name and isinstance(getattr(config, name), float):
            setattr(config, name, 0.0)
    config.use_cache = False
    return Wrapped(getattr(transformers, family + head)(config), *filter(None, [call]))


SMALL = {
    "hidden_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 12,
}
CLASSES = "ForImageClassification"


def tokens(n):
    return {"x": ids(n, 6, low=1)}


@model
def resnet():
    options = {"embedding_size": 4, "hidden_sizes": [8, 12], "depths": [1, 1]}
    return pretrained("ResNet", CLASSES, **options), images(24, "x")


@model
def mobilenet():
    options = {"depth_multiplier": 0.1, "output_stride": 8, "hidden_act": "relu6"}
    return pretrained("MobileNetV2", CLASSES, finegrained_output=False, **options), images(32, "x")


@model
def vit():
    return pretrained("ViT", CLASSES, image_size=8, patch_size=4, **SMALL), images(8, "x")


@model
def dinov2():
    """Its position table is for another size of image, and so is resized."""
    return pretrained("Dinov2", CLASSES, image_size=20, patch_size=4, **SMALL), images(12, "x")


@model
def wav2vec2():
    options = {"conv_dim": [6, 6], "conv_kernel": [10, 3], "conv_stride": [5, 2], "vocab_size": 7}
    options |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    module = pretrained("Wav2Vec2", "ForCTC", mask_time_prob=0.0, **options, **SMALL)
    return module, lambda n: {"x": torch.randn(n, 90)}


@model
def whisper():
    sides = {"layers": 1, "attention_heads": 2, "ffn_dim": 12}
    options = {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in sides.items()}
    options |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
    options |= {"vocab_size": 20, "num_mel_bins": 5, "d_model": 8, "max_source_positions": 6}

    def call(inner, x):
        words = x[:, :4].argmax(2) + 1
        return inner(x, decoder_input_ids=words, decoder_attention_mask=torch.ones_like(words))

    module = pretrained(
        "Whisper", "ForConditionalGeneration", call, decoder_start_token_id=0, **options
    )
    module.inner.model.encoder.embed_positions.requires_grad_()
    return module, lambda n: {"x": torch.randn(n, 5, 12)}


@model
def gpt2():
    options = {"n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 9, "vocab_size": 20}

    def call(inner, x):
        return inner(x, attention_mask=torch.ones_like(x))

    return pretrained(
        "GPT2", "LMHeadModel", call, bos_token_id=0, eos_token_id=0, **options
    ), tokens


@model
def llama():
    """The first tokens of some rows are padding, and so attend to nothing."""

    def call(inner, x):
        return inner(x, attention_mask=(x > 9).long().cumsum(1).clamp(max=1))

    return pretrained(
        "Llama", "ForCausalLM", call, vocab_size=20, num_key_value_heads=1, **SMALL
    ), tokens


@model
def t5():
    options = {
        "d_model": 8,
        "d_kv": 4,
        "d_ff": 12,
        "num_layers": 1,
        "num_heads": 2,
        "vocab_size": 20,
    }

    def call(inner, x):
        return inner(x, decoder_input_ids=x[:, :4])

    return pretrained("T5", "ForConditionalGeneration", call, **options), tokens
