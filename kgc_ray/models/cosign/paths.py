"""Path retrieval for COSIGN: mined rules and proximity in time select each query's paths before any network runs."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
from scipy import sparse

from kgc_ray.graph.graph import Graph
from kgc_ray.graph.ragged import Ragged
from kgc_ray.graph.time_expanded import TimeExpandedGraph
from kgc_ray.models.cosign.candidate_scores import PruningIndex
from kgc_ray.models.cosign.contexts import PathBatch
from kgc_ray.models.cosign.examples import NO_ANSWER, MaskedQueries
from kgc_ray.models.cosign.pruning import prune_neighbourhoods
from kgc_ray.models.cosign.settings import PathSettings
from kgc_ray.signals.base import Signal, load_signals
from kgc_ray.signals.path_rules import PathRuleSignal
from kgc_ray.signals.time_lags import LAG_BUCKET_COUNT
from kgc_ray.signals.time_rules import TimeRuleSignal
from kgc_ray.stages import BatchStage
from kgc_ray.threads import map_on_threads

# Sum of the prior odds over all entities.
_TOTAL_PRIOR_ODDS = 0.5
# Maximum number of queries in one call of the pruning kernel.
_MAX_BATCH_SIZE = 256


def get_rule_signal_classes(graph: Graph) -> list[type[Signal]]:
    """Return the signals whose rules a `PathFinder` needs on `graph`."""
    return [signal_class for signal_class in (PathRuleSignal, TimeRuleSignal) if signal_class.is_applicable(graph)]


@dataclass(frozen=True, eq=False)
class EntityPrior:
    """Each entity's prior odds of being an answer: its count as the relation's answer, smoothed by its degree."""

    counts: sparse.csr_array  # [directed relations, entities]
    degrees: np.ndarray  # [entities]

    def compute_odds(self, relation: int, *, masked_answer: int = NO_ANSWER) -> np.ndarray:
        """Return [entities] for a directed `relation`, or for -1 by degree alone.

        One fact is subtracted from the count and degree of `masked_answer`.
        """
        counts = np.zeros(len(self.degrees), np.float32)
        degrees = self.degrees.astype(np.float32) + 1
        if relation >= 0:
            entries = slice(*self.counts.indptr[relation : relation + 2])
            counts[self.counts.indices[entries]] = self.counts.data[entries]
        if masked_answer != NO_ANSWER:
            counts[masked_answer] = max(counts[masked_answer] - 1, 0)
            degrees[masked_answer] -= 1
        unseen_mass = np.count_nonzero(counts == 1) + 1  # the Good-Turing estimate
        weights = counts + degrees * (unseen_mass / degrees.sum())
        return np.asarray(weights * (_TOTAL_PRIOR_ODDS / weights.sum()), np.float32)


@dataclass(frozen=True, eq=False)
class Pruner:
    """Runs the pruning kernel. It holds arrays and no `Graph`, so that the actors of one Ray node share its memory."""

    index: PruningIndex
    time_rules: sparse.csr_array  # [directed relations, directed relations × lag buckets]
    has_rules: np.ndarray  # [directed relations]
    entity_prior: EntityPrior
    settings: PathSettings

    def __call__(self, examples: MaskedQueries, known_answers: Ragged, all_odds: np.ndarray | None = None) -> PathBatch:
        """Return each query's best paths, none of which ends in one of its `known_answers`.

        `all_odds` [queries, entities], if given, receives the odds of every entity that a path reaches.
        """
        queries = examples.queries
        lists = (known_answers, examples.masked_facts)
        spans = (column for ragged in lists for column in (ragged.starts, ragged.starts + ragged.lengths))
        query_table = np.stack([queries.entities, queries.times, *spans, examples.is_past_only], axis=1, dtype=np.int64)
        list_values = [np.array(ragged.values, np.int64) for ragged in lists]
        paths = PathBatch.empty(len(queries), self.settings.budget, self.settings.hops)
        relations = np.where(examples.is_zero_shot | ~self.has_rules[queries.relations], -1, queries.relations)

        def prune_batch(rows: np.ndarray) -> None:
            relation = int(relations[rows[0]])
            time_rules = self.time_rules[[relation]].toarray()[0] * np.float32(relation >= 0)
            batch = paths[rows]
            batch_odds = np.zeros((0 if all_odds is None else len(rows), len(self.entity_prior.degrees)), np.float32)
            outputs = (batch.ends, batch.facts, batch.odds, batch_odds)
            prune_neighbourhoods(self.index, relation, time_rules, query_table[rows], *list_values, *outputs)
            paths[rows] = batch
            if all_odds is not None:
                all_odds[rows] = batch_odds

        # Each batch has a single relation.
        order = np.argsort(relations, kind="stable")
        is_boundary = (np.diff(relations[order]) != 0) | (np.arange(1, len(order)) % _MAX_BATCH_SIZE == 0)
        map_on_threads(prune_batch, np.split(order, np.flatnonzero(is_boundary) + 1) if len(order) else [])
        return paths


@dataclass(frozen=True, eq=False)
class PathFinder:
    """Mined rules, bound to the graph in which they find paths."""

    signals: tuple[Signal, ...]  # instances of `get_rule_signal_classes(graph)`
    settings: PathSettings

    @property
    def graph(self) -> Graph:
        """The graph in which paths are found."""
        return self.signals[0].graph

    @property
    def training_graph(self) -> Graph:
        """The graph from which the rules were mined."""
        return self.signals[0].training_graph

    def bind_graph(self, graph: Graph) -> Self:
        """Return a finder that applies the same rules to `graph`."""
        if graph is self.graph:
            return self
        return type(self)(tuple(signal.bind_graph(graph) for signal in self.signals), self.settings)

    def save(self, directory: Path) -> None:
        """Write the rules to `directory`."""
        for signal in self.signals:
            signal.save(directory)

    @classmethod
    def load(cls, directory: Path, graph: Graph, settings: PathSettings) -> Self:
        """Read the rules that were mined from `graph` and saved in `directory`."""
        return cls(load_signals(get_rule_signal_classes(graph), directory, graph), settings)

    @cached_property
    def pruner(self) -> Pruner:
        """The graph's indexes and the rules, limited to `settings.hops`, as the pruning kernel needs them."""
        graph = self.graph
        rules = {
            type(signal): signal.rules for signal in self.signals if isinstance(signal, PathRuleSignal | TimeRuleSignal)
        }
        path_rules = rules[PathRuleSignal]._replace(limits=rules[PathRuleSignal].limits[: self.settings.hops - 1])
        directed_relation_count = 2 * len(graph.relations)
        time_rule_shape = (directed_relation_count, directed_relation_count * LAG_BUCKET_COUNT)
        time_rules = rules.get(TimeRuleSignal, sparse.csr_array(time_rule_shape, dtype=np.float32))
        time_expanded = TimeExpandedGraph.from_adjacency(graph.temporal_adjacency)
        index = PruningIndex(
            graph.relation_adjacency, time_expanded, path_rules, graph.facts.times.copy(), graph.is_temporal
        )
        has_rules = (np.diff(path_rules.offsets) > 0) | (np.diff(time_rules.indptr) > 0)
        return Pruner(index, time_rules, has_rules, EntityPrior(graph.answer_counts, graph.degrees), self.settings)

    def __call__(self, examples: MaskedQueries, all_odds: np.ndarray | None = None) -> PathBatch:
        """Return each query's best paths. `all_odds` is as in `Pruner`."""
        return self.pruner(examples, examples.get_known_answers(self.graph), all_odds)

    def compute_prior_odds(self, examples: MaskedQueries) -> np.ndarray:
        """Return [queries, entities]. The odds of the query's entity itself are the relation's self-loop fraction."""
        queries = examples.queries
        prior = self.pruner.entity_prior
        relations = np.where(examples.is_zero_shot, -1, queries.relations)
        pairs = zip(relations, examples.answers, strict=True)
        odds = np.stack([prior.compute_odds(relation, masked_answer=answer) for relation, answer in pairs])
        rows = np.flatnonzero(queries.entities >= 0)
        odds[rows, queries.entities[rows]] = self.graph.self_loop_fractions[queries.relations[rows] // 2] + 1e-9
        return odds


class PathCollectionStage(BatchStage):
    """Maps a table with a `row` column, which indexes `examples`, to the `PathBatch` table of those rows.

    `spans` holds the start and length of each example's answers in `answers`. Listing them for every example would
    take memory quadratic in a hub's degree.
    """

    def __init__(
        self, pruner: Pruner, examples: MaskedQueries, answers: np.ndarray, spans: tuple[np.ndarray, ...]
    ) -> None:
        self._pruner = pruner
        self._examples = examples
        self._answers = answers
        self._spans = spans

    def __call__(self, batch: pa.Table) -> pa.Table:
        rows = batch["row"].to_numpy()
        examples = self._examples[rows]
        answers = Ragged.from_spans(self._answers, *(column[rows] for column in self._spans))
        return self._pruner(examples, examples.filter_known_answers(answers)).to_table(rows)
