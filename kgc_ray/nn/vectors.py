"""A cache of embeddings, keyed by a hash of their token sequences.

When a model is bound to another graph, only the entities whose tokens changed are encoded again.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from kgc_ray.graph.ragged import Ragged, find_sorted
from kgc_ray.progress import create_progress_bar

_CACHE_FILE = "entity_vectors.safetensors"
_ENCODE_BATCH_SIZE = 4_096  # sequences in one call of `encode`


class _Entries(NamedTuple):
    keys: np.ndarray  # int64 [entries], sorted
    vectors: torch.Tensor  # [entries, dim]

    def get_vectors(self, keys: np.ndarray) -> torch.Tensor:
        return self.vectors[find_sorted(self.keys, keys)]

    def merge_vectors(self, keys: np.ndarray, vectors: torch.Tensor) -> "_Entries":
        """Return these entries and the given ones. An existing key keeps its vector."""
        merged_keys, first_indices = np.unique(np.concatenate([self.keys, keys]), return_index=True)
        if len(merged_keys) == len(self.keys):
            return self
        all_vectors = torch.cat([self.vectors, vectors]) if len(self.keys) else vectors
        return _Entries(merged_keys, all_vectors[first_indices])


class VectorCache:
    """Maps sorted `keys` [entries], which `hash_rows` computes, to `vectors` [entries, dim] on the CPU."""

    def __init__(self, keys: np.ndarray, vectors: torch.Tensor) -> None:
        self._entries = _Entries(keys, vectors)  # one attribute, so that other threads see both change atomically

    @classmethod
    def empty(cls, dim: int) -> Self:
        """Return an empty cache for vectors of `dim` dimensions."""
        return cls(np.zeros(0, np.int64), torch.zeros(0, dim))

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Return the cache that `save` wrote to `directory`."""
        tensors = load_file(directory / _CACHE_FILE)
        return cls(tensors["keys"].numpy(), tensors["vectors"])

    def save(self, directory: Path) -> None:
        """Write all entries to `directory`."""
        keys, vectors = self._entries
        save_file({"keys": torch.from_numpy(keys), "vectors": vectors}, directory / _CACHE_FILE)

    def get_or_encode(
        self, sequences: Ragged, encode: Callable[[Ragged], torch.Tensor], *, quiet: bool = False
    ) -> torch.Tensor:
        """Return the vectors [sequences, dim], calling `encode` on the missing ones. `quiet` shows no progress bar."""
        keys = hash_rows(sequences)
        entries = self._entries
        unique_keys, first_rows = np.unique(keys, return_index=True)
        missing_rows = first_rows[find_sorted(entries.keys, unique_keys) < 0]
        if missing_count := len(missing_rows):
            missing_rows = missing_rows[np.argsort(sequences.lengths[missing_rows], kind="stable")]
            batches = []
            with create_progress_bar("Encoding entities", missing_count, "entity", enabled=not quiet) as progress_bar:
                for rows in np.split(missing_rows, range(_ENCODE_BATCH_SIZE, missing_count, _ENCODE_BATCH_SIZE)):
                    batches.append(encode(sequences.take(rows)).cpu())
                    progress_bar.update(len(rows))
            self._entries = entries = entries.merge_vectors(keys[missing_rows], torch.cat(batches))
        return entries.get_vectors(keys)

    def get_by_keys(self, keys: np.ndarray) -> torch.Tensor:
        """Return a copy of the vectors [keys, dim] of `keys`, all of which must be in the cache."""
        return self._entries.get_vectors(keys)

    def add_vectors(self, sequences: Ragged, vectors: np.ndarray) -> None:
        """Cache `vectors` [sequences, dim] for those `sequences` that have no entry yet."""
        self._entries = self._entries.merge_vectors(hash_rows(sequences), torch.from_numpy(vectors))


def hash_rows(sequences: Ragged) -> np.ndarray:
    """Return an int64 key for each row: the sum of SplitMix64 over its (position, token) pairs.

    Model directories store these keys, so the function must never change.
    """
    hashes = (sequences.positions << 32 | sequences.values).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        hashes = (hashes ^ hashes >> np.uint64(shift)) * np.uint64(factor)
    return sequences.sum_rows(hashes).view(np.int64)
