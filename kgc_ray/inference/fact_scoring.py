"""Fact scoring: the probability of each given fact, with its evidence."""

import numpy as np

from kgc_ray.calibration.scorer import CalibratedScorer
from kgc_ray.graph.facts import Facts
from kgc_ray.graph.membership import find_known
from kgc_ray.inference.evidence import EvidenceFilter, find_fact_evidence
from kgc_ray.inference.formatting import format_named_facts
from kgc_ray.inference.schemas import ScoredFact
from kgc_ray.scorer import Scorer


def score_facts(
    calibrated_scorer: CalibratedScorer, facts: Facts, evidence_filter: EvidenceFilter | None = None
) -> list[ScoredFact]:
    """Return `facts` with their probabilities and evidence, in order."""
    probabilities = calibrated_scorer.compute_fact_probabilities(facts)
    return build_scored_facts(calibrated_scorer.scorer, facts, probabilities, evidence_filter)


def build_scored_facts(
    scorer: Scorer, facts: Facts, probabilities: np.ndarray, evidence_filter: EvidenceFilter | None = None
) -> list[ScoredFact]:
    """Combine `facts` and their `probabilities` [facts] with the evidence that `scorer` finds for them."""
    graph = scorer.graph
    evidence = find_fact_evidence(scorer, facts, evidence_filter)
    is_known = find_known(graph, facts)
    is_implied = graph.logic.find_implied(facts) & ~is_known
    return [
        ScoredFact(
            **dict(fact),
            probability=probabilities[row],
            known=is_known[row],
            implied=is_implied[row],
            evidence=evidence[row],
        )
        for row, fact in enumerate(format_named_facts(graph, facts))
    ]
