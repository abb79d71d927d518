"""Filtered ranks, metrics and calibration, on scorers with fixed scores."""

import numpy as np
import pytest
import torch

from kgc_ray.calibration.fit import fit_calibration
from kgc_ray.calibration.scorer import CalibratedScorer
from kgc_ray.errors import ModelError
from kgc_ray.evaluation.evaluator import Metrics, evaluate_scorer
from kgc_ray.evaluation.ranks import compute_filtered_ranks
from kgc_ray.graph.facts import Facts
from kgc_ray.scorer import select_top_k
from tests.evaluation.table_scorer import TableScorer
from tests.helpers import make_graph, make_random_graph


def get_table_shape(graph):
    return len(graph.entities), 2 * len(graph.relations), len(graph.entities)


@pytest.mark.parametrize("seed", range(3))
def test_ranks_equal_pykeen(seed):
    from pykeen.evaluation import RankBasedEvaluator
    from pykeen.models import FixedModel
    from pykeen.triples import KGInfo

    graph = make_random_graph(seed, facts=600)
    table = torch.randint(
        12, get_table_shape(graph), generator=torch.Generator().manual_seed(seed)
    ).float()  # many ties

    class TableModel(FixedModel):
        def score_t(self, batch, **options):
            return table[batch[:, 0], 2 * batch[:, 1]].clone()

        def score_h(self, batch, **options):
            return table[batch[:, 1], 2 * batch[:, 0] + 1].clone()

    train, valid, test = (torch.from_numpy(facts.table[:, :3]).long() for facts in graph.splits.values())
    model = TableModel(triples_factory=KGInfo(len(graph.entities), len(graph.relations), create_inverse_triples=False))
    pykeen_evaluator = RankBasedEvaluator(clear_on_finalize=False)
    results = pykeen_evaluator.evaluate(
        model, test, batch_size=16, additional_filter_triples=[train, valid], use_tqdm=False
    )

    scorer = TableScorer(graph, table)
    expected = np.concatenate(
        [*pykeen_evaluator.ranks["tail", "realistic"], *pykeen_evaluator.ranks["head", "realistic"]]
    )
    assert compute_filtered_ranks(scorer, *graph.test.to_queries(), graph.full_graph).tolist() == expected.tolist()
    for direction in ("both", "head", "tail"):
        actual = evaluate_scorer(scorer, graph, "test", direction)
        assert actual.mrr == pytest.approx(results.get_metric(f"{direction}.realistic.mrr"))
        assert actual.hits_at_10 == pytest.approx(results.get_metric(f"{direction}.realistic.hits_at_10"))


def test_ties_take_their_mean_rank_and_only_the_same_day_is_filtered():
    train = [("a", "r", "b", "2014-01-01"), ("a", "r", "c", "2014-01-02")]
    graph = make_graph(train, [("a", "r", "d", "2014-01-01")], [("a", "r", "e", "2014-01-01")])
    result = evaluate_scorer(TableScorer(graph, torch.zeros(get_table_shape(graph))), graph, direction="tail")
    assert result.mrr == 1 / 2  # among a, c and e
    assert result.unseen_entities.queries == result.by_relation["r"].queries == 1


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_non_finite_score_raises(value):
    graph = make_random_graph(0)
    table = torch.zeros(get_table_shape(graph))
    table[:, :, 3] = value
    with pytest.raises(ModelError, match="finite"):
        evaluate_scorer(TableScorer(graph, table), graph)


def test_confidence_interval_is_clustered_by_fact():
    ranks = np.random.default_rng(0).integers(1, 9, 400)
    once = Metrics.from_ranks(ranks, np.arange(400))
    twice = Metrics.from_ranks(np.tile(ranks, 2), np.tile(np.arange(400), 2))
    margin = 1.96 * (1 / ranks).std(ddof=1) / 20
    assert once.intervals["mrr"] == pytest.approx((once.mrr - margin, once.mrr + margin))
    assert twice.intervals["mrr"] == pytest.approx(once.intervals["mrr"])


