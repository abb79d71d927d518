"""A cache of the scores of (query, answer) pairs, so that a review decision needs no further call of the model."""

from collections.abc import Callable
from typing import Self

import numpy as np

from kgc_ray.graph.facts import Queries

_MAX_PAIRS = 100_000  # the cache is emptied when it would exceed this

# Maps queries and one answer of each to [pairs, 2]: the answer's log-odds, and its softmax probability in its query.
ScoreAnswers = Callable[[Queries, np.ndarray], np.ndarray]


class AnswerCache:
    """Holds results of a `ScoreAnswers` function. A pickled copy is empty."""

    def __init__(self) -> None:
        self._scores: dict[tuple[int, ...], list[float]] = {}

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()

    def get_scores(self, queries: Queries, answers: np.ndarray, score_answers: ScoreAnswers) -> np.ndarray:
        """Return `score_answers(queries, answers)`, calling it only for the pairs that are not cached."""
        if len(answers) > _MAX_PAIRS:
            return score_answers(queries, answers)
        scores = np.array([self._scores.get(key, [np.nan] * 2) for key in _list_keys(queries, answers)]).reshape(-1, 2)
        if len(rows := np.flatnonzero(np.isnan(scores[:, 0]))):
            scores[rows] = score_answers(queries[rows], answers[rows])
            self.store_scores(queries[rows], answers[rows], scores[rows])
        return scores

    def store_scores(self, queries: Queries, answers: np.ndarray, scores: np.ndarray) -> None:
        """Cache `scores` [pairs, 2]. No query may be about a new entity."""
        if len(self._scores) + len(answers) > _MAX_PAIRS:
            self._scores = {}
        self._scores.update(zip(_list_keys(queries, answers), scores.tolist(), strict=True))


def _list_keys(queries: Queries, answers: np.ndarray) -> list[tuple[int, ...]]:
    return list(map(tuple, np.stack([queries.entities, queries.relations, queries.times, answers], axis=1).tolist()))
