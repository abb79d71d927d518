"""An estimate of the fraction of each relation's true facts that a graph lacks, and its effect on probabilities.

Validation measures how often a candidate is a held-out fact. How often it is a fact that is still missing also depends
on the ratio of missing to held-out facts, which only the graph's regularities reveal.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, logit

from kgc_ray.calibration.missing_reverses import MissingReverses, count_missing_reverses, estimate_missing_reverses
from kgc_ray.calibration.model import VALIDATION_FRACTION
from kgc_ray.calibration.rule_shortfalls import (
    MAX_PROBABILITY,
    RuleCounts,
    compute_explained_fractions,
    compute_wilson_bounds,
    count_rule_violations,
)
from kgc_ray.graph.graph import SplitGraph

_MIN_MISSING_FRACTION = 0.005  # lower bound of an estimate, since no rule can show that a graph is complete
_DEFAULT_MISSING_FRACTION = 0.03  # the estimate for a graph with no near-certain rule
_MAX_SHORTFALL = 0.45  # a rule is near-certain if the upper confidence bound of its shortfall is below this
_BOUND_DEVIATIONS = 3.5  # standard deviations of that bound; high, since the best of many rules is selected
_POOLING_DEVIATIONS = 2.5  # a rule that falls short by this much more than the pooled rules has real exceptions
_EXCESS_WEIGHT = 0.1  # fraction of a relation's shortfall beyond the graph's that counts as missing facts
_SATURATION_WIDTH = 0.18  # smooths the limit at which a candidate is held out as often as a certain one
_CERTAINTY_DISCOUNT = 0.9  # lowers the probability of being true, since its errors near 1 are amplified
_MAX_VALIDATION_RATE = 0.5  # above this fraction of their relations' facts, validation facts are not a sample


@dataclass(frozen=True, eq=False)
class Incompleteness:
    """The estimate for one graph. Each array is [relations]."""

    graph_fraction: float  # of all true facts
    missing_fractions: np.ndarray  # of the relation's true facts
    rules: RuleCounts  # the most certain rule of each relation that has a near-certain one
    missing_ratios: np.ndarray  # facts that are missing, together with any reverse, per validation fact
    missing_reverses: MissingReverses
    held_out_ratio: float  # validation and test facts per validation fact

    def adjust_logits(self, logits: np.ndarray, relations: np.ndarray) -> np.ndarray:
        """Convert calibrated `logits` to the log-odds that facts of `relations` are missing from the full graph.

        Given the training facts, a candidate is a validation fact with probability q. It is then false with
        probability 1 - q·(held-out ratio + missing ratio), and missing with probability q·(missing ratio).
        """
        ratios = self.missing_ratios[relations]
        validation_probabilities = VALIDATION_FRACTION * expit(logits)
        true_probabilities = _CERTAINTY_DISCOUNT * validation_probabilities * (self.held_out_ratio + ratios)
        # A smooth maximum with 0 keeps the result finite and increasing where sampling error exceeds certainty.
        false_probabilities = (1 - true_probabilities + np.hypot(1 - true_probabilities, _SATURATION_WIDTH)) / 2
        return np.asarray(np.log(VALIDATION_FRACTION * ratios / false_probabilities) - np.logaddexp(0, -logits))

    def estimate_absent_answers(self, relations: np.ndarray, counts: np.ndarray, shortfalls: np.ndarray) -> np.ndarray:
        """Return the probability [queries] that each query with no known answer is missing its one answer.

        `counts` is the query's expected number of validation answers, and `shortfalls` the fraction of similar entities
        that lack its relation. Each gives an estimate that errs low, so the higher one is taken.
        """
        logits = self.adjust_logits(logit((counts / VALIDATION_FRACTION).clip(max=MAX_PROBABILITY)), relations)
        explained = compute_explained_fractions(self.missing_fractions[relations], shortfalls)
        return np.asarray(np.maximum(expit(logits), explained.clip(max=MAX_PROBABILITY)))


def estimate_incompleteness(graph: SplitGraph) -> Incompleteness | None:
    """Return the estimate for `graph.full_graph`, or None if the validation facts are not a sample of its facts."""
    full_graph = graph.full_graph
    held_out_relations = np.union1d(graph.valid.relations, graph.test.relations)
    validation_rate = len(graph.valid) / max(full_graph.relation_sizes[held_out_relations].sum(), 1)
    if graph.is_forecast or not 0 < validation_rate < _MAX_VALIDATION_RATE or graph.new_relation_fraction > 0.5:
        return None

    inverses = full_graph.logic.inverses
    rules = _select_best_rules(count_rule_violations(full_graph, inverses))
    reverse_rules = count_missing_reverses(full_graph)
    graph_fraction = _pool_shortfalls(rules)
    if graph_fraction is None:  # reverses are second best, and say nothing if they are always stored together
        graph_fraction = _pool_shortfalls(_select_best_rules(reverse_rules)) or _DEFAULT_MISSING_FRACTION
    graph_fraction = max(graph_fraction, _MIN_MISSING_FRACTION)

    fractions = np.full(len(inverses), graph_fraction)
    shortfalls = compute_wilson_bounds(rules.violation_counts, rules.case_counts, -_POOLING_DEVIATIONS)
    fractions[rules.relations] += _EXCESS_WEIGHT * np.maximum(shortfalls - graph_fraction, 0)
    has_inverse = inverses >= 0
    fractions[has_inverse] = np.minimum(fractions, fractions[inverses])[has_inverse]

    # Facts that go missing one at a time leave their reverses behind. The remainder went missing in pairs.
    reverse_shortfalls = np.zeros(len(inverses))
    reverse_shortfalls[reverse_rules.relations] = reverse_rules.violation_counts / reverse_rules.case_counts
    pair_fractions = np.maximum(fractions - reverse_shortfalls, np.maximum(fractions**2, _MIN_MISSING_FRACTION))
    pair_fractions = np.where(has_inverse & (reverse_shortfalls < _MAX_SHORTFALL), pair_fractions, fractions)
    return Incompleteness(
        graph_fraction=graph_fraction,
        missing_fractions=fractions,
        rules=rules,
        missing_ratios=pair_fractions / (1 - fractions) / validation_rate,
        missing_reverses=estimate_missing_reverses(full_graph, graph_fraction),
        held_out_ratio=1 + len(graph.test) / len(graph.valid),
    )


def _select_best_rules(rules: RuleCounts) -> RuleCounts:
    """Return the near-certain rule of each relation whose shortfall has the lowest upper bound, lowest first."""
    bounds = compute_wilson_bounds(rules.violation_counts, rules.case_counts, _BOUND_DEVIATIONS)
    order = np.argsort(bounds, kind="stable")[: (bounds < _MAX_SHORTFALL).sum()]
    rows = order[np.sort(np.unique(rules.relations[order], return_index=True)[1])]
    return RuleCounts(*(column[rows] for column in rules))


def _pool_shortfalls(rules: RuleCounts) -> float | None:
    """Return the common shortfall of those `rules` that have no detectable exceptions, or None if there are no rules.

    A shortfall is missing facts plus real exceptions, so the lowest ones are the closest to the missing fraction.
    """
    if not len(rules.relations):
        return None
    violations, cases = rules.violation_counts, rules.case_counts
    is_pooled = (
        violations / cases <= compute_wilson_bounds(rules.violation_counts, rules.case_counts, _BOUND_DEVIATIONS).min()
    )
    while True:
        shortfall = float(violations[is_pooled].sum() / cases[is_pooled].sum())
        limits = shortfall * cases + _POOLING_DEVIATIONS * np.sqrt(shortfall * (1 - shortfall) * cases)
        if not (is_pooled & (violations > limits)).any():
            return shortfall
        is_pooled &= violations <= limits
