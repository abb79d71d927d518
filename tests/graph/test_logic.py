"""The logic that is learned from facts or read from a schema, and its operations against networkx."""

from dataclasses import replace
from itertools import product

import networkx as nx
import numpy as np
import pyarrow as pa
import pytest

import kgc_ray
from kgc_ray.graph.facts import NEW_ENTITY, Facts, Queries
from kgc_ray.graph.graph import Graph
from kgc_ray.graph.vocabulary import Vocabulary


def make_vocabulary(kind, ids, **columns):
    lists = {name: pa.array(rows, pa.list_(pa.string())) for name, rows in columns.items()}
    return Vocabulary(kind, pa.table({"id": ids, "name": ids, "description": [""] * len(ids), **lists}))


def make_facts(pairs, relation=0, time=0):
    return Facts(np.array([(head, relation, tail, time) for head, tail in pairs], np.int32).reshape(-1, 4))


def build_graph(pairs_by_relation, entity_count=300, types=None, axioms=None, missing_fraction=0.0):
    """Build a graph from the (head, tail) indices of each relation id, without a random `missing_fraction` of them."""
    facts = Facts.concatenate([make_facts(pairs, index) for index, pairs in enumerate(pairs_by_relation.values())])
    facts = facts.deduplicate()
    entity_ids = [f"e{index}" for index in range(entity_count)]
    return Graph(
        make_vocabulary("entity", entity_ids, **({"types": types} if types else {})),
        make_vocabulary("relation", list(pairs_by_relation), **({"axioms": axioms} if axioms else {})),
        facts[np.random.default_rng(0).random(len(facts)) >= missing_fraction],
    )


def sample_pairs(count, seed=0, heads=range(300), tails=range(300)):
    random = np.random.default_rng(seed)
    return list(zip(random.choice(heads, count).tolist(), random.choice(tails, count).tolist(), strict=True))


def reverse_pairs(pairs):
    return [(tail, head) for head, tail in pairs]


