"""Suggests the entity that a wrong fact should have had as its head or its tail."""

import numpy as np
import pyarrow as pa
from scipy.special import softmax

from kgc_ray.graph.facts import Facts
from kgc_ray.inference.audit.classifier import ErrorClassifier
from kgc_ray.inference.audit.folds import Folds, use_one_blas_thread
from kgc_ray.stages import BatchStage

_MAX_CANDIDATES = 30  # for each end of a fact
_MIN_POSTERIOR = 0.5  # of a suggestion among the fact's candidates
_MAX_SCORE = -2.0  # of a suggestion; at 0 it would resemble a corruption as much as a fact


class ReplacementStage(BatchStage):
    """Maps a `fold` to the `row`, `head` and `tail` of a replacement for each of its suspect facts that has one."""

    def __init__(self, folds: Folds, classifier: ErrorClassifier, rows: np.ndarray, excluded: Facts) -> None:
        """`rows` are the suspect facts of all folds. No fact of the graph or of `excluded` is suggested."""
        self._folds = folds
        self._classifier = classifier
        self._rows = rows
        self._excluded = Facts.concatenate([folds.graph.facts, excluded])

    def __call__(self, batch: pa.Table) -> pa.Table:
        with use_one_blas_thread():
            columns = np.concatenate([self._find_replacements(fold) for fold in batch["fold"].to_pylist()]).T
        return pa.table(list(columns), ["row", "head", "tail"])

    def _find_replacements(self, fold: int) -> np.ndarray:
        """Return [replacements, 3]: the row of the suspect fact, and the new head and tail."""
        graph = self._folds.graph
        rows = self._rows[self._folds.indices[self._rows] == fold]
        extractor = self._folds.create_extractor(fold)
        queries, _ = graph.facts[rows].to_queries()
        answers = extractor.retrieve_answers(queries, _MAX_CANDIDATES)
        originals, relations = np.tile(rows, 2)[answers.row_indices], queries.relations[answers.row_indices]
        table = graph.facts.table[originals]
        table[np.arange(len(table)), 2 * (relations % 2 == 0)] = answers.values
        is_allowed = ~(Facts(table).is_in(self._excluded) | graph.logic.find_violations(Facts(table)))
        is_allowed &= (table[:, 0] != table[:, 2]) & graph.entities.build_mask()[answers.values]
        if not is_allowed.any():
            return np.zeros((0, 3), np.int64)
        candidates, originals, relations = Facts(table[is_allowed]), originals[is_allowed], relations[is_allowed]
        scores = self._classifier.score_facts(fold, candidates.relations, extractor.compute_features(candidates))
        # A score is relative to corruptions, whose entities are drawn partly by frequency and partly uniformly.
        frequencies = graph.answer_counts[relations, answers.values[is_allowed]] / graph.relation_sizes[relations // 2]
        log_weights = np.log(frequencies + 1 / np.diff(graph.answer_counts.indptr)[relations]) - scores
        replacements = []
        for row in np.unique(originals):
            indices = np.flatnonzero(originals == row)
            best = indices[log_weights[indices].argmax()]
            if softmax(log_weights[indices]).max() >= _MIN_POSTERIOR and scores[best] <= _MAX_SCORE:
                replacements.append((row, candidates.heads[best], candidates.tails[best]))
        return np.array(replacements, np.int64).reshape(-1, 3)
