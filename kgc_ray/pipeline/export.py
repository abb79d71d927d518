"""`kgc export`: entity vectors with their ids, or a model's facts."""

import os
from pathlib import Path
from typing import Any

import pyarrow as pa

from kgc_ray.errors import SettingsError
from kgc_ray.graph.facts import format_time
from kgc_ray.graph.graph import Graph
from kgc_ray.inference.schemas import Context
from kgc_ray.io.fact_tables import make_fact_table
from kgc_ray.io.writers import RDF_SUFFIXES, check_output, write_rows
from kgc_ray.pipeline.load_model import load_model
from kgc_ray.pipeline.output_file import OutputFile
from kgc_ray.storage import PathLike


def export(
    model: PathLike, out: PathLike, signal: str | None = None, context: Context = "all", *, facts: bool = False
) -> dict[str, Any]:
    """Write the entity vectors of `signal` to the file `out` or, with `facts`, the facts of `context`.

    The suffix of `out` selects the format. Returns the counts and the path that `kgc export --json` prints.
    """
    if facts and signal:
        raise SettingsError(f"--signal {signal} selects vectors, and --facts writes none. Give only one of them.")
    output_file = OutputFile(os.fspath(out))
    name = output_file.name
    check_output(Path(name), allow_rdf=facts)
    ranker = load_model(model)
    suffix = Path(name).suffix.lower()
    if facts:
        graph = ranker.get_scorer(context).graph
        if suffix in RDF_SUFFIXES and graph.is_temporal:
            raise SettingsError(f"--out {name} cannot hold the times of facts. Write .csv, .tsv, .jsonl or .parquet.")
        table = _make_named_fact_table(graph)
        counts = {"facts": len(graph.facts)}
    else:
        vectors = ranker.vectors(signal, context=context)
        table = ranker.graph.entities.table.select(["id", "name"])
        if suffix in (".tsv", ".csv"):
            columns = dict(zip(table.column_names, table.columns, strict=True))
            table = pa.table(columns | {f"v{index}": column for index, column in enumerate(vectors.T)})
        else:
            table = table.append_column("vector", pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1]))
        counts = {"entities": len(table), "width": vectors.shape[1]}
    with output_file.open_for_writing() as temporary_path:
        if suffix in RDF_SUFFIXES:
            from kgc_ray.io.rdf.syntax import write_triples

            write_triples(temporary_path, table)
        else:
            write_rows(temporary_path, table)
    return counts | {"out": str(output_file)}


def _make_named_fact_table(graph: Graph) -> pa.Table:
    facts, entity_names = graph.facts, graph.entities.table["name"]
    table = make_fact_table(facts, graph.entities, graph.relations).drop_columns("time")
    if graph.is_temporal:
        table = table.append_column("time", pa.array(map(format_time, facts.times.tolist()), pa.string()))
    table = table.append_column("head_name", entity_names.take(facts.heads))
    table = table.append_column("relation_name", graph.relations.table["name"].take(facts.relations))
    return table.append_column("tail_name", entity_names.take(facts.tails))