def list_tree_pairs(node_count=300):
    return [(node, (node - 1) // 3) for node in range(1, node_count)]


def list_all_facts(graph, relation=0):
    return make_facts(product(range(len(graph.entities)), repeat=2), relation)


@pytest.mark.parametrize("missing_fraction", [0, 1 / 3])
def test_symmetric_and_inverse_relations_are_learned(missing_fraction):
    first, second = sample_pairs(400, 1), sample_pairs(400, 2)
    relations = {
        "symmetric": first + reverse_pairs(first) + sample_pairs(16, 3),
        "forward": second,
        "random": sample_pairs(800, 4),
        "backward": reverse_pairs(second),
        "subset": reverse_pairs(second[:100]),
    }
    assert build_graph(relations, missing_fraction=missing_fraction).logic.inverses.tolist() == [0, 3, -1, 1, -1]


def test_reciprocity_within_a_dense_core_is_not_symmetry():
    core = list(product(range(20), repeat=2))
    graph = build_graph({"follows": core + [(node, node % 20) for node in range(20, 200)]})
    assert not graph.logic.is_symmetric[0]


def test_nothing_is_learned_from_few_facts():
    types = [["a"], ["a"], ["a"], ["a"], ["b"]]
    graph = build_graph({"pair": [(0, 1), (1, 0)], "chain": [(0, 1), (1, 2), (2, 3)]}, 5, types)
    assert graph.logic.describe() == []
    assert not graph.logic.find_violations(list_all_facts(graph, 1)).any()


def test_a_fact_and_its_reverse_are_one_unit():
    axioms = [["symmetric"], ["inverse child"], [], ["inverse absent"]]
    logic = build_graph(dict.fromkeys(["sibling", "parent", "child", "likes"], ((0, 1),)), axioms=axioms).logic
    rows = [(5, 0, 4, 0), (4, 0, 5, 0), (4, 2, 5, 0), (5, 1, 4, 0), (4, 3, 5, 0), (5, 3, 4, 0), (4, 0, 5, 9)]
    facts = Facts(np.array(rows, np.int32))
    units = logic.assign_units(facts)
    assert units[0] == units[1]
    assert units[2] == units[3]
    assert sorted(set(units)) == list(range(5))
    assert logic.reverse(logic.reverse(facts)).table.tolist() == facts.table.tolist()
    assert logic.add_reverses(facts[2:3]).table.tolist() == [[4, 2, 5, 0], [5, 1, 4, 0]]
    assert logic.canonical_directions.tolist() == [0, 0, 2, 3, 3, 2, 6, 7]


@pytest.mark.parametrize("is_reversed", [False, True])
def test_cycles_and_implied_facts_equal_those_of_networkx(is_reversed):
    pairs = [(max(pair), min(pair)) for pair in sample_pairs(70, 0, range(40), range(40)) if pair[0] != pair[1]]
    pairs = reverse_pairs(pairs) if is_reversed else pairs
    graph = build_graph({"r": pairs}, 42, axioms=[["transitive"]])
    closure = nx.transitive_closure_dag(nx.DiGraph(pairs))
    indirect_pairs = {(head, tail) for head, middle in pairs for tail in closure[middle]}
    all_pairs = list(product(range(42), repeat=2))
    expected_cycles = np.array([head == tail or closure.has_edge(tail, head) for head, tail in all_pairs])
    expected_implied = np.array([pair in indirect_pairs for pair in all_pairs])
    logic, entities = graph.logic, np.arange(42)
    for find, mask, expected in [
        (logic.find_violations, logic.mask_violations, expected_cycles),
        (logic.find_implied, logic.mask_implied, expected_implied),
    ]:
        np.testing.assert_array_equal(find(make_facts(all_pairs)), expected)
        np.testing.assert_array_equal(mask(Queries(entities, entities * 0, entities * 0)).ravel(), expected)
        np.testing.assert_array_equal(mask(Queries(entities, entities * 0 + 1, entities * 0)).T.ravel(), expected)
    paths = logic.find_implying_paths(make_facts(all_pairs))
    assert {all_pairs[row] for row in paths} == indirect_pairs
    for row, path in paths.items():
        assert (path.heads[0], path.tails[-1]) == all_pairs[row]
        assert len(path) >= 2
        assert path.is_in(graph.facts).all()


@pytest.mark.parametrize("missing_fraction", [0, 1 / 3])
def test_hierarchies_and_transitivity_are_learned(missing_fraction):
    tree = list_tree_pairs()
    relations = {
        "reports to": tree,
        "below": list(nx.transitive_closure_dag(nx.DiGraph(tree)).edges),
        "cites": [(max(pair), min(pair)) for pair in sample_pairs(1_500) if pair[0] != pair[1]],
        "follows": sample_pairs(1_500),
        "owns": sample_pairs(500, 0, range(100), range(100, 300)),
        "subClassOf": tree[:8],
    }
    logic = build_graph(relations, missing_fraction=missing_fraction).logic
    assert logic.is_hierarchy.tolist() == [True, True, True, False, False, True]
    assert logic.is_transitive.tolist() == [False, True, False, False, False, True]


def test_a_wrong_fact_in_a_hierarchy_implies_nothing_and_is_found():
    graph = build_graph({"r": [*list_tree_pairs(), (0, 299)]}, axioms=[["transitive"]])
    logic = graph.logic
    assert logic.find_cycles(make_facts([(1, 13), (0, 299)])).tolist() == [True, False]
    assert not logic.find_implied(make_facts([(1, 299)]))[0]
    assert not logic.find_violations(graph.facts).any()
    assert logic.find_cycles(make_facts([(0, 299), (1, 0)]), include_known=True).tolist() == [True, False]
    assert build_graph({"r": [*list_tree_pairs(), (0, 299)]}).logic.is_hierarchy[0]


def test_a_hierarchy_includes_the_facts_of_its_inverse():
    graph = build_graph({"up": [(0, 1)], "down": [(2, 1)]}, axioms=[["transitive", "inverse down"], []])
    assert graph.logic.find_implied(make_facts([(0, 2), (2, 0)])).tolist() == [True, False]
    assert graph.logic.find_cycles(make_facts([(0, 2), (2, 0)], 1)).tolist() == [True, False]


def test_asymmetry_rules_out_only_the_reverse():
    logic = build_graph({"beats": [(0, 1), (1, 2)]}, axioms=[["asymmetric"]]).logic
    assert logic.find_cycles(make_facts([(1, 0), (2, 0)])).tolist() == [True, False]


def test_a_path_connects_only_facts_of_one_time():
    facts = Facts.concatenate([make_facts([(0, 1), (1, 2)], time=5), make_facts([(2, 3)], time=6)])
    logic = replace(build_graph({"part of": [(0, 1)]}), facts=facts).logic
    assert logic.find_implied(make_facts([(0, 2), (0, 3)], time=5)).tolist() == [True, False]
    assert logic.find_cycles(make_facts([(2, 0)], time=5))[0]
    assert not logic.find_cycles(make_facts([(2, 0)], time=6))[0]


@pytest.mark.parametrize("noise_count", [0, 8])
def test_domain_and_range_are_learned(noise_count):
    types = [["person"]] * 100 + [["city"]] * 100 + [["city", "port"]] * 10 + [["film"]] * 89 + [[]]
    pairs = sample_pairs(400, 0, range(90), range(100, 200)) + sample_pairs(noise_count, 1, range(90), range(210, 280))
    graph = build_graph({"lives in": pairs}, types=types)
    logic = graph.logic
    facts = make_facts([(95, 205), (95, 299), (95, 290), (150, 150)])
    assert logic.find_type_violations(facts).tolist() == [False, False, True, True]
    assert not logic.find_violations(graph.facts).any()
    assert logic.find_type_violations(graph.facts, include_known=True).sum() == noise_count
    assert [description.text for description in logic.describe()] == ["person → city"]

    entities = np.array([*range(300), NEW_ENTITY])
    mask = logic.mask_violations(Queries(entities, entities * 0, entities * 0))
    np.testing.assert_array_equal(mask[:-1].ravel(), logic.find_violations(list_all_facts(graph)))
    np.testing.assert_array_equal(mask[-1], mask[0])


def test_an_open_set_of_types_is_no_constraint():
    types = [[f"type {index}"] for index in range(300)]
    assert build_graph({"r": [(index, index + 100) for index in range(100)]}, types=types).logic.describe() == []


def test_a_declared_range_holds_unless_the_facts_contradict_it():
    types = [["person"], ["city"], ["village"], ["film"]]
    axioms = [["range city", "range village"], ["range film"]]
    graph = build_graph({"born in": [(0, 1)], "visits": [(0, 1)]}, 4, types, axioms)
    assert graph.logic.find_violations(make_facts([(0, 2), (0, 3)])).tolist() == [False, True]
    assert not graph.logic.find_violations(list_all_facts(graph, 1)).any()


def test_empty_input_and_a_relation_without_facts():
    logic = build_graph({"is_a": list_tree_pairs(), "unused": []}, axioms=[[], ["transitive", "asymmetric"]]).logic
    for operation in (logic.reverse, logic.assign_units, logic.add_reverses, logic.find_violations, logic.find_implied):
        assert len(operation(make_facts([]))) == 0
    assert logic.mask_violations(make_facts([]).to_queries()[0]).shape == (0, 300)
    assert not logic.find_violations(make_facts([(1, 0)], 1))[0]
    assert not logic.find_implied(make_facts([(1, 0)], 1))[0]


def test_the_logic_of_places_excludes_no_held_out_fact():
    places = kgc_ray.load_graph("places")
    logic = places.train.logic
    assert {item.relation: item.text for item in logic.describe()} == dict.fromkeys(
        ["kind_of", "part_of"], "acyclic; transitive"
    )
    assert not logic.find_violations(places.valid).any()
