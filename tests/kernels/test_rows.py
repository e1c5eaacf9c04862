"""The loops over ids and rows, native and in NumPy, against plain Python."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ort_optim.kernels import rows

IDS = st.lists(st.integers(-3, 3) | st.integers(-(2**63), 2**63 - 1), max_size=40)


@pytest.fixture(params=["native", "numpy"], autouse=True, scope="module")
def path(request):
    assert rows._native()
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "numpy":
            patch.setattr(rows, "_native", dict)
        yield


def vector(values):
    return np.array(values, np.int64)


@given(IDS, IDS)
def test_what_is_inserted_is_found(known, others):
    known = list(dict.fromkeys(known))
    slots = np.zeros(len(known) + 1, np.uint32)
    rows.insert(slots, vector(known), np.arange(len(known)))
    expected = [known.index(id) if id in known else -1 for id in known + others]
    assert rows.find(slots, vector(known), vector(known + others)).tolist() == expected


@given(IDS)
def test_distinct_keeps_the_order_of_first_appearance(ids):
    found, places = rows.distinct(vector(ids))
    assert (found.tolist(), found[places].tolist()) == (list(dict.fromkeys(ids)), ids)


@given(st.lists(st.integers(-3, 200) | st.integers(-(2**63), 2**63 - 1), max_size=9))
def test_only_rows_in_range_are_stamped(ids):
    stamps, blocks = np.zeros(3 * rows.BLOCK, np.uint32), np.zeros(3, np.uint32)
    rows.stamp(stamps, blocks, vector(ids), 7)
    assert stamps.tolist() == [7 * (row in ids) for row in range(len(stamps))]
    assert blocks.tolist() == stamps.reshape(3, -1).max(1).tolist()


def test_repeated_rows_add_up():
    sums = np.ones((3, 2), np.float32)
    rows.add_rows(sums, vector([2, 0, 2]), np.arange(6, dtype=np.float32).reshape(3, 2), 0.5)
    assert sums.tolist() == [[2, 2.5], [1, 1], [3, 4]]


TEXTS = st.lists(st.text("aé\0", max_size=3) | st.text(), max_size=30)


@given(TEXTS, TEXTS, st.sampled_from(["string", "large_string"]))
def test_strings_are_found_as_objects_and_in_arrows_buffers(known, others, kind):
    known = np.array([*dict.fromkeys(known), "\ud800", "\ud801"], object)
    slots, asked = np.zeros(len(known) + 1, np.uint32), ["skipped", *known[:-2], *others, ""]
    rows.insert(slots, known, np.arange(len(known)))
    expected = [list(known).index(id) if id in list(known) else -1 for id in [*asked, "\ud801"]]
    assert rows.find(slots, known, np.array([*asked, "\ud801"], object)).tolist() == expected
    column = rows.Texts(pytest.importorskip("pyarrow").array(asked, kind)[1:])
    assert rows.find(slots, known, column).tolist() == expected[1:-1]
