"""Facts that are known to be false."""

import pytest

import kgc_ray
from kgc_ray.errors import InputError
from kgc_ray.graph.summary import summarize_graph
from tests.helpers import list_fact_ids, write_tsv

FACTS = [(f"e{index}", "next", f"e{index + 1}") for index in range(20)]


def list_negatives(graph):
    return {split: list_fact_ids(graph, facts) for split, facts in graph.negatives.items()}


def test_negatives_change_no_index_and_skipped_ones_are_counted():
    negatives = [("e3", "next", "e1"), ("e3", "next", "e1"), FACTS[0], ("e1", "next", "new"), ("e1", "new", "e2")]
    graph = kgc_ray.load_graph(FACTS, negatives=[*negatives, ("e4", "next", "e1", "2020-01-01")])
    assert list_negatives(graph) == {"train": [("e3", "next", "e1")]}
    assert graph.compute_fingerprint() == kgc_ray.load_graph(FACTS).compute_fingerprint()
    assert summarize_graph(graph)["unused_negatives"] == {
        "with an id that the graph lacks": 2,
        "dated unlike the graph's facts": 1,
        "also given as true": 1,
    }


def test_negatives_that_match_nothing_are_rejected():
    with pytest.raises(InputError, match="has no row that applies"):
        kgc_ray.load_graph(FACTS, negatives=[("x", "next", "y")])


def test_negatives_of_the_test_split_do_not_reach_training(tmp_path):
    write_tsv(tmp_path / "train.tsv", FACTS)
    write_tsv(tmp_path / "valid.tsv", [("e1", "next", "e5")])
    write_tsv(tmp_path / "test.tsv", [("e2", "next", "late")])
    write_tsv(tmp_path / "valid_negatives.tsv", [("e5", "next", "e1")])
    write_tsv(tmp_path / "test_negatives.tsv", [("e6", "next", "e1")])
    graph = kgc_ray.load_graph(tmp_path, negatives=[("e7", "next", "e1"), ("e6", "next", "e1"), ("late", "next", "e1")])
    assert list_negatives(graph)["test"] == [("e6", "next", "e1")]
    assert list_negatives(graph.drop_test_split()) == {"train": [("e7", "next", "e1")], "valid": [("e5", "next", "e1")]}


def test_a_split_by_date_holds_out_the_latest_negatives():
    facts = [(*fact, f"2020-01-{day:02}") for day, fact in enumerate(FACTS, 1)]
    negatives = [("e3", "next", "e1", "2020-01-02"), ("e4", "next", "e1", "2020-01-20")]
    graph = kgc_ray.load_graph(facts, negatives=negatives, split_by="date")
    assert list_negatives(graph) == {"train": [("e3", "next", "e1")], "test": [("e4", "next", "e1")]}
