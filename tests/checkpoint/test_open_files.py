"""Writing over files that are in use. Windows minds that, and other systems do not."""

import os
import stat
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from table_models import everything, ratings, recommender, served

import ort_optim as oo
from ort_optim import sharing
from ort_optim.checkpoint import saved
from ort_optim.model import storage


def export_in_two_files(trainer, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(storage, "PROTOBUF_LIMIT", 0)
        trainer.export(folder / "m.onnx")


WRITERS = {
    "save": lambda trainer, folder: trainer.save(folder / "run"),
    "export": export_in_two_files,
    "bundle": lambda trainer, folder: trainer.bundle(folder),
}


def after(steps):
    trainer = oo.Trainer(recommender(), oo.Adagrad(lr=0.1))
    for seed in range(steps):
        trainer.step(*ratings(seed))
    return trainer


def loaded(path):
    (trainer := after(0)).load(path)
    return everything(trainer)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_load_that_is_under_way_and_a_save_do_each_other_no_harm(tmp_path):
    path, old = tmp_path / "run", after(1)
    old.save(path)
    with saved.opened(path) as reader:
        for steps in (2, 3):
            after(steps).save(path)
            assert loaded(path) == everything(after(steps))
        reader.verify()
        np.testing.assert_array_equal(reader.main.read("params/items"), old.params["items"])
    assert os.listdir(tmp_path) == ["run"]


def test_loads_that_race_with_saves_always_find_a_checkpoint(tmp_path):
    path, writer, reader, counts = tmp_path / "run", after(1), after(0), []
    writer.save(path)

    def write():
        for seed in range(39):
            writer.step(*ratings(seed))
            writer.save(path)

    with ThreadPoolExecutor() as pool:
        writing = pool.submit(write)
        while counts[-1:] != [40] and not (writing.done() and writing.exception()):
            reader.load(path)
            counts.append(reader.step_count)
    writing.result()
    assert counts == sorted(counts)
    assert os.listdir(tmp_path) == ["run"]


@pytest.mark.parametrize("writer", WRITERS)
def test_a_file_that_another_program_holds_is_replaced_or_none_is(writer, tmp_path, monkeypatch):
    monkeypatch.setattr(sharing, "PATIENCE", 0.1)
    write, old, new = WRITERS[writer], after(1), after(2)
    write(old, tmp_path)
    before = contents(tmp_path)
    for name in {min(before), max(before)}:
        with open(tmp_path / name, "rb") as held:
            if sys.platform == "win32":
                with pytest.raises(PermissionError, match=f"'{name}' while a program has it open"):
                    write(new, tmp_path)
                assert contents(tmp_path) == before
            else:
                before = contents(tmp_path)
                write(new, tmp_path)
            assert held.read() == before[name]
    write(new, tmp_path)
    assert contents(tmp_path).keys() == before.keys()


def test_a_save_waits_for_a_program_that_soon_lets_go(tmp_path):
    path, trainer = tmp_path / "run", after(2)
    after(1).save(path)
    with open(path, "rb") as held:
        threading.Timer(0.5, held.close).start()
        trainer.save(path)
    assert loaded(path) == everything(trainer)


@pytest.mark.parametrize("name", ["run", "run.bat"])  # Windows calls the latter executable.
def test_a_read_only_file_is_replaced_by_another(name, tmp_path):
    after(1).save(path := tmp_path / name)
    path.chmod(stat.S_IREAD)
    after(2).save(path)
    assert loaded(path) == everything(after(2))
    assert not path.stat().st_mode & stat.S_IWRITE
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize("limit", [0, storage.PROTOBUF_LIMIT], ids=["external", "inside"])
@pytest.mark.parametrize("filed", [False, True])
def test_an_export_may_replace_the_trainers_own_model(limit, filed, tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "PROTOBUF_LIMIT", limit)
    path, (inputs, target) = tmp_path / "m.onnx", ratings(0)
    oo.Trainer(recommender(items=200_000), oo.SGD()).export(path)
    trainer = oo.Trainer(path, oo.SGD(lr=0.1), table_dir=tmp_path / "tables" if filed else None)
    trainer.step(inputs, target)
    trainer.export(path)
    np.testing.assert_allclose(served(path, inputs), trainer.predict(inputs), atol=1e-6)


def test_an_export_may_replace_a_model_that_is_being_served(tmp_path):
    path, (inputs, target) = tmp_path / "m.onnx", ratings(0)
    trainer = oo.Trainer(recommender(items=200_000), oo.SGD(lr=0.1))
    export_in_two_files(trainer, tmp_path)
    session, old = onnxruntime.InferenceSession(path), trainer.predict(inputs)
    trainer.step(inputs, target)
    export_in_two_files(trainer, tmp_path)
    np.testing.assert_allclose(session.run(None, inputs)[0], old, atol=1e-6)
    np.testing.assert_allclose(served(path, inputs), trainer.predict(inputs), atol=1e-6)
    del session
    assert sorted(os.listdir(tmp_path)) == ["m.onnx", "m.onnx.data"]


@pytest.mark.parametrize("slash", sorted({"/", os.sep}))
def test_a_folders_name_may_end_in_a_slash(slash, tmp_path):
    after(1).save(tmp_path / saved.MAIN)
    after(2).save(f"{tmp_path}{slash}")
    assert loaded(f"{tmp_path}{slash}") == everything(after(2))
