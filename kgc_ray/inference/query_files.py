"""Batch prediction: reads a file of queries and writes a file of answers."""

from pathlib import Path
from typing import Any

from kgc_ray.inference.input_tables import resolve_query_rows
from kgc_ray.inference.ranker import Ranker
from kgc_ray.io.files import read_table
from kgc_ray.io.options import ReadOptions
from kgc_ray.io.writers import write_rows

_ANSWER_COLUMNS = [
    *("query", "head", "relation", "tail", "time", "rank", "id", "name", "score", "probability", "known", "evidence"),
    *("conditional_probability", "implied"),
]


def predict_file(ranker: Ranker, queries: Path, out: Path, options: dict[str, Any], read_options: ReadOptions) -> int:
    """Write the answers of the file `queries` to `out`, and return the number of queries.

    `options` are keyword arguments of `Ranker.predict` that apply to every query. A .jsonl output has one line per
    query, and any other format one row per answer.
    """
    rows = read_table(queries, read_options)
    predictions = ranker.predict_resolved(resolve_query_rows(ranker.graph, rows, options, read_options))
    if out.suffix.lower() == ".jsonl":
        out.write_text("".join(prediction.model_dump_json() + "\n" for prediction in predictions), encoding="utf-8")
    else:
        write_rows(out, predictions.to_arrow().select(_ANSWER_COLUMNS))
    return len(predictions)
