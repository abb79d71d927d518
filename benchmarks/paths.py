"""Path collection against networkx, on the same queries and one thread each.

networkx only finds each query entity's neighbourhood with shortest paths. We also score it with rules and prune it.
"""

import tempfile
import time

import networkx as nx
import numpy as np
import torch

import kgc_ray
from kgc_ray.errors import SettingsError
from kgc_ray.models.cosign.collection import fit_path_finder
from kgc_ray.models.cosign.contexts import PADDING_INDEX
from kgc_ray.models.cosign.examples import MaskedQueries
from kgc_ray.pipeline.recipe import read_overrides, resolve_recipe
from kgc_ray.runner import LocalRunner
from kgc_ray.storage import Directory


def prepare_path_queries(graph, settings, query_count):
    """Return COSIGN's settings, a `PathFinder` with mined rules, and `query_count` random distinct queries."""
    split_graph = kgc_ray.load_graph(graph)
    recipe = resolve_recipe(read_overrides(None, settings, method="cosign"))
    with tempfile.TemporaryDirectory() as temporary_directory:
        finder = fit_path_finder(split_graph, recipe, LocalRunner(), Directory(temporary_directory))
    queries = split_graph.full_graph.facts.to_queries()[0].deduplicate()[0]
    sample = queries[np.random.default_rng(0).permutation(len(queries))[:query_count]]
    return recipe.cosign, finder, MaskedQueries.from_queries(sample)


def run_benchmark(graph, settings, queries, rounds):
    """Time both on `queries` random queries, and check that each of our paths is a shortest path."""
    cosign_settings, finder, examples = prepare_path_queries(graph, {"hops": 3} | settings, queries)
    if finder.graph.is_temporal:
        raise SettingsError("This benchmark requires a graph without dates.")
    facts = finder.graph.facts
    networkx_graph = nx.Graph(facts.table[:, [0, 2]].tolist())
    networkx_graph.add_nodes_from(range(len(finder.graph.entities)))
    torch.set_num_threads(1)
    finder(examples[:1])  # warm-up
    seconds = {"ours": 0.0, "networkx": 0.0}
    for rows in np.array_split(np.argsort(examples.queries.relations), rounds):
        batch = examples[rows]
        start_time = time.perf_counter()
        paths = finder(batch)
        seconds["ours"] += time.perf_counter() - start_time
        path_entities = paths.trace_entities(batch.queries.entities, facts)
        path_lengths = (paths.facts != PADDING_INDEX).sum(axis=2)
        for row, query_entity in enumerate(batch.queries.entities.tolist()):
            start_time = time.perf_counter()
            shortest_paths = nx.single_source_shortest_path(networkx_graph, query_entity, cosign_settings.paths.hops)
            seconds["networkx"] += time.perf_counter() - start_time
            for entities, length in zip(path_entities[row], path_lengths[row], strict=True):
                assert not length or len(shortest_paths[entities[length - 1]]) == length, "not a shortest path"
    return {
        "ratio": round(seconds["networkx"] / seconds["ours"], 1),
        "queries": len(examples),
        "queries_per_second": {name: round(len(examples) / elapsed, 1) for name, elapsed in seconds.items()},
    }
