"""Write a stream while a second thread hashes it and the disk takes it."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from queue import SimpleQueue
from typing import BinaryIO

_BLOCK_BYTES, _BLOCKS = 1 << 20, 6
_FLUSH_BYTES = 1 << 24


def write(file: BinaryIO, chunks: Iterable[memoryview]) -> bytes:
    """Returns the SHA-256 of all that it wrote."""
    checksum, written, flushed = hashlib.sha256(), 0, 0
    full, free = SimpleQueue[tuple[memoryview, int] | None](), SimpleQueue[memoryview]()
    spare = memoryview(bytearray(_BLOCK_BYTES))

    def hash_blocks() -> None:
        for block, size in iter(full.get, None):
            checksum.update(block[:size])
            free.put(block)

    helper, helped = threading.Thread(target=hash_blocks, name="ort-optim hash", daemon=True), False
    try:
        for chunk in chunks:
            for start in range(0, len(chunk), _BLOCK_BYTES):
                piece = chunk[start : start + _BLOCK_BYTES]
                # A copy, so that the checksum holds even if another process writes to the array.
                block, size = free.get() if helped else spare, len(piece)
                block[:size] = piece
                full.put((block, size)) if helped else checksum.update(block[:size])
                file.write(block[:size])
                written += size
                if not helped and written >= 2 * _BLOCK_BYTES:
                    with suppress(RuntimeError):  # Python starts no thread while it exits.
                        helper.start()
                        helped = True
                        for _ in range(_BLOCKS):
                            free.put(memoryview(bytearray(_BLOCK_BYTES)))
                if written - flushed >= _FLUSH_BYTES:
                    _start_flushing(file, flushed, written - flushed)
                    flushed = written
    finally:
        full.put(None)
    if helped:
        helper.join()
    return checksum.digest()


def _start_flushing(file: BinaryIO, start: int, size: int) -> None:
    """Linux takes this advice as a request to write now, which leaves little for the last sync."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(file.fileno(), start, size, os.POSIX_FADV_DONTNEED)
