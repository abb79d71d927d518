"""Each signal's contribution to a fused model's MRR, and the MRR that two artefacts of benchmark splits add."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

import kgc_ray
from kgc_ray.evaluation.ranks import rank_batch
from kgc_ray.models.fused.ablation import compute_ablation_losses
from kgc_ray.query_batches import iterate_batches

_BONUSES = (0, 1, 2, 4, 8, 100)  # the strengths of an adjustment that are tried on validation
_MIN_UNSEEN_FRACTION = 0.01  # of the test facts' entities, for reporting the fused ranker with those ranked last


def run_benchmark(model, facts):
    """Return the test MRR of each signal alone, the MRR lost without it, and the effect of each split artefact."""
    ranker = kgc_ray.load_model(model)
    scorer = ranker.get_scorer("train")
    splits = replace(ranker.graph, valid=ranker.graph.valid.sample(facts), test=ranker.graph.test.sample(facts))
    truth = ranker.graph.full_graph
    signal_mrrs = {name: _compute_mrrs(signal, splits.test, truth)[0] for name, signal in scorer.signals.items()}
    losses = compute_ablation_losses(scorer, splits.valid, splits.test, truth)
    return {
        "alone": signal_mrrs,
        "lost_without": {name: round(loss, 3) for name, (loss, _) in losses.items()},
        "quirks": _measure_split_artefacts(scorer, splits, truth),
    }


def _compute_mrrs(scorer, facts, truth, adjustments=(lambda scores, queries: scores,)):
    """Return the filtered MRR after each of `adjustments`, functions from (scores, queries) to scores."""
    queries, answers = facts.to_queries()
    totals = np.zeros(len(adjustments))
    for batch in iterate_batches(queries, answers, truth, scorer.batch_size):
        scores = scorer.score_all(batch.queries)
        totals += [(1 / rank_batch(adjust(scores.clone(), batch.queries), batch)).sum() for adjust in adjustments]
    return (totals / len(queries)).round(3).tolist()


def _measure_split_artefacts(scorer, splits, truth):
    """Add each artefact as a fixed rule to a signal that cannot learn it, with a strength chosen on validation."""
    has_no_facts = torch.from_numpy(splits.train.degrees == 0)
    validation_truth = splits.drop_test_split().full_graph

    def penalize_neighbours(bonus, scores, queries):
        neighbours = splits.train.neighbours.take(queries.entities)
        scores[neighbours.row_indices, neighbours.values] -= bonus
        return scores

    def boost_unseen_entities(bonus, scores, _):
        return scores + bonus * has_no_facts

    def compute_adjusted_mrrs(evaluated_scorer, facts, filter_graph, adjust, bonuses):
        return _compute_mrrs(evaluated_scorer, facts, filter_graph, [partial(adjust, bonus) for bonus in bonuses])

    results = {}
    for artefact, name, adjust in (
        ("linked_pairs", "embedding", penalize_neighbours),
        ("no_facts", "projection", boost_unseen_entities),
    ):
        signal = scorer.signals[name]
        validation_mrrs = compute_adjusted_mrrs(signal, splits.valid, validation_truth, adjust, _BONUSES)
        best_bonus = _BONUSES[np.argmax(validation_mrrs)]
        baseline, adjusted = compute_adjusted_mrrs(signal, splits.test, truth, adjust, (0, best_bonus))
        results[artefact] = {name: baseline, "with_the_quirk": adjusted}
    if has_no_facts[splits.test.table[:, [0, 2]]].float().mean() > _MIN_UNSEEN_FRACTION:
        baseline, adjusted = compute_adjusted_mrrs(scorer, splits.test, truth, boost_unseen_entities, (0, -100))
        results["no_facts"] |= {"fused": baseline, "fused_with_those_last": adjusted}
    return results
