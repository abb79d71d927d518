"""Converts review decisions and negative facts to the `Feedback` that probabilities obey."""

from collections.abc import Sequence

import numpy as np

from kgc_ray.calibration.feedback import Feedback
from kgc_ray.graph.facts import Facts
from kgc_ray.graph.graph import Graph, SplitGraph
from kgc_ray.graph.membership import find_known
from kgc_ray.inference.formatting import format_named_facts
from kgc_ray.inference.resolution import find_facts
from kgc_ray.inference.review import Decision

_MAX_SAMPLE_SIZE = 1_000  # latest decisions that recalibrate; each is scored once after the model is loaded


def build_feedback(graph: SplitGraph, training_graph: SplitGraph, decisions: Sequence[Decision]) -> Feedback | None:
    """Return the feedback of `decisions`, oldest first, and of the negative facts of `graph`; None if there are none.

    `training_graph` is `graph` before any update. Negative facts do not recalibrate, since they were selected for
    being false. A decision with an id that `graph` lacks is skipped.
    """
    if not (decisions or len(graph.negative_facts)):
        return None
    decisions = [
        decision for decision in {each.key: each for each in decisions}.values() if decision.verdict != "undecided"
    ]
    full_graph = graph.full_graph
    accepted = find_facts(graph, [decision for decision in decisions if decision.verdict == "accepted"])
    rejected = Facts.concatenate([find_facts(graph, decisions), graph.negative_facts])
    rejected = rejected[~rejected.is_in(accepted)]

    def index_with_reverses(facts: Facts, contradicting: Facts) -> Graph:
        facts = full_graph.logic.add_reverses(facts)
        return Graph(
            graph.entities, graph.relations, facts[~(find_known(full_graph, facts) | facts.is_in(contradicting))]
        )

    sample = find_facts(graph, _drop_learned_decisions(training_graph, decisions)[-_MAX_SAMPLE_SIZE:])
    sample = sample[sample.is_in(accepted) | ~find_known(full_graph, sample)]
    return Feedback(
        index_with_reverses(accepted, rejected), index_with_reverses(rejected, accepted), sample, sample.is_in(accepted)
    )


def replace_rejections(graph: SplitGraph, decisions: Sequence[Decision], rejected: Facts) -> list[Decision]:
    """Return the acceptances among `decisions`, followed by a rejection of each fact in `rejected`."""
    rejections = [Decision(**dict(fact), verdict="rejected") for fact in format_named_facts(graph.train, rejected)]
    return [decision for decision in decisions if decision.verdict == "accepted"] + rejections


def _drop_learned_decisions(training_graph: SplitGraph, decisions: list[Decision]) -> list[Decision]:
    """Return the `decisions` after the last accepted one that the model was trained on.

    The earlier ones judged another model, and only their rejections could still be scored.
    """
    facts = find_facts(training_graph, [decision for decision in decisions if decision.verdict == "accepted"])
    learned_facts = facts[find_known(training_graph.full_graph, facts)]
    learned_keys = {fact.key for fact in format_named_facts(training_graph.train, learned_facts)}
    start = np.flatnonzero([True, *(decision.key in learned_keys for decision in decisions)])[-1]
    return decisions[start:]
