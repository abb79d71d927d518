"""Converts tables of string ids and text to a graph of integer arrays."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgc_ray.errors import InputError
from kgc_ray.graph.facts import Facts
from kgc_ray.graph.graph import SPLITS, Graph, ReadReport, SplitGraph
from kgc_ray.graph.vocabulary import Vocabulary
from kgc_ray.io.axioms import attach_axioms
from kgc_ray.io.dates import check_time_kinds
from kgc_ray.io.merge_tables import GraphTables
from kgc_ray.io.names import TYPED_ID, derive_name
from kgc_ray.io.negatives import attach_negatives
from kgc_ray.io.property_values import attach_properties
from kgc_ray.io.tables import chain_columns, make_text_table
from kgc_ray.progress import log


def build_split_graph(tables: GraphTables, source: str, *, by_date: bool = False) -> SplitGraph:
    """Return `tables` as an indexed graph. `source` names the input in error messages.

    If there is no validation split, one is held out of the training facts, and so is the test split if that is also
    missing. With `by_date=True`, the latest facts are held out instead of random ones.
    """
    if not tables.facts.get("train"):
        skipped = "".join(f" Skipped: {count:,} {reason}." for reason, count in tables.skipped_rows.items())
        raise InputError(f"{source} holds no training facts. Each row needs a head, a relation and a tail.{skipped}")
    check_time_kinds(np.concatenate([pc.unique(table["time"]) for table in tables.facts.values()]), source)
    missing_splits = [] if "valid" in tables.facts else [split for split in SPLITS[1:] if split not in tables.facts]
    if by_date:
        return _index_tables(_split_by_date(tables, source))
    graph = _index_tables(tables)
    if not missing_splits:
        return graph

    from kgc_ray.graph.splits import split_facts

    # Every entity and relation keeps a training fact, so the vocabularies' order still holds.
    splits = graph.splits | dict(
        zip(["train", *missing_splits], split_facts(graph.train.facts, len(missing_splits)), strict=True)
    )
    train = Graph(graph.entities, graph.relations, splits["train"])
    return replace(graph, train=train, valid=splits["valid"], test=splits["test"])


def _split_by_date(tables: GraphTables, source: str) -> GraphTables:
    """Return `tables` split such that training facts precede validation facts, which precede test facts."""
    from kgc_ray.graph.splits import compute_held_out_count, find_cutoff_day

    if len(tables.facts) > 1:
        raise InputError(f"{source} is split already. Leave out --split-by, or give its facts in one file.")
    table = tables.facts["train"]
    times = table.group_by(table.column_names).aggregate([])["time"].to_numpy()
    if np.count_nonzero(np.unique(times)) < len(SPLITS):
        raise InputError(f"To be split by date, {source} needs facts of three days or more. Add a column of dates.")
    test_start = max(find_cutoff_day(times, compute_held_out_count(len(times))), np.unique(times[times > 0])[2])
    valid_start = find_cutoff_day(times[times < test_start], compute_held_out_count(len(times)))

    def split_table(facts: pa.Table) -> dict[str, pa.Table]:
        split_indices = np.searchsorted([valid_start, test_start], facts["time"].to_numpy(), side="right")
        return {split: facts.filter(split_indices == index) for index, split in enumerate(SPLITS)}

    if tables.negatives:
        by_split = split_table(tables.negatives)
        held_out = {
            split: pa.concat_tables([by_split[split], tables.held_out_negatives.get(split, by_split[split][:0])])
            for split in SPLITS[1:]
        }
        tables = replace(tables, held_out_negatives=held_out)
    return replace(tables, facts=split_table(table))


def _index_tables(tables: GraphTables) -> SplitGraph:
    splits = [tables.facts.get(split, tables.facts["train"].slice(0, 0)) for split in SPLITS]
    end_ids, end_codes = _encode_ends(splits)
    train_ids, valid_ids, test_ids = (
        [end_ids.filter(np.bincount(codes.ravel(), minlength=len(end_ids)) > 0)] for codes in end_codes
    )
    listed = tables.entities["id"].chunks if tables.entities is not None and tables.lists_entities else []
    entities = attach_types(
        make_vocabulary("entity", [train_ids, valid_ids, listed, test_ids], tables.entities), tables.types
    )
    entities = attach_properties(entities, tables.properties)
    relations = make_vocabulary("relation", [table["relation"].chunks for table in splits], tables.relations)
    relations = attach_axioms(relations, tables.axioms)
    index_by_code = entities.find_ids(end_ids)
    train, valid, test = (
        Facts.from_columns(
            index_by_code[heads], relations.find_ids(table["relation"]), index_by_code[tails], table["time"].to_numpy()
        ).deduplicate()
        for table, (heads, tails) in zip(splits, end_codes, strict=True)
    )
    skipped_rows = tables.skipped_rows + Counter(
        {"duplicates": sum(map(len, splits)) - len(train) - len(valid) - len(test)}
    )
    if skipped_rows:
        log.info(f"Rows skipped: {', '.join(f'{count:,} {reason}' for reason, count in skipped_rows.items())}.")
    listed_count = int(entities.find_ids(pa.chunked_array(listed, pa.string())).max(initial=-1)) + 1
    report = ReadReport(tables.columns, tables.ignored_columns)
    graph = SplitGraph(Graph(entities, relations, train), valid, test, dict(skipped_rows), listed_count, {}, report)
    return attach_negatives(graph, tables)


def _encode_ends(tables: list[pa.Table]) -> tuple[pa.Array, list[np.ndarray]]:
    """Return the distinct heads and tails of `tables`, and each table's indices in them: [2, facts].

    Hashing the ids dominates the time of loading, so each cell is hashed once.
    """
    encoded = chain_columns(table[end] for table in tables for end in ("head", "tail")).dictionary_encode()
    codes = np.concatenate([chunk.indices.to_numpy() for chunk in encoded.chunks])
    parts = np.split(codes, np.cumsum([2 * len(table) for table in tables])[:-1])
    return encoded.chunks[-1].dictionary, [part.reshape(2, -1) for part in parts]


def make_type_table(entities: Vocabulary) -> pa.Table:
    """Return a table with a row (id, type) for each type of each of `entities`."""
    names = pa.array(entities.type_names, pa.string())
    return pa.table(
        {"id": entities.table["id"].take(entities.types.row_indices), "type": names.take(entities.types.values)}
    )


def attach_types(entities: Vocabulary, types: pa.Table | None) -> Vocabulary:
    """Return `entities` with a `types` column, from the (id, type) table `types`.

    An entity that `types` does not list gets the type in the prefix of its id, if any: `Gene` for `Gene::7157`.
    """
    ids = entities.table["id"]
    prefix_types = pa.table({"id": ids, "type": pc.struct_field(pc.extract_regex(ids, TYPED_ID), "type")}).drop_null()
    if types is None and not prefix_types:
        return entities
    if types is None:
        types = prefix_types
    else:
        is_listed = pc.is_in(prefix_types["id"], types["id"].combine_chunks())
        types = pa.concat_tables([types, prefix_types.filter(pc.invert(is_listed))])
    is_unknown = entities.find_ids(types["id"]) < 0
    if is_unknown.all():
        raise InputError(f"The types have none of the graph's ids, such as {entities.ids[0]!r}. Put ids first.")
    if is_unknown.any():
        log.info(f"{is_unknown.sum():,} type rows have an id that is not in the graph, and are ignored.")
    pairs = types.group_by(["id", "type"]).aggregate([]).sort_by("type")
    type_lists = pairs.group_by("id", use_threads=False).aggregate([("type", "list")])
    column = type_lists["type_list"].take(pc.index_in(entities.table["id"], type_lists["id"]))
    return Vocabulary(entities.kind, entities.table.append_column("types", column))


def make_vocabulary(kind: str, id_groups: list[list[pa.Array]], text: pa.Table | None) -> Vocabulary:
    """Return a vocabulary of the ids in `id_groups` and `text`. `kind` is "entity" or "relation".

    Ids are ordered by their first group, and sorted within it. Ids of `text` (id, name, description) count as part of
    the last group. An id without a name gets one from `derive_name`.
    """
    text = make_text_table([]) if text is None else text
    *earlier_groups, last_group = id_groups
    sorted_groups = [
        pc.unique(pa.chunked_array(ids, pa.string())).sort()
        for ids in (*earlier_groups, last_group + text["id"].chunks)
    ]
    ids = pc.unique(pa.chunked_array(sorted_groups))
    text_by_index = text.take(pc.index_in(ids, text["id"]))
    names = [
        name or derive_name(id_) for id_, name in zip(ids.to_pylist(), text_by_index["name"].to_pylist(), strict=True)
    ]
    columns = {
        "id": ids,
        "name": pa.array(names, pa.string()),
        "description": text_by_index["description"].fill_null(""),
    }
    return Vocabulary(kind, pa.table(columns))
