"""The sources of the review queues: the served model, or the file that `--suggestions` names."""

import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from kgc_ray.graph.facts import Facts
from kgc_ray.graph.graph import SplitGraph
from kgc_ray.inference.audit.files import read_audit_results
from kgc_ray.inference.audit.schemas import AuditedFact, DuplicatePair, EntityPair
from kgc_ray.inference.fact_files import read_fact_file
from kgc_ray.inference.ranker import Ranker
from kgc_ray.inference.schemas import Fact, ScoredFact
from kgc_ray.isolation import isolate_from_caller
from kgc_ray.serve.schemas import QueueName
from kgc_ray.stages import BatchStage, map_locally
from kgc_ray.storage import Directory

_POOL_SIZE = 200  # items per job; more than a response lists, so that re-ranking can promote others
_DISCOVERY_QUERIES = 1_500  # queries per discovery run, before any decision
_QUERIES_PER_DECISION = 4  # additional queries for each decided fact, since it is excluded
_BATCH_SIZE = 32  # queries per task on the scoring thread, which bounds the delay of requests
_RERANK_BATCH_SIZE = 100  # facts per such task when re-ranking, which reads cached scores


@dataclass(frozen=True)
class ReviewFile:
    """The content of a file to review. At most one field is not None."""

    suggestions: Facts | None = None
    findings: list[AuditedFact] | None = None
    duplicates: list[DuplicatePair] | None = None

    @classmethod
    def from_address(cls, address: str, graph: SplitGraph) -> Self:
        """Read the facts or audit results at `address`, without the rows that name something that `graph` lacks."""
        with tempfile.TemporaryDirectory() as temporary_directory:
            path = Directory(address).download_path(Path(temporary_directory))
            results = read_audit_results(path)
            if results is None:
                return cls(suggestions=read_fact_file(graph, path, skip_unknown=True).deduplicate())
        if not any(isinstance(result, DuplicatePair) for result in results):
            return cls(findings=[result for result in results if isinstance(result, AuditedFact)])
        ids = set(graph.entities.ids)
        return cls(
            duplicates=[pair for pair in results if isinstance(pair, DuplicatePair) and ids.issuperset(pair.key)]
        )

    @property
    def queue_name(self) -> QueueName:
        """The queue that the file fills."""
        if self.findings is not None:
            return "findings"
        return "suggestions" if self.duplicates is None else "duplicates"


@dataclass(frozen=True)
class ReviewSources:
    """Computes review items on a background thread. Small batches run on `scoring_executor`, between requests."""

    ranker: Ranker
    scoring_executor: Executor
    file: ReviewFile

    def list_suggestions(self, relation: int | None, decided: Sequence[Fact]) -> list[ScoredFact]:
        """Return the most probable missing facts of `relation`, or of every relation, that are not in `decided`."""
        ranker = self.ranker
        if (facts := self.file.suggestions) is None:
            return ranker.discover(
                _POOL_SIZE,
                relations=self._get_relation_ids(relation),
                max_queries=_DISCOVERY_QUERIES + _QUERIES_PER_DECISION * len(decided),
                without=decided,
                run=self._map_in_background,
            )
        facts = facts if relation is None else facts[facts.relations == relation]
        facts = facts[~facts.is_in(ranker.find_facts(decided))]
        batch_size = _BATCH_SIZE // 2  # a fact takes two queries
        scored_facts: list[ScoredFact] = []
        for start in range(0, len(facts), batch_size):
            scored_facts += self.scoring_executor.submit(ranker.score, facts[start : start + batch_size]).result()
        return _sort_by_probability(scored_facts)

    def rerank_suggestions(self, suggestions: list[ScoredFact]) -> list[ScoredFact]:
        """Return `suggestions` with the probabilities that the current decisions give, in descending order."""
        facts = self.ranker.find_facts(suggestions)
        probabilities: list[float] = []
        for start in range(0, len(facts), _RERANK_BATCH_SIZE):
            batch = facts[start : start + _RERANK_BATCH_SIZE]
            probabilities += self.scoring_executor.submit(self._compute_probabilities, batch).result().tolist()
        pairs = zip(suggestions, probabilities, strict=True)
        return _sort_by_probability([fact.model_copy(update={"probability": value}) for fact, value in pairs])

    def list_findings(self, relation: int | None, decided: Sequence[Fact]) -> list[AuditedFact]:
        """Return the known facts of `relation`, or of every relation, that are likeliest to be wrong."""
        relation_ids = self._get_relation_ids(relation)
        if self.file.findings is None:
            return self.ranker.audit(_POOL_SIZE, relations=relation_ids, without=decided)
        return [finding for finding in self.file.findings if not relation_ids or finding.relation in relation_ids]

    def list_duplicates(self, relation: int | None, decided: Sequence[EntityPair]) -> list[DuplicatePair]:
        """Return the pairs of entities that are likeliest to be one. `relation` is ignored."""
        if self.file.duplicates is None:
            return self.ranker.find_duplicates(_POOL_SIZE, without=decided)
        return self.file.duplicates

    @isolate_from_caller()
    def _compute_probabilities(self, facts: Facts) -> np.ndarray:
        return self.ranker.get_calibrated_scorer("all").compute_fact_probabilities(facts)

    def _get_relation_ids(self, relation: int | None) -> list[str] | None:
        return None if relation is None else [self.ranker.graph.relations.ids[relation]]

    def _map_in_background(
        self, cls: type[BatchStage], arguments: tuple[Any, ...], rows: pa.Table, batch_size: int
    ) -> Iterator[pa.Table]:
        """A `MapStage` that ignores `batch_size` and submits one small batch at a time, so requests can interleave."""
        outputs = map_locally(cls, arguments, rows, _BATCH_SIZE)
        while (output := self.scoring_executor.submit(lambda: next(outputs, None)).result()) is not None:
            yield output


def _sort_by_probability(facts: list[ScoredFact]) -> list[ScoredFact]:
    return sorted(facts, key=lambda fact: -fact.probability)
