"""The one probability of a fact, which `predict`, `score` and `discover` share.

It merges the fact's directions, scales the result to the graph's incompleteness, and corrects it by review decisions.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from scipy.special import expit, logit

from kgc_ray.calibration.absent_answers import estimate_described_queries, estimate_lacking_queries
from kgc_ray.calibration.answer_cache import AnswerCache, ScoreAnswers
from kgc_ray.calibration.answer_scorer import AnswerScorer
from kgc_ray.calibration.feedback import Feedback, fit_offsets
from kgc_ray.calibration.incompleteness import Incompleteness
from kgc_ray.calibration.model import VALIDATION_FRACTION
from kgc_ray.graph.facts import Facts, Queries
from kgc_ray.graph.graph import Graph
from kgc_ray.graph.membership import find_known

# A fact's log-odds exceed those of each direction by at most this, so one direction bounds its probability.
_MAX_MERGING_GAIN = 2.5
_MIN_REMAINDER = 0.01  # lower bound of the softmax probability that a query's rejections leave


@dataclass(frozen=True, eq=False)
class CalibratedScorer(AnswerScorer):
    """Gives the probabilities of facts. Without `incompleteness`, they are those of being a held-out fact."""

    incompleteness: Incompleteness | None = None
    feedback: Feedback | None = None

    @property
    def rejected(self) -> Graph | None:
        """The rejected and the negative facts, with their reverses."""
        return self.feedback.rejected if self.feedback else None

    @cached_property
    def cache(self) -> AnswerCache:
        """The results of `score_answers`, which do not depend on `feedback`."""
        return AnswerCache()

    @property
    def log_relation_scales(self) -> np.ndarray:
        """[relations]: the log of the factor by which incompleteness and decisions scale a low probability."""
        offsets = self._offsets[: len(self.graph.relations)]
        if not self.incompleteness:
            return offsets
        return np.asarray(offsets + np.log(VALIDATION_FRACTION * self.incompleteness.missing_ratios))

    def replace_feedback(self, feedback: Feedback | None) -> Self:
        """Return a copy that obeys `feedback`, and shares the caches of this one."""
        copy = replace(self, feedback=feedback)
        vars(copy).update(cache=self.cache, featurizer=self.featurizer)
        return copy

    def compute_fact_probabilities(self, facts: Facts, score_answers: ScoreAnswers | None = None) -> np.ndarray:
        """Return the probability [facts] that each fact is true: 1 if it is known or accepted, and 0 if rejected.

        `score_answers` replaces the method of that name, in order to run it in other processes.
        """
        return self._compute_probabilities(facts, self._compute_logits(facts, score_answers, self.feedback))

    def bound_fact_probabilities(self, queries: Queries, answers: np.ndarray) -> np.ndarray:
        """Return [2, answers]: an estimate and an upper bound of `compute_fact_probabilities`, from one direction."""
        facts = convert_to_facts(queries, answers)
        logits, _ = self._score_directions(queries, answers, self.score_answers, self.feedback)
        estimates, bounds = self._merge_directions(logits[None]), logits + _MAX_MERGING_GAIN
        return self._compute_probabilities(Facts.concatenate([facts] * 2), np.append(estimates, bounds)).reshape(2, -1)

    def compute_complete_probabilities(self, queries: Queries) -> np.ndarray:
        """Return the probability [queries] that each query misses no answer."""
        relations = queries.relations // 2
        counts = self.predict_log_missing_counts(queries).double().exp().numpy() / VALIDATION_FRACTION
        probabilities = np.exp(-counts * np.exp(self.log_relation_scales[relations]))
        if not self.incompleteness:
            return np.asarray(probabilities)
        lacking, _ = estimate_lacking_queries(self, self.incompleteness, queries)
        absent_logits = logit(np.maximum(lacking, estimate_described_queries(self, queries)))
        return np.asarray(np.minimum(probabilities, expit(-absent_logits - self._offsets[relations])))

    def _compute_logits(
        self, facts: Facts, score_answers: ScoreAnswers | None, feedback: Feedback | None
    ) -> np.ndarray:
        """Return calibrated log-odds [facts], from the queries of each fact and its reverse; 0 if none is needed."""
        is_scored = ~find_known(self.graph, facts) & np.isnan(self._find_reverse_logits(facts))
        facts = facts[is_scored]
        reverses = self.graph.logic.reverse(facts)
        reverses = Facts(np.where(find_known(self.graph, reverses)[:, None], facts.table, reverses.table))
        queries, answers = Facts.concatenate([facts, reverses]).to_queries()
        direction_logits, _ = self._score_directions(queries, answers, score_answers or self.score_answers, feedback)
        logits = np.zeros(len(is_scored))
        logits[is_scored] = self._merge_directions(direction_logits.reshape(4, -1))
        return logits

    def _score_directions(
        self, queries: Queries, answers: np.ndarray, score_answers: ScoreAnswers, feedback: Feedback | None
    ) -> np.ndarray:
        """Return [2, answers]: the log-odds and the softmax probabilities, given `feedback` on the answers' rivals."""
        if not feedback:
            return self.cache.get_scores(queries, answers, score_answers).T
        distinct_queries, query_indices = queries.deduplicate()
        rejected = feedback.rejected.get_answers(distinct_queries)
        scores = self.cache.get_scores(
            Queries.concatenate([queries, distinct_queries[rejected.row_indices]]),
            np.concatenate([answers, rejected.values]),
            score_answers,
        )
        # The softmax probability of a rejected answer passes to the others, in proportion to theirs.
        remainders = np.maximum(1 - rejected.sum_rows(scores[len(queries) :, 1]), _MIN_REMAINDER)
        # A query's first answer, once accepted, leaves none missing in as many queries as have one answer.
        has_accepted = feedback.accepted.get_answer_spans(queries)[1] > 0
        has_accepted &= self.graph.get_answer_spans(queries)[1] == 0
        exclusions = self.graph.relation_statistics[queries.relations, 2] * has_accepted
        factors = (1 - exclusions) / remainders[query_indices]
        logits, softmax = scores[: len(queries)].T
        return np.stack([logits + np.log(factors), np.minimum(softmax * factors, 1)])

    def _merge_directions(self, logits: np.ndarray) -> np.ndarray:
        merged = self.calibration.merge_directions(torch.from_numpy(logits)).numpy()
        return np.asarray(np.minimum(merged, logits.min(axis=0) + _MAX_MERGING_GAIN))

    def _find_reverse_logits(self, facts: Facts) -> np.ndarray:
        if not self.incompleteness:
            return np.full(len(facts), np.nan)
        return self.incompleteness.missing_reverses.find_logits(facts)

    def _apply_incompleteness(
        self, facts: Facts, logits: np.ndarray, feedback: Feedback | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the log-odds that `facts` are missing, and their groups in `_offsets`."""
        if not self.incompleteness:
            return logits, facts.relations
        # If a query has no answer yet, its candidates divide the probability that it has one.
        queries, answers = self.graph.logic.canonicalize(facts).to_queries()
        lacking, counts = estimate_lacking_queries(self, self.incompleteness, queries)
        lacking *= np.minimum(VALIDATION_FRACTION * np.tile(expit(logits), 2) / counts, 1)
        described = estimate_described_queries(self, queries)
        rows = np.flatnonzero(described)
        described[rows] *= self._score_directions(queries[rows], answers[rows], self.score_answers, feedback)[1]
        absent_logits = logit(np.maximum(lacking, described).reshape(2, -1).max(axis=0))

        logits = np.maximum(self.incompleteness.adjust_logits(logits, facts.relations), absent_logits)
        reverse_logits = self._find_reverse_logits(facts)
        is_reverse = ~np.isnan(reverse_logits)
        logits = np.where(is_reverse, reverse_logits, logits)
        return logits, facts.relations + is_reverse * len(self.graph.relations)

    def _compute_probabilities(self, facts: Facts, logits: np.ndarray) -> np.ndarray:
        logits, groups = self._apply_incompleteness(facts, logits, self.feedback)
        probabilities = expit(logits + self._offsets[groups])
        probabilities[self.graph.logic.find_violations(facts)] = 0
        if self.feedback:
            probabilities[find_known(self.feedback.rejected, facts)] = 0
            probabilities[find_known(self.feedback.accepted, facts)] = 1
        return np.where(find_known(self.graph, facts), 1.0, probabilities)

    @cached_property
    def _offsets(self) -> np.ndarray:
        """[2 × relations]: what `feedback` adds to the log-odds of each relation, then of its missing reverses."""
        relations = np.arange(len(self.graph.relations))
        if not self.feedback or (is_known := find_known(self.graph, self.feedback.sample)).all():
            return np.zeros(2 * len(relations))
        facts = self.feedback.sample
        logits, groups = self._apply_incompleteness(facts, self._compute_logits(facts, None, None), None)
        # An accepted fact that an update has added cannot be scored. Reviewers follow a sorted list, so its
        # log-odds were close to those of the decisions before and after it.
        logits = np.interp(np.arange(len(facts)), np.flatnonzero(~is_known), logits[~is_known])
        # A relation and its inverse share an offset, so that a fact and its reverse keep one probability.
        inverses = self.graph.logic.inverses
        shared = np.append(np.where(inverses < 0, relations, inverses.clip(max=relations)), len(relations) + relations)
        return np.asarray(fit_offsets(logits, shared[groups], self.feedback.is_accepted, len(shared))[shared])


def convert_to_facts(queries: Queries, answers: np.ndarray) -> Facts:
    """Return the fact that each of `answers` states for its query."""
    is_tail_query = queries.relations % 2 == 0
    heads = np.where(is_tail_query, queries.entities, answers)
    tails = np.where(is_tail_query, answers, queries.entities)
    return Facts.from_columns(heads, queries.relations // 2, tails, queries.times)
