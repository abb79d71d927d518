"""Test metrics, time and memory of one default training run; optionally triple classification and discovery."""

import resource
import tempfile
import time
from pathlib import Path

import numpy as np

import kgc_ray
from kgc_ray.graph.facts import Facts, format_time
from kgc_ray.inference.fact_files import read_fact_file
from kgc_ray.inference.schemas import Fact


def run_benchmark(graph, settings, out, discover):
    """Train on `graph` and return its metrics. `discover` is the number of suggestions to check, or 0 for none."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        start_time = time.perf_counter()
        ranker = kgc_ray.train(graph, out or Path(temporary_directory, "model"), settings=settings)
    test = ranker.manifest.test
    result = {
        "minutes": round((time.perf_counter() - start_time) / 60, 1),
        "peak_gib": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 1),
        **{name: round(getattr(test, name), 4) for name in ("mrr", "hits_at_1", "hits_at_3", "hits_at_10")},
        "mrr_interval": [round(bound, 4) for bound in test.intervals["mrr"]],
        "tail_mrr": round(test.by_direction["tail"].mrr, 4),
        "tail_hits_at_10": round(test.by_direction["tail"].hits_at_10, 4),
        "calibration_error": round(test.calibration_error, 4),
    }
    if any(Path(graph).glob("test_negatives.*")):
        result["classification"] = measure_classification(ranker, Path(graph))
    if discover:
        result["discovery"] = measure_discovery(ranker, discover)
    return result


def measure_classification(ranker, graph_directory):
    """Return the accuracy on the test facts and the graph's negatives, with thresholds chosen on validation."""
    probabilities, labels, relations = _score_split(ranker, graph_directory, "valid")
    test_probabilities, test_labels, test_relations = _score_split(ranker, graph_directory, "test")
    global_threshold = _find_best_threshold(probabilities, labels)
    relation_thresholds = {
        relation: _find_best_threshold(probabilities[relations == relation], labels[relations == relation])
        for relation in np.unique(relations)
    }
    thresholds = {
        "one_threshold": global_threshold,
        "by_relation": np.array([relation_thresholds.get(relation, global_threshold) for relation in test_relations]),
    }
    return {
        name: round(float(np.mean((test_probabilities > threshold) == test_labels)), 4)
        for name, threshold in thresholds.items()
    }


def measure_discovery(ranker, top):
    """Count the test facts among the `top` suggestions made from the training facts.

    Validation facts are excluded from the suggestions, because the combiner and the calibration were fitted on them.
    """
    validation_facts = _list_facts(ranker.graph, "valid")
    test_keys = {fact.key for fact in _list_facts(ranker.graph, "test")}
    start_time = time.perf_counter()
    suggestions = ranker.discover(top, context="train", without=validation_facts)
    return {
        "minutes": round((time.perf_counter() - start_time) / 60, 1),
        "suggestions": len(suggestions),
        "test_facts": sum(fact.key in test_keys for fact in suggestions),
    }


def _list_facts(graph, split):
    entity_ids = graph.entities.ids
    relation_ids = graph.relations.ids
    return [
        Fact(
            head=entity_ids[head], relation=relation_ids[relation], tail=entity_ids[tail], time=format_time(day) or None
        )
        for head, relation, tail, day in graph.splits[split].table
    ]


def _score_split(ranker, graph_directory, split):
    """Return the probabilities, labels and relations of a split's facts followed by its negatives."""
    positives = ranker.graph.splits[split]
    negatives = read_fact_file(ranker.graph, next(graph_directory.glob(f"{split}_negatives.*")))
    facts = Facts.concatenate([positives, negatives])
    probabilities = np.array([fact.probability for fact in ranker.score(facts, context="train")])
    return probabilities, np.arange(len(facts)) < len(positives), facts.relations


def _find_best_threshold(probabilities, labels):
    order = np.argsort(probabilities)
    # Moving the threshold past a positive adds an error, and past a negative removes one.
    errors = np.concatenate([[0], np.cumsum(np.where(labels[order], 1, -1))])
    boundaries = np.concatenate([[0], probabilities[order], [1]])
    return (boundaries[errors.argmin()] + boundaries[errors.argmin() + 1]) / 2
