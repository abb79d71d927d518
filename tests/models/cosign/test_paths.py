"""Pruning and shortest paths against networkx and brute force, and the masking that prevents leakage."""

import pickle
from dataclasses import replace
from itertools import combinations

import networkx as nx
import numpy as np
import pyarrow as pa
import pytest

from kgc_ray.graph.facts import Facts
from kgc_ray.graph.summary import count_common_facts
from kgc_ray.graph.time_expanded import (
    UNREACHED,
    TimeExpandedGraph,
    count_hops_to_targets,
    create_bfs_state,
    reset_bfs_state,
    run_bfs,
)
from kgc_ray.models.cosign.collection import make_path_stage
from kgc_ray.models.cosign.contexts import PADDING_INDEX, PathBatch
from kgc_ray.models.cosign.examples import MaskedQueries
from kgc_ray.models.cosign.paths import PathFinder, get_rule_signal_classes
from kgc_ray.models.cosign.settings import PathSettings
from kgc_ray.signals.path_rules import PathRuleSignal
from tests.helpers import fit_signal, make_graph, make_random_graph, make_temporal_graph

GRAPHS = [(seed, days) for seed in range(4) for days in (0, 5)]
INFINITE_DISTANCE = 99


def fit_path_finder(graph, directory, **settings):
    signals = (fit_signal(signal_class, graph, directory) for signal_class in get_rule_signal_classes(graph.train))
    return PathFinder(tuple(signals), PathSettings(**settings))


def compute_reference_distances(facts, entity, time, masked_facts=()):
    """Return networkx's distances from (`entity`, `time`) to the reachable nodes of the time-expanded graph."""
    rows = facts.table.tolist()
    nodes = {(end, fact_time) for head, _, tail, fact_time in rows for end in (head, tail)} | {(entity, time)}
    reference = nx.Graph((first, second) for first, second in combinations(nodes, 2) if first[0] == second[0])
    reference.add_nodes_from(nodes)
    reference.add_edges_from(
        ((head, fact_time), (tail, fact_time))
        for index, (head, _, tail, fact_time) in enumerate(rows)
        if index not in masked_facts
    )
    return nx.single_source_shortest_path_length(reference, (entity, time))


@pytest.mark.parametrize(("seed", "days"), GRAPHS)
def test_distances_equal_networkx(seed, days):
    graph = make_random_graph(seed, entities=40, facts=90, days=days)
    rng = np.random.default_rng(seed)
    facts = graph.train.facts
    time_expanded = TimeExpandedGraph.from_adjacency(graph.train.temporal_adjacency)
    nodes = list(zip(time_expanded.entities, time_expanded.times, strict=True))
    state = create_bfs_state(time_expanded)
    queries, answers = graph.full_graph.facts.sample(10).to_queries()
    hop_counts = count_hops_to_targets(time_expanded, queries.entities, queries.times, answers, 3)
    for entity, time, answer, hop_count in zip(queries.entities, queries.times, answers, hop_counts, strict=True):
        max_hops = rng.integers(6)
        is_masked = rng.random(2 * len(facts)) < 0.1
        distances = compute_reference_distances(facts, entity, time, set(np.flatnonzero(is_masked)))
        reached_count = run_bfs(time_expanded, entity, time, max_hops, is_masked, state)
        node_distances = [distances.get(node, INFINITE_DISTANCE) for node in nodes]
        assert state.hops.tolist() == [distance if distance <= max_hops else UNREACHED for distance in node_distances]
        reset_bfs_state(time_expanded, state, reached_count)

        distances = compute_reference_distances(facts, entity, time)
        neighbours = [(head + tail - answer, day) for head, _, tail, day in facts.table if answer in (head, tail)]
        expected = min((distances.get(node, INFINITE_DISTANCE) + 1 for node in neighbours), default=INFINITE_DISTANCE)
        assert min(hop_count, 4) == min(expected, 4)


@pytest.mark.parametrize(("seed", "days"), GRAPHS)
def test_each_path_is_a_shortest_path_to_its_last_fact(seed, days, tmp_path):
    graph = make_random_graph(seed, entities=25, facts=110 if days else 160, days=days)
    facts = graph.train.facts
    examples = MaskedQueries.from_training_facts(graph, seed)[:25]
    paths = fit_path_finder(graph, tmp_path, hops=4, budget=12)(examples)
    known_answers = examples.get_known_answers(graph.train)
    path_entities = paths.trace_entities(examples.queries.entities, facts)
    multi_hop_count = 0
    for row, (entity, time) in enumerate(zip(examples.queries.entities, examples.queries.times, strict=True)):
        ends = paths.ends[row][paths.ends[row] != PADDING_INDEX]
        distances = compute_reference_distances(facts, entity, time, set(examples.masked_facts[row]))
        assert len(set(ends) - {entity, *known_answers[row]}) == len(ends)
        assert (np.diff(paths.odds[row]) <= 0).all()
        for end, path, entities in zip(ends, paths.facts[row], path_entities[row], strict=False):
            steps = facts[path[path != PADDING_INDEX]]
            assert entities[-1] == end
            assert all({head, tail} == {*entities[hop : hop + 2]} for hop, (head, _, tail, _) in enumerate(steps.table))
            time_move_count = np.count_nonzero(np.diff([time, *steps.times]))
            assert len(steps) - 1 + time_move_count == distances[entities[len(steps) - 1], steps.times[-1]] < 4
            multi_hop_count += len(steps) > 1
    assert multi_hop_count > 3


