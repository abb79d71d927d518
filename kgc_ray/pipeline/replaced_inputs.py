"""The properties, negative facts and target relations that a run keeps from the model that it replaces."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from kgc_ray.errors import ModelError
from kgc_ray.graph.graph import SplitGraph
from kgc_ray.inference.model_directory import MANIFEST, read_manifest, read_training_graph
from kgc_ray.io.fact_tables import make_fact_table
from kgc_ray.io.merge_tables import GraphTables
from kgc_ray.io.negatives import attach_negatives, replace_negatives
from kgc_ray.io.property_values import attach_properties, make_property_table
from kgc_ray.pipeline.update_log import is_related
from kgc_ray.progress import log
from kgc_ray.storage import Directory

_INPUT_FILE_SUFFIXES = ("properties.parquet", "negatives.parquet")


def keep_replaced_inputs(graph: SplitGraph, out: Directory) -> SplitGraph:
    """Return `graph` with each property that only the model at `out` has, and its negatives if `graph` has none."""
    file_names = read_manifest(out).file_sizes if out.has_file(MANIFEST) else {}
    if not any(name.endswith(_INPUT_FILE_SUFFIXES) for name in file_names):
        return graph
    try:
        replaced = read_training_graph(out)
    except ModelError as error:
        raise ModelError(
            f"{error} Or add --discard-updates to replace it and lose its properties and negative facts."
        ) from None
    if not is_related(replaced, graph):
        log.warning(f"The model at {out} is of another graph, so its properties and negative facts are not kept.")
        return graph

    values = make_property_table(replaced.entities)
    values = values.filter(
        pc.invert(pc.is_in(values["property"], pc.unique(graph.entities.properties.table["property"])))
    )
    if values:
        entities = attach_properties(graph.entities, values, graph.entities.properties)
        graph = replace(graph, train=replace(graph.train, entities=entities))
        _log_kept_input(f"properties {', '.join(pc.unique(values['property']).to_pylist())}", out)
    if replaced.negatives and not graph.negatives:
        negatives: dict[str, pa.Table] = {
            split: make_fact_table(facts, replaced.entities, replaced.relations)
            for split, facts in replaced.negatives.items()
        }
        graph = attach_negatives(graph, replace_negatives(GraphTables({}), negatives))
        _log_kept_input(f"{len(graph.negative_facts):,} negative fact(s)", out)
    return graph


def read_replaced_targets(graph: SplitGraph, out: Directory) -> list[str]:
    """Return those target relations of the model at `out` that `graph` has."""
    targets = read_manifest(out).target_relations if out.has_file(MANIFEST) else []
    if kept := [id_ for id_ in targets if id_ in graph.relations.ids]:
        _log_kept_input(f"target relations {', '.join(kept)}", out)
    return kept


def _log_kept_input(description: str, out: Directory) -> None:
    log.info(f"Keeping the {description} of {out}. --discard-updates drops them.")
