"""Raw ids, a table in files, and saves, whole and of changed rows."""

from __future__ import annotations

import hashlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click_model
import numpy as np
import onnx
from harness import Step, interleave, report, zipf

import ort_optim as oo

KEYS, BATCHES = 10_000_000, 64


def _factors(folder: Path, rows: int) -> Path:
    """A product of two rows of width 64. The tables are sparse files."""
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 18]>
        factors (int64[b] user, int64[b] item) => (float[b] y) {
            p = Gather (users, user)
            q = Gather (items, item)
            both = Mul (p, q)
            columns = Constant <value_ints = [1]> ()
            y = ReduceSum <keepdims = 0> (both, columns)
        }""")
    users = np.random.default_rng(0).standard_normal((100_000, 64), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(users, "users"))
    items = model.graph.initializer.add(name="items", dims=(rows, 64), data_type=1, data_location=1)
    items.external_data.add(key="location", value="items")
    with open(folder / "items", "wb") as file:
        file.truncate(rows * 256)
    (folder / "factors.onnx").write_bytes(model.SerializeToString())
    return folder / "factors.onnx"


def _raw(rows: np.ndarray) -> np.ndarray:
    return rows * 0x1E3779B97F4A7C15 + 1


def _stepping(trainer: oo.Trainer, feeds: list[dict], labels: np.ndarray) -> Step:
    return lambda call: trainer.step(feeds[call % len(feeds)], labels[call % len(labels)])


def keys(threads: int) -> None:
    def compare(work: str, model: Path, tables: dict, feeds: list, labels: np.ndarray) -> None:
        """`tables` has each one's input and number of rows."""
        options = {"rules": click_model.RULES if len(tables) > 1 else oo.RowwiseAdagrad()}
        options["threads"] = threads
        steps = {"rows": _stepping(oo.Trainer(model, **options), feeds, labels)}
        inputs, sizes = {name for name, _ in tables.values()}, {}
        raw = [{n: _raw(a) if n in inputs else a for n, a in batch.items()} for batch in feeds]
        for limit in ("", ", with a capacity"):
            given = {
                name: oo.Keys(_raw(np.arange(rows)), rows if limit else None)
                for name, (_, rows) in tables.items()
            }
            trainer = oo.Trainer(model, keys=given, **options)
            steps[limit], sizes[limit] = _stepping(trainer, raw, labels), trainer._store.keys
        for step in steps.values():  # Every page that they use is in memory from here on.
            list(map(step, range(len(feeds))))
        times = interleave(steps, 12)
        for limit, maps in sizes.items():
            size = sum(own.nbytes for own in maps.values()) / KEYS
            title = f"{work}{limit}: {size:.1f} B a key"
            report(title, times[limit], "row numbers", times["rows"], at_most=1.3)

    with tempfile.TemporaryDirectory() as name:
        folder, rows = Path(name), KEYS // click_model.TABLES
        ids, labels = click_model.batches(rows, 1)
        feeds = [{f"ids{i}": column for i, column in enumerate(batch)} for batch in ids]
        tables = {f"table{i}": (f"ids{i}", rows) for i in range(click_model.TABLES)}
        compare("Recommender", click_model.write_model(folder, rows, 1), tables, feeds, labels)
        for size in (2048, 16384):
            feeds, labels = _ratings(KEYS, size)
            tables = {"items": ("item", KEYS)}
            compare(f"Factors, batch {size}", _factors(folder, KEYS), tables, feeds, labels)


def strings(threads: int, rows: int = 250_000) -> None:
    """Each batch has objects of its own, as it would from a file."""
    import pyarrow

    def texts(numbers: np.ndarray) -> np.ndarray:
        return np.array([f"{n:08x}" for n in (numbers * 2654435761 % 2**32).tolist()], object)

    ids, labels = click_model.batches(rows, 1)
    feeds = [{f"ids{i}": column for i, column in enumerate(batch)} for batch in ids]
    objects = [{name: texts(column) for name, column in batch.items()} for batch in feeds]
    forms = {"Python's": objects, "Arrow's": list(map(pyarrow.table, objects))}
    with tempfile.TemporaryDirectory() as name:
        model, options = click_model.write_model(Path(name), rows, 1), {"threads": threads}
        steps = {"rows": _stepping(oo.Trainer(model, click_model.RULES, **options), feeds, labels)}
        for form, batches in forms.items():
            keys = {f"table{i}": oo.Keys(texts(np.arange(rows)), rows) for i in range(len(ids[0]))}
            trainer = oo.Trainer(model, click_model.RULES, keys=keys, **options)
            steps[form] = _stepping(trainer, batches, labels)
    times = interleave(steps, 12)
    for form in forms:
        title = f"Recommender, {form} strings, with a capacity"
        report(title, times[form], "row numbers", times["rows"], at_most=1.3)


