"""The estimate of incompleteness, on graphs from which a known fraction of the facts is hidden."""

import numpy as np
import pytest
from scipy.special import expit

from kgc_ray.calibration.incompleteness import estimate_incompleteness
from tests.helpers import list_fact_ids, make_graph, make_random_graph, split_rows

SONG_COUNT = 2_000


def make_song_facts():
    """Every song has exactly one writer and one singer, and only half have a label."""
    random = np.random.default_rng(0)
    relation_sizes = {"written by": SONG_COUNT, "sung by": SONG_COUNT, "label": SONG_COUNT // 2}
    return [
        (f"song{song}", relation, f"{relation} {random.integers(200)}")
        for relation, size in relation_sizes.items()
        for song in range(size)
    ]


def make_friend_facts():
    pairs = {(a, b) for a, b in np.random.default_rng(0).integers(300, size=(1_500, 2)).tolist() if a < b}
    return [(f"p{a}", "friend", f"p{b}") for pair in sorted(pairs) for a, b in (pair, pair[::-1])]


def hide_facts(facts, fraction):
    order = np.random.default_rng(1).permutation(len(facts))
    return [facts[row] for row in order[round(fraction * len(facts)) :]]


def build_graph(facts):
    return split_rows(set(facts), np.random.default_rng(0))


@pytest.mark.parametrize("fraction", [0.01, 0.05, 0.2])
def test_hidden_fraction_is_recovered(fraction):
    estimate = estimate_incompleteness(build_graph(hide_facts(make_song_facts(), fraction)))
    assert estimate.missing_fractions == pytest.approx([fraction] * 3, rel=0.25)


def test_complete_graph_keeps_a_small_positive_estimate():
    assert 0 < estimate_incompleteness(build_graph(make_song_facts())).graph_fraction < 0.01


def test_relation_whose_rule_falls_further_short_gets_a_higher_estimate():
    facts = make_song_facts()
    graph = build_graph(hide_facts(facts[:SONG_COUNT], 0.3) + facts[SONG_COUNT:])
    fractions = dict(zip(graph.relations.ids, estimate_incompleteness(graph).missing_fractions, strict=True))
    assert 4 * fractions["sung by"] < fractions["written by"] < 0.3


def test_graph_without_regularities_gets_the_default():
    estimate = estimate_incompleteness(make_random_graph(0, entities=300, facts=1_000))
    assert (len(estimate.rules.relations), estimate.graph_fraction) == (0, 0.03)


def test_forecast_has_no_estimate():
    days = [[(f"e{index}", "r", f"e{index + 1}", f"2014-01-0{day}") for index in range(20)] for day in range(1, 6)]
    assert estimate_incompleteness(make_graph(days[0] + days[1] + days[2], days[3], days[4])) is None


def test_hidden_reverses_are_probable_and_exceptions_of_one_entity_are_not():
    exceptions = [(f"p{index}", "friend", "celebrity") for index in range(60)]
    graph = build_graph(hide_facts(make_song_facts() + make_friend_facts(), 0.05) + exceptions)
    reverses = estimate_incompleteness(graph).missing_reverses
    is_exception = np.array([head == "celebrity" for head, _, _ in list_fact_ids(graph, reverses.graph.facts)])
    probabilities = expit(reverses.find_logits(reverses.graph.facts))
    assert is_exception.sum() == len(exceptions)
    assert probabilities[is_exception].mean() < 0.2
    assert probabilities[~is_exception].mean() > 0.75
    assert np.isnan(reverses.find_logits(graph.test)).all()


def test_reverses_that_are_always_stored_do_not_make_a_graph_look_complete():
    graph = build_graph(hide_facts(make_song_facts(), 0.2) + make_friend_facts())
    assert estimate_incompleteness(graph).graph_fraction == pytest.approx(0.2, rel=0.15)
