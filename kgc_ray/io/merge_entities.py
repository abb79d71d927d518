"""Merges duplicate entities. A merged entity keeps its index, text and properties, and its facts move to another."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pyarrow as pa

from kgc_ray.graph.facts import Facts
from kgc_ray.graph.graph import SplitGraph
from kgc_ray.graph.vocabulary import Vocabulary
from kgc_ray.io.build_graph import make_type_table
from kgc_ray.io.extend_graph import extend_graph, remove_facts
from kgc_ray.io.fact_tables import make_fact_table
from kgc_ray.io.merge_tables import GraphTables
from kgc_ray.io.negatives import replace_negatives
from kgc_ray.io.property_values import make_property_table
from kgc_ray.io.tables import make_text_table


def list_merges(entities: Vocabulary) -> dict[str, str]:
    """Return the id of each merged entity, with the id of the entity that it was merged into."""
    targets = entities.merge_targets
    return {entities.ids[index]: entities.ids[targets[index]] for index in np.flatnonzero(~entities.build_mask())}


def redirect_facts(facts: Facts, targets: np.ndarray) -> Facts:
    """Return `facts` with each entity replaced by its entry in `targets` [entities], in order."""
    table = facts.table.copy()
    table[:, [0, 2]] = targets[table[:, [0, 2]]]
    return Facts(table)


def merge_entities(graph: SplitGraph, merges: Iterable[tuple[str, str]]) -> SplitGraph:
    """Return `graph` after merging, for each pair of ids in `merges`, the first entity into the second.

    Facts and negatives stay in their splits. A kept entity gains the other's types, and its description and each of
    its properties unless it has one. A pair with an id that `graph` lacks is skipped, and repeating a pair is harmless.
    """
    entities = graph.entities
    targets = entities.merge_targets.copy()
    ids = pa.chunked_array([[id_ for pair in merges for id_ in pair]], pa.string())
    for merged, kept in entities.find_ids(ids).reshape(-1, 2).tolist():
        if min(merged, kept) >= 0:
            targets[_find_root(targets, merged)] = _find_root(targets, kept)
    if not len(merged_indices := np.flatnonzero(targets != np.arange(len(targets)))):
        return graph
    targets[merged_indices] = [_find_root(targets, index) for index in merged_indices.tolist()]

    def select_moved(facts: Facts) -> Facts:
        return facts[np.isin(facts.table[:, [0, 2]], merged_indices).any(axis=1)]

    def redirect_splits(splits: dict[str, Facts]) -> dict[str, pa.Table]:
        return {
            split: make_fact_table(redirect_facts(select_moved(facts), targets), entities, graph.relations)
            for split, facts in splits.items()
        }

    tables = replace(_inherit_attributes(entities, targets), facts=redirect_splits(graph.splits))
    tables = replace_negatives(tables, redirect_splits(graph.negatives))
    negatives = {split: facts[~facts.is_in(select_moved(facts))] for split, facts in graph.negatives.items()}
    graph = replace(remove_facts(graph, select_moved(graph.full_graph.facts)), negatives=negatives)
    graph = extend_graph(graph, tables, "The merged entities")
    merged_into = entities.table["id"].take(pa.array(targets, mask=targets == np.arange(len(targets))))
    entities = replace(graph.entities, table=graph.entities.table.append_column("merged_into", merged_into))
    return replace(graph, train=replace(graph.train, entities=entities))


def _find_root(targets: np.ndarray, index: int) -> int:
    while targets[index] != index:
        index = targets[index]
    return int(index)


def _inherit_attributes(entities: Vocabulary, targets: np.ndarray) -> GraphTables:
    """Return the descriptions, types and properties that kept entities take from those merged into them."""
    ids = entities.table["id"]
    is_merged = targets != np.arange(len(targets))

    def redirect_rows(table: pa.Table) -> pa.Table:
        indices = entities.find_ids(table["id"])
        return table.set_column(0, "id", ids.take(targets[indices])).filter(is_merged[indices])

    own_properties = make_property_table(entities)
    properties = redirect_rows(own_properties).join(own_properties, ["id", "property"], join_type="left anti")
    descriptions = {
        entities.ids[targets[index]]: entities.descriptions[index]
        for index in np.flatnonzero(is_merged)
        if entities.descriptions[index] and not entities.descriptions[targets[index]]
    }
    text = make_text_table(pa.array(descriptions, pa.string()), [""] * len(descriptions), list(descriptions.values()))
    return GraphTables({}, text, types=redirect_rows(make_type_table(entities)) or None, properties=properties)
