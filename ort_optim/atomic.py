"""Replace a file so that a crash at any moment leaves the old contents or the new."""

from __future__ import annotations

import errno
import os
import secrets
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_DESCRIPTORS = Path("/proc/self/fd")


@contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path`, durably, if the block ends without an error.

    A symbolic link is followed, and an existing file's permissions are kept.
    """
    target = Path(os.path.realpath(path))
    old_mode = _permissions(target)
    mode = 0o666 if old_mode is None else old_mode
    temporary = target.with_name(f".ort-optim-{secrets.token_hex(8)}.tmp")
    try:
        unnamed = _create_unnamed(target.parent, mode)
        with unnamed or _create_named(temporary, mode) as file:
            yield file
            file.flush()
            # The umask may have cleared some bits. Not every file system allows a change.
            if old_mode not in (None, stat.S_IMODE(os.fstat(file.fileno()).st_mode)):
                os.fchmod(file.fileno(), mode)
            os.fsync(file.fileno())
            if unnamed:
                _link(unnamed, temporary)
        os.replace(temporary, target)
    except BaseException as error:
        with suppress(OSError):
            temporary.unlink()
        if isinstance(error, OSError) and error.errno:
            raise OSError(error.errno, error.strerror, path) from error
        raise
    _sync_folder(target.parent)


def _permissions(target: Path) -> int | None:
    try:
        mode = target.stat().st_mode
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(mode):
        kind = "a folder" if stat.S_ISDIR(mode) else "not a regular file"
        raise ValueError(f"cannot save to {str(target)!r}: it is {kind}")
    return stat.S_IMODE(mode)


def _create_named(name: Path, mode: int) -> BinaryIO:
    return open(name, "xb", opener=lambda path, flags: os.open(path, flags, mode))


def _create_unnamed(folder: Path, mode: int) -> BinaryIO | None:
    """A file that vanishes if the process is killed, where the file system offers that."""
    if sys.platform == "linux" and _DESCRIPTORS.is_dir():
        with suppress(OSError):
            return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, mode), "wb")
    return None


def _link(file: BinaryIO, name: Path) -> None:
    # Only when given a folder's descriptor does Python ask the system to follow the source.
    with _opened(_DESCRIPTORS) as descriptors:
        os.link(str(file.fileno()), name, src_dir_fd=descriptors, follow_symlinks=True)


def _sync_folder(folder: Path) -> None:
    """Make a rename durable. Windows and some network file systems have no way to."""
    if sys.platform != "win32":
        with _opened(folder) as descriptor:
            try:
                os.fsync(descriptor)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                    raise


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