def test_top_k_is_a_prefix_of_a_larger_top_k():
    scores = torch.randint(3, (5, 40), generator=torch.Generator().manual_seed(0)).float()
    expected = scores.argsort(dim=1, descending=True, stable=True).numpy()
    for count in (1, 5, 10, 99):
        assert select_top_k(scores, count)[0].tolist() == expected[:, :count].tolist()


def test_calibration_recovers_the_temperature_and_generalizes():
    count, generator = 500, torch.Generator().manual_seed(0)
    table = torch.randn(count, 2, count, generator=generator)
    table[:, 1] = table[:, 0].T
    tails = torch.multinomial((table[:, 0] / 0.3).softmax(dim=1), 2, replacement=True, generator=generator)
    ids = [f"{index:03}" for index in range(count)]
    valid, test = (
        [(ids[head], "r", ids[tail]) for head, tail in enumerate(sampled_tails)] for sampled_tails in tails.T
    )
    graph = make_graph([(id_, "r", id_) for id_ in ids], valid, test)
    scorer = TableScorer(graph, table)
    calibration = fit_calibration(scorer, graph.drop_test_split())
    assert calibration.log_temperature.exp().item() == pytest.approx(0.3, rel=0.15)
    assert evaluate_scorer(scorer, graph, calibration=calibration).calibration_error < 0.015
    calibration.log_temperature -= 1
    assert evaluate_scorer(scorer, graph, calibration=calibration).calibration_error > 0.03


@pytest.mark.parametrize("missing_fraction", [0.2, 0.8])
def test_fact_probability_tracks_the_missing_fraction(missing_fraction):
    """Each head has one likely tail, with the same score regardless of the fraction of heads for which it is true."""
    count, generator = 600, torch.Generator().manual_seed(0)
    heads, ids = np.arange(count), [f"{index:03}" for index in range(count)]
    tails, table = np.roll(heads, 1), torch.randn(count, 2, count, generator=generator)
    table[heads, 0, tails] = table[tails, 1, heads] = 8.0
    missing = [(ids[head], "r", ids[tails[head]]) for head in heads[: int(missing_fraction * count)]]
    graph = make_graph([(id_, "r", id_) for id_ in ids], missing[::2], missing[1::2])
    scorer, likely_facts = (
        TableScorer(graph, table),
        np.stack([heads, 0 * heads, tails, 0 * heads], axis=1, dtype=np.int32),
    )
    probabilities = CalibratedScorer(
        scorer, fit_calibration(scorer, graph.drop_test_split())
    ).compute_fact_probabilities(Facts(likely_facts))
    assert probabilities.mean() == pytest.approx(missing_fraction, abs=0.03)


def test_agreeing_directions_raise_the_probability():
    """Each direction also gives three wrong candidates the top score, so its precision alone is 1 in 4."""
    count, rng = 600, np.random.default_rng(0)
    heads, ids = np.arange(count), [f"{index:03}" for index in range(count)]
    tails, table = np.roll(heads, 1), torch.zeros(count, 2, count)
    table[heads, 0, tails] = table[tails, 1, heads] = 8.0
    for step in (2, 3, 4):
        table[heads, 0, np.roll(heads, step)] = table[heads, 1, np.roll(heads, step + 10)] = 8.0
    missing = [(ids[head], "r", ids[tails[head]]) for head in rng.permutation(count)[:480]]
    graph = make_graph([(id_, "r", id_) for id_ in ids], missing[::2], missing[1::2])
    scorer = TableScorer(graph, table)
    calibrated_scorer = CalibratedScorer(scorer, fit_calibration(scorer, graph.drop_test_split()))
    agreed, one_sided = (
        calibrated_scorer.compute_fact_probabilities(
            Facts(np.stack([heads, 0 * heads, np.roll(heads, step), 0 * heads], axis=1, dtype=np.int32))
        )
        for step in (1, 2)
    )
    assert agreed.mean() == pytest.approx(0.8, abs=0.1)
    assert one_sided.mean() < 0.01
