"""Replace files so that a crash at any moment leaves the old contents or the new."""

from __future__ import annotations

import errno
import os
import secrets
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

from ort_optim import sharing
from ort_optim.interrupts import uninterrupted

FilePath: TypeAlias = str | os.PathLike[str]

_DESCRIPTORS = Path("/proc/self/fd")


def checked_path(path: FilePath) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a Path, got {type(path).__name__}")
    if not os.path.basename(path):
        raise ValueError(f"path must name a file, got {os.fspath(path)!r}")
    return os.fspath(path)


@contextmanager
def replacing(
    *paths: FilePath, then: Callable[[], object] | None = None
) -> Iterator[list[BinaryIO]]:
    """New files that take the places of `paths`, durably, if the block ends without an error.

    All are complete before any is renamed, and the first, which may refer to the others, is renamed
    last. A symbolic link is followed. An existing file's permissions are kept, and a new one gets
    those of the first. No interrupt comes between the renames and `then`, which may be repeated.
    """
    names = [checked_path(path) for path in paths]
    targets = [Path(os.path.realpath(name)) for name in names]
    modes = [_permissions(target) for target in targets]
    drafts = [
        _Draft(target, modes[0] if mode is None else mode)
        for target, mode in zip(targets, modes, strict=True)
    ]

    def rename() -> None:
        for draft in reversed(drafts):
            draft.rename()
        if then is not None:
            then()

    try:
        with ExitStack() as files:
            yield [files.enter_context(draft.opened()) for draft in drafts]
        for target in targets:
            sharing.require_replaceable(target)
        uninterrupted(rename)
    except BaseException as error:
        for draft in drafts:
            with suppress(OSError):
                sharing.remove(draft.temporary)
        if isinstance(error, OSError) and error.errno:
            raise OSError(error.errno, error.strerror, names[0]) from error
        raise
    for folder in {target.parent for target in targets}:
        _sync_folder(folder)


class _Draft:
    def __init__(self, target: Path, mode: int | None) -> None:
        self._target, self._mode, self._begun = target, mode, False
        self.temporary = target.with_name(f".ort-optim-{secrets.token_hex(8)}.tmp")

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        """A file that ends up on the disk, under the temporary name."""
        mode = 0o666 if self._mode is None else self._mode
        unnamed = _create_unnamed(self._target.parent, mode)
        with unnamed or _create_named(self.temporary, mode) as file:
            yield file
            file.flush()
            # The umask may have cleared some bits. Not every file system allows a change.
            given = stat.S_IMODE(os.fstat(file.fileno()).st_mode)
            if sys.platform != "win32" and self._mode not in (None, given):
                os.fchmod(file.fileno(), mode)
            _sync(file.fileno())
            if unnamed:
                _link(unnamed, self.temporary)

    def rename(self) -> None:
        """Safe to repeat."""
        again, self._begun = self._begun, True
        if not again or self.temporary.exists():
            sharing.replace(self.temporary, self._target)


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


def _sync(descriptor: int) -> None:
    if sys.platform == "darwin":
        import fcntl

        # There `fsync` leaves the data in the drive's cache. Not every file system has this.
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def _sync_folder(folder: Path) -> None:
    """Make a rename durable. Windows and some network file systems have no way to."""
    if sys.platform != "win32":
        with _opened(folder) as descriptor:
            try:
                _sync(descriptor)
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
