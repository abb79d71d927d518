"""Selects the pairs of entities that are worth comparing, in numbers linear in the size of the graph."""

import numpy as np
from rapidfuzz import fuzz, process
from scipy import sparse

from kgc_ray.graph.graph import Graph
from kgc_ray.inference.audit.attributes import build_binary_matrix, build_token_matrix

_WINDOW_SIZE = 4  # following names that each name is paired with, in each sort order
_MAX_BLOCK_SIZE = 12  # entities with one word, edge or property value, above which it pairs none of them
_MIN_NAME_SIMILARITY = 75  # of 100, for a pair that shares too few rare edges and values
_MIN_OVERLAP = 0.5  # of the larger entity's rare edges and values that a pair with different names shares
_MIN_SHARED_COUNT = 2  # of those


def select_pairs(graph: Graph, name_words: list[list[str]], mask: np.ndarray, linked_pairs: np.ndarray) -> np.ndarray:
    """Return distinct [pairs, 2] of the entities in `mask`, which include those of `linked_pairs` [pairs, 2].

    A pair has similar names, found by sorted neighbourhood or a rare word, or shares rare edges and property values.
    """
    entities = np.flatnonzero(mask)
    compact_names = ["".join(words) for words in name_words]
    name_blocks = [_pair_by_rare_columns(build_token_matrix(name_words))[0]]
    # One typo leaves either a long prefix or a long suffix intact.
    for keys in (compact_names, [name[::-1] for name in compact_names], list(map(sorted, name_words))):
        order = np.array(sorted(entities.tolist(), key=keys.__getitem__), np.int64)
        name_blocks += [np.column_stack([order[:-offset], order[offset:]]) for offset in range(1, _WINDOW_SIZE + 1)]
    attribute_pairs, shared_counts, max_counts = _pair_by_rare_columns(_build_attribute_matrix(graph))
    is_overlapping = shared_counts >= np.maximum(_MIN_OVERLAP * max_counts, _MIN_SHARED_COUNT)
    pairs = _deduplicate_pairs([*name_blocks, attribute_pairs], mask)
    names = np.array([" ".join(words) for words in name_words], object)
    similarities = np.maximum(
        process.cpdist(*names[pairs.T].tolist(), scorer=fuzz.ratio),
        process.cpdist(*names[pairs.T].tolist(), scorer=fuzz.token_set_ratio),
    )
    kept = [pairs[similarities >= _MIN_NAME_SIMILARITY], attribute_pairs[is_overlapping], linked_pairs]
    return _deduplicate_pairs(kept, mask)


def _build_attribute_matrix(graph: Graph) -> sparse.csr_array:
    """Return the binary matrix [entities, (directed relation, neighbour) pairs and property values]."""
    adjacency, entity_count = graph.relation_adjacency, len(graph.entities)
    sources = np.repeat(adjacency.group_entities, adjacency.group_sizes)
    table = graph.entities.properties.table
    values = table["value"].combine_chunks().dictionary_encode().indices.to_numpy()
    edges = build_binary_matrix(sources, adjacency.reverse_groups, entity_count)
    return sparse.hstack([edges, build_binary_matrix(table["entity"].to_numpy(), values, entity_count)], "csr")


def _pair_by_rare_columns(matrix: sparse.csr_array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the [pairs, 2] of rows that share a rare column, how many they share, and how many the longer row has."""
    matrix = matrix[:, matrix.sum(axis=0) <= _MAX_BLOCK_SIZE]
    shared = sparse.triu(matrix @ matrix.T, 1, "coo")
    pairs = np.column_stack([shared.row, shared.col])
    return pairs, shared.data, np.diff(matrix.indptr)[pairs].max(axis=1, initial=0)


def _deduplicate_pairs(blocks: list[np.ndarray], mask: np.ndarray) -> np.ndarray:
    pairs = np.sort(np.concatenate(blocks).astype(np.int64), axis=1)
    pairs = pairs[mask[pairs].all(axis=1) & (pairs[:, 0] != pairs[:, 1])]
    return np.column_stack(np.divmod(np.unique(pairs[:, 0] * len(mask) + pairs[:, 1]), len(mask)))
