"""The search for duplicate entities."""

import numpy as np
import pyarrow as pa
import pytest

import kgc_ray
from benchmarks.audit import plant_duplicates
from kgc_ray.inference.audit.blocking import select_pairs
from kgc_ray.inference.audit.duplicates import find_duplicates
from tests.helpers import make_graph

BACKGROUND = [(f"town{index}", "located in", f"state{index % 10}") for index in range(60)]
SAME_STATE = [("x", "located in", "state1"), ("y", "located in", "state1")]


def compute_probability(names, facts=SAME_STATE, descriptions=("", "")):
    graph = make_graph(BACKGROUND + facts, entities=list(zip("xy", names, descriptions, strict=True))).full_graph
    return sum(pair.probability for pair in find_duplicates(graph, 100, None, []) if pair.key == ("x", "y"))


@pytest.mark.parametrize(
    "names",
    [
        ("TENNESSE JED", "TENNESSEE JED"),
        ("Leiber_Stoller", "Lieber_Stoller"),
        ("THE BOXER", "Boxer, The"),
        ("São Paulo", "Sao Paulo"),
        ("BIRD SONG", "BIRDSONG"),
        ("Ada Lovelace", "Lovelace, Ada"),
        ("Terminal 1", "Terminl 01"),
        ("東京都", "東京都"),
    ],
)
def test_variant_spellings_are_duplicates(names):
    assert compute_probability(names) > 0.5


@pytest.mark.parametrize(
    "names",
    [
        ("Terminal 1", "Terminal 2"),
        ("Terminal A", "Terminal B"),
        ("Henry VII", "Henry VIII"),
        ("Toy Story", "Toy Story 2"),
        ("ABCA1", "ABCB1"),
        ("C", "C++"),
        ("North Dakota", "South Dakota"),
        ("Iran", "Iraq"),
        ("Virginia", "West Virginia"),
    ],
)
def test_siblings_with_similar_names_are_not_duplicates(names):
    assert compute_probability(names) < 0.4


def test_namesakes_are_distinguished_by_facts_or_descriptions():
    names = ("Portland", "Portland")
    assert compute_probability(names) > 0.8
    assert compute_probability(names, [("x", "located in", "state1"), ("y", "located in", "state2")]) < 0.2
    assert compute_probability(names, [], ("a port in southern Maine", "the largest city of Oregon")) < 0.2


def test_identity_relation_links_different_names():
    assert compute_probability(("Mark Twain", "Samuel Clemens"), [("x", "owl:sameAs", "y")]) > 0.8


def test_namesakes_are_distinguished_by_types_or_coordinates():
    ids = ["a1", "a2", "b1", "b2", "c1", "c2"]
    graph = kgc_ray.load_graph(
        pa.table({"head": ids * 5, "relation": ["near"] * 30, "tail": [f"n{index}" for index in range(30)]}),
        entities=pa.table(
            {
                "id": ids,
                "name": ["Springfield"] * 2 + ["Mercury"] * 2 + ["Lisbon"] * 2,
                "type": ["city", "city", "planet", "element", "city", "city"],
                "latitude": [39.8, 42.1, None, None, 38.72, 38.73],
            }
        ),
    ).full_graph
    assert [pair.key for pair in find_duplicates(graph, 10, None, []) if pair.probability > 0.3] == [("c1", "c2")]
    assert not find_duplicates(graph, 10, ["planet"], [])


def test_planted_duplicates_lead_and_skipped_pairs_are_left_out():
    graph, planted = plant_duplicates(kgc_ray.load_graph("places").full_graph, np.random.default_rng(0))
    results = find_duplicates(graph, len(planted), None, [])
    assert sum(frozenset(pair.key) in planted for pair in results) > 0.6 * len(planted)
    assert all(
        graph.degrees[graph.entities.resolve(pair.first)] >= graph.degrees[graph.entities.resolve(pair.second)]
        for pair in results
    )
    assert find_duplicates(graph, 5, None, results[:3]) == results[3:8]


def test_blocking_is_linear_where_every_entity_shares_a_word_and_a_neighbour():
    graph = make_graph([(f"item{index}", "in", "hub") for index in range(3_000)]).full_graph
    words = [["item", str(index)] for index in range(len(graph.entities))]
    pairs = select_pairs(graph, words, graph.entities.build_mask(), np.zeros((0, 2), int))
    assert 0 < len(pairs) < 20 * len(words)
