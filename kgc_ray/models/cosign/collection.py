"""Collecting the pruned paths around queries on a runner, for training and for `kgc collect`."""

from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from kgc_ray.graph.facts import FIRST_STEP_TIME, NO_TIME
from kgc_ray.graph.graph import Graph, SplitGraph
from kgc_ray.models.context import BaseRecipe
from kgc_ray.models.cosign.contexts import PADDING_INDEX, PathBatch
from kgc_ray.models.cosign.examples import NO_ANSWER, MaskedQueries
from kgc_ray.models.cosign.paths import PathCollectionStage, PathFinder, get_rule_signal_classes
from kgc_ray.models.cosign.recall import compute_retrieval_recall
from kgc_ray.models.cosign.settings import CosignSettings
from kgc_ray.runner import Runner, make_stage_mapper
from kgc_ray.shards import map_to_shards
from kgc_ray.signals.base import FitContext
from kgc_ray.signals.fitting import fit_signals
from kgc_ray.signals.settings import StructureSettings
from kgc_ray.stages import Stage
from kgc_ray.storage import Directory

PATHS_SUBDIRECTORY = "paths"
RULES_SUBDIRECTORY = "rules"
_MINING_EFFORT = 0.5  # relative to the fused ranker's default
_QUERY_BATCH_SIZE = 4_096  # maximum queries per shard
_MAX_RECALL_FACTS = 2_000  # validation facts on which recall is measured
_UNIX_EPOCH_ORDINAL = 719_163  # `date.toordinal()` of 1970-01-01, which is day 0 in Arrow


def fit_path_finder(graph: SplitGraph, recipe: BaseRecipe, runner: Runner, directory: Directory) -> PathFinder:
    """Mine rules from the training facts of `graph`, or reuse those in `directory`, and return their path finder."""
    settings = recipe.get_group(CosignSettings).paths
    map_stage = make_stage_mapper(runner, uses_gpu=False)
    rule_settings = StructureSettings(longest_path=settings.hops)
    context = FitContext(graph, rule_settings, recipe.seed, _MINING_EFFORT, directory, map_stage, {})
    return PathFinder(fit_signals(context, get_rule_signal_classes(graph.train), RULES_SUBDIRECTORY), settings)


def make_path_stage(finder: PathFinder, examples: MaskedQueries) -> Stage:
    """Return the stage that maps row indices of `examples` to their paths."""
    answers = finder.graph.adjacency.targets.values
    answer_spans = finder.graph.get_answer_spans(examples.queries)
    return Stage(PathCollectionStage, (finder.pruner, examples, answers, answer_spans), _QUERY_BATCH_SIZE)


def export_paths(
    graph: SplitGraph, recipe: BaseRecipe, runner: Runner, directory: Directory, *, per_fact: bool
) -> dict[str, Any]:
    """Write the paths around each query to `directory`, as Parquet shards in the user's ids.

    The queries are the distinct ones of all splits or, with `per_fact`, those of each training fact with that fact
    masked. Returns the number of queries and the recall on validation facts.
    """
    if per_fact:
        examples = MaskedQueries.from_training_facts(graph, recipe.seed, allow_zero_shot=False)
    else:
        examples = MaskedQueries.from_queries(graph.full_graph.facts.to_queries()[0].deduplicate()[0])
    examples = examples[examples.queries.argsort_by_relation()]
    finder = fit_path_finder(graph, recipe, runner, directory)
    stage = make_path_stage(finder, examples)
    convert = partial(_convert_to_ids, graph.train, examples)
    map_to_shards(runner, stage, np.arange(len(examples)), directory / PATHS_SUBDIRECTORY, "Collecting paths", convert)
    recall = compute_retrieval_recall(finder, graph.valid.sample(_MAX_RECALL_FACTS)) if len(graph.valid) else None
    return {"queries": len(examples), "recall": recall}


def _convert_to_ids(graph: Graph, examples: MaskedQueries, table: pa.Table) -> pa.Table:
    """Convert an output batch of the path stage to one row per query, with nested lists of paths and facts."""
    paths = PathBatch.from_table(table)
    examples = examples[table["row"].to_numpy()]
    entity_ids = graph.entities.table["id"].combine_chunks()
    relation_ids = graph.relations.table["id"].combine_chunks()

    def get_entity_ids(indices: np.ndarray) -> pa.Array:
        return entity_ids.take(pa.array(indices, mask=indices == NO_ANSWER))

    def build_fact_columns(
        heads: np.ndarray, relations: np.ndarray, tails: np.ndarray, times: np.ndarray
    ) -> dict[str, pa.Array]:
        origin, time_type = (
            (FIRST_STEP_TIME, pa.int32()) if graph.has_time_steps else (_UNIX_EPOCH_ORDINAL, pa.date32())
        )
        return {
            "head": get_entity_ids(heads),
            "relation": relation_ids.take(relations),
            "tail": get_entity_ids(tails),
            "time": pa.array(times.astype(np.int32) - origin, mask=times == NO_TIME).cast(time_type),
        }

    is_path = paths.ends != PADDING_INDEX  # [queries, paths]
    is_edge = paths.facts != PADDING_INDEX  # [queries, paths, hops]
    fact_columns = build_fact_columns(*graph.facts.table[paths.facts[is_edge]].T)
    path_columns = {
        "end": get_entity_ids(paths.ends[is_path]),
        "odds": paths.odds[is_path],
        "facts": _build_struct_lists(is_edge.sum(axis=2)[is_path], fact_columns),
    }
    queries = examples.queries
    is_inverse = queries.relations % 2 == 1  # the query entity is the tail
    heads = np.where(is_inverse, NO_ANSWER, queries.entities)
    tails = np.where(is_inverse, queries.entities, NO_ANSWER)
    return pa.table(
        {
            "row": table["row"],
            **build_fact_columns(heads, queries.relations // 2, tails, queries.times),
            "answer": get_entity_ids(examples.answers),
            "paths": _build_struct_lists(is_path.sum(axis=1), path_columns),
        }
    )


def _build_struct_lists(lengths: np.ndarray, columns: dict[str, Any]) -> pa.Array:
    """Group the rows of `columns` into consecutive lists of structs with the given `lengths`."""
    offsets = np.append(0, np.cumsum(lengths)).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, pa.StructArray.from_arrays(list(columns.values()), list(columns)))
