"""A small recommender, its batches, and the rows that raw ids must get, by a plain dictionary."""

from collections import Counter

import numpy as np
import onnxruntime
from small_models import normal, parse

RECOMMENDER = """(int64[b] user, int64[b] item) => (float[b] y) {
    p = Gather(users, user)
    q = Gather(items, item)
    both = Mul(p, q)
    y = MatMul(both, head)
}"""


def recommender(users=7, items=9, width=3, dtype=np.float32):
    weights = {"users": normal(users, width, seed=1), "items": normal(items, width, seed=2)}
    text = RECOMMENDER
    if dtype != np.float32:
        text = text.replace("q = Gather(items, item)", "h = Gather(items, item) q = Cast<to=1>(h)")
    return parse(text, **weights | {"items": weights["items"].astype(dtype)}, head=normal(width))


def ratings(seed, size=8, users=7, items=9):
    random = np.random.default_rng(seed)
    inputs = {"user": random.integers(0, users, size), "item": random.integers(0, items, size)}
    return inputs, random.standard_normal(size).astype(np.float32)


def raw(numbers):
    """Distinct int64 ids of either sign, most of which no float holds."""
    return (np.asarray(numbers, np.int64) - 3) * 0x1234567_89ABCDEF + 1


def raw_ratings(seed, size=8, users=7, items=30):
    inputs, target = ratings(seed, size, users, items)
    return inputs | {"item": raw(inputs["item"])}, target


def everything(trainer, *tables):
    """All that a step or a load may change, comparable with `==`."""
    state = {(n, k): a for n, slots in trainer.state.items() for k, a in slots.items()}
    arrays = {key: np.asarray(a).tobytes() for key, a in (dict(trainer.params) | state).items()}
    return trainer.step_count, arrays, [trainer.ids(name).tolist() for name in tables]


def assert_alike(actual, expected, tolerance=2e-5):
    assert (actual.step_count, actual.params.keys()) == (
        expected.step_count,
        expected.params.keys(),
    )
    pairs = [(name, actual.params[name], array) for name, array in expected.params.items()]
    for name, slots in expected.state.items():
        pairs += [((name, key), actual.state[name][key], array) for key, array in slots.items()]
    for what, *arrays in pairs:
        ours, theirs = (np.asarray(array).astype(np.float64) for array in arrays)
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=str(what))


def served(path, feeds):
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    return session.run(None, feeds)[0]


class Admissions:
    """`ids` by row."""

    def __init__(self, ids=(), capacity=None, min_count=1):
        self.ids, self.capacity, self.min_count = list(ids), capacity, min_count
        self.used, self.seen, self.time = dict.fromkeys(self.ids, 0), Counter(), 0

    def step(self, batch):
        """Returns the rows that change hands."""
        self.time += 1
        self.used |= {id: self.time for id in batch if id in self.used}
        self.seen.update(id for id in batch if id not in self.used)
        evicted = []
        for id in dict.fromkeys(batch):
            if id in self.used or self.seen[id] < self.min_count:
                continue
            if len(self.ids) == self.capacity:
                evicted.append(row := min(range(self.capacity), key=self._age))
                del self.used[self.ids[row]]
                self.ids[row] = id
            else:
                self.ids.append(id)
            self.used[id], self.seen[id] = self.time, 0
        return evicted

    def _age(self, row):
        return self.used[self.ids[row]]