def _ratings(rows: int, size: int) -> tuple[list[dict], np.ndarray]:
    random = np.random.default_rng(0)
    users, items = zipf(random, 100_000, (BATCHES, size)), zipf(random, rows, (BATCHES, size))
    feeds = [{"user": user, "item": item} for user, item in zip(users, items, strict=True)]
    return feeds, random.random((BATCHES, size), np.float32)


def files(threads: int) -> None:
    """In a process of its own, whose memory is then that of the run alone."""
    subprocess.run([sys.executable, __file__, str(threads)], check=True)


def _in_files(threads: int, rows: int = 2**27) -> None:
    random, peak, seconds = np.random.default_rng(0), 0, []
    with tempfile.TemporaryDirectory() as name:
        model, start = _factors(Path(name), rows), time.perf_counter()
        trainer = oo.Trainer(model, oo.Adagrad(), table_dir=Path(name, "tables"), threads=threads)
        opened = time.perf_counter() - start
        for _ in range(100):
            batch = {
                "user": random.integers(0, 100_000, 2048),
                "item": random.integers(0, rows, 2048),
            }
            for _ in range(2):
                start = time.perf_counter()
                trainer.step(batch, np.ones(2048, np.float32))
                seconds.append(time.perf_counter() - start)
            status = Path("/proc/self/status").read_text()
            peak = max(peak, int(status.split("RssAnon:")[1].split()[0]))
    new, again = np.median(np.reshape(seconds, (-1, 2)), 0) * 1e3
    print(
        f"A table of {rows * 256 >> 30} GiB and as much state, in files: opens in {opened:.1f} s; "
        f"a step takes {new:.1f} ms on new pages, and {again:.1f} ms on cached ones; "
        f"{peak / 1024:.0f} MiB of anonymous memory"
    )


def saves(threads: int) -> None:
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        for rows in (KEYS // 10, KEYS):
            table = np.empty((rows, 64), np.float32)
            table.reshape(10, -1)[:] = random.random(table.size // 10, np.float32)
            optimizer = oo.Optimizer({"t": table}, oo.RowwiseAdagrad(), threads=threads)
            optimizer.save(Path(name, "whole"))
            for count in (1000, 100_000):
                grad = oo.SparseGrad(random.integers(0, rows, count), np.ones((count, 64), "f"))
                seconds = []
                for turn in range(5):
                    optimizer.step({"t": grad})
                    start = time.perf_counter()
                    optimizer.save(Path(name, f"{rows} {count} {turn}"), changes_only=True)
                    seconds.append(time.perf_counter() - start)
                print(
                    f"Saving {count:,} changed rows of {rows:,}: {np.median(seconds) * 1e3:.1f} ms"
                )

        def write() -> None:
            with open(Path(name, "file"), "wb") as file:
                file.write(table.data)
                os.fsync(file.fileno())

        works = {"save": lambda: optimizer.save(Path(name, "file")), "write": write}
        works["hash"] = lambda: hashlib.sha256(table.data)
        times: dict[str, list[float]] = {work: [] for work in works}
        for work in [*works] * 5:
            Path(name, "file").unlink(missing_ok=True)
            start = time.perf_counter()
            works[work]()
            times[work].append(time.perf_counter() - start)
    ours, *others = (float(np.median(own)) for own in times.values())
    work = f"Saving 2.6 GB (writing takes {others[0]:.1f} s, hashing {others[1]:.1f} s)"
    report(work, ours, "the slower", max(others), at_most=1.3)


if __name__ == "__main__":
    _in_files(int(sys.argv[1]))
