"""Assigns facts to folds, and describes each fold's facts and generated errors from the other folds."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Self, cast

import numpy as np
import pyarrow as pa
from scipy import sparse
from threadpoolctl import threadpool_limits

from kgc_ray.errors import QueryError
from kgc_ray.graph.facts import NO_TIME, Facts
from kgc_ray.graph.graph import Graph
from kgc_ray.graph.ragged import Ragged
from kgc_ray.inference.audit.attributes import EntityAttributes, build_binary_matrix
from kgc_ray.inference.audit.features import FactFeatures, FeatureExtractor
from kgc_ray.process_settings import share_across_threads
from kgc_ray.stages import BatchStage

# The kinds of example. A plausible corruption takes its new entity from a random fact of the same relation.
KNOWN, PLAUSIBLE_CORRUPTION, OTHER_CORRUPTION = range(3)
_FOLD_COUNT_RANGE = (6, 18)  # more folds leave more context, and each costs one index of the graph
_MIN_UNIT_COUNT = _FOLD_COUNT_RANGE[1]  # so that no fold is empty
_MAX_INDEXED_FACTS = 500_000  # over all folds, unless the minimum fold count exceeds it
_MAX_CORRUPTIONS = 150_000  # over all folds
_MAX_CORRUPTIONS_PER_FACT = 4
_TAIL_FRACTION = 0.6  # of the corruptions, which replace the tail and not the head
_INSERTED_FRACTION = 0.15  # of the corruptions, whose original fact stays in the context
_SAMPLER_FRACTIONS = (0.55, 0.35, 0.1)  # new entities drawn by frequency in the role, uniformly in it, and from all
_MIN_SYNONYM_OVERLAP = 0.9  # of the larger relation's pairs, which a relation must share to be its synonym


@dataclass(frozen=True)
class Folds:
    """A partition of a graph's facts. Facts that state the same thing form a unit, which is in one fold."""

    graph: Graph
    attributes: EntityAttributes
    units: np.ndarray  # [facts]
    indices: np.ndarray  # [facts]: the fold of each fact
    count: int

    @classmethod
    def from_graph(cls, graph: Graph, text_embeddings: np.ndarray | None) -> Self:
        """Partition `graph`. A unit is a triple at all its times, with its reverse and its synonymous relations."""
        table = graph.facts.table.copy()
        table[:, 1], table[:, 3] = _find_synonyms(graph)[graph.facts.relations], NO_TIME
        units = graph.logic.assign_units(Facts(table))
        if (unit_count := int(units.max()) + 1) < _MIN_UNIT_COUNT:
            raise QueryError(f"An audit needs {_MIN_UNIT_COUNT} independent facts, and the graph has {unit_count}.")
        count = int(np.clip(_MAX_INDEXED_FACTS // len(units), *_FOLD_COUNT_RANGE))
        indices = np.random.default_rng(0).permutation(unit_count)[units] % count
        return cls(graph, EntityAttributes.from_vocabulary(graph.entities, text_embeddings), units, indices, count)

    def measure_restatement(self) -> tuple[np.ndarray, np.ndarray]:
        """Return, each [facts], whether a fact's unit has another triple, and the fraction of its relation that has."""
        facts = self.graph.facts
        unit_triples = Facts(np.column_stack([facts.table[:, :3], self.units]).astype(np.int32)).deduplicate()
        is_restated = np.bincount(unit_triples.table[:, 3])[self.units] > 1
        restated_counts = np.bincount(facts.relations, is_restated, len(self.graph.relations))
        return is_restated, (restated_counts / (self.graph.relation_sizes + 1))[facts.relations]

    def create_extractor(self, fold: int) -> FeatureExtractor:
        """Return the extractor whose context is every fact outside `fold`."""
        return FeatureExtractor(self.graph.select_facts(self.indices != fold), self.attributes)


@dataclass(frozen=True)
class Examples:
    """Known facts and corruptions with their features, ordered by fold."""

    folds: np.ndarray  # [examples]
    kinds: np.ndarray  # [examples]
    rows: np.ndarray  # [examples]: the index of the known fact, or of a corruption's original
    features: FactFeatures

    @classmethod
    def from_batches(cls, batches: list[pa.Table]) -> Self:
        """Concatenate the outputs of `ExampleStage`, which may be in any order."""
        table = pa.concat_tables(batches).sort_by("fold")

        def read_column(name: str) -> np.ndarray:
            return np.concatenate([chunk.flatten().to_numpy() for chunk in table[name].chunks])

        kinds = read_column("kinds")
        path_keys = Ragged(read_column("path_keys"), read_column("path_key_counts"))
        folds = np.repeat(table["fold"].to_numpy(), table["count"].to_numpy())
        features = FactFeatures(read_column("values").reshape(len(kinds), -1), path_keys)
        return cls(folds, kinds, read_column("rows"), features)


@share_across_threads
def use_one_blas_thread() -> AbstractContextManager[object]:
    """Limit BLAS to one thread within a block. Rounding depends on the thread count, and the trees amplify it."""
    return cast(AbstractContextManager[object], threadpool_limits(1, "blas"))


class ExampleStage(BatchStage):
    """Maps a `fold` to one row, whose lists hold the examples of that fold."""

    def __init__(self, folds: Folds) -> None:
        self._folds = folds

    def __call__(self, batch: pa.Table) -> pa.Table:
        with use_one_blas_thread():
            return pa.concat_tables(map(self._describe_fold, batch["fold"].to_pylist()))

    def _describe_fold(self, fold: int) -> pa.Table:
        folds = self._folds
        rows = np.flatnonzero(folds.indices == fold)
        corruptions, original_rows, kinds = _generate_corruptions(folds.graph, rows, np.random.default_rng([1, fold]))
        features = folds.create_extractor(fold).compute_features(
            Facts.concatenate([folds.graph.facts[rows], corruptions])
        )
        arrays = {
            "kinds": np.concatenate([np.full(len(rows), KNOWN), kinds]),
            "rows": np.concatenate([rows, original_rows]),
            "values": features.values.ravel(),
            "path_keys": features.path_keys.values,
            "path_key_counts": features.path_keys.lengths,
        }
        lists = {name: pa.LargeListArray.from_arrays([0, len(array)], array) for name, array in arrays.items()}
        return pa.table({"fold": [fold], "count": [len(features.values)]} | lists)


def _generate_corruptions(
    graph: Graph, rows: np.ndarray, random: np.random.Generator
) -> tuple[Facts, np.ndarray, np.ndarray]:
    """Return false facts for the fold with the facts at `rows`, the row of each one's original, and its kind."""
    facts = graph.facts
    count = int(np.ceil(len(rows) * min(_MAX_CORRUPTIONS / len(facts), _MAX_CORRUPTIONS_PER_FACT)))
    originals = np.resize(random.permutation(rows), count)
    originals = np.where(random.random(count) < _INSERTED_FRACTION, random.integers(len(facts), size=count), originals)
    replaces_tail = random.random(count) < _TAIL_FRACTION
    relations = 2 * facts.relations[originals] + ~replaces_tail
    answers = graph.answer_counts
    starts, stops = answers.indptr[relations], answers.indptr[relations + 1]
    cumulative_counts = np.append(0, np.cumsum(answers.data, dtype=np.int64))
    draws = random.integers(cumulative_counts[starts], cumulative_counts[stops])
    samplers = random.choice(len(_SAMPLER_FRACTIONS), count, p=_SAMPLER_FRACTIONS)
    choices = [
        answers.indices[np.searchsorted(cumulative_counts, draws, side="right") - 1],
        answers.indices[random.integers(starts, stops)],
        random.choice(np.flatnonzero(graph.degrees), count),
    ]
    table = facts.table[originals]
    table[np.arange(count), 2 * replaces_tail] = np.choose(samplers, choices)
    triples = Facts(table * np.array([1, 1, 1, NO_TIME], np.int32))
    is_false = ~triples.is_in(graph.logic.add_reverses(facts.drop_times()))
    kinds = np.where(samplers == 0, PLAUSIBLE_CORRUPTION, OTHER_CORRUPTION)
    return Facts(table[is_false]), originals[is_false], kinds[is_false]


def _find_synonyms(graph: Graph) -> np.ndarray:
    """Return [relations]: the lowest relation that has nearly the same (head, tail) pairs as each relation."""
    facts = graph.facts
    pairs = np.unique(facts.heads.astype(np.int64) << 32 | facts.tails, return_inverse=True)[1]
    incidence = build_binary_matrix(facts.relations, pairs, len(graph.relations))
    overlap = sparse.coo_array(incidence @ incidence.T)
    sizes = overlap.diagonal()
    is_synonym = overlap.data >= _MIN_SYNONYM_OVERLAP * np.maximum(sizes[overlap.row], sizes[overlap.col])
    synonyms = np.arange(len(graph.relations))
    np.minimum.at(synonyms, overlap.row[is_synonym], overlap.col[is_synonym])
    return synonyms
