"""Batch stages that run a trained collector or organizer. An input batch has the query indices in its column "row"."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa

from kgc_ray.graph.facts import Queries
from kgc_ray.graph.ragged import Ragged
from kgc_ray.models.cosign.collector import Collector
from kgc_ray.models.cosign.contexts import PathBatch
from kgc_ray.models.cosign.inputs import T5InputBuilder
from kgc_ray.models.cosign.organizer import Organizer
from kgc_ray.models.cosign.t5_module import T5Module
from kgc_ray.stages import BatchStage
from kgc_ray.storage import Directory


def load_t5_module[ModuleT: T5Module](module_class: type[ModuleT], directory: Directory) -> ModuleT:
    """Return the module of `module_class` that is stored in `directory`, which may be remote."""
    with TemporaryDirectory() as temporary_directory:
        return module_class.load(directory.download_files(Path(temporary_directory)))


class _T5ModuleStage[ModuleT: T5Module](BatchStage):
    module_class: type[ModuleT]

    def __init__(self, directory: Directory, input_builder: T5InputBuilder, queries: Queries, paths: PathBatch) -> None:
        self._module = load_t5_module(self.module_class, directory)
        self._input_builder = input_builder
        self._queries = queries
        self._paths = paths


class PathScoringStage(_T5ModuleStage[Collector]):
    """Reranks the `paths` of `queries` with the collector in `directory`."""

    module_class = Collector

    def __call__(self, batch: pa.Table) -> pa.Table:
        """Return the reranked paths of the rows in `batch`, in the format of `PathBatch.to_table`."""
        rows = batch["row"].to_numpy()
        return self._module.rerank_paths(self._input_builder, self._queries[rows], self._paths[rows]).to_table(rows)


class PassageGenerationStage(_T5ModuleStage[Organizer]):
    """Generates passages from the `paths` of `queries` with the organizer in `directory`."""

    module_class = Organizer

    def __call__(self, batch: pa.Table) -> pa.Table:
        """Return the columns "row" and "tokens", which lists the token ids of that row's passage."""
        rows = batch["row"].to_numpy()
        passages = self._module.generate_passages(self._input_builder, self._queries[rows], self._paths[rows])
        offsets = np.append(passages.starts, len(passages.values))
        return pa.table({"row": rows, "tokens": pa.LargeListArray.from_arrays(offsets, passages.values)})

    @staticmethod
    def read_passages(table: pa.Table) -> Ragged:
        """Return the passages in `table`, an output of this stage, in the order of its rows."""
        token_lists = table["tokens"].combine_chunks()
        return Ragged(np.array(token_lists.flatten()), np.array(token_lists.value_lengths(), np.int64))
