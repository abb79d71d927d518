"""From query sets to the first-stage weights, and to the combiner's training examples as a batch stage."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from kgc_ray.models.fused.combiner import assign_held_out_members
from kgc_ray.models.fused.features import build_feature_table, read_feature_layout
from kgc_ray.models.fused.layout import FeatureLayout
from kgc_ray.models.fused.query_sets import QuerySet
from kgc_ray.models.fused.shortlist import fit_first_stage_weights, sample_dense_scores, select_shortlist
from kgc_ray.models.fused.signal_set import SignalSet
from kgc_ray.signals.base import Arrays, gather_candidates, split_into_chunks
from kgc_ray.stages import BatchStage
from kgc_ray.threads import map_on_threads

QUERIES_PER_BATCH = 1_024  # of `FeatureExtractionStage`

_MIN_SAMPLED_QUERIES = 50  # of each query set, for the first-stage weights
_EXAMPLE_CANDIDATE_COUNT = 64  # an example keeps this many candidates of its shortlist
_TOP_CANDIDATE_COUNT = 32  # top-ranked candidates that an example always keeps
_MAX_LOW_RANKED_ANSWERS = 16  # bounds the answers ranked below those that an example always keeps
_ARRAY_COLUMN_DTYPES = {
    "features": np.float16,
    "candidates": np.int32,
    "log_probs": np.float32,
    "sample_weights": np.float32,
    "labels": np.float32,
}


def fit_shortlist(query_sets: Sequence[QuerySet], query_count: int, seed: int) -> tuple[FeatureLayout, np.ndarray]:
    """Return the feature layout, and first-stage weights fitted to about `query_count` queries of `query_sets`."""
    query_sets = [query_set for query_set in query_sets if not query_set.is_negative]
    sizes = np.sqrt([len(query_set.queries) for query_set in query_sets])
    layout: FeatureLayout = {}
    samples = []
    for query_set, fraction in zip(query_sets, sizes / sizes.sum(), strict=True):
        signal_set = query_set.signal_set.bind_graph(query_set.context_graph)
        layout = layout or read_feature_layout(signal_set)
        sample_size = max(round(query_count * fraction), _MIN_SAMPLED_QUERIES)
        rows = np.random.default_rng(seed).permutation(len(query_set.queries))[:sample_size]
        chunks = [rows[chunk] for chunk in split_into_chunks(query_set.queries[rows], signal_set.graph)]
        samples += map_on_threads(partial(_sample_rows, query_set, signal_set, layout, seed), chunks)
    return layout, fit_first_stage_weights(samples)


def _sample_rows(
    query_set: QuerySet, signal_set: SignalSet, layout: FeatureLayout, seed: int, rows: np.ndarray
) -> Arrays:
    outputs = signal_set.score_queries(query_set.queries[rows], layout)
    return sample_dense_scores(outputs, query_set.answers.take(rows), np.random.default_rng([seed, rows[0]]))


def build_query_table(query_sets: Sequence[QuerySet]) -> pa.Table:
    """Return the input of `FeatureExtractionStage`: each query's set, its row in that set, and its example index."""
    sizes = [len(query_set.queries) for query_set in query_sets]
    return pa.table(
        {
            "query_set": np.repeat(np.arange(len(sizes)), sizes),
            "query": np.concatenate([np.arange(size) for size in sizes]),
            "example": np.arange(sum(sizes)),
        }
    )


