"""The selection of a model's weak groups of queries."""

import numpy as np

from kgc_ray.evaluation.evaluator import Evaluation, GroupedMetrics, Metrics
from kgc_ray.report.weaknesses import find_weaknesses


def make_metrics(rank, query_count=100):
    """Return the metrics of queries whose answers alternate between `rank` and the next rank."""
    indices = np.arange(query_count)
    return Metrics.from_ranks(rank + indices % 2, indices)


def make_evaluation(**groups):
    defaults = {"by_direction": {"head": make_metrics(2), "tail": make_metrics(2)}, "by_relation": {}}
    protocol = {"split": "test", "direction": "both", "protocol": "", "unseen_entities": None}
    return Evaluation(**dict(make_metrics(2, 1_000)) | protocol | defaults | groups)


def test_weak_relations_are_ordered_by_their_loss_and_small_ones_are_not_judged():
    ranks_and_sizes = {"strong": (1, 100), "average": (2, 100), "worst": (50, 30), "large": (5, 500), "tiny": (99, 4)}
    by_relation = {id_: make_metrics(*arguments) for id_, arguments in ranks_and_sizes.items()}
    baseline_groups = {id_: make_metrics(10) for id_ in by_relation}
    baseline = GroupedMetrics(**dict(make_metrics(10)), by_direction={}, by_relation=baseline_groups)
    weaknesses = find_weaknesses(make_evaluation(by_relation=by_relation, baselines={"degree": baseline}))
    assert weaknesses.relations == ["large", "worst"]
    assert weaknesses.baseline_wins == {"worst": "degree"}
    assert weaknesses.unjudged_relation_count == 1
    assert weaknesses.direction is None


def test_weak_direction_and_degree_bins_are_found():
    bins = {"0": make_metrics(9, 5), "1-2": make_metrics(9), "3-9": make_metrics(1, 500), "10-29": make_metrics(9)}
    by_direction = {"head": make_metrics(1), "tail": make_metrics(5)}
    weaknesses = find_weaknesses(make_evaluation(by_direction=by_direction, by_answer_degree=bins))
    assert (weaknesses.direction, weaknesses.query_degrees, weaknesses.answer_degrees) == ("tail", [], ["1-2", "10-29"])
