"""Reads networkx graphs, and GraphML files through networkx."""

import io
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from kgc_ray.errors import InputError
from kgc_ray.io.delimited import read_bytes
from kgc_ray.io.options import MAX_IN_MEMORY_BYTES, ReadOptions
from kgc_ray.io.records import convert_records
from kgc_ray.io.rows import Rows, require_memory

_BYTES_PER_ELEMENT = 1_000  # memory that networkx needs for one XML element
_ROOT_WITH_NAMESPACE = b'<graphml xmlns="http://graphml.graphdrawing.org/xmlns">'
_STANDARD_ATTRIBUTES = {"id", "source", "target", "directed", "sourceport", "targetport", "edgedefault"}
# The reserved column of each attribute with a node's type or an edge's relation, as TinkerPop and APOC write them.
_TINKERPOP_COLUMNS = {"labelV": "~label", "labelE": "~label"}
_APOC_NODE_COLUMNS, _APOC_EDGE_COLUMNS = {"labels": "_labels"}, {"label": "_type"}


def read_graphml(path: Path, options: ReadOptions) -> list[Rows]:
    """Return the node table and the edge table of the GraphML file `path`."""
    import networkx

    class Reader(networkx.GraphMLReader):
        def decode_data_elements(self, keys: dict[str, Any], element: Any) -> dict[str, Any]:
            """Add XML attributes to the data. TinkerPop 2 writes the relation as `<edge label="knows">`."""
            names = [name for name in element.attrib if name.isidentifier() and name not in _STANDARD_ATTRIBUTES]
            return {name: element.get(name) for name in names} | dict(super().decode_data_elements(keys, element))

    content, element_count = io.BytesIO(), 0
    for block in read_bytes(path, MAX_IN_MEMORY_BYTES):
        element_count += block.count(b"<") - block.count(b"</")
        content.write(block if content.tell() else block.replace(b"<graphml>", _ROOT_WITH_NAMESPACE, 1))
    remedy = "Export its nodes and its edges as CSV or Parquet files in one directory."
    require_memory(path, element_count * _BYTES_PER_ELEMENT, remedy)
    content.seek(0)
    try:
        # Edge ids may be missing or duplicated, so each edge gets a unique key.
        with warnings.catch_warnings(action="ignore"):  # about keys without a type, which are read as strings
            networks = list(Reader(edge_key_type=lambda id_: object(), force_multigraph=True)(path=content))
    except (ParseError, networkx.NetworkXError, ValueError, KeyError) as error:
        raise InputError(f"Cannot read {path} as GraphML: {error}. Export it again, whole.") from None
    if len(networks) != 1:
        raise InputError(f"{path} has {len(networks)} GraphML graphs. Export exactly one graph to each file.")
    return convert_networkx_graph(path, networks[0])


def convert_networkx_graph(path: Path, network: Any) -> list[Rows]:
    """Return the node table and the edge table of the networkx graph `network`. `path` names it in errors.

    An undirected edge gives a row in each direction. A multigraph's string key is the relation if no attribute is.
    """
    labels = (value for _, value in network.nodes(data="labels") if value)
    is_apoc = str(next(labels, "")).startswith(":")  # its node ids are internal, and an `id` attribute is the user's
    id_column, *end_names = ("_id", "_start", "_end") if is_apoc else ("id", "head", "tail")
    node_columns, edge_columns = (_APOC_NODE_COLUMNS, _APOC_EDGE_COLUMNS) if is_apoc else (_TINKERPOP_COLUMNS,) * 2

    def iterate_edges() -> Iterator[dict[str, Any]]:
        defaults = network.graph.get("edge_default", {})
        for head, tail, *key, attributes in network.edges(
            data=True, **({"keys": True} if network.is_multigraph() else {})
        ):
            key_column = {"edge key": key[0]} if key and isinstance(key[0], str) else {}
            for ends in [(head, tail)] if network.is_directed() or head == tail else [(head, tail), (tail, head)]:
                end_columns = dict(zip(end_names, map(str, ends), strict=True))
                yield end_columns | _rename_keys(defaults | attributes, edge_columns) | key_column | end_columns

    nodes = (
        {id_column: ""} | _rename_keys(attributes, node_columns) | {id_column: str(node)}
        for node, attributes in network.nodes(data=True)
    )
    tables = {"nodes": nodes, "edges": iterate_edges()}
    return [convert_records(path, enumerate(records, 1), part=name, unit="item") for name, records in tables.items()]


def _rename_keys(attributes: dict[Any, Any], new_names: dict[str, str]) -> dict[Any, Any]:
    return {new_names.get(name, name): value for name, value in attributes.items()}
