"""Evidence without repetition, and evidence that is limited to given types and relations."""

import networkx as nx
import numpy as np
import pytest

from kgc_ray.errors import QueryError
from kgc_ray.graph.path_search import PathSearch
from kgc_ray.inference.evidence import EvidenceFilter, find_fact_evidence
from kgc_ray.signals.path_rules import PathRuleSignal
from tests.helpers import fit_signal, make_random_graph, split_rows


def test_the_search_finds_the_same_paths_as_networkx():
    graph = make_random_graph(0, entities=16, facts=90).train
    relation_mask, entity_mask = np.array([True, False, True]), np.arange(16) % 4 != 1
    multigraph = nx.MultiGraph()
    for index, (head, relation, tail, _) in enumerate(graph.facts.table.tolist()):
        if relation_mask[relation]:
            multigraph.add_edge(head, tail, key=index)
    search = PathSearch(graph, 1, relation_mask, entity_mask)
    for target in range(2, 16):
        subgraph = multigraph.subgraph([1, target, *np.flatnonzero(entity_mask)])
        expected = {tuple(key for *_, key in path) for path in nx.all_simple_edge_paths(subgraph, 1, target, 3)}
        assert {tuple(path) for length in (1, 2, 3) for path in search.find_paths(target, length)[0]} == expected


def test_the_paths_of_a_symmetric_relation_are_distinct(tmp_path):
    random = np.random.default_rng(0)
    pairs = [(f"e{group}-{first}", f"e{group}-{second}") for group, first, second in random.integers(10, size=(400, 3))]
    graph = split_rows({(head, "knows", tail) for pair in pairs for head, tail in (pair, pair[::-1])}, random)
    evidence = find_fact_evidence(fit_signal(PathRuleSignal, graph, tmp_path), graph.valid)
    for paths in evidence:
        distinct_paths = {frozenset(frozenset((fact.head, fact.tail)) for fact in path.facts) for path in paths}
        assert len(distinct_paths) == len(paths)
    assert np.mean([len(paths) for paths in evidence]) > 2.5  # other paths replace the repeated ones


@pytest.mark.parametrize("model", ["fused", "ranker", "cosign"])
def test_a_filter_finds_paths_that_are_not_among_the_best(model, request):
    ranker = request.getfixturevalue(model)
    scorer, graph = ranker.get_scorer("train"), ranker.graph
    facts = graph.valid.sample(12)
    filtered = find_fact_evidence(scorer, facts, EvidenceFilter.from_names(graph, None, ["instance_of"]))
    paths = [path for fact_paths in filtered for path in fact_paths]
    assert {fact.relation for path in paths for fact in path.facts} == {"instance_of"}
    best_texts = {path.text for fact_paths in find_fact_evidence(scorer, facts) for path in fact_paths}
    assert {path.text for path in paths} - best_texts


def test_every_intermediate_entity_has_a_given_type(fused):
    entities, facts = fused.graph.entities, [("Lisbon", "part_of", "Iberian Peninsula")]
    allowed_names = set(np.array(entities.names)[entities.build_mask(types=["European country"])])
    [fact] = fused.score(facts, evidence_types=["European country"])
    assert fact.evidence
    for path in fact.evidence:
        names = {name for step in path.facts for name in (step.head_name, step.tail_name)}
        assert set() < names - {"Lisbon", "Iberian Peninsula"} <= allowed_names
    [other_fact] = fused.score(facts, evidence_types=["national capital"])
    assert other_fact.evidence == []
    assert other_fact.probability == fact.probability


def test_predict_and_discover_apply_the_filter(fused):
    options = {"top": 5, "evidence_relations": ["part_of"]}
    answers = fused.predict(head="Lisbon", relation="part_of", **options).answers
    for results in (answers, fused.discover(max_queries=50, relations=["part_of"], **options)):
        assert {step.relation for result in results for path in result.evidence for step in path.facts} == {"part_of"}


def test_the_first_evidence_of_an_implied_fact_is_its_chain(fused):
    [fact] = fused.score([("Lisbon", "part_of", "Iberian Peninsula")])
    assert fact.evidence[0].text == "Lisbon [part of] Portugal; Portugal [part of] Iberian Peninsula"
    [answer] = fused.predict(tail="Iberian Peninsula", relation="part_of", candidates=["Lisbon"]).answers
    assert answer.evidence[0].facts == fact.evidence[0].facts[::-1]


def test_an_unknown_name_is_reported_with_its_parameter(europe):
    with pytest.raises(QueryError, match=r"evidence_types.*nonsense"):
        EvidenceFilter.from_names(europe, ["nonsense"], None)
    with pytest.raises(QueryError, match=r"evidence_relations.*nonsense"):
        EvidenceFilter.from_names(europe, None, ["nonsense"])
