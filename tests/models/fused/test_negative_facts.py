"""Negative facts as labels of the embeddings and of the combiner."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from kgc_ray.graph.facts import Facts
from kgc_ray.models.fused.combiner import MEMBER_COUNT
from kgc_ray.models.fused.combiner_task import fit_combiner
from kgc_ray.models.fused.query_sets import build_query_sets, hold_out_negatives
from kgc_ray.signals.embedding import EmbeddingSignal, TemporalEmbeddingSignal
from kgc_ray.storage import Directory
from tests.helpers import fit_signal, make_random_graph, make_temporal_graph


def corrupt_tails(graph, count):
    table = graph.train.facts.sample(count).table.copy()
    table[:, 2] = np.random.default_rng(0).permutation(table[:, 2])
    facts = Facts(table).deduplicate()
    return facts[~facts.is_in(graph.full_graph.facts)]


@pytest.mark.parametrize(
    ("signal_class", "make_graph"),
    [(EmbeddingSignal, make_random_graph), (TemporalEmbeddingSignal, make_temporal_graph)],
)
def test_embeddings_learn_from_training_negatives_only(signal_class, make_graph, tmp_path):
    graph = make_graph(0)
    negatives = corrupt_tails(graph, 60)
    queries, answers = negatives.to_queries()

    def compute_log_prob(name, negatives_by_split):
        signal = fit_signal(signal_class, replace(graph, negatives=negatives_by_split), tmp_path / name, effort=0.2)
        return signal.score_all(queries).log_softmax(dim=1)[np.arange(len(answers)), answers].mean()

    expected = compute_log_prob("none", {})
    assert compute_log_prob("held-out", {"valid": negatives, "test": negatives}) == expected
    assert compute_log_prob("train", {"train": negatives}) < expected - 0.1


def test_the_combiner_gets_the_negatives_that_the_signals_do_not(fused):
    graph = fused.graph.drop_test_split()
    negatives = corrupt_tails(graph, 40)
    graph = hold_out_negatives(replace(graph, negatives={"train": negatives}))
    assert graph.negative_facts.deduplicate().table.tolist() == negatives.table.tolist()
    assert 0 < len(graph.negatives["train"]) == len(negatives) - len(graph.negatives["valid"])
    query_set = build_query_sets(graph, fused.get_scorer("train").signal_set, None, 0, 1.0, 0)[-1]
    queries = query_set.queries[query_set.answers.row_indices]
    ends = np.stack([queries.entities, query_set.answers.values], axis=1)
    ends[queries.relations % 2 == 1] = ends[queries.relations % 2 == 1, ::-1]
    assert query_set.is_negative
    assert {*map(tuple, ends)} <= {*map(tuple, graph.negatives["valid"].table[:, [0, 2]])}


def test_the_combiner_lowers_candidates_that_resemble_negatives(tmp_path):
    query_count, candidate_count = 1_000, 4
    features = np.zeros((query_count, candidate_count, 1), np.float16)
    features[:, 0] = 1  # only the false candidate has this feature
    labels = np.zeros((query_count, candidate_count + 1), np.float32)
    labels[:, 0] = 1
    examples = {
        "features": features,
        "labels": labels,
        "log_probs": np.full_like(labels, -np.log(candidate_count + 1)),
        "sample_weights": np.ones_like(labels),
        "relation": np.zeros(query_count, np.int64),
        "held_out_member": np.arange(query_count) % MEMBER_COUNT,
        "is_negative": np.ones(query_count, np.int8),
    }
    combiner = fit_combiner(examples, 2, 0, Directory(tmp_path))
    inputs = combiner.standardize(torch.from_numpy(features[:1]).float()).expand(MEMBER_COUNT, -1, -1, -1)
    probabilities = combiner(inputs, torch.zeros(MEMBER_COUNT, 1, dtype=torch.int64)).mean(dim=0).softmax(dim=1)[0]
    assert probabilities[0] < 0.01 < probabilities[1]
