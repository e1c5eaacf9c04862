"""One request to an exported model on plain ORT: on 10M raw ids, beside row numbers."""

from __future__ import annotations

import tempfile
from pathlib import Path

import click_model
import numpy as np
import onnxruntime
from click_model import RULES, TABLES
from harness import Step, interleave, report, zipf

import ort_optim as oo

ROWS, REQUESTS = 10_000_000 // TABLES, 512


def requests(threads: int) -> None:
    random, options = np.random.default_rng(0), onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    ids, sessions = random.integers(-(2**63), 2**63, ROWS), {}
    with tempfile.TemporaryDirectory() as name:
        model, path = click_model.write_model(Path(name), ROWS, 1), Path(name) / "served.onnx"
        for kind, keys in (("row numbers", {}), ("raw ids", {"table*": oo.Keys(ids=ids)})):
            trainer = oo.Trainer(model, RULES, loss="bce_with_logits", keys=keys)
            for tables in (None, "int8", "int4") if keys else (None,):
                trainer.export(path, tables=tables)
                sessions[kind + f", {tables}" * bool(tables)] = onnxruntime.InferenceSession(
                    path, options
                )

    def asking(kind: str, rows: np.ndarray) -> Step:
        given = rows if kind == "row numbers" else ids[rows]
        feeds = [{f"ids{i}": column for i, column in enumerate(own)} for own in given]
        for feed in feeds:  # ORT maps a large model's file, and reads each page at its first use.
            sessions[kind].run(None, feed)
        return lambda call: sessions[kind].run(None, feeds[call % REQUESTS])

    for size in (1, 100, 1000):
        rows = zipf(random, ROWS, (REQUESTS, TABLES, size))
        seconds = interleave({kind: asking(kind, rows) for kind in sessions}, calls=64)
        plain = seconds.pop("row numbers")
        for kind, own in seconds.items():
            report(
                f"a request of {size:,}, {kind}",
                own,
                "row numbers",
                plain,
                at_most=1.5 if kind == "raw ids" else None,
            )
