"""One small graph, and a builder for it in each input format."""

import csv
import gzip
import json
from urllib.parse import quote

import networkx as nx
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

NODES = [
    ("007", "Bond, James", 'Says "shaken"', ["agent", "person"]),
    ("7", "Zürich", "A city;\ton a lake\nand a river", ["city"]),
    ("NA", "Namibia", "", ["country"]),
    ("=1+1", "Two", "A sum", []),
    *((f"n{index}", f"Node {index}", "", ["city"]) for index in range(12)),
]
_IDS = [node[0] for node in NODES]
EDGES = [
    (_IDS[n], relation, _IDS[(n * step + 1) % 15])
    for n in range(15)
    for relation, step in (("near", 2), ("worksFor", 4))
]


def _write_csv(path, rows, encoding="utf-8", **dialect):
    path.parent.mkdir(exist_ok=True)
    with (gzip.open if path.suffix == ".gz" else open)(path, "wt", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows(rows)


def _build_node_rows(header, separator=";"):
    return [header, *((*node[:3], separator.join(node[3])) for node in NODES)]


def _write_csv_pair(directory, node_header, edge_header, edges=EDGES, suffix=".csv", **options):
    _write_csv(directory / f"things{suffix}", _build_node_rows(node_header), **options)
    _write_csv(directory / f"links{suffix}", [edge_header, *edges], **options)
    return directory


NODE_HEADER, EDGE_HEADER = ("id", "name", "description", "type"), ("head", "relation", "tail")


def build_networkx_graph():
    graph = nx.MultiDiGraph()
    graph.add_nodes_from(
        (row[0], dict(zip(NODE_HEADER[1:], row[1:], strict=True))) for row in _build_node_rows(None)[1:]
    )
    graph.add_edges_from((head, tail, {"relation": relation}) for head, relation, tail in EDGES)
    return graph


def _write_workbook(directory):
    book = openpyxl.Workbook()
    book.active.title, sheets = "Things", [book.active, book.create_sheet("Links"), book.create_sheet("Empty")]
    for sheet, rows in zip(
        sheets, (_build_node_rows(NODE_HEADER), [["Our links"], [], EDGE_HEADER, *EDGES]), strict=False
    ):
        for row in rows:
            sheet.append([7 if cell == "7" else cell for cell in row])
        for cell in (cell for row in sheet for cell in row if cell.data_type == "f"):
            cell.data_type = "s"
    book.save(directory / "graph.xlsx")
    return directory / "graph.xlsx"


def _write_parquet_shards(directory):
    (directory / "edges").mkdir()
    for index in range(3):
        table = pa.table(list(zip(*EDGES[index::3], strict=True)), ["Subject", "Predicate", "Object"])
        pq.write_table(table, directory / f"edges/part-0000{index}.parquet")
    (directory / "edges/_SUCCESS").touch()
    (directory / "README.txt").write_text("Exported for you.")
    pq.write_table(pa.table(list(zip(*NODES, strict=True)), list(NODE_HEADER)), directory / "nodes.parquet")
    return directory


def _write_json_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def _write_apoc_json(directory):
    nodes = [
        {"type": "node", "id": i, "labels": t, "properties": {"name": n, "description": d}} for i, n, d, t in NODES
    ]
    edges = [{"type": "relationship", "id": "0", "label": r, "start": {"id": h}, "end": {"id": t}} for h, r, t in EDGES]
    return _write_json_lines(directory / "all.jsonl", nodes + edges)


def _write_apoc_csv(directory):
    nodes = [(i, "".join(f":{type_name}" for type_name in t), n, d, "", "", "") for i, n, d, t in NODES]
    edges = [("", "", "", "", h, t, r) for h, r, t in EDGES]
    _write_csv(
        directory / "all.csv", [("_id", "_labels", "name", "description", "_start", "_end", "_type"), *nodes, *edges]
    )
    return directory / "all.csv"


def _write_rdf(directory, suffix):
    def format_iri(id_):
        return f"<urn:kgc:{quote(id_, safe='')}>"

    label, comment, type_predicate = "rdfs:label", "rdfs:comment", "a"
    lines = ["@prefix rdfs: <http://www.w3.org/2000/01/rdf-schema#> ."]
    if suffix == ".nt":
        label, comment = (f"<http://www.w3.org/2000/01/rdf-schema#{name}>" for name in ("label", "comment"))
        lines, type_predicate = [], "<http://www.w3.org/1999/02/22-rdf-syntax-ns#type>"
    lines += [f"{' '.join(map(format_iri, edge))} ." for edge in EDGES]
    for id_, name, description, types in NODES:
        lines += [f"{format_iri(id_)} {label} {json.dumps(name)}@en .", f'{format_iri(id_)} {label} "Autre"@fr .']
        lines += [
            f"{format_iri(id_)} {comment} {json.dumps(description)} .",
            f'{format_iri(id_)} {format_iri("size")} "12" .',
        ]
        lines += [f"{format_iri(id_)} {type_predicate} <http://example.org/{type_name}> ." for type_name in types]
    (directory / f"graph{suffix}").write_text("\n".join(lines) + "\n")
    return directory / f"graph{suffix}"


def _write_file(path, write):
    write(path)
    return path


def _build_tables(table_class):
    def build_table(rows):
        return table_class(dict(zip(rows[0], map(list, zip(*rows[1:], strict=True)), strict=True)))

    return build_table([EDGE_HEADER, *EDGES]), build_table(_build_node_rows(NODE_HEADER))


# Each takes a directory, and returns a source for `load_graph` or a (source, entities) pair.
SOURCE_BUILDERS = {
    "CSV": lambda directory: _write_csv_pair(directory, NODE_HEADER, EDGE_HEADER),
    "TSV": lambda directory: _write_csv_pair(directory, NODE_HEADER, EDGE_HEADER, suffix=".tsv", delimiter="\t"),
    "gzip with semicolons": lambda directory: _write_csv_pair(
        directory, NODE_HEADER, EDGE_HEADER, suffix=".csv.gz", delimiter=";"
    ),
    "Excel's Unicode text": lambda directory: _write_csv_pair(
        directory, NODE_HEADER, EDGE_HEADER, suffix=".txt", delimiter="\t", encoding="utf-16"
    ),
    "Neo4j import": lambda directory: _write_csv_pair(
        directory,
        ("thingId:ID(Thing)", "name:string", "description", ":LABEL"),
        (":START_ID(Thing)", ":TYPE", ":END_ID(Thing)"),
    ),
    "Neo4j APOC CSV": _write_apoc_csv,
    "Neo4j APOC JSON": _write_apoc_json,
    "Neptune": lambda directory: _write_csv_pair(
        directory,
        ("~id", "name:String", "description:String(single)", "~label"),
        ("~id", "~from", "~label", "~to"),
        [(n, *e) for n, e in enumerate(EDGES)],
    ),
    "Gephi": lambda directory: _write_csv_pair(
        directory,
        ("Id", "Label", "Description", "Category"),
        ("Source", "Label", "Target", "Type", "Weight"),
        [(*e, "Directed", 1) for e in EDGES],
    ),
    "xlsx": _write_workbook,
    "Parquet shards": _write_parquet_shards,
    "JSON Lines": lambda directory: (
        _write_json_lines(directory / "facts.jsonl", [dict(zip(EDGE_HEADER, edge, strict=True)) for edge in EDGES]),
        _write_json_lines(directory / "things.jsonl", [dict(zip(NODE_HEADER, node, strict=True)) for node in NODES]),
    ),
    "node-link JSON": lambda directory: _write_file(
        directory / "graph.json", lambda p: p.write_text(json.dumps(nx.node_link_data(build_networkx_graph())))
    ),
    "GraphML": lambda directory: _write_file(
        directory / "graph.graphml", lambda path: nx.write_graphml(build_networkx_graph(), path)
    ),
    "N-Triples": lambda directory: _write_rdf(directory, ".nt"),
    "Turtle": lambda directory: _write_rdf(directory, ".ttl"),
    "networkx": lambda directory: build_networkx_graph(),
    "Arrow": lambda directory: _build_tables(pa.table),
    "pandas": lambda directory: _build_tables(pd.DataFrame),
    "tuples": lambda directory: (EDGES, _build_tables(pa.table)[1]),
}
