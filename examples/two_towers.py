"""From a Parquet file to a served recommender: two towers on MovieLens's raw ids.

    python examples/two_towers.py

It trains on the history, exports the user's tower at 8 bits, and sends it a day's changes.
"""

from __future__ import annotations

import tempfile
from pathlib import Path

import movielens
import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

import ort_optim as oo
from ort_optim.torch import export


class Towers(nn.Module):
    def __init__(self) -> None:
        super().__init__()  # The tables grow as ids arrive.
        self.users, self.films = nn.Embedding(100, 64), nn.Embedding(100, 64)
        self.genres = nn.EmbeddingBag(20, 64)
        for table in self.parameters():
            nn.init.normal_(table, std=0.05)

    def forward(
        self, user: Tensor, film: Tensor, genres: Tensor, offsets: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self.users(user), self.films(film) + self.genres(genres, offsets)


def batches(table: pd.DataFrame, seed: int = 0) -> list[pd.DataFrame]:
    rows = table.sample(frac=1, random_state=seed)
    return [rows.iloc[start : start + 512] for start in range(0, len(rows), 512)]


def main(folder: Path) -> None:
    table = movielens.load_table().rename(columns={"userId": "user", "movieId": "film"})
    table["genres"], table["day"] = (
        table["genres"].astype(str).str.split("|"),
        table["timestamp"] // 86_400,
    )
    table["views"] = table.groupby("film")["film"].transform("size")  # How often it is sampled.
    table[["user", "film", "genres", "views", "day"]].to_parquet(folder / "ratings.parquet")

    table = pd.read_parquet(folder / "ratings.parquet")
    is_latest = table["day"] == table["day"].max()
    held_out = table[~is_latest].sample(frac=0.1, random_state=0)
    history, today = table[~is_latest].drop(held_out.index), table[is_latest]

    torch.manual_seed(0)
    ids, outputs = torch.arange(2), ["user_vector", "film_vector"]
    model = export(Towers(), (ids, ids, torch.arange(3), ids), output_names=outputs)
    loss = oo.Loss("in_batch_softmax", output=outputs, items="film", frequencies="views")
    rule = oo.RowwiseAdagrad(lr=0.05, weight_decay=3e-4)
    trainer = oo.Trainer(model, rule, loss=loss, keys={"*": oo.Keys()})
    measures = trainer.fit(
        lambda epoch: batches(history, epoch),
        epochs=3,
        validation=batches(held_out),
        metrics=["recall@10"],
    )
    popular = held_out["film"].isin(history["film"].value_counts().index[:10]).mean()
    recall = measures["val_recall@10"][-1]
    print(f"recall@10 is {recall:.4f}, and the most popular films get {popular:.4f}")

    trainer.save(folder / "base", weights_only=True)
    trainer.export(folder / "users.onnx", outputs=["user_vector"], tables="int8")
    server = oo.Replica(folder / "users.onnx")

    trainer.fit(batches(today))
    trainer.save(folder / "today", weights_only=True, changes_only=True)
    request = {"user": today["user"].unique().astype(np.int64)}
    expected = trainer.predict(request, "user_vector")
    before = np.abs(server.run(None, request)[0] - expected).max()
    server.apply(folder / "today")
    after = np.abs(server.run(None, request)[0] - expected).max()
    size = (folder / "today").stat().st_size / 1e3
    print(
        f"{size:.0f} kB of changes bring the server from {before:.4f} to {after:.4f} of the trainer"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
