"""`export` is as safe and as small as `save`."""

import os
import stat
import subprocess
import sys

import numpy as np
import onnx
import pytest
from cases import batch, tower

import ort_optim as oo
from ort_optim.model import storage


@pytest.fixture(params=["inside", "external"])
def trainer(request, monkeypatch):
    if request.param == "external":
        monkeypatch.setattr(storage, "PROTOBUF_LIMIT", 0)
    return oo.Trainer(tower()[0], oo.SGD(lr=1), loss="cross_entropy")


def weights_in(path):
    return {
        t.name: onnx.numpy_helper.to_array(t).tolist() for t in onnx.load(path).graph.initializer
    }


def test_permissions_and_links_are_kept_and_every_file_is_synced(trainer, tmp_path, monkeypatch):
    real, link = tmp_path / "real.onnx", tmp_path / "link.onnx"
    real.touch(0o600)
    link.symlink_to(real)
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    trainer.export(link)
    assert link.is_symlink()
    assert weights_in(real) == {name: array.tolist() for name, array in trainer.params.items()}
    assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()} == {0o600}
    assert synced == {file.stat().st_ino for file in (tmp_path, *tmp_path.iterdir())}


def test_a_failure_at_any_call_leaves_one_whole_model(trainer, tmp_path, monkeypatch):
    path = tmp_path / "model.onnx"
    trainer.export(path)
    files = set(tmp_path.iterdir())
    for name, fatal in [(name, n) for name in ("fsync", "replace") for n in range(len(files))]:
        old, calls, real = weights_in(path), iter(range(9)), getattr(os, name)
        trainer.step(*batch(fatal))

        def failing(*given, calls=calls, real=real, fatal=fatal):
            if next(calls) == fatal:
                raise OSError(5, "I/O error")
            real(*given)

        with monkeypatch.context() as patch, pytest.raises(OSError, match=r"model\.onnx"):
            patch.setattr(os, name, failing)
            trainer.export(path)
        assert weights_in(path) in (old, {n: a.tolist() for n, a in trainer.params.items()})
        assert set(tmp_path.iterdir()) == files


def test_the_bytes_parse_to_the_model_that_protobuf_would_write(tmp_path):
    model = tower(np.float16)[0]
    oo.Trainer(model, oo.SGD(), loss="cross_entropy").export(tmp_path / "model.onnx")
    assert onnx.load(tmp_path / "model.onnx") == model


PEAK_MEMORY = """
import re, sys
import numpy as np, onnx, ort_optim as oo

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

model = onnx.parser.parse_model('''<ir_version: 8, opset_import: ["" : 17]>
    g (int64[n] ids) => (float[n, 64] y) { y = Gather(table, ids) }''')
model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((2**19, 64), "f"), "table"))
trainer = oo.Trainer(model, oo.SGD())
open("/proc/self/clear_refs", "w").write("5")
before = peak()
trainer.export(sys.argv[1])
print((peak() - before) / 2**27)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_export_takes_under_a_tenth_more_memory(tmp_path):
    path = tmp_path / "model.onnx"
    assert float(subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, path])) < 0.1
    path.unlink()
