"""Writes tables in the format that the file's suffix selects."""

import csv
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from kgc_ray.errors import SettingsError
from kgc_ray.io.formulas import escape_formula

_SUFFIXES = (".tsv", ".csv", ".jsonl", ".parquet")
RDF_SUFFIXES = (".nt", ".ttl")  # these hold facts only, without times
_BATCH_SIZE = 4_096  # maximum rows held as Python objects


def check_output(path: Path, source: Path | None = None, *, allow_rdf: bool = False) -> None:
    """Raise `SettingsError` if the output `path` has an unsupported suffix, or is the input file `source`."""
    suffixes = _SUFFIXES + RDF_SUFFIXES * allow_rdf
    if source and path.resolve() == source.resolve():
        raise SettingsError(f"The results would overwrite {source}. Choose another --out.")
    if path.suffix.lower() not in suffixes:
        raise SettingsError(f"Cannot tell the format of {path}. End its name in {', '.join(suffixes)}.")


def write_rows(path: Path, table: pa.Table) -> None:
    """Write `table` to `path` as TSV, CSV, JSON Lines or Parquet. Formulas are escaped in TSV and CSV."""
    check_output(path)
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        pq.write_table(table, path)
        return
    rows = (row for batch in table.to_batches(_BATCH_SIZE) for row in batch.to_pylist())
    with path.open("w", encoding="utf-8", newline="") as file:
        if suffix == ".jsonl":
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
            return
        writer = csv.writer(file, delimiter="\t" if suffix == ".tsv" else ",", lineterminator="\n")
        writer.writerow(table.column_names)
        writer.writerows(map(escape_formula, row.values()) for row in rows)
