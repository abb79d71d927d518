"""Checks that the ids of node tables are those of the edges, and replaces a database's internal ids."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kgc_ray.errors import InputError
from kgc_ray.io import columns
from kgc_ray.io.columns import find_reserved_columns
from kgc_ray.io.fact_columns.table import ENDS
from kgc_ray.io.merge_tables.edges import EdgeTable
from kgc_ray.io.merge_tables.end_identity import qualify_known_ends, separate_entities
from kgc_ray.io.merge_tables.nodes import NodeTable, find_internal_id_column, prefix_internal_ids
from kgc_ray.io.tables import chain_columns, is_empty, is_integer
from kgc_ray.progress import log

_LEADING_FACT_COUNT = 1_000  # facts of each table that are compared with the node tables before all of them are


def resolve_identity(
    edge_tables: list[EdgeTable], node_tables: list[NodeTable], known_ids: pa.ChunkedArray | None
) -> tuple[list[EdgeTable], list[NodeTable]]:
    """Return `edge_tables` and `node_tables` with the same ids, one for each entity.

    `known_ids` has the entity ids of an existing graph if the tables are an update to it.
    """
    node_tables = _separate_user_ids(node_tables)
    edge_tables = _replace_internal_ids(edge_tables, node_tables)
    if known_ids is not None:
        edge_tables = [qualify_known_ends(edges, known_ids.combine_chunks()) for edges in edge_tables]
    if any(edges.facts for edges in edge_tables) and not _match_leading_facts(edge_tables, node_tables):
        end_ids = pc.unique(chain_columns(edges.facts[end] for edges in edge_tables for end in ENDS))
        node_tables = _select_node_tables(node_tables, end_ids, known_ids)
    _check_numeric_id_types([nodes for nodes in node_tables if nodes.role != "user_entities"])
    if known_ids is None:
        edge_tables = separate_entities(edge_tables, _list_ids(node_tables))
    return edge_tables, node_tables


def _list_ids(tables: Iterable[NodeTable]) -> pa.Array:
    return chain_columns(nodes.text["id"] for nodes in tables).combine_chunks()


def _match_leading_facts(edge_tables: list[EdgeTable], node_tables: list[NodeTable]) -> bool:
    """Return whether the leading facts show that each node table matches, which saves a pass over all facts."""
    leading_ids = chain_columns(edges.facts[end][:_LEADING_FACT_COUNT] for edges in edge_tables for end in ENDS)
    return all(
        nodes.role != "user_entities" and pc.any(pc.is_in(nodes.text["id"], leading_ids.combine_chunks())).as_py()
        for nodes in node_tables
    )


def _select_node_tables(
    tables: list[NodeTable], end_ids: pa.Array, known_ids: pa.ChunkedArray | None
) -> list[NodeTable]:
    """Return those of `tables` that belong to the graph, and log how many of `end_ids` `--entities` covers."""
    user_tables = [nodes for nodes in tables if nodes.role == "user_entities"]
    tables = [nodes for nodes in tables if nodes.role != "user_entities"]
    # An update may list entities that none of its facts use.
    tables = tables if known_ids is not None else _match_node_tables(tables, end_ids)
    user_ids = _list_ids(user_tables)
    if not len(user_ids) or (known_ids is not None and pc.any(pc.is_in(known_ids, user_ids)).as_py()):
        return user_tables + tables
    user_tables = _match_node_tables(user_tables, end_ids)
    if 0 < (covered_count := np.count_nonzero(pc.is_in(end_ids, _list_ids(user_tables)))) < len(end_ids):
        log.info(f"{user_tables[0].body} covers {covered_count:,} of the {len(end_ids):,} entities in the facts.")
    return user_tables + tables


def _replace_internal_ids(tables: list[EdgeTable], node_tables: list[NodeTable]) -> list[EdgeTable]:
    """Return `tables` with the user's ids of `node_tables` in place of APOC's internal ids."""
    exports = [nodes for nodes in node_tables if nodes.internal_ids is not None]
    if not exports:
        return tables
    internal_ids = chain_columns(nodes.internal_ids for nodes in exports).combine_chunks()
    user_ids = chain_columns(nodes.text["id"] for nodes in exports)

    def convert_ids(ids: pa.ChunkedArray) -> pa.ChunkedArray:
        return pc.coalesce(user_ids.take(pc.index_in(ids, internal_ids)), prefix_internal_ids(ids))

    return [
        edges.replace_ends({end: convert_ids(edges.facts[end]) for end in ENDS if edges.has_internal_ids})
        for edges in tables
    ]


def _separate_user_ids(tables: list[NodeTable]) -> list[NodeTable]:
    """Return `tables`, in which each `id` property that several APOC nodes share becomes `Label:id`.

    Raises `InputError` if two nodes share both.
    """
    exports = [nodes for nodes in tables if nodes.internal_ids is not None]
    if not exports:
        return tables

    def find_shared_ids(tables: list[NodeTable]) -> pa.Array:
        pairs = [pa.table({"id": t.text["id"], "node": t.internal_ids}) for t in tables if t.internal_ids is not None]
        counts = pa.concat_tables(pairs).group_by("id").aggregate([("node", "count_distinct")])
        return counts["id"].filter(pc.greater(counts["node_count_distinct"], 1)).combine_chunks()

    def qualify_ids(nodes: NodeTable, shared_ids: pa.Array) -> NodeTable:
        ids, labels = nodes.text["id"], pc.utf8_ltrim(pc.replace_substring(nodes.text["types"], ";", ":"), ":")
        return nodes.replace_ids(
            pc.if_else(pc.is_in(ids, shared_ids), pc.binary_join_element_wise(labels, ids, ":"), ids)
        )

    shared_ids = find_shared_ids(exports)
    tables = [nodes if nodes.internal_ids is None else qualify_ids(nodes, shared_ids) for nodes in tables]
    shared_ids = find_shared_ids(tables)
    for nodes in tables:
        if nodes.internal_ids is not None:
            internal_name = nodes.names[find_internal_id_column(nodes.names) or 0]
            nodes.body.reject_rows(
                pc.is_in(nodes.text["id"], shared_ids),
                "another node has the same labels and id. Make the ids distinct, or use the database's internal ids "
                f"with --column id={internal_name}.",
            )
    return tables


def _match_node_tables(tables: list[NodeTable], end_ids: pa.Array) -> list[NodeTable]:
    """Return those of `tables` that hold nodes of the graph whose distinct heads and tails are `end_ids`.

    If the edges refer to a table's names instead of its ids, the names become its ids. A table that matches no edge is
    an `InputError`, unless the other tables show that it holds isolated nodes, or no nodes.
    """

    def count_matches(ids: pa.ChunkedArray) -> int:
        return int(np.count_nonzero(pc.is_in(end_ids, _remove_id_spaces(ids).combine_chunks())))

    end_ids = pc.unique(_remove_id_spaces(end_ids))
    matched = {index: nodes for index, nodes in enumerate(tables) if count_matches(nodes.text["id"])}
    # A table that is not called `entities` may list documents whose titles happen to be the names of entities.
    for has_role in (True, False):
        is_covered = any(nodes.role for nodes in matched.values()) and not has_role
        for index, nodes in enumerate(tables):
            is_eligible = index not in matched and bool(nodes.role) == has_role and nodes.names and not is_covered
            if is_eligible and count_matches(entity_names := nodes.text["name"]):
                ids = pc.if_else(is_empty(entity_names), nodes.text["id"], entity_names)
                indices = nodes.indices | {"id": nodes.indices["name"]}
                matched[index] = replace(nodes.replace_ids(ids), indices=indices)
    for index, nodes in enumerate(tables):  # an id map without a header may have the name before the integer
        ids, entity_names = nodes.text["id"], nodes.text["name"]
        if not (index in matched or nodes.names) and is_integer(entity_names).all() and count_matches(entity_names):
            text = nodes.replace_ids(entity_names).text.set_column(1, "name", ids)
            matched[index] = replace(nodes, text=text, indices=nodes.indices | {"id": [1], "name": [0]})
    listed_ids = chain_columns(nodes.text["id"] for nodes in matched.values())
    unlisted_ids = end_ids.filter(pc.invert(pc.is_in(end_ids, _remove_id_spaces(listed_ids).combine_chunks())))
    result = []
    for index, nodes in enumerate(tables):
        if index in matched or not len(nodes.body):
            result.append(matched.get(index, nodes))
            continue
        _check_other_id_columns(nodes, unlisted_ids)
        is_sibling = any(nodes.names == other.names for other in matched.values()) and not len(unlisted_ids)
        is_declared = nodes.role or nodes.indices["id"][0] in find_reserved_columns(nodes.names)
        if matched and (is_sibling or is_declared):
            result.append(nodes)
        elif not nodes.role and any(other.role == "entities" for other in matched.values()):
            log.warning(f"{nodes.body} is not read: no fact uses its ids. To add its nodes, list them with the others.")
        else:
            example = (unlisted_ids if len(unlisted_ids) else end_ids)[0].as_py()
            raise InputError(
                f"{nodes.body} has none of the graph's ids, such as {example!r}: its first id is "
                f"{_remove_id_spaces(nodes.text['id'][:1])[0].as_py()!r}. Give it the ids that the facts use, in "
                f"{'the column ' + nodes.names[nodes.indices['id'][0]] if nodes.names else 'its first column'}, "
                "or leave it out."
            )
    return result


def _remove_id_spaces(ids: pa.ChunkedArray) -> pa.ChunkedArray:
    has_id_space = pc.any(pc.match_substring(ids, columns.ID_SPACE_SEPARATOR)).as_py()
    return pc.replace_substring_regex(ids, columns.ID_SPACE_PATTERN, "") if has_id_space else ids


def _check_other_id_columns(nodes: NodeTable, end_ids: pa.Array) -> None:
    """Raise `InputError` if a column of `nodes` other than its id has distinct values, most of them in `end_ids`."""
    for index, name in enumerate(nodes.names):
        cells = nodes.body.get_column(index)
        match_count = np.count_nonzero(pc.is_in(cells, end_ids))
        if 2 * match_count > min(len(cells), len(end_ids)) and pc.count_distinct(cells).as_py() == len(cells):
            raise InputError(
                f"{nodes.body} has none of the graph's ids in its column {nodes.names[nodes.indices['id'][0]]}, but "
                f"{match_count:,} in its column {name}. Add --column id={name}."
            )


def _check_numeric_id_types(tables: Sequence[NodeTable]) -> None:
    """Raise `InputError` if two of `tables` give one numeric id different types and no common name."""
    typed = [
        nodes.text.append_column("table", pa.array(np.full(len(nodes.text), index))).filter(
            pc.and_(pc.utf8_is_digit(nodes.text["id"]), pc.not_equal(nodes.text["types"], ""))
        )
        for index, nodes in enumerate(tables)
    ]
    if sum(map(bool, typed)) < 2:
        return
    aggregates = [("table", "count_distinct"), ("types", "count_distinct"), ("name", "min")]
    counts = pa.concat_tables(typed).group_by("id").aggregate(aggregates)
    is_conflict = (pc.field("table_count_distinct") > 1) & (pc.field("types_count_distinct") > 1)
    conflicting_ids = counts.filter(is_conflict & (pc.field("name_min") == ""))["id"].combine_chunks()
    for nodes in reversed(tables):
        nodes.body.reject_rows(
            pc.is_in(nodes.text["id"], conflicting_ids),
            "another table gives this id another type. If they are two entities, give them distinct ids, in the facts "
            "too. If they are one, list its types in one cell, separated by semicolons.",
        )
