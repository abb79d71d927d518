"""The model directory: a manifest, the graph, and a scorer's own files. Opening one executes no stored code."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, Field, ValidationError
from safetensors import SafetensorError

import kgc_ray
from kgc_ray.calibration.model import Calibration
from kgc_ray.errors import ModelError
from kgc_ray.evaluation.evaluator import Evaluation
from kgc_ray.graph.facts import Facts
from kgc_ray.graph.graph import SPLITS, Graph, SplitGraph
from kgc_ray.graph.properties import Properties
from kgc_ray.graph.vocabulary import Vocabulary
from kgc_ray.models.base import Method
from kgc_ray.models.registry import get_method, list_method_names
from kgc_ray.scorer import Scorer
from kgc_ray.settings import format_validation_error
from kgc_ray.storage import Directory, check_format_version
from kgc_ray.storage.publication import read_published, recover_publication
from kgc_ray.training.curves import EVENTS_FILE, Curve

FORMAT_VERSION = 1  # the version that is written, and the newest that is read
MANIFEST = "manifest.json"
_TRAINING_GRAPH_SUBDIRECTORY = "origin"  # present only in an updated model
_LOGS_SUBDIRECTORY = "logs"
_MAX_ERROR_CHARACTERS = 200  # of a library's message that an error quotes
_FACT_COLUMNS = ["head", "relation", "tail", "time"]


class Manifest(BaseModel):
    """The content of manifest.json: how a model was trained, its test metrics, and the sizes of its files."""

    format_version: int = Field(default=FORMAT_VERSION, description="Version of the model directory's format.")
    method: str = Field(description="The `--method` that trained the model.")
    seed: int = Field(description="The seed of the training run.")
    settings: dict[str, Any] = Field(description="Every setting of the run, nested by group.")
    data_hash: str = Field(description="Fingerprint of the graph's facts, splits and text.")
    versions: dict[str, str] = Field(description="Versions of kgc-ray and its numerical libraries, by name.")
    training: dict[str, Any] = Field(description="The method's record of the run, such as its plan and validations.")
    test: Evaluation | None = Field(description="Test metrics. None without test facts, or after an update.")
    test_without_llm_text: Evaluation | None = Field(
        default=None, description="Test metrics with LLM text disabled, if the model uses any."
    )
    cross_validation: Evaluation | None = Field(
        default=None,
        description="Metrics of the target relations' training and validation facts, pooled over folds, if few.",
    )
    updates: list[dict[str, int]] = Field(default=[], description="Counts of what each `kgc update` changed.")
    curves: dict[str, Curve] = Field(default={}, description="Training curves of each network, by name.")
    file_sizes: dict[str, int] = Field(default={}, description="Size in bytes of each other file of the model.")

    def get_method(self) -> Method[Any]:
        """Return the registry entry of the model's method."""
        return get_method(self.method)

    @property
    def target_relations(self) -> list[str]:
        """The ids of the relations that the model was trained for. Empty if it was trained for all."""
        return list(self.settings.get("target_relations", ()))

    @property
    def uses_gpu(self) -> bool:
        """Whether the model scores queries faster on a GPU."""
        return self.get_method().uses_gpu(self.training)


@dataclass(frozen=True)
class Model:
    """The content of a model directory, in memory."""

    manifest: Manifest
    graph: SplitGraph
    scorer: Scorer  # bound to `graph.train`
    calibration: Calibration
    training_graph: SplitGraph | None = None  # the graph that it was trained on, if that has been updated since


def get_library_versions() -> dict[str, str]:
    """Return the versions of this package and of the libraries that affect a model's scores."""
    libraries = ("torch", "transformers", "tokenizers", "numpy", "pyarrow")
    return {"kgc-ray": kgc_ray.__version__} | {name: str(import_module(name).__version__) for name in libraries}


def check_replaceable(directory: Directory, *, force: bool) -> None:
    """Raise `ModelError` unless `directory` is empty, or `force` is set and it holds a model and nothing else.

    The caller must be the directory's only writer, since an interrupted write is first completed or discarded.
    """
    recover_publication(directory, MANIFEST)
    names = set(directory.list_files())
    model_files = {MANIFEST, *read_manifest(directory).file_sizes} if MANIFEST in names else set()
    if other_files := sorted(name for name in names - model_files if Path(name).name != ".DS_Store"):
        raise ModelError(
            f"{directory} holds {other_files[0]}, which is no part of a model. Move it, or choose another --out."
        )
    if model_files and not force:
        raise ModelError(f"{directory} already holds a model. Add --force to replace it, or choose another --out.")
    for parent in sorted({Path(directory.path, name).parent for name in names} if directory.is_local else ()):
        if not os.access(parent, os.W_OK):
            raise ModelError(f"Cannot write to {parent}. Make it writable, or choose another --out.")


