"""Signal ablation: the combiner is refitted on validation without one signal's dense scores and features.

The shortlists keep their candidates, so the measured loss underestimates the loss of training without the signal.
"""

import tempfile

import numpy as np
import torch

from kgc_ray.graph.facts import Facts
from kgc_ray.graph.graph import Graph
from kgc_ray.models.fused.combiner import MEMBER_COUNT, Combiner
from kgc_ray.models.fused.combiner_task import CombinerTask, compute_shortlist_ranks, fit_combiner
from kgc_ray.models.fused.examples import QUERIES_PER_BATCH, FeatureExtractionStage, build_query_table, collect_examples
from kgc_ray.models.fused.layout import SHORTLIST_GROUP, list_column_groups, list_dense_score_groups
from kgc_ray.models.fused.query_sets import QuerySet
from kgc_ray.models.fused.scorer import FusedScorer
from kgc_ray.signals.base import Arrays
from kgc_ray.stages import map_locally
from kgc_ray.storage import Directory

_RANKING_BATCH_SIZE = 128


def compute_ablation_losses(
    scorer: FusedScorer, valid: Facts, test: Facts, truth: Graph
) -> dict[str, tuple[float, float]]:
    """Return, for each signal, the MRR on `test` that is lost without it, and its standard error.

    `truth` holds the facts that are filtered from the ranks.
    """
    valid_set, test_set = (
        QuerySet.from_facts(scorer.signal_set, scorer.graph, facts, 2 * len(facts)) for facts in (valid, test)
    )
    valid_examples = _extract_examples(scorer, valid_set)
    test_examples = _extract_examples(scorer, test_set)
    true_answers = truth.get_answers(test_set.queries)
    is_true = np.stack([np.isin(row, true_answers[index]) for index, row in enumerate(test_examples["candidates"])])

    def evaluate_without(name: str) -> np.ndarray:
        examples = _remove_signal(scorer, name, valid_examples)
        with tempfile.TemporaryDirectory() as temporary_directory:
            combiner = fit_combiner(examples, 2 * len(truth.relations), 0, Directory(temporary_directory))
        return _sum_reciprocal_ranks(combiner, _remove_signal(scorer, name, test_examples), is_true)

    baseline = evaluate_without(SHORTLIST_GROUP)
    answer_count = test_examples["labels"].sum()
    losses = {name: baseline - evaluate_without(name) for name in scorer.signals}
    return {
        name: (float(by_query.sum() / answer_count), float(by_query.std() * len(by_query) ** 0.5 / answer_count))
        for name, by_query in losses.items()
    }


def _extract_examples(scorer: FusedScorer, query_set: QuerySet) -> Arrays:
    arguments = ([query_set], scorer.layout, scorer.first_stage_weights, scorer.shortlist_size, 0)
    tables = map_locally(FeatureExtractionStage, arguments, build_query_table([query_set]), QUERIES_PER_BATCH)
    return collect_examples(tables, len(query_set.queries))


def _remove_signal(scorer: FusedScorer, name: str, examples: Arrays) -> Arrays:
    """Return `examples` without the signal `name`, and the shortlist's features, which depend on all signals."""
    groups = np.array(list_column_groups(scorer.layout))
    is_removed_score = np.array(list_dense_score_groups(scorer.layout)) == name
    removed_scores = examples["features"][..., np.flatnonzero(groups == name)[: is_removed_score.sum()]]
    log_probs = examples["log_probs"].copy()
    log_weights = np.log(examples["sample_weights"][:, :-1])
    logits = log_probs[:, :-1] - removed_scores @ scorer.first_stage_weights[0, is_removed_score] + log_weights
    log_probs[:, :-1] = torch.from_numpy(logits).log_softmax(dim=1).numpy() - log_weights
    features = examples["features"].take(np.flatnonzero((groups != name) & (groups != SHORTLIST_GROUP)), axis=2)
    return examples | {"log_probs": log_probs, "features": features}


def _sum_reciprocal_ranks(combiner: Combiner, examples: Arrays, is_true: np.ndarray) -> np.ndarray:
    """Return [queries]: the sum of the filtered reciprocal ranks of each query's answers."""
    task = CombinerTask(examples, 1, 0).eval()
    task.combiner = combiner
    negative_weights = examples["sample_weights"][:, :-1] * ~is_true
    sums = []
    for rows in np.array_split(np.arange(len(is_true)), len(is_true) // _RANKING_BATCH_SIZE + 1):
        logits = task.compute_logits(np.tile(rows, (MEMBER_COUNT, 1))).mean(dim=0)[:, :-1]
        ranks = compute_shortlist_ranks(logits, torch.from_numpy(negative_weights[rows])).numpy()
        sums.append((examples["labels"][rows, :-1] / ranks).sum(axis=1))
    return np.concatenate(sums)
