"""Baselines, evaluation scopes and the units of a confidence interval."""

import numpy as np
import pytest
import torch

import kgc_ray
from kgc_ray.errors import QueryError, SettingsError
from kgc_ray.evaluation.baselines import build_baselines
from kgc_ray.evaluation.evaluator import evaluate_scorer
from kgc_ray.evaluation.scope import EvaluationScope
from kgc_ray.graph.facts import Facts
from kgc_ray.graph.graph import SplitGraph
from tests.evaluation.table_scorer import TableScorer
from tests.helpers import list_fact_ids, make_graph, make_random_graph


def make_constant_scorer(graph):
    return TableScorer(graph, torch.zeros(len(graph.entities), 2 * len(graph.relations), len(graph.entities)))


@pytest.fixture(scope="module")
def typed_graph():
    """7 drugs, 3 diseases and 7 genes. The test facts are one of each relation."""
    train = [(f"Drug::{index}", "binds", f"Gene::{index}") for index in range(7)]
    train += [(f"Drug::{index}", "treats", f"Disease::{index}") for index in range(3)]
    test = [("Drug::5", "treats", "Disease::0"), ("Drug::0", "binds", "Gene::1")]
    return make_graph(train, [("Drug::2", "binds", "Gene::3")], test)


def test_baseline_scores_equal_networkx():
    import networkx

    graph = make_random_graph(0).train
    queries, answers = graph.facts.to_queries()
    scores = {name: baseline.score_all(queries[:20]).numpy() for name, baseline in build_baselines(graph).items()}
    multigraph = networkx.MultiGraph(graph.facts.table[:, [0, 2]].tolist())
    simple_graph = networkx.Graph((head, tail) for head, tail in multigraph.edges() if head != tail)
    for row, (entity, relation) in enumerate(zip(queries.entities[:20], queries.relations, strict=False)):
        pairs = [(entity, other) for other in simple_graph if other != entity]
        for _, other, expected in networkx.adamic_adar_index(simple_graph, pairs):
            assert scores["common_neighbours"][row, other] == pytest.approx(expected, abs=1e-5)
            assert scores["degree"][row, other] == multigraph.degree[other]
            assert scores["relation_frequency"][row, other] == (answers[queries.relations == relation] == other).sum()
        assert scores["common_neighbours"][row, entity] == 0


@pytest.mark.parametrize(
    ("options", "expected_ranks"),
    [
        ({"relations": ["treats"]}, {"head": 8.5, "tail": 9}),
        ({"relations": ["treats"], "types": ["Drug"]}, {"head": 3.5}),
        ({"target_relations": ["treats"]}, {"head": 3.5, "tail": 2}),
        ({"target_relations": ["treats"], "relations": ["binds"]}, {"head": 8.5, "tail": 8.5}),
        ({"types": ["Disease"]}, {"tail": 2}),
    ],
)
def test_scope_selects_the_queries_and_the_candidates(typed_graph, options, expected_ranks):
    scope = EvaluationScope.from_names(typed_graph.train, **options)
    result = evaluate_scorer(make_constant_scorer(typed_graph), typed_graph, scope=scope, baselines=True)
    assert {end: 1 / metrics.mrr for end, metrics in result.by_direction.items()} == pytest.approx(expected_ranks)
    assert {baseline.queries for baseline in result.baselines.values()} == {len(expected_ranks)}


def test_baselines_are_ranked_among_the_same_candidates(typed_graph):
    scope = EvaluationScope.from_names(typed_graph.train, target_relations=["treats"])
    result = evaluate_scorer(make_constant_scorer(typed_graph), typed_graph, scope=scope, baselines=True)
    assert result.baselines["degree"].by_direction["tail"].mrr == 1 / 2  # three diseases with one fact each
    assert "3 tails of treats, 7 heads of treats" in result.protocol


def test_an_empty_or_unknown_scope_is_an_error(typed_graph):
    scope = EvaluationScope.from_names(typed_graph.train, ["treats"], ["Gene"])
    with pytest.raises(SettingsError, match=r"No test query matches relations=\['treats'\], types=\['Gene'\]"):
        evaluate_scorer(make_constant_scorer(typed_graph), typed_graph, scope=scope)
    with pytest.raises(QueryError, match="No type has the id or name 'Drugs'"):
        EvaluationScope.from_names(typed_graph.train, types=["Drugs"])


def test_a_symmetric_fact_and_its_reverse_are_one_unit_of_the_interval():
    source = make_random_graph(0, entities=100, relations=1, facts=600)
    pairs = [fact for fact in list_fact_ids(source, source.full_graph.facts) if fact[0] < fact[2]]
    graph = kgc_ray.load_graph(pairs + [fact[::-1] for fact in pairs])
    table = torch.rand(len(graph.entities), 1, len(graph.entities), generator=torch.Generator().manual_seed(0))
    scorer = TableScorer(graph, table.expand(-1, 2, -1))
    one_way = graph.test[graph.test.heads < graph.test.tails]
    one_way_graph = SplitGraph(graph.train, Facts.concatenate([graph.valid, graph.test]), one_way)
    both, once = evaluate_scorer(scorer, graph), evaluate_scorer(scorer, one_way_graph)
    assert both.queries == 2 * once.queries
    np.testing.assert_allclose(both.intervals["mrr"], once.intervals["mrr"])
