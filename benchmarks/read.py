"""Loading time, including the split: every format at two graph sizes, and one large TSV."""

import json
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import networkx as nx
import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import csv

import kgc_ray

_SUFFIXES = ["tsv", "csv", "tsv.gz", "parquet", "jsonl", "json", "xlsx", "nt", "ttl", "graphml"]


def run_benchmark(facts, large):
    """Load each format with `facts` facts and with a tenth as many, and a TSV with `large` facts."""
    result = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        for suffix in _SUFFIXES:
            paths = [
                _write_facts(Path(temporary_directory, f"{fact_count}a.{suffix}"), _generate_facts(fact_count))
                for fact_count in (facts // 10, facts)
            ]
            small_seconds, full_seconds = (min(_measure_load(path)[0] for _ in range(2)) for path in paths)
            result[suffix] = {
                "facts_per_second": round(facts / full_seconds),
                "growth": round(full_seconds / small_seconds, 1),
            }
        path = _write_facts(Path(temporary_directory, "large.tsv"), _generate_facts(large))
        # A new process, so that its peak memory is that of loading alone.
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
            seconds, peak_gib = pool.submit(_measure_load, path).result()
    return result | {"large_tsv": {"facts": large, "seconds": round(seconds, 1), "peak_gib": round(peak_gib, 2)}}


def _generate_facts(fact_count):
    """Return a table of random facts with skewed degrees, and ten facts per entity."""
    random = np.random.default_rng(0)

    def sample_ids(prefix, id_count):
        indices = (id_count * random.random(fact_count) ** 2).astype(int)
        return pc.binary_join_element_wise(prefix, pa.array(indices).cast("string"), "")

    entity_count = fact_count / 10
    return pa.table(
        {
            "head": sample_ids("item_", entity_count),
            "relation": sample_ids("r", 200),
            "tail": sample_ids("item_", entity_count),
        }
    )


def _measure_load(path):
    """Return the seconds to load `path`, and this process's peak memory in GiB."""
    start_time = time.perf_counter()
    kgc_ray.load_graph(path)
    return time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def _write_facts(path, table):
    if path.suffix in (".tsv", ".gz", ".csv"):
        options = {"delimiter": "\t", "quoting_style": "none"} if ".tsv" in path.name else {}
        with pa.output_stream(path) as stream:
            csv.write_csv(table, stream, csv.WriteOptions(**options))
        return path
    records = table.to_pylist()
    match path.suffix:
        case ".parquet":
            pq.write_table(table, path)
        case ".json":
            path.write_text(json.dumps(records))
        case ".jsonl":
            path.write_text("\n".join(map(json.dumps, records)))
        case ".nt" | ".ttl":
            statement = "<urn:x:{head}> <urn:x:{relation}> <urn:x:{tail}> .\n"
            path.write_text("".join(map(statement.format_map, records)))
        case ".graphml":
            edges = ((record["head"], record["tail"], {"relation": record["relation"]}) for record in records)
            nx.write_graphml(nx.MultiDiGraph(edges), path)
        case ".xlsx":
            workbook = openpyxl.Workbook(write_only=True)
            sheet = workbook.create_sheet()
            for row in (table.column_names, *(list(record.values()) for record in records)):
                sheet.append(row)
            workbook.save(path)
    return path
