"""Train a deep and cross network (DCN) on MovieLens with `Trainer`, and then with PyTorch.

    python examples/clicks.py

A rating of 4 or more is a click. A film's genres are a bag, and the deep part has BatchNorm and
dropout. Both runs start from the same weights and see the same batches; their dropout differs.
"""

from __future__ import annotations

import tempfile
import time
from pathlib import Path

import movielens
import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

import ort_optim as oo
from ort_optim.torch import export

WIDTH, BATCH, EPOCHS, RATE = 16, 256, 2, 0.03

Batch = tuple[dict[str, torch.Tensor], torch.Tensor]


class DeepCross(nn.Module):
    def __init__(self, users: int, films: int, genres: int) -> None:
        super().__init__()
        self.users, self.films = nn.Embedding(users, WIDTH), nn.Embedding(films, WIDTH)
        self.genres = nn.EmbeddingBag(genres, WIDTH, mode="mean")
        for table in (self.users, self.films, self.genres):
            nn.init.normal_(table.weight, std=0.05)
        self.cross = nn.ModuleList(nn.Linear(3 * WIDTH, 3 * WIDTH) for _ in range(2))
        self.deep = nn.Sequential(
            nn.Linear(3 * WIDTH, 64, bias=False), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.2)
        )
        self.head = nn.Linear(3 * WIDTH + 64, 1)

    def forward(
        self, user: torch.Tensor, film: torch.Tensor, genres: torch.Tensor, offsets: torch.Tensor
    ) -> torch.Tensor:
        features = torch.cat([self.users(user), self.films(film), self.genres(genres, offsets)], 1)
        crossed = features
        for layer in self.cross:
            crossed = features * layer(crossed) + crossed
        return self.head(torch.cat([crossed, self.deep(features)], 1)).squeeze(1)


def load_batches() -> tuple[list[Batch], Batch, tuple[int, int, int]]:
    """The training batches of every epoch, the held-out batch, and the sizes of the tables."""
    train, test = movielens.load_ratings()
    flags = movielens.load_table().groupby("movieId")["genres"].first().str.get_dummies("|")
    has_genre = flags.to_numpy(bool)

    def batch(part: movielens.Ratings) -> Batch:
        sample, genres = np.nonzero(has_genre[part.items])
        offsets = np.searchsorted(sample, np.arange(len(part.items)))
        columns = {"user": part.users, "film": part.items, "genres": genres, "offsets": offsets}
        clicks = torch.tensor(part.ratings >= 4, dtype=torch.float32)
        return {name: torch.tensor(column) for name, column in columns.items()}, clicks

    random = np.random.default_rng(0)
    batches = [batch(part) for _ in range(EPOCHS) for part in train.batches(BATCH, random)]
    return batches, batch(test), (*movielens.counts(train, test), has_genre.shape[1])


def main() -> None:
    batches, held, sizes = load_batches()

    def report(name: str, auc: float, start: float) -> None:
        seconds = time.perf_counter() - start
        print(f"{name}: AUC {auc:.4f} after {len(batches)} steps in {seconds:.1f} s")

    torch.manual_seed(0)
    module = DeepCross(*sizes)
    model = export(module, batches[0][0])
    trainer = oo.Trainer(model, oo.Adagrad(lr=RATE), loss="bce_with_logits")
    print(trainer.summary(), end="\n\n")
    start = time.perf_counter()
    history = trainer.fit(batches, validation=[held], metrics=["auc"])
    report("Trainer", history["val_auc"][-1], start)

    with tempfile.TemporaryDirectory() as folder:
        for tables in (None, "int8", "int4"):
            trainer.export(path := Path(folder) / "model.onnx", tables=tables)
            [scores] = oo.Replica(path).run(None, {n: x.numpy() for n, x in held[0].items()})
            auc, size = roc_auc_score(held[1], scores), path.stat().st_size / 1e3
            print(f"Served with {tables or 'float32'} tables: {auc:.4f}, from {size:.0f} kB")

    optimizer, start = torch.optim.Adagrad(module.parameters(), lr=RATE), time.perf_counter()
    for inputs, clicks in batches:
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(module(**inputs), clicks).backward()
        optimizer.step()
    report("PyTorch", roc_auc_score(held[1], module.eval()(**held[0]).detach()), start)


if __name__ == "__main__":
    main()
