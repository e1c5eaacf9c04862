"""Saving on a real file system: kills, write limits, links, permissions and memory."""

import errno
import os
import signal
import stat
import subprocess
import sys

import numpy as np
import pytest

import ort_optim as oo
from ort_optim import atomic

resource = pytest.importorskip("resource")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.fixture(params=["unnamed", "named"])
def temporary_file(request, monkeypatch):
    """Both ways to stage a save: some file systems have no unnamed files."""
    if request.param == "named":
        monkeypatch.setattr(atomic, "_create_unnamed", lambda folder, mode: None)


def filled(value):
    optimizer = oo.Optimizer({"w": np.full(2**19, value, np.float32)}, oo.SGD(), kernels="portable")
    optimizer.step_count = value
    return optimizer


def saved_value(path):
    optimizer = filled(0)
    optimizer.load(path)
    assert (optimizer.params["w"] == optimizer.step_count).all()
    return optimizer.step_count


def run(program, *arguments):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


# For each n, a child saves 2 over 1 and is killed just before its n-th call into the system.
KILLS = """
import itertools, os, signal, sys
import numpy as np
import ort_optim as oo

def save(value, path, fatal_call=None):
    optimizer = oo.Optimizer({"w": np.full(2**19, value, np.float32)}, oo.SGD(), kernels="portable")
    optimizer.step_count = value
    calls = itertools.count()

    def count(frame, event, function):
        names = ("open", "write", "flush", "link", "fsync", "replace")
        if event == "c_call" and function.__name__ in names and next(calls) == fatal_call:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(count)
    optimizer.save(path)
    sys.setprofile(None)

for n in itertools.count():
    path = f"{sys.argv[1]}/{n}/run.safetensors"
    os.mkdir(os.path.dirname(path))
    save(1, path)
    if not os.fork():
        save(2, path, n)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.wait()[1])
    print(status, flush=True)
    if status != -signal.SIGKILL:
        break
"""


def test_a_kill_at_any_moment_leaves_the_old_file_or_the_new(tmp_path):
    *killed, last = map(int, run(KILLS, tmp_path).split())
    assert (set(killed), last) == ({-signal.SIGKILL}, 0)
    values = [saved_value(tmp_path / str(n) / "run.safetensors") for n in range(len(killed))]
    assert values == sorted(values)
    assert set(values) == {1, 2}


@pytest.mark.usefixtures("temporary_file")
@pytest.mark.parametrize("share", [0, 0.0001, 0.5, 0.99999])
def test_a_failed_write_leaves_the_old_file_and_nothing_else(share, path):
    filled(1).save(path)
    optimizer, limits = filled(2), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=path.name) as caught:
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(share * path.stat().st_size), limits[1]))
        try:
            optimizer.save(path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert list(path.parent.iterdir()) == [path]
    assert saved_value(path) == 1


@pytest.mark.usefixtures("temporary_file")
def test_the_file_is_synced_before_the_rename_and_the_folder_after(path, monkeypatch):
    synced, fsync = [], os.fsync

    def record(descriptor):
        status = os.fstat(descriptor)
        synced.append((status.st_ino, status.st_size, path.exists()))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record)
    filled(1).save(path)
    file, folder = path.stat(), path.parent.stat()
    assert synced == [(file.st_ino, file.st_size, False), (folder.st_ino, folder.st_size, True)]


@pytest.mark.usefixtures("temporary_file")
def test_a_new_file_follows_the_umask_and_an_old_one_keeps_its_permissions(path):
    umask = os.umask(0o027)
    try:
        filled(1).save(path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o640
        for mode in (0o600, 0o664):
            path.chmod(mode)
            filled(2).save(path)
            assert stat.S_IMODE(path.stat().st_mode) == mode
    finally:
        os.umask(umask)
    assert list(path.parent.iterdir()) == [path]


def test_a_symbolic_link_is_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("store")
    os.symlink("store/run", "latest")
    for value in (1, 2):
        filled(value).save("latest")
        assert os.readlink("latest") == "store/run"
        assert saved_value("store/run") == value


def test_only_a_regular_file_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="not a regular file"):
        filled(1).save(tmp_path / "pipe")
    with pytest.raises(ValueError, match="it is a folder"):
        filled(1).save(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent/run"):
        filled(1).save(tmp_path / "absent" / "run")


PEAK_MEMORY = """
import re, sys
import numpy as np
import ort_optim as oo

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

table = np.ones((2**19, 64), np.float32)
optimizer = oo.Optimizer({"w": table}, oo.SGD(), kernels="portable")
before = peak()
optimizer.save(sys.argv[1])
optimizer.load(sys.argv[1])
print((peak() - before) / table.nbytes)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_saving_and_loading_take_under_a_tenth_more_memory(path):
    assert float(run(PEAK_MEMORY, path)) < 0.1
    path.unlink()


def test_macos_is_asked_to_flush_the_drive(path, monkeypatch):
    fcntl, optimizer, commands = pytest.importorskip("fcntl"), filled(1), []
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda descriptor, command: commands.append(command))
    optimizer.save(path)
    assert commands == [51, 51]
