"""`Signal`: a scorer that also computes named features of shortlisted candidates for the combiner."""

import weakref
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import numpy as np
import torch
from safetensors.numpy import load_file

from kgc_ray.graph.facts import Facts, Queries
from kgc_ray.graph.graph import Graph, SplitGraph
from kgc_ray.graph.jit import kernel
from kgc_ray.scorer import EvidencePath, Scorer
from kgc_ray.settings import Settings
from kgc_ray.signals.validation import validate_dense_scores, validate_features, validate_output_type
from kgc_ray.stages import MapStage
from kgc_ray.storage import Directory
from kgc_ray.threads import map_on_threads

_MAX_CHUNK_SCORES = 2**20  # queries × entities of one chunk, so that its arrays fit in the CPU cache
_MIN_CHUNK_QUERIES = 4  # takes precedence over `_MAX_CHUNK_SCORES`
_MAX_CHUNK_QUERIES = 64
_MAX_CACHED_SCORES = 2**23  # relations × entities in the per-relation cache of one signal

CONTINUED_STEP_FRACTION = 0.15  # of the steps of `Signal.fit`, for `Signal.continue_fit`

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class FitContext:
    """The data and resources that `Signal.fit` may use."""

    graph: SplitGraph  # fit to `graph.train` only, and to `negatives`: the combiner is trained on the rest
    settings: Settings  # a signal selects its fields with `SignalSettings.from_settings`
    seed: int
    effort: float  # multiplies the default amount of training
    directory: Directory  # for checkpoints
    map_stage: MapStage  # runs a batch stage, on Ray Data if the run has workers
    models: dict[str, Any]  # the shared models, by name
    is_fold: bool = False  # True if some training facts are held out, which a shared model may have been trained on

    @property
    def negatives(self) -> Facts:
        """The facts known to be false that a signal may learn from."""
        return self.graph.negatives.get("train", self.graph.valid[:0])


@dataclass(frozen=True)
class SignalOutput:
    """A signal's named arrays for a batch of queries, on a scale where differences are meaningful, such as a log.

    Attributes:
        dense_scores: Each is [queries or 1, entities]. They select the shortlist. The first is the signal's own score.
        compute_features: Maps candidate indices, [queries, k], to features, each [queries or 1, k or 1].
    """

    dense_scores: Arrays
    compute_features: Callable[[np.ndarray], Arrays]


@dataclass(frozen=True, eq=False)
class Signal(Scorer):
    """One source of evidence for the fused ranker. A subclass sets `name` and implements `score_queries`."""

    name: ClassVar[str]  # unique; part of the signal's file names
    shared_models: ClassVar[dict[str, type]] = {}  # the class of each shared model that it requires, by name
    uses_gpu: ClassVar[bool] = False  # whether `score_queries` should run on a worker with a GPU, if there is one

    context_graph: Graph  # the graph whose facts are read at query time
    training_graph: Graph  # its vocabularies index `parameters`
    parameters: Arrays = field(default_factory=dict)  # what `fit` returned
    models: dict[str, Any] = field(default_factory=dict)  # the shared models, by name

    @classmethod
    def is_applicable(cls, graph: Graph) -> bool:
        """Return whether the signal should be used for the training graph `graph`."""
        return True

    @classmethod
    def fit(cls, context: FitContext) -> Arrays:
        """Train on `context.graph.train` and return the arrays to store as `parameters`."""
        return {}

    def continue_fit(self, context: FitContext) -> Arrays | None:
        """Return new `parameters` after a short training on `context.graph.train`, or None to keep the current ones.

        That graph extends `training_graph` with the held-out facts, and keeps its indices. The combiner is not fitted
        again, so scores must keep their scale.
        """
        return None

    @classmethod
    def estimate_flops(cls, graph: Graph, settings: Settings, effort: float) -> float:
        """Return the duration of `fit`, as the floating-point operations that a matmul performs in that time."""
        return 0.0

    def get_training_record(self) -> dict[str, Any]:
        """Return what `fit` found that users should know, as JSON values for the manifest's `training`."""
        return {}

    @abstractmethod
    def score_queries(self, queries: Queries) -> SignalOutput:
        """Return the dense scores and the feature function for `queries`. Called from several threads at once."""

    def compute_output(self, queries: Queries) -> SignalOutput:
        """Return `score_queries(queries)`, validated and converted to float32 if the signal is a plug-in."""
        output = self.score_queries(queries)
        if type(self).__module__.startswith("kgc_ray."):  # validation costs a pass over each array
            return output
        validate_output_type(self.name, output, SignalOutput)
        return SignalOutput(
            validate_dense_scores(self.name, output.dense_scores, len(queries), len(self.graph.entities)),
            partial(validate_features, self.name, output.compute_features),
        )

    @property
    def graph(self) -> Graph:
        return self.context_graph

    def bind_graph(self, graph: Graph) -> Self:
        return self if graph is self.context_graph else replace(self, context_graph=graph)

    def explain(self, query: Queries, candidates: np.ndarray) -> list[list[EvidencePath]]:
        return [[] for _ in candidates]

    def save(self, directory: Path) -> None:
        self.save_parameters(directory)
        for name in self.shared_models:
            model_directory = directory / f"{name}-model"
            if not model_directory.exists():  # another signal may have saved it
                model_directory.mkdir()
                self.models[name].save(model_directory)

    def save_parameters(self, directory: Path) -> None:
        """Write `parameters` to `directory`, without the shared models."""
        Directory(directory).write_arrays(f"{self.name}.safetensors", self.parameters)

    @classmethod
    def load(cls, directory: Path, graph: Graph) -> Self:
        return cast(Self, load_signals([cls], directory, graph)[0])

    def _score_all(self, queries: Queries) -> torch.Tensor:
        def score_rows(rows: np.ndarray) -> np.ndarray:
            return next(iter(self.compute_output(queries[rows]).dense_scores.values()))

        return score_in_chunks(score_rows, queries, self.graph)

    def _compute_relation_arrays(self, relation: int) -> Arrays:
        """Return the arrays that depend only on the directed relation `relation`."""
        raise NotImplementedError

    def _get_relation_arrays(self, relations: np.ndarray) -> Arrays:
        """Return `_compute_relation_arrays` stacked over `relations`, through an LRU cache."""
        by_relation = [self._relation_cache(relation) for relation in relations.tolist()]
        return {name: np.stack([arrays[name] for arrays in by_relation]) for name in by_relation[0]}

    @cached_property
    def _relation_cache(self) -> Callable[[int], Arrays]:
        signal = weakref.proxy(self)  # a reference cycle would keep a discarded signal's indexes in memory
        capacity = _MAX_CACHED_SCORES // len(self.graph.entities) + 1
        return lru_cache(capacity)(lambda relation: signal._compute_relation_arrays(relation))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_relation_cache"}

    def _build_evidence_path(self, fact_indices: list[int] | np.ndarray) -> EvidencePath:
        return EvidencePath(self.name, self.graph.facts[np.asarray(fact_indices)])

    @cached_property
    def _training_relation_indices(self) -> np.ndarray:
        return map_relation_indices(self.training_graph, self.graph)


