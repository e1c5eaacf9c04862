"""Record the cases that every host is held to, with PyTorch's losses and weights.

python tests/hosts/record.py
"""

from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

from ort_optim.torch import export

CASES = Path(__file__).parents[1] / "data" / "cases"


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.head = nn.Embedding(12, 4, padding_idx=0), nn.Linear(4, 1)
        self.history = nn.EmbeddingBag(30, 4, mode="mean")

    def forward(self, user, films):
        return self.head(self.users(user) * self.history(films))


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU(),
            nn.MaxPool2d(2), nn.Conv2d(4, 4, 3, groups=4), nn.Flatten(), nn.Linear(4, 3),
        )  # fmt: skip

    def forward(self, images):
        return self.layers(images)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(20, 32), nn.Linear(32, 20)
        self.layer = nn.TransformerEncoderLayer(32, 2, 32, 0.0, "gelu", batch_first=True)

    def forward(self, ids):
        return self.head(self.layer(self.words(ids)))


def ratings(n):
    inputs = {"user": torch.randint(12, (n,)), "films": torch.randint(30, (n, 3))}
    return inputs, torch.rand(n, 1).round()


def images(n):
    return {"images": torch.randn(n, 2, 6, 6)}, torch.randint(3, (n,))


def sentences(n):
    return {"ids": torch.randint(20, (n, 5))}, torch.randint(-3, 20, (n, 5)).clamp(-1)


def tokens(logits, target):
    return nn.functional.cross_entropy(logits.transpose(1, 2), target)


def without_traces(graph):
    """They hold the paths of the machine that exported it."""
    for node in graph.node:
        kept = [entry for entry in node.metadata_props if not entry.key.endswith("stack_trace")]
        node.ClearField("metadata_props")
        node.metadata_props.extend(kept)
        for attribute in node.attribute:
            without_traces(attribute.g)


def record(name, module, batch, loss_of, optimizer, clip_norm=None):
    model = export(module, tuple(batch(3)[0].values()))
    without_traces(model.graph)
    onnx.save(model, CASES / f"{name}.onnx")
    arrays, losses = {}, []
    for step, size in enumerate([6, 4, 7, 6]):
        inputs, target = batch(size)
        target[target == -1] = -100
        optimizer.zero_grad()
        (loss := loss_of(module(**inputs), target)).backward()
        if clip_norm:
            nn.utils.clip_grad_norm_(module.parameters(), clip_norm)
        optimizer.step()
        losses.append(loss.item())
        arrays |= {f"{step}/{key}": x for key, x in (inputs | {"target": target}).items()}
    arrays |= {f"weights/{k}": x for k, x in module.state_dict().items() if x.is_floating_point()}
    prediction = module.eval()(**inputs).detach()
    np.savez(CASES / f"{name}.npz", losses=losses, prediction=prediction, **arrays)


if __name__ == "__main__":
    torch.manual_seed(0)
    module, loss = Recommender(), nn.BCEWithLogitsLoss()
    record("recommender", module, ratings, loss, torch.optim.Adagrad(module.parameters(), 0.2))
    module, loss = Convolutional(), nn.CrossEntropyLoss()
    optimizer = torch.optim.AdamW(module.parameters(), 0.05, eps=1e-4, weight_decay=0.1)
    record("cnn", module, images, loss, optimizer)
    module = Transformer()
    record("transformer", module, sentences, tokens, torch.optim.SGD(module.parameters(), 0.5), 0.5)
