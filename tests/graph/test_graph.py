"""Adjacency indexes, breadth-first search, splits, summaries and name resolution."""

import networkx as nx
import numpy as np
import pytest

from kgc_ray.errors import QueryError
from kgc_ray.graph.bfs import compute_hop_distances, find_shortest_paths
from kgc_ray.graph.splits import split_facts
from kgc_ray.graph.summary import summarize_graph
from kgc_ray.graph.time_expanded import UNREACHED
from tests.helpers import list_fact_ids, make_graph, make_random_graph


@pytest.mark.parametrize("days", [0, 3])
def test_answers_equal_a_scan_of_the_facts(days):
    graph = make_random_graph(0, days=days)
    queries, _ = graph.full_graph.facts.to_queries()
    answers = graph.train.get_answers(queries)
    facts = graph.train.facts.table.tolist()
    for row, query in enumerate(zip(queries.entities, queries.relations, queries.times, strict=True)):
        tails = [tail for head, relation, tail, time in facts if (head, 2 * relation, time) == query]
        heads = [head for head, relation, tail, time in facts if (tail, 2 * relation + 1, time) == query]
        assert sorted(answers[row]) == sorted(tails + heads)


@pytest.mark.parametrize("seed", range(4))
def test_distances_and_paths_equal_networkx(seed):
    graph = make_random_graph(seed, entities=60, facts=90).train
    entities = np.arange(len(graph.entities))
    reference = nx.Graph(zip(graph.facts.heads.tolist(), graph.facts.tails.tolist(), strict=True))
    reference.add_nodes_from(entities.tolist())
    for source, distances in enumerate(compute_hop_distances(graph, entities, 3)):
        expected = nx.single_source_shortest_path_length(reference, source, cutoff=3)
        assert distances.tolist() == [expected.get(entity, UNREACHED) for entity in entities]
        for target, path in enumerate(find_shortest_paths(graph, source, entities, 3)):
            assert len(path) == expected.get(target, 0)
            entity = source
            for head, _, tail, _ in graph.facts.table[path]:
                assert entity in (head, tail)
                entity = head + tail - entity
            assert entity == target or not path


def test_test_facts_change_no_training_index():
    train = [("m", "r", "n"), ("n", "s", "o")]
    valid = [("m", "r", "b")]
    first = make_graph(train, valid, [("a", "a", "m")])
    second = make_graph(train, valid, [("o", "r", "m")])
    assert first.entities.ids == ["m", "n", "o", "b", "a"]
    assert first.drop_test_split().compute_fingerprint() == second.drop_test_split().compute_fingerprint()
    assert first.compute_fingerprint() != second.compute_fingerprint()


def test_split_keeps_inverse_facts_together_and_every_entity_in_train():
    pairs = np.random.default_rng(0).integers(150, size=(400, 2))
    rows = [(f"e{head}", "married", f"e{tail}") for head, tail in pairs[:200]]
    rows += [(f"e{head}", "owns", f"e{tail}") for head, tail in pairs[200:]]
    rows += [(tail, {"married": "married", "owns": "owned by"}[relation], head) for head, relation, tail in rows]
    graph = make_graph(rows)
    train, valid, test = splits = [set(list_fact_ids(graph, facts)) for facts in split_facts(graph.train.facts, 2)]

    assert train | valid | test == set(rows)
    assert sum(map(len, splits)) == len(set(rows))
    assert min(len(valid), len(test)) >= 0.04 * len(rows)
    assert {head for head, _, _ in train} == set(graph.entities.ids)
    for split in splits:
        assert all((tail, "married", head) in split for head, relation, tail in split if relation == "married")
        assert all((tail, "owned by", head) in split for head, relation, tail in split if relation == "owns")


def test_summary_counts_duplicates_and_leakage():
    train = [("a", "near", "b"), ("b", "near", "a"), ("c", "near", "d"), ("c", "in", "a"), ("c", "in", "a")]
    summary = summarize_graph(make_graph(train, [("c", "in", "a")], [("d", "near", "c"), ("x", "new", "a")]))
    assert summary["facts"] == {"train": 4, "valid": 1, "test": 2}
    assert summary["duplicate_rows"] == 1
    assert summary["leakage"]["valid"]["in_train"] == 1
    expected = {"in_train": 0, "mirrored_in_train": 1, "with_unseen_entity": 1, "with_unseen_relation": 1}
    assert summary["leakage"]["test"] == expected


def test_resolve_rejects_ambiguous_and_unknown_names():
    texts = [("1", "Paris", "in France"), ("2", "Paris", "in Texas"), ("3", "Lyon", ""), ("Lyon2", "1", "")]
    entities = make_graph([("1", "r", "2")], entities=texts).entities
    assert [entities.ids[entities.resolve(text)] for text in ("1", " lyon ")] == ["1", "3"]
    with pytest.raises(QueryError, match=r"(?s)ambiguous.*in France.*in Texas"):
        entities.resolve("Paris")
    with pytest.raises(QueryError, match=r"nearest are:\n  3  Lyon"):
        entities.resolve("Lyonn")