def write_model(model: Model, directory: Directory) -> None:
    """Write `model` to `directory` atomically, replacing a model that is there."""
    check_replaceable(directory, force=True)  # again, since training may have taken days
    with directory.publish_contents(MANIFEST) as temporary_path:
        _write_graph(model.graph, temporary_path)
        if model.training_graph:
            _write_graph(model.training_graph, temporary_path / _TRAINING_GRAPH_SUBDIRECTORY)
        (temporary_path / model.manifest.method).mkdir()
        model.scorer.bind_graph((model.training_graph or model.graph).train).save(
            temporary_path / model.manifest.method
        )
        model.calibration.save(temporary_path)
        for name, curve in model.manifest.curves.items():
            log_path = temporary_path / _LOGS_SUBDIRECTORY / name
            log_path.mkdir(parents=True, exist_ok=True)
            curve.write_events(log_path / EVENTS_FILE)
        sizes = {name: (temporary_path / name).stat().st_size for name in Directory(temporary_path).list_files()}
        Directory(temporary_path).write_json(MANIFEST, model.manifest.model_dump(mode="json") | {"file_sizes": sizes})
        for name in sizes:  # safetensors creates its files with mode 0600
            (temporary_path / name).chmod((temporary_path / MANIFEST).stat().st_mode)


def read_manifest(directory: Directory) -> Manifest:
    """Return the manifest in `directory`, or raise `ModelError` if it is missing, invalid or too new."""
    if not directory.has_file(MANIFEST):
        raise ModelError(f"{directory} is not a model: it has no {MANIFEST}. Give the --out of `kgc train`.")
    content = directory.read_json(MANIFEST)
    check_format_version(directory, content, FORMAT_VERSION)
    try:
        manifest = Manifest.model_validate(content)
    except ValidationError as error:
        reason = format_validation_error(error)[:_MAX_ERROR_CHARACTERS]
        raise ModelError(f"{directory}/{MANIFEST} is not a kgc-ray manifest. {reason}") from None
    if manifest.method not in list_method_names():
        raise ModelError(f"{directory} holds a {manifest.method} model, which this release lacks. Upgrade kgc-ray.")
    return manifest


def read_model(directory: Directory) -> Model:
    """Return the model in `directory`. After an interrupted replacement, that is the old or the new one."""
    return read_published(directory, MANIFEST, lambda source: _read_model_files(directory, source))


def read_training_graph(directory: Directory) -> SplitGraph:
    """Return the graph that the model in `directory` was trained on, without its updates."""

    def read_graph(source: Directory) -> SplitGraph:
        with _open_model_files(directory, source) as (manifest, path):
            return _read_graph(path / _TRAINING_GRAPH_SUBDIRECTORY if manifest.updates else path)

    return read_published(directory, MANIFEST, read_graph)


def _read_model_files(directory: Directory, source: Directory) -> Model:
    with _open_model_files(directory, source) as (manifest, path):
        graph = _read_graph(path)
        training_graph = _read_graph(path / _TRAINING_GRAPH_SUBDIRECTORY) if manifest.updates else None
        scorer_class = manifest.get_method().get_scorer_class()
        scorer = scorer_class.load(path / manifest.method, (training_graph or graph).train)
        return Model(manifest, graph, scorer.bind_graph(graph.train), Calibration.load(path), training_graph)


@contextmanager
def _open_model_files(directory: Directory, source: Directory) -> Iterator[tuple[Manifest, Path]]:
    """Yield the manifest and a local path of the files in `source`. An error in parsing them becomes `ModelError`."""
    manifest = read_manifest(directory)
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = source.download_files(Path(temporary_directory))
        for name, size in manifest.file_sizes.items():
            if not (path / name).is_file() or (path / name).stat().st_size != size:
                raise ModelError(f"{directory}/{name} is missing or has changed in size. Copy the whole model again.")
        try:
            yield manifest, path
        except (SafetensorError, pa.ArrowInvalid, ValueError) as error:  # an interrupted copy may have its full size
            raise ModelError(
                f"{directory} is damaged ({str(error)[:_MAX_ERROR_CHARACTERS]}). Copy the whole model again."
            ) from error


def _write_graph(graph: SplitGraph, path: Path) -> None:
    path.mkdir(exist_ok=True)
    facts_by_name = graph.splits | {f"{split}_negatives": facts for split, facts in graph.negatives.items()}
    tables = {name: pa.table(list(facts.table.T), _FACT_COLUMNS) for name, facts in facts_by_name.items()}
    if graph.entities.properties:
        tables["properties"] = graph.entities.properties.table
    for name, table in (tables | {"entities": graph.entities.table, "relations": graph.relations.table}).items():
        pq.write_table(table, path / f"{name}.parquet", compression="zstd")


def _read_graph(path: Path) -> SplitGraph:
    def read_table(name: str) -> pa.Table:
        return pq.ParquetFile(path / f"{name}.parquet").read()

    def has_table(name: str) -> bool:
        return (path / f"{name}.parquet").exists()

    def read_facts(name: str) -> Facts:
        return Facts(np.stack([column.to_numpy() for column in read_table(name).columns], axis=1))

    train, valid, test = map(read_facts, SPLITS)
    negatives = {split: read_facts(name) for split in SPLITS if has_table(name := f"{split}_negatives")}
    properties = Properties(read_table("properties")) if has_table("properties") else Properties()
    entities = Vocabulary("entity", read_table("entities"), properties)
    relations = Vocabulary("relation", read_table("relations"))
    return SplitGraph(Graph(entities, relations, train), valid, test, negatives=negatives)
