"""Entities withheld from training and added by `kgc update`, against a model that was trained with them."""

import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import kgc_ray
from kgc_ray.evaluation.evaluator import Metrics
from kgc_ray.evaluation.ranks import compute_filtered_ranks

_WITHHELD_FRACTION = 0.1  # of the entities


def run_benchmark(graph, settings, model):
    """Return both models' MRR on the withheld entities' test facts. `model`, if given, was trained on all entities."""
    split_graph = kgc_ray.load_graph(graph)
    is_withheld = np.random.default_rng(0).random(len(split_graph.entities)) < _WITHHELD_FRACTION
    withheld_ids = split_graph.entities.table["id"].filter(is_withheld)
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        initial_graph = _write_subgraph(split_graph, is_withheld, root / "initial", withheld=False)
        added_graph = _write_subgraph(split_graph, is_withheld, root / "added", withheld=True)
        kgc_ray.train(initial_graph, root / "old", settings=settings)
        start_time = time.perf_counter()
        kgc_ray.update(root / "old", added_graph, root / "new")
        seconds = time.perf_counter() - start_time
        updated = kgc_ray.load_model(root / "new")
        baseline = kgc_ray.load_model(model) if model else kgc_ray.train(split_graph, root / "all", settings=settings)
    updated_metrics = _evaluate_entities(updated, withheld_ids)
    baseline_metrics = _evaluate_entities(baseline, withheld_ids)
    return {
        "ratio": round(updated_metrics.mrr / baseline_metrics.mrr, 3),
        "mrr": {"updated": round(updated_metrics.mrr, 4), "baseline": round(baseline_metrics.mrr, 4)},
        "queries": updated_metrics.queries,
        "added": updated.manifest.updates[-1],
        "update_seconds": round(seconds, 1),
    }


def _write_subgraph(split_graph, is_withheld, directory, *, withheld):
    """Write the withheld entities with all their facts, or with `withheld=False` the rest. Return `directory`."""
    directory.mkdir()
    entity_ids = split_graph.entities.table["id"]
    relation_ids = split_graph.relations.table["id"]
    for split, facts in split_graph.splits.items():
        subset = facts[(is_withheld[facts.heads] | is_withheld[facts.tails]) == withheld]
        columns = [entity_ids.take(subset.heads), relation_ids.take(subset.relations), entity_ids.take(subset.tails)]
        pq.write_table(pa.table(columns, ["head", "relation", "tail"]), directory / f"{split}.parquet")
    pq.write_table(split_graph.entities.table.filter(is_withheld == withheld), directory / "entities.parquet")
    pq.write_table(split_graph.relations.table, directory / "relations.parquet")
    return directory


def _evaluate_entities(ranker, entity_ids):
    """Return the `Metrics` of the test facts whose head or tail is in `entity_ids`."""
    graph = ranker.graph
    facts = graph.test[np.isin(graph.test.table[:, [0, 2]], graph.entities.find_ids(entity_ids)).any(axis=1)]
    ranks = compute_filtered_ranks(ranker.get_scorer("train"), *facts.to_queries(), graph.full_graph)
    return Metrics.from_ranks(ranks, np.arange(len(ranks)) % len(facts))
