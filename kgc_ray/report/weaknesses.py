"""Finds the groups of queries on which a model is clearly worse than its own average, or than a baseline."""

from dataclasses import dataclass

from kgc_ray.evaluation.evaluator import Evaluation, Metrics

MIN_QUERIES = 20  # smaller groups are not judged, because their intervals are unreliable
_MAX_LISTED_RELATIONS = 5  # in each list of relations


@dataclass(frozen=True)
class Weaknesses:
    """The weak groups of one evaluation. A group is weak if its whole 95% interval is below the overall MRR."""

    relations: list[str]  # ids of the weak relations that lower the overall MRR most
    relation_count: int  # of all weak relations
    baseline_wins: dict[str, str]  # by relation id, the baseline whose MRR is above the model's interval
    unjudged_relation_count: int  # relations with fewer than `MIN_QUERIES` queries
    direction: str | None  # the predicted end whose interval is below the other's
    query_degrees: list[str]  # weak bins of `by_degree`
    answer_degrees: list[str]  # weak bins of `by_answer_degree`


def find_weaknesses(evaluation: Evaluation) -> Weaknesses:
    """Return the weak relations, direction and degree bins of `evaluation`."""

    def select_weak(groups: dict[str, Metrics]) -> list[str]:
        return [
            key
            for key, metrics in groups.items()
            if metrics.queries >= MIN_QUERIES and metrics.intervals["mrr"][1] < evaluation.mrr
        ]

    by_relation = evaluation.by_relation
    weak_relations = select_weak(by_relation)
    weak_relations.sort(key=lambda id_: by_relation[id_].queries * (by_relation[id_].mrr - evaluation.mrr))
    directions = sorted(evaluation.by_direction.items(), key=lambda item: item[1].mrr)
    return Weaknesses(
        relations=weak_relations[:_MAX_LISTED_RELATIONS],
        relation_count=len(weak_relations),
        baseline_wins=_find_baseline_wins(evaluation),
        unjudged_relation_count=sum(metrics.queries < MIN_QUERIES for metrics in by_relation.values()),
        direction=directions[0][0] if compare_mrr(directions[0][1], directions[-1][1]) < 0 else None,
        query_degrees=select_weak(evaluation.by_degree),
        answer_degrees=select_weak(evaluation.by_answer_degree),
    )


def compare_mrr(first: Metrics, second: Metrics) -> int:
    """Return 1 if the 95% interval of the MRR of `first` is above that of `second`, -1 if below, and else 0."""
    (first_low, first_high), (second_low, second_high) = first.intervals["mrr"], second.intervals["mrr"]
    return (first_low > second_high) - (first_high < second_low)


def find_best_baseline(evaluation: Evaluation, field: str, key: str) -> tuple[str, Metrics] | None:
    """Return the name and metrics of the best baseline on group `key` of `field`, such as `by_relation`."""
    groups = {name: getattr(baseline, field, {}) for name, baseline in evaluation.baselines.items()}
    candidates = [(name, metrics_by_key[key]) for name, metrics_by_key in groups.items() if key in metrics_by_key]
    return max(candidates, key=lambda candidate: candidate[1].mrr, default=None)


def _find_baseline_wins(evaluation: Evaluation) -> dict[str, str]:
    wins = {}
    for id_, metrics in sorted(evaluation.by_relation.items(), key=lambda item: -item[1].queries):
        best = find_best_baseline(evaluation, "by_relation", id_)
        if best and metrics.queries >= MIN_QUERIES and best[1].mrr > metrics.intervals["mrr"][1]:
            wins[id_] = best[0]
    return dict(list(wins.items())[:_MAX_LISTED_RELATIONS])
