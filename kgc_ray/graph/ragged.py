"""Ragged integer arrays, such as the answers of each query or the tokens of each text."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np


@dataclass(frozen=True, eq=False)
class Ragged:
    """Rows of different lengths, stored in one flat array."""

    values: np.ndarray  # [sum of lengths]: the concatenated rows
    lengths: np.ndarray  # [rows]

    @classmethod
    def from_lists(cls, rows: Sequence[Sequence[int]]) -> "Ragged":
        """Copy `rows` as int32 values."""
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        return cls(np.fromiter(chain.from_iterable(rows), np.int32, lengths.sum()), lengths)

    @classmethod
    def from_spans(cls, source: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> "Ragged":
        """Make row i a copy of `source[starts[i] : starts[i] + lengths[i]]`."""
        shifts = starts - (np.cumsum(lengths) - lengths)
        return cls(source[np.repeat(shifts, lengths) + np.arange(lengths.sum())], lengths)

    @classmethod
    def from_constant(cls, value: int, lengths: np.ndarray) -> "Ragged":
        """Make row i `value`, repeated `lengths[i]` times."""
        return cls(np.full(lengths.sum(), value, np.int32), lengths.astype(np.int64))

    @classmethod
    def stack(cls, parts: Sequence["Ragged"]) -> "Ragged":
        """Concatenate vertically: the rows of the first part, then those of the second, and so on."""
        return cls(np.concatenate([part.values for part in parts]), np.concatenate([part.lengths for part in parts]))

    @classmethod
    def join(cls, parts: Sequence["Ragged"]) -> "Ragged":
        """Concatenate horizontally: row i is row i of every part, in order."""
        interleaved = np.arange(len(parts) * len(parts[0])).reshape(len(parts), -1).T.ravel()
        return cls(cls.stack(parts).take(interleaved).values, np.sum([part.lengths for part in parts], axis=0))

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, row: int) -> np.ndarray:
        return self.values[self.starts[row] : self.starts[row] + self.lengths[row]]

    @cached_property
    def starts(self) -> np.ndarray:
        """[rows]: the offset of each row in `values`."""
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def row_indices(self) -> np.ndarray:
        """[values]: the row of each value."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @cached_property
    def positions(self) -> np.ndarray:
        """[values]: the index of each value within its row."""
        return np.arange(len(self.values)) - self.starts[self.row_indices]

    def take(self, rows: np.ndarray) -> "Ragged":
        """Return the given `rows`, in that order."""
        return Ragged.from_spans(self.values, self.starts[rows], self.lengths[rows])

    def truncate(self, limit: int | np.ndarray) -> "Ragged":
        """Keep the first `limit` values of each row. `limit` is one number or [rows]."""
        return Ragged.from_spans(self.values, self.starts, np.minimum(self.lengths, limit))

    def filter_values(self, mask: np.ndarray) -> "Ragged":
        """Keep the values at which the boolean `mask` [values] is true."""
        return Ragged(self.values[mask], self.sum_rows(mask))

    def expand_values(self, table: "Ragged") -> "Ragged":
        """Replace each value v by the values of `table[v]`."""
        expansions = table.take(self.values)
        return Ragged(expansions.values, self.sum_rows(expansions.lengths))

    def sum_rows(self, weights: np.ndarray) -> np.ndarray:
        """Return [rows]: the sum of `weights` [values] over each row."""
        prefix_sums = np.cumsum(weights)
        prefix_sums = np.concatenate([np.zeros(1, prefix_sums.dtype), prefix_sums])
        return prefix_sums[self.starts + self.lengths] - prefix_sums[self.starts]


def find_sorted(sorted_keys: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the index of each of `keys` in `sorted_keys`, or -1."""
    if not len(sorted_keys):
        return np.full(len(keys), -1)
    indices = np.minimum(np.searchsorted(sorted_keys, keys), len(sorted_keys) - 1)
    return np.where(sorted_keys[indices] == keys, indices, -1)
