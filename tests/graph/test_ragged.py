"""`Ragged` operations against the same operations on lists."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from kgc_ray.graph.ragged import Ragged


def to_lists(ragged):
    return [ragged[row].tolist() for row in range(len(ragged))]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.lists(st.integers(0, 3), max_size=5), max_size=6), st.integers(0, 4))
def test_operations_equal_those_on_lists(rows, limit):
    ragged = Ragged.from_lists(rows)
    table = [[], [7], [8, 9], [1, 2, 3]]
    reversed_rows = ragged.take(np.arange(len(rows))[::-1])

    assert to_lists(reversed_rows) == rows[::-1]
    assert to_lists(ragged.truncate(limit)) == [row[:limit] for row in rows]
    assert to_lists(ragged.filter_values(ragged.values > 1)) == [[value for value in row if value > 1] for row in rows]
    expanded = [[item for value in row for item in table[value]] for row in rows]
    assert to_lists(ragged.expand_values(Ragged.from_lists(table))) == expanded
    joined = [left + right for left, right in zip(rows, rows[::-1], strict=True)]
    assert to_lists(Ragged.join([ragged, reversed_rows])) == joined
