"""The contract that evaluation, prediction and serving rely on, for every method and every signal."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import log_softmax

import kgc_ray
from kgc_ray.graph.facts import NEW_ENTITY, Facts, Queries
from kgc_ray.graph.graph import Graph
from kgc_ray.graph.summary import count_common_facts
from kgc_ray.graph.vocabulary import Vocabulary
from kgc_ray.models.fused.signals import list_signal_names
from kgc_ray.models.registry import list_method_names
from tests.property_graphs import QUICK_SETTINGS, make_towns

METHODS = list_method_names()
CASES = [*METHODS, "temporal fused", *(f"signal {name}" for name in list_signal_names())]
CASES_WITH_EVIDENCE = {
    *METHODS,
    "temporal fused",
    "signal paths",
    "signal constants",
    "signal time",
    "signal properties",
}
CASES_WITH_TEXT = {*METHODS, "signal text", "signal words", "signal projection", "signal kermit", "signal cosign"}
MODEL_FIXTURES = {  # any other case uses `fused`
    "kermit": "ranker",
    "cosign": "cosign",
    "temporal fused": "temporal_ranker",
    "signal cosign": "fused_with_cosign",
    "signal kermit": "fused_with_kermit",
    "signal properties": "fused_with_properties",
    "signal temporal-embedding": "temporal_ranker",
    "signal time": "temporal_ranker",
    "signal wording": "zero_shot",
}


@pytest.fixture(scope="module")
def fused_with_properties(tmp_path_factory):
    return kgc_ray.train(make_towns(), tmp_path_factory.mktemp("models") / "towns", settings=QUICK_SETTINGS)


@pytest.fixture(params=CASES)
def case(request):
    return request.param


@pytest.fixture
def model(case, request):
    return request.getfixturevalue(MODEL_FIXTURES.get(case, "fused"))


@pytest.fixture
def scorer(case, model):
    scorer = model.get_scorer("train")
    return scorer.signals[case.split()[1]] if case.startswith("signal") else scorer


@pytest.fixture
def queries(model):
    return model.graph.test.sample(20).to_queries()[0]


def assert_close(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), atol=tolerance, rtol=tolerance)


def list_directed_facts(graph):
    """Return (query entity, directed relation, answer, time) for both directions of every fact."""
    rows = graph.facts.table.tolist()
    tail_facts = [(head, 2 * relation, tail, time) for head, relation, tail, time in rows]
    return tail_facts + [(tail, 2 * relation + 1, head, time) for head, relation, tail, time in rows]


def test_top_k_equals_a_full_sort_with_ties_to_the_lower_index(scorer, queries):
    scores = scorer.score_all(queries)
    assert scores.shape == (len(queries), len(scorer.graph.entities))
    assert scores.dtype == torch.float32
    top_entities, top_scores = scorer.retrieve_top_k(queries, 5)
    for row, row_scores in enumerate(scores.tolist()):
        expected = sorted((-score, entity) for entity, score in enumerate(row_scores))[:5]
        assert top_entities[row].tolist() == [entity for _, entity in expected]
        assert_close(top_scores[row], [-score for score, _ in expected])


def test_scores_do_not_depend_on_the_batch(case, scorer, queries):
    """Candidates of a shuffled batch with a repeated query are compared with those queries scored one at a time."""
    rows = np.array([7, 3, 0, 3, len(queries) - 1])
    candidates = np.random.default_rng(0).integers(len(scorer.graph.entities), size=(len(rows), 12))
    single_scores = np.concatenate([scorer.score_all(queries[row : row + 1]) for row in rows])
    if case == "cosign":  # outside the beam, score_all has the fallback order and score_candidates has T5's own score
        candidates = np.argsort(-single_scores, axis=1)[:, [4, 0, 2, 0]]
    expected = [
        [scores[entity] for entity in entities] for scores, entities in zip(single_scores, candidates, strict=True)
    ]
    assert_close(scorer.score_candidates(queries[rows], candidates), expected)
    assert_close(scorer.score_all(queries)[rows], single_scores)


@pytest.mark.parametrize("case", ["signal priors"])
def test_prior_scores_equal_counted_answers(scorer, queries):
    counts = Counter((relation, answer) for _, relation, answer, _ in list_directed_facts(scorer.graph))
    entities = range(len(scorer.graph.entities))
    expected = [[counts[relation, entity] for entity in entities] for relation in queries.relations.tolist()]
    assert_close(scorer.score_all(queries), np.log1p(expected))


@pytest.mark.parametrize("case", ["signal embedding", "signal temporal-embedding"])
def test_embedding_scores_equal_the_complex_formula(scorer, queries):
    def read_complex(name):
        real, imaginary = np.split(scorer.parameters[name].astype(np.float64), 2, axis=1)
        return real + 1j * imaginary

    entities = read_complex("entities") * (scorer.graph.degrees > 0)[:, None]
    relations = read_complex("relations")[queries.relations]
    if scorer.is_temporal:
        periods = [max((scorer.parameters["period_starts"] <= time).sum() - 1, 0) for time in queries.times]
        relations += read_complex("turning")[queries.relations] * read_complex("periods")[periods]
    expected = ((entities[queries.entities] * relations) @ entities.conj().T).real
    assert_close(scorer.score_all(queries), expected)
    assert_close(scorer.score_queries(queries).dense_scores["score"], expected)


def compute_reference_scores(scorer, query):
    """Return the fused log-probabilities of one query's unknown answers, in float64, from the signals' outputs."""
    graph = scorer.graph
    entity, relation = int(query.entities[0]), int(query.relations[0])
    key = (entity, relation, int(query.times[0]))
    known = {answer for *pair, answer, time in list_directed_facts(graph) if (*pair, time) == key}
    indicators = np.array([1, graph.degrees[entity] == 0, 0, 0], float)
    outputs = [signal.score_queries(query) for signal in scorer.signals.values()]
    dense_scores = np.array([scores[0] for output in outputs for scores in output.dense_scores.values()], float)
    logits = indicators @ scorer.first_stage_weights @ dense_scores
    ranking = [index for index in np.argsort(-logits, kind="stable") if index not in known]
    first_stage = log_softmax(logits[ranking])
    size = scorer.shortlist_size
    candidates, top = np.array(ranking[:size]), first_stage[:size]
    remainder = np.log(max(1 - np.exp(top).sum(), 1e-4))

    clipped = np.maximum(top, -25)
    columns = [clipped, clipped - clipped[0], np.log(np.arange(1, size + 1)), remainder, np.log1p(len(known))]
    columns += list(indicators[1:])
    for output in outputs:
        scores = [array[0, candidates] for array in output.dense_scores.values()]
        columns += scores + [column - column.max() for column in scores]
        columns += [array[0] for array in output.compute_features(candidates[None]).values()]
    weights = {name: tensor.double().numpy() for name, tensor in scorer.combiner.state_dict().items()}
    features = np.stack([np.broadcast_to(column, size) for column in columns], axis=1)
    features = ((features - weights["means"]) * weights["scales"]).clip(-8, 8)

    corrections = []
    for member, biases in enumerate(weights["biases"].reshape(len(weights["first"]), -1)):
        first_bias, context_bias = np.split(biases + weights["relations"][member, relation], [len(biases) // 2])
        hidden = np.maximum(features @ weights["first"][member] + first_bias, 0)
        context = hidden[:16].mean(axis=0) @ weights["rivals"][member] + context_bias
        hidden = np.maximum(hidden @ weights["second"][member] + context[:-1], 0)
        corrections.append(np.append(hidden @ weights["last"][member], context[-1]))
    log_probs = log_softmax(np.append(top, remainder) + np.mean(corrections, axis=0))
    shift = log_probs[-1] - remainder
    candidate_scores = np.logaddexp(log_probs[:-1], top[-1] + shift + 1e-3).clip(max=0)
    return ranking, np.concatenate([candidate_scores, first_stage[size:] + shift]), sorted(known)


@pytest.mark.parametrize("case", ["fused", "temporal fused"])
def test_fused_scores_equal_a_reference_implementation(scorer, queries):
    scorer = replace(scorer, shortlist_size=20)  # so that some entities are outside the shortlist
    scores = scorer.score_all(queries).numpy()
    for row in range(0, len(queries), 7):
        unknown, expected, known = compute_reference_scores(scorer, queries[row : row + 1])
        assert_close(scores[row, unknown], expected, tolerance=5e-3)
        assert (scores[row, known] > 0).all()


def test_loaded_scorer_equals_the_saved_one(scorer, queries, tmp_path):
    scorer.save(tmp_path)
    assert torch.equal(type(scorer).load(tmp_path, scorer.graph).score_all(queries), scorer.score_all(queries))


def test_bind_graph_changes_the_context_and_not_the_original(case, scorer, queries, model):
    original_scores = scorer.score_all(queries)
    rebound = scorer.bind_graph(model.graph.full_graph)
    assert rebound.graph is model.graph.full_graph
    assert case.endswith(("embedding", "projection", "properties")) or not torch.equal(
        rebound.score_all(queries), original_scores
    )
    assert torch.equal(scorer.score_all(queries), original_scores)
    assert torch.equal(rebound.bind_graph(scorer.graph).score_all(queries), original_scores)


def test_relations_of_another_graph_are_matched_by_id(scorer, queries):
    graph = scorer.graph
    last_index = len(graph.relations) - 1
    table = graph.facts.table.copy()
    table[:, 1] = last_index - table[:, 1]
    reversed_relations = Vocabulary("relation", graph.relations.table.take(np.arange(last_index, -1, -1)))
    rebound = scorer.bind_graph(Graph(graph.entities, reversed_relations, Facts(table).deduplicate()))
    relations = 2 * (last_index - queries.relations // 2) + queries.relations % 2
    actual = rebound.score_all(Queries(queries.entities, relations, queries.times))
    # Not equal: the edges that are sampled at a hub depend on the order of the relations.
    assert np.corrcoef(actual.flatten(), scorer.score_all(queries).flatten())[0, 1] > 0.98


def test_evidence_is_a_path_of_context_facts(case, scorer, queries):
    path_count = 0
    for row, candidates in enumerate(scorer.retrieve_top_k(queries, 10)[0]):
        for candidate, paths in zip(candidates, scorer.explain(queries[row : row + 1], candidates), strict=True):
            assert len({(path.facts.table.tobytes(), path.text) for path in paths}) == len(paths)
            path_count += len(paths)
            for path in paths:
                assert count_common_facts(path.facts, scorer.graph.facts) == len(path.facts.deduplicate())
                entity = queries.entities[row]
                for head, _, tail, _ in path.facts.table:
                    assert entity in (head, tail)
                    entity = head + tail - entity
                assert entity == candidate or (path.text and not len(path.facts))
    assert bool(path_count) == (case in CASES_WITH_EVIDENCE)


def test_new_entity_is_scored_by_its_text(case, scorer, queries):
    texts = np.array([("Faro", "a port in Portugal"), ("Bari", "a port in Italy"), ("", "")], object)
    entities = np.array([NEW_ENTITY, NEW_ENTITY, queries.entities[0]])
    mixed_queries = Queries(entities, queries.relations[[0] * 3], queries.times[[0] * 3], texts)
    scores = scorer.score_all(mixed_queries)
    assert (not torch.allclose(scores[0], scores[1], atol=1e-4)) == (case in CASES_WITH_TEXT)
    assert_close(scores[2:], scorer.score_all(queries[:1]))
    assert scorer.explain(mixed_queries[:1], np.arange(3)) == [[], [], []]
