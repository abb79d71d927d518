"""Converts between indexed facts and tables of string ids."""

import numpy as np
import pyarrow as pa

from kgc_ray.graph.facts import Facts, format_time
from kgc_ray.graph.graph import SplitGraph
from kgc_ray.graph.vocabulary import Vocabulary
from kgc_ray.io.tables import TRIPLE_COLUMNS

_MAX_LISTED_FACTS = 5  # in one message


def index_facts(table: pa.Table, entities: Vocabulary, relations: Vocabulary) -> Facts:
    """Return the distinct rows of the fact table `table`, with ids replaced by their vocabulary indices."""
    return _index_rows(table, entities, relations).deduplicate()


def match_facts(graph: SplitGraph, table: pa.Table) -> tuple[Facts, np.ndarray]:
    """Return the rows of the fact table `table` whose ids `graph` has, as indexed facts in order, and their mask."""
    facts = _index_rows(table, graph.entities, graph.relations)
    is_matched = np.min(facts.table, axis=1) >= 0
    return facts[is_matched], is_matched


def _index_rows(table: pa.Table, entities: Vocabulary, relations: Vocabulary) -> Facts:
    heads, tails = entities.find_ids(table["head"]), entities.find_ids(table["tail"])
    return Facts.from_columns(heads, relations.find_ids(table["relation"]), tails, table["time"].to_numpy())


def make_fact_table(facts: Facts, entities: Vocabulary, relations: Vocabulary) -> pa.Table:
    """Return `facts` as a table of head, relation and tail ids and day ordinals: the inverse of `index_facts`."""
    entity_ids, relation_ids = entities.table["id"], relations.table["id"]
    ids = [entity_ids.take(facts.heads), relation_ids.take(facts.relations), entity_ids.take(facts.tails)]
    return pa.table([*ids, facts.times], ["head", "relation", "tail", "time"])


def format_fact_rows(table: pa.Table) -> str:
    """Return the first rows of the fact table `table` as tuples for a message, or "" if it has none."""
    rows = table.slice(0, _MAX_LISTED_FACTS).to_pylist()
    listed = (
        ", ".join(filter(None, [*(row[role] for role in TRIPLE_COLUMNS), format_time(row["time"])])) for row in rows
    )
    return ", ".join(f"({text})" for text in listed) + (", …" if len(table) > len(rows) else "")
