"""Tell whether `fit` is given the data that it had before, however that is shuffled."""

from __future__ import annotations

import functools
import zlib

import numpy as np

from ort_optim.trainer.plans import Batch

MODULUS = 2**64


def fingerprint(batch: Batch) -> int:
    """The sum of a hash of each sample. So is the sum over batches, modulo `MODULUS`.

    An input without a row for each sample, such as the ids of bags, is a set of its own. Their
    offsets depend on the order, and are left out. Zeros that pad a row count for nothing.
    """
    count, total = batch.samples(), 0
    samples = np.zeros(count, np.uint64)
    for name, given in batch.feeds.items():
        if not given.size or name in batch.plan.objective.bag_offsets:
            continue
        array = given if isinstance(given, np.ndarray) else np.asarray(given.read())
        rows = _words(array).reshape(*given.shape[:1] or [1], -1)
        hashes = np.einsum("ij,j->i", rows, _factors(name, rows.shape[1]), dtype=np.uint64)
        if given.shape[:1] == (count,):
            samples += hashes
        elif given.shape:
            total += _mixed_sum(hashes)
    return (total + _mixed_sum(samples)) % MODULUS


def _words(array: np.ndarray) -> np.ndarray:
    """An unsigned integer for each element."""
    if array.dtype == object:
        texts = (text.encode(errors="surrogatepass") for text in array.flat)
        return np.fromiter(map(zlib.crc32, texts), np.uint32, array.size)
    return array.view(f"u{array.itemsize}")


@functools.lru_cache(maxsize=256)
def _factors(name: str, width: int) -> np.ndarray:
    """An odd number for each column, the same at any width."""
    return _mixed(np.arange(width, dtype=np.uint64) + np.uint64(zlib.crc32(name.encode()))) | 1


def _mixed(x: np.ndarray) -> np.ndarray:
    x = (x ^ x >> np.uint64(32)) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(29)) * np.uint64(0xBF58476D1CE4E5B9)
    return x ^ x >> np.uint64(32)


def _mixed_sum(hashes: np.ndarray) -> int:
    return int(_mixed(hashes).sum())
