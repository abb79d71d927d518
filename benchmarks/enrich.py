"""Enrichment of all queries of a few entities on llama.cpp's server, against the KERMIT paper's scheme.

The paper makes one call per fact and direction, with the query before the examples, and requests an explanation.
"""

import time
from collections import deque

import numpy as np
import psutil

import kgc_ray
from benchmarks.llama_server import MODEL, PROGRAM, run_llama_server
from kgc_ray.errors import SettingsError
from kgc_ray.graph.ragged import Ragged
from kgc_ray.llm.backend import Request, load_backend_class
from kgc_ray.llm.settings import LlmConfig
from kgc_ray.models.kermit.enrichment import Enrichment, list_relation_phrases
from kgc_ray.models.kermit.prompts import FewShotExamples, PredictionPrompts
from kgc_ray.pipeline.recipe import read_overrides, resolve_recipe

_ROUND_COUNT = 2  # alternating rounds, each with an equal part of both schemes' prompts
_MAX_CALL_FACTOR = 1.25  # a preferred sample needs at most this multiple of the requested calls
_FACTS_PER_QUERY_TOLERANCE = 0.02  # relative errors below this count as equal


def run_benchmark(graph, settings, calls, concurrency):
    """Time both schemes on entities for which the paper's scheme needs about `calls` calls."""
    if not PROGRAM:
        raise SettingsError("This benchmark requires llama.cpp's llama-server, on PATH or in LLAMA_SERVER.")
    split_graph = kgc_ray.load_graph(graph)
    recipe = resolve_recipe(read_overrides(None, settings | {"concurrency": concurrency}))
    queries = split_graph.full_graph.facts.to_queries()[0].drop_times()
    entities = _select_representative_entities(queries, calls)
    queries = queries[np.isin(queries.entities, entities)]
    distinct_queries = queries.deduplicate()[0]

    examples = FewShotExamples(split_graph.train, recipe.enrichment.examples)
    phrases = list_relation_phrases(split_graph.relations, Enrichment.empty().relation_phrases)
    sorted_queries = distinct_queries[np.argsort(distinct_queries.relations)]
    shuffled_queries = queries[np.random.default_rng(0).permutation(len(queries))]
    paper_settings = recipe.enrichment.model_copy(update={"explanation": True})
    schemes = {
        "ours": PredictionPrompts(examples, phrases, sorted_queries, recipe.enrichment),
        "paper": _QueryFirstPrompts(examples, phrases, shuffled_queries, paper_settings),
    }
    totals = {name: {"calls": len(prompts), "seconds": 0.0, "response_tokens": 0} for name, prompts in schemes.items()}
    with run_llama_server(concurrency, psutil.cpu_count()) as url:
        llm = LlmConfig.parse(f"openai:{MODEL}", url, recipe.llm)
        for round_index in range(_ROUND_COUNT):
            for name, prompts in schemes.items():
                indices = np.array_split(np.arange(len(prompts)), _ROUND_COUNT)[round_index].tolist()
                requests = deque(Request(str(index), prompts[index], 0) for index in indices)
                schema = prompts.response_type.model_json_schema()
                start_time = time.perf_counter()
                for responses in load_backend_class(llm)(llm).stream(requests, schema):
                    assert all(response.is_model_output for response in responses)
                    totals[name]["response_tokens"] += sum(response.response_tokens for response in responses)
                totals[name]["seconds"] = round(totals[name]["seconds"] + time.perf_counter() - start_time, 1)
    ratio = totals["paper"]["seconds"] / totals["ours"]["seconds"]
    return {
        "ratio": round(ratio, 1),
        "ratio_per_call": round(ratio * len(distinct_queries) / len(queries), 2),
        "entities": len(entities),
        "directed_relations": len(np.unique(distinct_queries.relations)),
    } | totals


def _select_representative_entities(queries, call_count):
    """Return entities with about `call_count` facts that match the full graph in what determines the speed ratio.

    They have the graph's mean number of facts per distinct query. They also share relations, so that prompt prefixes
    recur, as they do hundreds of times in the full graph; the queries of a few random entities would share no prefix.
    """
    distinct_queries = queries.deduplicate()[0]
    entity_relations = Ragged(distinct_queries.relations, np.bincount(distinct_queries.entities))
    fact_counts = np.bincount(queries.entities)
    query_counts = entity_relations.lengths
    mean_facts_per_query = len(queries) / len(distinct_queries)

    # The candidate samples are windows over the entities, sorted by their lists of relations.
    order = np.array(sorted(np.flatnonzero(query_counts), key=lambda entity: entity_relations[entity].tolist()))
    cumulative_counts = np.cumsum(fact_counts[order])
    window_ends = np.searchsorted(cumulative_counts, cumulative_counts - fact_counts[order] + call_count) + 1
    windows = (order[start:end] for start, end in enumerate(window_ends) if end <= len(order))

    def compute_sort_key(sample):
        fact_count = fact_counts[sample].sum()
        query_count = query_counts[sample].sum()
        error = abs(fact_count / query_count / mean_facts_per_query - 1)
        relation_count = len(np.unique(entity_relations.take(sample).values))
        is_too_large = fact_count > _MAX_CALL_FACTOR * call_count
        return is_too_large, max(error, _FACTS_PER_QUERY_TOLERANCE), relation_count / query_count

    return min(windows, key=compute_sort_key)


class _QueryFirstPrompts(PredictionPrompts):
    """The paper's prompt order: the query precedes the examples."""

    def __getitem__(self, index):
        instruction, remainder = super().__getitem__(index).split("\n\n", 1)
        examples, label, query = remainder.rpartition("Subject: ")
        return f"{instruction}\n\n{label}{query}\n\n{examples}"
