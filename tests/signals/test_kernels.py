"""The signals' compiled kernels and named features against brute-force loops over the facts."""

from collections import Counter, defaultdict
from math import exp, prod, sqrt

import numpy as np
import pytest
from scipy import sparse

from kgc_ray.signals import constant_rules, path_rules, time_features, time_rules
from kgc_ray.signals.accumulators import SparseAccumulator
from kgc_ray.signals.ease import EaseSignal
from kgc_ray.signals.linear_algebra import compute_candidate_products, compute_sparse_products, normalize_rows
from kgc_ray.signals.rule_mining import count_paths
from kgc_ray.signals.similarity import PEER_COUNT, score_by_similarity
from tests.helpers import fit_signal, make_random_graph

pytestmark = pytest.mark.parametrize("seed", range(3))
UNLIMITED = 2**40


def list_temporal_edges(graph):
    """Return {entity: [(directed relation, target, time)]}."""
    edges = defaultdict(list)
    for head, relation, tail, time in graph.facts.table.tolist():
        edges[head].append((2 * relation, tail, time))
        edges[tail].append((2 * relation + 1, head, time))
    return edges


def list_edges(graph):
    """Return {entity: {(directed relation, target)}}."""
    temporal_edges = list_temporal_edges(graph)
    return defaultdict(set, {entity: {edge[:2] for edge in edges} for entity, edges in temporal_edges.items()})


def get_answers(edges, entity, relation):
    return {target for edge_relation, target in edges[entity] if edge_relation == relation}


def enumerate_simple_paths(edges, source, limits):
    """Yield (relations, entities) for each path from `source` that `limits` allow."""

    def extend_path(relations, entities):
        for relation, target in edges[entities[-1]]:
            if target in entities:
                continue
            path = (*relations, relation), (*entities, target)
            yield path
            fan_out = prod(len(get_answers(edges, entity, step)) for step, entity in zip(*path, strict=False))
            if len(relations) < len(limits) and fan_out * len(edges[target]) <= limits[len(relations)]:
                yield from extend_path(*path)

    return extend_path((), (source,))


def encode_body(relations, base):
    return sum((relation + 1) * base**exponent for exponent, relation in enumerate(reversed(relations)))


