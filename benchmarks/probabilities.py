"""Whether probabilities hold in use: discovery and review on a graph from which facts are hidden before training."""

import tempfile
from pathlib import Path

import numpy as np

import kgc_ray
from kgc_ray.calibration.rule_shortfalls import MIN_SINGLE_ANSWER_FRACTION
from kgc_ray.graph.graph import Graph, SplitGraph
from kgc_ray.graph.splits import split_facts
from kgc_ray.inference.formatting import format_named_facts
from kgc_ray.inference.review import Decision

_TOP = 200  # suggestions that are checked
_CALIBRATION_DECISIONS = 100  # simulated decisions before the sums are compared again
_PRECISION_DECISIONS = 300  # simulated decisions before the precisions are compared
_MAX_COMPLETE_QUERIES = 300  # answered queries of each relation that are checked for a probable second answer


def run_benchmark(graph, settings, hidden, seed, max_queries, out):
    """Return the results for each of the comma-separated percentages in `hidden`. Models in `out` are reused.

    With a percentage such as `1/20`, each relation takes one of the values at random.
    """
    full_graph = kgc_ray.load_graph(graph).full_graph
    results = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        for percentage in hidden.split(","):
            visible_graph, hidden_facts = hide_facts(full_graph, list(map(int, percentage.split("/"))), seed)
            directory = Path(out or temporary_directory, f"{Path(graph).name}-{percentage.replace('/', '_')}-{seed}")
            if not directory.exists():
                kgc_ray.train(visible_graph, directory, settings=settings)
            hidden_keys = {fact.key for fact in format_named_facts(full_graph, hidden_facts)}
            ranker = kgc_ray.load_model(directory)
            result = {"complete_queries": measure_complete_queries(ranker)}
            results[f"{percentage}% hidden"] = result | measure_review(ranker, hidden_keys, max_queries)
    return results


def hide_facts(graph, percentages, seed):
    """Return the automatic split of `graph` without one of `percentages` of each relation, and the hidden facts."""
    rng = np.random.default_rng(100 * seed + sum(percentages))
    ranks = rng.permutation(len(graph.facts)).argsort()
    fractions = rng.choice(percentages, len(graph.relations))[graph.facts.relations] / 100
    is_hidden = ranks < np.round(fractions * len(ranks))
    train, valid, test = split_facts(graph.facts[~is_hidden], 2)
    train_graph = Graph(graph.entities, graph.relations, train)
    return SplitGraph(train_graph, valid, test, {}, len(graph.entities)), graph.facts[is_hidden]


def measure_complete_queries(ranker):
    """For each relation that usually has one tail, count the heads with a tail whose best other one exceeds 0.5."""
    graph, results = ranker.graph.full_graph, {}
    for relation in np.flatnonzero(graph.relation_statistics[::2, 2] >= MIN_SINGLE_ANSWER_FRACTION):
        heads = np.unique(graph.facts.heads[graph.facts.relations == relation])
        heads = np.random.default_rng(0).permutation(heads)[:_MAX_COMPLETE_QUERIES]
        requests = [{"head": graph.entities.ids[head], "relation": graph.relations.ids[relation]} for head in heads]
        predictions = ranker.predict_many(requests)
        results[graph.relations.names[relation]] = {"queries": len(heads)} | {
            field: sum(any(getattr(answer, field) > 0.5 for answer in each.answers) for each in predictions)
            for field in ("probability", "conditional_probability")
        }
    return results


def measure_review(ranker, hidden_keys, max_queries):
    """Compare the top suggestions with `hidden_keys`, before and after a reviewer accepts exactly those facts."""

    def summarize(facts):
        hit_count = sum(fact.key in hidden_keys for fact in facts)
        return {"promised": round(sum(fact.probability for fact in facts)), "hidden": hit_count}

    def discover_after_review(facts):
        ranker.apply_decisions(
            [Decision(**dict(fact), verdict="accepted" if fact.key in hidden_keys else "rejected") for fact in facts]
        )
        return ranker.discover(_TOP, max_queries=max_queries)

    facts = ranker.discover(_PRECISION_DECISIONS + _TOP, max_queries=max_queries)
    return {
        "top_200": summarize(facts[:_TOP]),
        "after_100_decisions": summarize(discover_after_review(facts[:_CALIBRATION_DECISIONS])),
        "after_300_decisions": summarize(discover_after_review(facts[:_PRECISION_DECISIONS])),
        "after_300_ignored_decisions": summarize(facts[_PRECISION_DECISIONS:]),
    }
