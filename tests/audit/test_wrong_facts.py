"""The audit of known facts, on graphs with planted errors."""

from collections import defaultdict

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from benchmarks.audit import plant_wrong_facts
from kgc_ray.errors import QueryError
from kgc_ray.inference.audit.attributes import EntityAttributes
from kgc_ray.inference.audit.classifier import calibrate_scores
from kgc_ray.inference.audit.features import PATH_COUNT_FEATURE, FeatureExtractor
from kgc_ray.inference.audit.folds import KNOWN, PLAUSIBLE_CORRUPTION, Folds
from kgc_ray.inference.audit.wrong_facts import FactAudit
from tests.helpers import list_fact_ids, make_graph, make_random_graph, make_temporal_graph

WRONG_EMPLOYER = ("p0-0", "works for", "c7")
WRONG_COLLEAGUES = [("p1-0", "knows", "p9-0"), ("p9-0", "knows", "p1-0")]
NEWCOMER = ("newcomer", "works for", "c3")


@pytest.fixture(scope="module")
def companies():
    """People know their colleagues and live in their company's town. One wrong fact is stated in both directions."""
    facts = [NEWCOMER, WRONG_EMPLOYER, *WRONG_COLLEAGUES]
    for company in range(15):
        people = [f"p{company}-{index}" for index in range(6)]
        facts.append((f"c{company}", "based in", f"t{company}"))
        facts += [(person, "works for", f"c{company}") for person in people if person != WRONG_EMPLOYER[0]]
        facts += [(person, "lives in", f"t{company}") for person in people]
        facts += [(people[index], "knows", people[(index + step) % 6]) for index in range(6) for step in (1, 2, 4, 5)]
    return make_graph(facts).full_graph


@pytest.fixture(scope="module")
def results(companies):
    audit = FactAudit.from_graph(companies, None)
    return {fact.key[:3]: fact for fact in audit.list_facts(np.argsort(-audit.log_odds), companies.facts[:0])}


def test_wrong_facts_rank_first_even_if_their_reverse_is_stated(results):
    assert set(list(results)[:4]) >= {WRONG_EMPLOYER, *WRONG_COLLEAGUES}


def test_only_fact_of_an_entity_is_not_suspected(results):
    assert results[NEWCOMER].error_probability < 0.1


def test_replacement_is_the_original_fact_and_has_evidence(results):
    fact = results[WRONG_EMPLOYER]
    assert fact.replacement.key == ("p0-0", "works for", "c0", None)
    assert {evidence.signal for evidence in fact.evidence} >= {"paths", "peers", "replacement"}
    assert all(item.key[:3] in results for evidence in fact.evidence for item in evidence.facts)
    assert not any(fact.replacement.key[:3] in results for fact in results.values() if fact.replacement)


def test_planted_errors_are_found_in_a_real_graph(europe):
    graph, is_wrong = plant_wrong_facts(europe.full_graph, np.random.default_rng(0), 0.04)
    assert roc_auc_score(is_wrong, FactAudit.from_graph(graph, None).log_odds) > 0.9


def test_temporal_graph_uses_the_times_of_facts():
    graph = make_temporal_graph(0, count=250).full_graph
    graph, is_wrong = plant_wrong_facts(graph, np.random.default_rng(0), 0.04)
    assert roc_auc_score(is_wrong, FactAudit.from_graph(graph, None).log_odds) > 0.85


def test_reverse_synonym_and_other_dates_of_a_fact_share_its_fold():
    rows = [
        row
        for index in range(40)
        for row in (
            (f"a{index}", "employs", f"b{index}", "2014-01-01"),
            (f"a{index}", "employs", f"b{index}", "2015-01-01"),
            (f"a{index}", "hires", f"b{index}", "2014-01-01"),
            (f"b{index}", "works for", f"a{index}", "2014-01-01"),
            (f"b{index}", "works for", f"a{index}", "2015-01-01"),
        )
    ]
    graph = make_graph(rows).full_graph
    folds_by_pair = defaultdict(set)
    for (head, _, _), fold in zip(
        list_fact_ids(graph, graph.facts), Folds.from_graph(graph, None).indices, strict=True
    ):
        folds_by_pair[head[1:]].add(fold)
    assert {len(folds) for folds in folds_by_pair.values()} == {1}
    assert len(set.union(*folds_by_pair.values())) > 1


def test_path_counts_equal_brute_force_and_features_do_not_depend_on_the_batch():
    graph = make_random_graph(0)
    facts = graph.test[graph.test.heads != graph.test.tails]
    extractor = FeatureExtractor(graph.train, EntityAttributes.from_vocabulary(graph.entities, None))
    values = extractor.compute_features(facts).values
    edge_counts = np.zeros((len(graph.entities),) * 2)
    np.add.at(edge_counts, (graph.train.facts.heads, graph.train.facts.tails), 1)
    edge_counts += edge_counts.T
    np.fill_diagonal(edge_counts, 0)
    expected = (edge_counts + edge_counts @ edge_counts)[facts.heads, facts.tails]
    np.testing.assert_array_equal(values[:, PATH_COUNT_FEATURE], expected)
    singles = [extractor.compute_features(facts[index : index + 1]).values for index in range(len(facts))]
    np.testing.assert_allclose(values, np.concatenate(singles), atol=1e-4)


@pytest.mark.parametrize("error_rate", [0.01, 0.05])
def test_calibration_recovers_the_error_rate_of_a_mixture(error_rate):
    random = np.random.default_rng(0)
    is_wrong = random.random(40_000) < error_rate
    scores = np.concatenate([random.normal(np.where(is_wrong, 4, -4), 2), random.normal(4, 2, 40_000)])
    log_odds, estimate = calibrate_scores(scores, np.repeat([KNOWN, PLAUSIBLE_CORRUPTION], 40_000))
    assert estimate == pytest.approx(error_rate, rel=0.2)
    is_suspected = log_odds > 0
    assert expit(log_odds[is_suspected]).mean() == pytest.approx(is_wrong[is_suspected].mean(), abs=0.08)


def test_tiny_graph_is_an_error():
    with pytest.raises(QueryError, match="the graph has 2"):
        FactAudit.from_graph(make_graph([("a", "r", "b"), ("b", "r", "c")]).full_graph, None)
