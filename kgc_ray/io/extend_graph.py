"""Adds facts, entities and relations to a graph, and removes facts. Existing indices never change."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgc_ray.errors import InputError
from kgc_ray.graph.facts import NO_TIME, Facts, format_time
from kgc_ray.graph.graph import SPLITS, Graph, SplitGraph
from kgc_ray.graph.vocabulary import Vocabulary
from kgc_ray.io.axioms import attach_axioms, make_axiom_table
from kgc_ray.io.build_graph import attach_types, make_type_table, make_vocabulary
from kgc_ray.io.dates import check_time_kinds
from kgc_ray.io.fact_tables import index_facts
from kgc_ray.io.merge_tables import GraphTables
from kgc_ray.io.negatives import attach_negatives
from kgc_ray.io.property_values import attach_properties


def extend_graph(graph: SplitGraph, tables: GraphTables, source: str) -> SplitGraph:
    """Return `graph` with the facts, text, types, properties and negatives of `tables`, which must hold ids.

    Each fact is added to its split in `tables`, unless any split of `graph` has it. `source` names the input in errors.
    """
    facts = tables.facts
    entity_ids = [chunk for table in facts.values() for column in ("head", "tail") for chunk in table[column].chunks]
    entities = _extend_vocabulary(graph.entities, entity_ids, tables.entities)
    relations = _extend_vocabulary(
        graph.relations, [chunk for table in facts.values() for chunk in table["relation"].chunks], tables.relations
    )
    relations = attach_axioms(relations, make_axiom_table(graph.relations), tables.axioms)
    types = make_type_table(graph.entities)
    entities = attach_types(entities, pa.concat_tables([types, tables.types]) if tables.types else types or None)
    entities = attach_properties(entities, tables.properties, graph.entities.properties)
    splits, known_facts = graph.splits, graph.full_graph.facts
    for split in (split for split in SPLITS if split in facts):
        indexed_facts = index_facts(facts[split], entities, relations)
        check_times(indexed_facts.times, graph.full_graph, source)
        new_facts = indexed_facts[~indexed_facts.is_in(known_facts)]
        splits[split] = Facts.concatenate([splits[split], new_facts]).deduplicate()
        known_facts = Facts.concatenate([known_facts, new_facts])
    train = Graph(entities, relations, splits["train"])
    extended = SplitGraph(train, splits["valid"], splits["test"], {}, len(entities), graph.negatives)
    return attach_negatives(extended, tables)


def remove_facts(graph: SplitGraph, removed: Facts) -> SplitGraph:
    """Return `graph` without `removed` in any split. Its entities and relations stay."""
    if not len(removed):
        return graph
    train, valid, test = (facts[~facts.is_in(removed)] for facts in graph.splits.values())
    return replace(graph, train=replace(graph.train, facts=train), valid=valid, test=test)


def _extend_vocabulary(vocabulary: Vocabulary, ids: list[pa.Array], text: pa.Table | None) -> Vocabulary:
    """Return `vocabulary` with the new ids of `ids` and `text` appended. Nonempty cells of `text` replace old text."""
    table = vocabulary.table.select(["id", "name", "description"])
    if text is not None:
        new_text = text.take(pc.index_in(table["id"], text["id"]))
        for column_index, name in enumerate(("name", "description"), 1):
            table = table.set_column(
                column_index,
                name,
                pc.if_else(pc.not_equal(new_text[name], "").fill_null(False), new_text[name], table[name]),
            )
    added = make_vocabulary(vocabulary.kind, [ids], text).table
    return Vocabulary(
        vocabulary.kind, pa.concat_tables([table, added.filter(vocabulary.find_ids(added["id"]) < 0)]).combine_chunks()
    )


def check_times(times: np.ndarray, graph: Graph, source: str) -> None:
    """Raise `InputError` unless the facts of `source`, with these `times`, are dated as those of `graph` are."""
    if not graph.is_temporal and np.any(times != NO_TIME):
        raise InputError(
            f"{source} has times, such as {format_time(times.max())}, and the model's facts have none. To keep the "
            "times, train a new model on dated facts. Only if every row is still true, remove the time column."
        )
    if graph.facts.times.all() and not times.all():
        raise InputError(f"The model's facts have times, so each fact of {source} needs one. Add a column of dates.")
    check_time_kinds(np.append(times, graph.facts.times.max()), source)