def load_signals(
    signal_classes: Sequence[type[Signal]], directory: Path, graph: Graph, models: dict[str, Any] | None = None
) -> tuple[Signal, ...]:
    """Return the signals saved in `directory`, bound to `graph`. Shared models are loaded unless `models` is given."""
    if models is None:
        model_classes: dict[str, Any] = {}
        for signal_class in signal_classes:
            model_classes |= signal_class.shared_models
        models = {name: cls.load(directory / f"{name}-model", graph) for name, cls in model_classes.items()}
    return tuple(cls(graph, graph, load_file(directory / f"{cls.name}.safetensors"), models) for cls in signal_classes)


def map_relation_indices(training_graph: Graph, graph: Graph) -> np.ndarray:
    """Return the index in `training_graph` of each directed relation of `graph`, or -1 if either has no fact of it."""
    indices = training_graph.relations.find_indices(graph.relations)
    is_trained = (indices >= 0) & (training_graph.relation_sizes[indices] > 0) & (graph.relation_sizes > 0)
    return np.where(is_trained[:, None], 2 * indices[:, None] + np.arange(2), -1).ravel()


def split_into_chunks(queries: Queries, graph: Graph) -> list[np.ndarray]:
    """Return the row indices of `queries` in chunks that fit in the CPU cache, sorted by relation."""
    chunk_size = int(np.clip(_MAX_CHUNK_SCORES // len(graph.entities), _MIN_CHUNK_QUERIES, _MAX_CHUNK_QUERIES))
    return np.array_split(queries.argsort_by_relation(), max(1, -(-len(queries) // chunk_size)))


def score_in_chunks(score_rows: Callable[[np.ndarray], np.ndarray], queries: Queries, graph: Graph) -> torch.Tensor:
    """Return [queries, entities] scores, by calling `score_rows` on each chunk of row indices in a thread pool."""
    scores = np.empty((len(queries), len(graph.entities)), np.float32)

    def fill_rows(rows: np.ndarray) -> None:
        scores[rows] = score_rows(rows)

    map_on_threads(fill_rows, split_into_chunks(queries, graph))
    return torch.from_numpy(scores)


def gather_candidates(table: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Return the columns `candidates`, [queries, k], of `table`, [..., queries or 1, entities]: [..., queries, k]."""
    if table.shape[-2] == 1:
        return table[..., 0, :].take(candidates, axis=-1)
    return table[..., np.arange(table.shape[-2])[:, None], candidates]


def gather_log_softmax(scores: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Return the log-softmax of `scores`, [queries, entities], at `candidates`, [queries, k]."""
    log_normalizers = torch.from_numpy(scores).logsumexp(dim=1, keepdim=True).numpy()
    return np.asarray(gather_candidates(scores, candidates) - log_normalizers)


def compute_soft_log(values: np.ndarray, scale: float) -> np.ndarray:
    """Return log(1 + max(values, 0) / scale) as float32."""
    return np.asarray(_compute_soft_log(np.ascontiguousarray(values, np.float32).ravel(), scale)).reshape(values.shape)


@kernel
def _compute_soft_log(values: np.ndarray, scale: float) -> np.ndarray:
    logs = np.zeros_like(values)
    inverse_scale = np.float32(1 / scale)
    for index in range(len(values)):
        if values[index] > 0:  # most values are 0
            logs[index] = np.log(np.float32(1) + values[index] * inverse_scale)
    return logs