class FeatureExtractionStage(BatchStage):
    """Maps rows of `build_query_table` to examples: a subsampled shortlist with its features and labels.

    `log_probs`, `sample_weights` and `labels` have one more column than `candidates`, for the remainder. If
    `is_negative` is set, `labels` marks answers that are known to be false.
    """

    def __init__(
        self, query_sets: Sequence[QuerySet], layout: FeatureLayout, weights: np.ndarray, shortlist_size: int, seed: int
    ) -> None:
        self._query_sets = query_sets
        self._layout = layout
        self._weights = weights
        self._shortlist_size = shortlist_size
        self._seed = seed
        self._signal_sets: dict[int, SignalSet] = {}  # at most one, since its indexes can be large

    def __call__(self, batch: pa.Table) -> pa.Table:
        set_indices, query_rows, example_indices = (column.to_numpy() for column in batch.columns)

        def extract_chunk(rows: np.ndarray) -> pa.Table:
            return self._extract_examples(set_indices[rows[0]], query_rows[rows], example_indices[rows])

        tables = []
        for set_index in np.unique(set_indices):
            query_set: QuerySet = self._query_sets[set_index]
            if set_index not in self._signal_sets:
                self._signal_sets = {set_index: query_set.signal_set.bind_graph(query_set.context_graph)}
            rows = np.flatnonzero(set_indices == set_index)
            chunks = split_into_chunks(query_set.queries[query_rows[rows]], query_set.context_graph)
            tables += map_on_threads(extract_chunk, [rows[chunk] for chunk in chunks])
        return pa.concat_tables(tables)

    def _extract_examples(self, set_index: int, rows: np.ndarray, example_indices: np.ndarray) -> pa.Table:
        query_set = self._query_sets[set_index]
        queries = query_set.queries[rows]
        answers = query_set.answers.take(rows)
        outputs = self._signal_sets[set_index].score_queries(queries, self._layout)
        shortlist = select_shortlist(outputs, self._weights, self._shortlist_size)
        is_answer = np.zeros(shortlist.first_stage_scores.shape, bool)
        is_answer[answers.row_indices, answers.values] = True
        labels = gather_candidates(is_answer, shortlist.candidates)
        random_keys = [np.random.default_rng([self._seed, index]).random(labels.shape[1]) for index in example_indices]
        positions, sample_weights = _subsample_shortlists(labels, np.stack(random_keys))
        log_probs = gather_candidates(shortlist.candidate_log_probs, positions)
        columns = {
            "example": example_indices,
            "features": build_feature_table(outputs, shortlist)[np.arange(len(rows))[:, None], positions],
            "candidates": gather_candidates(shortlist.candidates, positions),
            "log_probs": np.column_stack([log_probs, shortlist.remainder_log_probs]),
            "sample_weights": np.column_stack([sample_weights, np.ones(len(rows))]),
            "labels": np.column_stack([gather_candidates(labels, positions), answers.lengths - labels.sum(axis=1)]),
            "relation": np.where(outputs.is_new_relation, -1, queries.relations).astype(np.int64),
            "held_out_member": assign_held_out_members(queries, outputs.is_new_relation),
            "is_negative": np.full(len(rows), query_set.is_negative, np.int8),
        }
        return pa.table({name: _encode_column(name, values) for name, values in columns.items()})


def _subsample_shortlists(labels: np.ndarray, random_keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions to keep in each shortlist, and their inverse sampling probabilities."""
    is_top = np.arange(labels.shape[1]) < _TOP_CANDIDATE_COUNT
    is_required = is_top | (labels & (np.cumsum(labels & ~is_top, axis=1) <= _MAX_LOW_RANKED_ANSWERS))
    positions = np.sort(np.argsort(random_keys - is_required, axis=1)[:, :_EXAMPLE_CANDIDATE_COUNT], axis=1)
    required_counts = is_required.sum(axis=1, keepdims=True)
    sampled_weights = (labels.shape[1] - required_counts) / np.maximum(positions.shape[1] - required_counts, 1)
    return positions, np.where(gather_candidates(is_required, positions), 1, sampled_weights)


def _encode_column(name: str, values: np.ndarray) -> pa.Array:
    """Return `values` as an Arrow array, with each row of a multi-dimensional column as raw bytes."""
    if name not in _ARRAY_COLUMN_DTYPES:
        return pa.array(values)
    return pa.array([row.tobytes() for row in values.astype(_ARRAY_COLUMN_DTYPES[name])], pa.large_binary())


def collect_examples(tables: Iterable[pa.Table], count: int) -> Arrays:
    """Return the `count` examples in `tables` as arrays ordered by example index, whatever the order of `tables`."""
    examples: Arrays = {}
    for table in tables:
        indices = table["example"].to_numpy()
        for name in table.column_names:
            if name in _ARRAY_COLUMN_DTYPES:
                content = b"".join(table[name].to_pylist())
                values = np.frombuffer(content, _ARRAY_COLUMN_DTYPES[name]).reshape(len(table), -1)
            else:
                values = table[name].to_numpy()
            if name not in examples:
                examples[name] = np.empty((count, *values.shape[1:]), values.dtype)
            examples[name][indices] = values
    return examples | {"features": examples["features"].reshape(*examples["candidates"].shape, -1)}