@pytest.mark.parametrize(("seed", "days"), GRAPHS)
def test_paths_contain_neither_the_target_fact_nor_held_out_facts(seed, days, tmp_path):
    graph = make_random_graph(seed, entities=12, facts=250, days=days)
    finder = fit_path_finder(graph, tmp_path, budget=12)
    examples = MaskedQueries.from_training_facts(graph, seed)
    paths = finder(examples)
    # A fact index covers both directions of the fact.
    assert not (paths.facts == examples.facts[:, None, None]).any()
    assert paths.contains_answers(examples.answers).mean() > 0.3

    held_out = Facts.concatenate([graph.valid, graph.test])
    fact_indices = finder(MaskedQueries.from_queries(held_out.to_queries()[0])).facts
    assert (fact_indices != PADDING_INDEX).any()
    path_facts = graph.train.facts[fact_indices[fact_indices != PADDING_INDEX]]
    assert count_common_facts(path_facts.deduplicate(), held_out.deduplicate()) == 0


def make_symmetric_graph(valid):
    train = [(f"{head}{index}", "married to", f"{tail}{index}") for index in range(30) for head, tail in ("xy", "yx")]
    train += [(f"x{index}", "knows", f"y{index}") for index in range(10)]
    return make_graph([*train, ("p", "married to", "q"), ("u", "knows", "v")], valid)


@pytest.mark.parametrize(
    ("valid", "masks_inverse", "masks_parallel_edge"),
    [
        ([("q", "married to", "p")], False, False),
        ([("u", "married to", "v")], True, False),
        ([("p", "knows", "u")], True, True),
    ],
)
def test_inverse_fact_is_masked_unless_validation_has_inverses_in_train(valid, masks_inverse, masks_parallel_edge):
    graph = make_symmetric_graph(valid)
    examples = MaskedQueries.from_training_facts(graph, 0)
    queries = examples.queries
    entity = graph.entities.resolve("x3")
    relation = 2 * graph.relations.resolve("married to")
    row = ((queries.entities == entity) & (queries.relations == relation)).argmax()
    masked_facts = graph.train.facts[examples.masked_facts[row]]
    actual = {(graph.entities.ids[head], graph.relations.ids[relation]) for head, relation, _, _ in masked_facts.table}
    expected = {("x3", "married to"), *[("y3", "married to")] * masks_inverse, *[("x3", "knows")] * masks_parallel_edge}
    assert actual == expected


def test_budget_keeps_the_candidates_with_the_highest_odds(tmp_path):
    graph = make_random_graph(0, facts=400)
    examples = MaskedQueries.from_queries(graph.valid.to_queries()[0])
    odds = np.zeros((2 * len(graph.valid), 30), np.float32)
    paths = fit_path_finder(graph, tmp_path, budget=4)(examples, odds)
    known_answers = examples.get_known_answers(graph.train)
    odds[known_answers.row_indices, known_answers.values] = 0
    assert np.array_equal(paths.odds, -np.sort(-odds)[:, :4])
    assert np.array_equal(PathBatch.from_table(paths.to_table(np.arange(len(odds)))).facts, paths.facts)


def test_rules_and_time_proximity_rank_the_answer_first(tmp_path):
    graph = make_temporal_graph(0)
    queries, answers = graph.test.to_queries()
    paths = fit_path_finder(graph, tmp_path)(MaskedQueries.from_queries(queries))
    assert paths[:, :1].contains_answers(answers).mean() > 0.7


def test_prior_odds_exclude_the_target_fact(tmp_path):
    graph = make_random_graph(1)
    finder = fit_path_finder(graph, tmp_path)
    examples = MaskedQueries.from_training_facts(graph, 0)[:1]
    graph_without_target = graph.train.select_facts(np.arange(len(graph.train.facts)) != examples.facts[0])
    expected = finder.bind_graph(graph_without_target).compute_prior_odds(MaskedQueries.from_queries(examples.queries))
    np.testing.assert_allclose(finder.compute_prior_odds(examples), expected, rtol=0.02, atol=2e-3)


def test_training_queries_use_no_rules_if_validation_relations_are_unseen(zero_shot, tmp_path):
    graph = zero_shot.graph.drop_test_split()
    finder = fit_path_finder(graph, tmp_path)
    examples = MaskedQueries.from_training_facts(graph, 0)[:50]
    assert examples.is_zero_shot.all()
    assert not len(examples.get_known_answers(graph.train).values)
    permuted = replace(examples, queries=replace(examples.queries, relations=examples.queries.relations[::-1]))
    assert np.array_equal(finder(examples).facts, finder(permuted).facts)


def test_stage_size_is_linear_in_the_degree_of_a_hub(tmp_path):
    graph = make_graph([("hub", "has", f"e{index}") for index in range(2_000)], [("e0", "has", "e1")])
    finder = PathFinder((fit_signal(PathRuleSignal, graph, tmp_path),), PathSettings())
    examples = MaskedQueries.from_training_facts(graph, 0)
    stage = make_path_stage(finder, examples)
    rows = np.arange(50)
    assert len(pickle.dumps(stage)) < 1_000 * len(graph.train.facts)
    assert stage.cls(*stage.arguments)(pa.table({"row": rows})).equals(finder(examples[rows]).to_table(rows))