def sample_queries(graph, count=12):
    queries = graph.facts.to_queries()[0]
    return queries[:: len(queries) // count]


def make_all_candidates(graph, queries):
    return np.tile(np.arange(len(graph.entities)), (len(queries), 1))


@pytest.mark.parametrize("limits", [(), (UNLIMITED,), (UNLIMITED, UNLIMITED), (30, 24, 40)])
def test_path_counts(seed, limits):
    graph = make_random_graph(seed, entities=25, relations=4, facts=120).train
    edges = list_edges(graph)
    sources = np.arange(20)
    hit_counts, path_counts = Counter(), Counter()
    for source in sources:
        for relations, entities in enumerate_simple_paths(edges, source, limits):
            path_counts[encode_body(relations, 9)] += 1
            hit_counts[encode_body(relations, 9)] += entities[-1] in get_answers(edges, source, 3)
    actual = zip(*count_paths(graph.relation_adjacency, sources, 3, np.array(limits, np.int64), 9), strict=True)
    expected = {body: (hit_counts[body], path_counts[body]) for body in path_counts}
    assert {body: (hit_count, path_count) for body, hit_count, path_count in actual if path_count} == expected


def test_path_statistics_and_evidence(seed, tmp_path):
    graph = make_random_graph(seed, entities=20, relations=2, facts=90)
    signal = fit_signal(path_rules.PathRuleSignal, graph, tmp_path)
    edges = list_edges(graph.train)
    queries = sample_queries(graph.train)
    table = zip(*(signal.parameters[name].tolist() for name in ("heads", "bodies", "confidences")), strict=True)
    rules = {(head, tuple(step for step in body if step >= 0)): confidence for head, body, confidence in table}
    assert any(len(body) == 4 for _, body in rules)
    assert not any(body == (head,) for head, body in rules)

    accumulator = SparseAccumulator(
        *path_rules.accumulate_paths(graph.train.relation_adjacency, signal.rules, queries.entities, queries.relations)
    )
    statistics = accumulator.gather_candidates(make_all_candidates(graph.train, queries))
    columns = [path_rules.BEST, path_rules.SECOND, path_rules.TOTAL, path_rules.WALK_PROBABILITY]
    for row, (source, relation) in enumerate(zip(queries.entities, queries.relations, strict=True)):
        all_paths = list(enumerate_simple_paths(edges, source, signal.parameters["limits"]))
        evidence = signal.explain(queries[row : row + 1], np.arange(20))
        for target in range(20):
            paths = [(body, entities) for body, entities in all_paths if entities[-1] == target]
            confidences = [rules.get((relation, body), 0) for body, _ in paths]
            rule_confidences = sorted([0, 0, *{body: rules.get((relation, body), 0) for body, _ in paths}.values()])
            walk_probability = sum(prod(1 / len(edges[entity]) for entity in entities[:-1]) for _, entities in paths)
            counts = np.bincount([min(len(body), 3) for body, _ in paths], minlength=4)[1:]
            actual = statistics[:, row, target]
            expected = [rule_confidences[-1], rule_confidences[-2], sum(confidences), walk_probability]
            assert actual[columns].tolist() == pytest.approx(expected, abs=1e-4)
            assert actual[path_rules.COUNT_BY_LENGTH :].tolist() == counts.tolist()
            assert len(evidence[target]) == min(3, sum(confidence >= 0.005 for confidence in confidences))


def test_constant_rule_confidences(seed):
    graph = make_random_graph(seed, entities=15, facts=150).train
    edges = list_edges(graph)
    queries = sample_queries(graph)
    candidates = make_all_candidates(graph, queries)
    arguments = (graph.relation_adjacency, queries.entities, queries.relations)
    slots, values, _ = constant_rules.accumulate_forward_rules(*arguments)
    forward = SparseAccumulator(slots, values).gather_candidates(candidates)
    inverse = constant_rules.accumulate_inverse_rules(*arguments, candidates)

    def compute_confidences(entity, relation, answer, bodies):
        confidences = [0, 0]
        for body in bodies:
            peers = [peer for peer in range(15) if peer != entity and body in edges[peer]]
            confidences.append(sum((relation, answer) in edges[peer] for peer in peers) / (len(peers) + 4))
        return sorted(confidences)

    for row, (source, relation) in enumerate(zip(queries.entities, queries.relations, strict=True)):
        for target in set(range(15)) - get_answers(edges, source, relation):
            target_edges = [edge for edge in edges[target] if edge[1] != source]
            for actual, confidences in (
                (forward, compute_confidences(source, relation, target, edges[source])),
                (inverse, compute_confidences(target, relation ^ 1, source, target_edges)),
            ):
                expected = [confidences[-1], confidences[-2], sum(confidences)]
                assert actual[:3, row, target].tolist() == pytest.approx(expected, abs=1e-5)


def test_similarity_features(seed):
    graph = make_random_graph(seed, entities=60, relations=2, facts=200).train
    edges = list_edges(graph)
    queries = sample_queries(graph)
    entity_count = len(graph.entities)
    vectors = normalize_rows(np.random.default_rng(seed).normal(1, size=(entity_count, 8)))
    similarity = vectors @ vectors.T
    output = score_by_similarity(graph, queries, similarity[queries.entities], vectors)
    features = output.compute_features(make_all_candidates(graph, queries))
    for row, (source, relation) in enumerate(zip(queries.entities, queries.relations, strict=True)):
        peers = [
            entity
            for entity in np.argsort(-similarity[source])
            if entity != source and get_answers(edges, entity, relation) and similarity[source, entity] > 0
        ]
        peer_scores = np.zeros(entity_count)
        for rank, peer in enumerate(peers[:PEER_COUNT]):
            answers = list(get_answers(edges, peer, relation))
            relative_similarity = similarity[source, peer] / similarity[source, peers[0]]
            peer_scores[answers] += relative_similarity**3 / len(answers) ** 0.25 / sqrt(rank + 1)
        assert features["peer_answer_score"][row] == pytest.approx(peer_scores, abs=1e-4)
        for target in range(entity_count):
            same_answer = similarity[source, list(get_answers(edges, target, relation ^ 1) - {source})]
            known_answer = similarity[target, list(get_answers(edges, source, relation) - {target})]
            expected = {
                "same_answer_similarity_max": same_answer.max(initial=0),
                "same_answer_similarity_mean": same_answer.sum() / max(len(same_answer), 1),
                "known_answer_similarity_max": known_answer.max(initial=0),
            }
            assert {name: features[name][row, target] for name in expected} == pytest.approx(expected, abs=1e-5)


def test_dot_products_equal_numpy_and_scipy(seed):
    rng = np.random.default_rng(seed)
    vectors = normalize_rows(rng.normal(1, size=(60, 8)))
    candidates = np.tile(np.arange(60), (12, 1))
    actual = compute_candidate_products(vectors, candidates, vectors[:12])[0]
    assert actual == pytest.approx(vectors[:12] @ vectors.T, abs=1e-5)

    terms = sparse.random_array((20, 30), density=0.2, format="csr", rng=rng)
    products = compute_sparse_products(terms, np.arange(-1, terms.shape[0]), terms.T.tocsr())
    assert products[1:] == pytest.approx((terms @ terms.T).toarray(), abs=1e-5)
    assert not products[0].any()


def test_relation_compatibility(seed):
    graph = make_random_graph(seed, entities=30, relations=4, facts=80).train
    relations = {entity: {relation for relation, _ in edges} for entity, edges in list_edges(graph).items()}
    actual = np.exp(graph.entity_cooccurrence.score_compatibility(5, np.array(list(relations))))
    for column, features in enumerate(relations.values()):
        samples = [[5 in others for others in relations.values() if feature in others] for feature in features - {5}]
        if probabilities := [sum(sample) / (len(sample) + 2) + 1e-3 for sample in samples]:
            expected = [np.mean(probabilities), max(probabilities), prod(probabilities) ** (1 / len(probabilities))]
            assert actual[:, column] == pytest.approx(expected, rel=1e-4)


def test_time_rules_and_features(seed, tmp_path):
    graph = make_random_graph(seed, entities=10, relations=2, facts=400, days=28)
    signal = fit_signal(time_rules.TimeRuleSignal, graph, tmp_path)
    edges = list_temporal_edges(graph.train)

    def get_lag_bucket(gap):
        return {0: 0, -1: 1, 1: 2}.get(gap, 3 + sum(abs(gap) > bound for bound in (3, 8, 24, 80)))

    hit_counts, edge_counts = Counter(), Counter()
    for entity_edges in edges.values():
        for relation, time in {(relation, time) for relation, _, time in entity_edges}:
            for body, target, edge_time in entity_edges:
                if (body, edge_time) != (relation, time):
                    rule = (relation, body, get_lag_bucket(edge_time - time))
                    edge_counts[rule] += 1
                    hit_counts[rule] += (relation, target, time) in entity_edges
    keys = zip(*(signal.parameters[name].tolist() for name in ("heads", "bodies", "lags")), strict=True)
    rules = dict(zip(keys, signal.parameters["confidences"].tolist(), strict=True))
    assert rules == pytest.approx({rule: hits / (edge_counts[rule] + 5) for rule, hits in hit_counts.items() if hits})

    queries = sample_queries(graph.train)
    sources, relations, times = queries.entities, queries.relations, queries.times
    candidates = make_all_candidates(graph, queries)
    adjacency = graph.train.temporal_adjacency
    table = signal.rules[relations].toarray()
    statistics = time_rules.accumulate_temporal_rules(adjacency, table, sources, times)
    pair = time_features.compute_pair_features(adjacency, table, sources, relations, times, candidates)
    common = time_features.compute_common_neighbour_features(adjacency, sources, times, candidates)
    activity = time_features.count_activity(adjacency, candidates, relations, times)
    names = (*time_features.PAIR_FEATURES, *time_features.COMMON_NEIGHBOUR_FEATURES, *time_features.ACTIVITY_FEATURES)
    for row, (source, relation, time) in enumerate(zip(sources, relations, times, strict=True)):
        for target in range(10):
            features = dict(zip(names, np.concatenate([pair, common, activity])[:, row, target], strict=True))
            gaps = [(body, edge_time - time) for body, neighbour, edge_time in edges[source] if neighbour == target]
            best = max([0, *(rules.get((relation, body, get_lag_bucket(gap)), 0) for body, gap in gaps)])
            assert statistics[time_rules.BEST, row, target] == pytest.approx(best)
            assert max(features[name] for name in names if name.startswith("best_confidence")) == pytest.approx(best)
            decayed_count = sum(exp(-abs(gap) / 10) for body, gap in gaps if body == relation ^ 1)
            assert features["inverse_relation_count_decay_10"] == pytest.approx(decayed_count, abs=1e-5)

            neighbours = [neighbour for _, neighbour, edge_time in edges[source] if edge_time == time]
            near_edges = [edge for edge in edges[target] if abs(edge[2] - time) <= 5]
            common_count = sum(neighbours.count(neighbour) for _, neighbour, _ in near_edges)
            expected = common_count / len(neighbours) / sqrt(max(len(near_edges), 1))
            assert features["common_neighbours_query_same_time_candidate_within_5"] == pytest.approx(expected, abs=1e-5)
            assert features["edge_count_within_5"] == len(near_edges)
            assert features["relation_count_within_5"] == sum(edge[0] == relation for edge in near_edges)


def test_ease_equals_one_ridge_regression_per_item(seed, tmp_path):
    graph = make_random_graph(seed, entities=20, relations=2, facts=220)
    signal = fit_signal(EaseSignal, graph, tmp_path)
    edges = list_edges(graph.train)
    queries = sample_queries(graph.train)
    items = list(zip(signal.parameters["relations"].tolist(), signal.parameters["targets"].tolist(), strict=True))
    degrees = np.array([len(edges[entity]) for entity in range(20)])
    design = np.array([[item in edges[entity] for item in items] for entity in range(20)])
    design = design * np.minimum((degrees / np.median(degrees)) ** -0.25, 1)[:, None]
    predictions = defaultdict(float)
    for column, item in enumerate(items):
        inputs = np.delete(design, column, axis=1)
        weights = np.linalg.solve(inputs.T @ inputs + 25 * np.eye(len(items) - 1), inputs.T @ design[:, column])
        predictions |= {(entity, *item): value for entity, value in enumerate(inputs @ weights)}
    features = signal.score_queries(queries).compute_features(make_all_candidates(graph, queries))
    for row, (source, relation) in enumerate(zip(queries.entities, queries.relations, strict=True)):
        forward = [predictions[source, relation, target] for target in range(20)]
        inverse = [predictions[target, relation ^ 1, source] for target in range(20)]
        assert features["prediction"][row] == pytest.approx(forward, abs=1e-3)
        assert features["inverse_prediction"][row] == pytest.approx(inverse, abs=1e-3)
