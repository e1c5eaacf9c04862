"""Serve a page on which you rate films, and a model of your taste trains in the browser.

    scripts/page

The films' factors are trained here, on MovieLens, and are frozen in the bundle. The page trains the
viewer's own factors, and keeps the ratings in the browser. This server only gives files.
"""

from __future__ import annotations

import argparse
import json
import shutil
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import movielens
import numpy as np
import onnx
from recommender import BATCH, FACTORS, build_model

import ort_optim as oo

FILMS, MEAN = 1500, 3.5
PACKAGE = Path(__file__).parents[1] / "hosts" / "js"
RUNTIME = ["ort.wasm.min.mjs", "ort.webgpu.min.mjs"] + [
    f"ort-wasm-simd-threaded{build}.{kind}"
    for build in ("", ".asyncify")
    for kind in ("mjs", "wasm")
]

VIEWER = """
<ir_version: 9, opset_import: ["" : 18]>
viewer (int64[batch] film) => (float[batch] stars) {
    factors = Gather (film_factors, film)
    usual = Gather (film_stars, film)
    affinity = MatMul (factors, taste)
    stars = Sum (affinity, usual, generosity)
}
"""


def write_site(folder: Path) -> None:
    random, table = np.random.default_rng(0), movielens.load_table()
    train, test = movielens.load_ratings()
    model = build_model(*movielens.counts(train, test), MEAN, random)
    everyone = oo.Trainer(model, oo.RowwiseAdagrad(lr=0.08), loss="loss")
    for b in (b for _ in range(8) for b in train.batches(BATCH, random)):
        everyone.step({"user": b.users, "item": b.items, "rating": b.ratings})

    titles = table.groupby("movieId")[["title", "year"]].first()
    popular = np.argsort(-np.bincount(train.items), kind="stable")[:FILMS]
    weights = {
        "film_factors": everyone.params["item_factors"][popular],
        "film_stars": everyone.params["item_bias"][popular] + MEAN,
        "taste": np.zeros(FACTORS, np.float32),
        "generosity": np.zeros(1, np.float32),
    }
    model = onnx.parser.parse_model(VIEWER)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in weights.items())
    rules = oo.SGD(lr=0.05, weight_decay=0.02)
    oo.Trainer(model, rules, frozen=["film_*"]).bundle(folder / "bundle")

    names = [f"{title} ({year:.0f})" for title, year in titles.iloc[popular].to_numpy()]
    (folder / "films.json").write_text(json.dumps(names))
    shutil.copytree(Path(__file__).with_name("page"), folder, dirs_exist_ok=True)
    shutil.copytree(PACKAGE / "src", folder / "ort-optim", dirs_exist_ok=True)
    for name in RUNTIME:
        shutil.copy(PACKAGE / "node_modules/onnxruntime-web/dist" / name, folder)


class Files(SimpleHTTPRequestHandler):
    extensions_map = {".js": "text/javascript", ".mjs": "text/javascript"}  # noqa: RUF012

    def end_headers(self) -> None:
        """The browser then lets neither the page nor its worker reach any other server."""
        self.send_header("Content-Security-Policy", "default-src 'self' 'wasm-unsafe-eval'")
        self.send_header("Cache-Control", "no-cache")
        super().end_headers()

    def log_message(self, *_: object) -> None:
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--out", type=Path, default=Path("out/page"))
    args = parser.parse_args()
    write_site(args.out)
    with ThreadingHTTPServer(
        ("127.0.0.1", args.port), partial(Files, directory=args.out)
    ) as server:
        print(f"Open http://127.0.0.1:{server.server_port}/", flush=True)
        with suppress(KeyboardInterrupt):
            server.serve_forever()


if __name__ == "__main__":
    main()
