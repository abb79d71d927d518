"""The output of a batch stage as Parquet shards, so that an interrupted stage resumes with the missing rows."""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from kgc_ray.errors import InputError
from kgc_ray.progress import create_progress_bar, log_duration
from kgc_ray.runner import Runner
from kgc_ray.stages import Stage
from kgc_ray.storage import Directory


def map_to_shards(
    runner: Runner,
    stage: Stage,
    rows: np.ndarray,
    directory: Directory,
    label: str,
    transform: Callable[[pa.Table], pa.Table] = lambda table: table,
) -> None:
    """Run `stage` on the indices in `rows` that have no shard in `directory`, and write one shard per batch.

    The stage's input and output have a `row` column. `transform` is applied to each output batch before it is
    written, and must keep that column. `label` names the stage in the log and the progress bar.
    """
    finished_rows = [shard["row"].to_numpy() for shard in _iterate_shards(directory, ["row"])]
    missing_rows = rows[~np.isin(rows, np.concatenate([rows[:0], *finished_rows]))]
    if not len(missing_rows):
        return
    finished_count = len(rows) - len(missing_rows)
    with log_duration(label), create_progress_bar(label, len(rows), "query", initial=finished_count) as progress_bar:
        for table in runner.map(stage, pa.table({"row": missing_rows})):
            with directory.write_atomically(f"part-{table['row'][0].as_py():09}.parquet") as temporary_path:
                pq.write_table(transform(table), temporary_path, compression="zstd")
            progress_bar.update(len(table))


def read_shards(directory: Directory) -> pa.Table:
    """Return all shards in `directory` as one table, sorted by `row`."""
    return pa.concat_tables(_iterate_shards(directory, None)).sort_by("row")


def _iterate_shards(directory: Directory, columns: list[str] | None) -> Iterator[pa.Table]:
    for name in directory.list_files():
        if not name.endswith(".parquet"):
            continue
        try:
            yield pq.ParquetFile(pa.BufferReader(directory.read_bytes(name))).read(columns)
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{directory}/{name} is damaged ({error}). Delete it, and run this again.") from None
