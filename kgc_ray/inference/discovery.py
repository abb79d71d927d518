"""Discovery: the most probable missing facts of a whole graph.

It selects the queries that are expected to miss the most answers, pools their best candidates, and rescores that pool
in both directions. The missing reverses of known facts join the pool without a query.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from kgc_ray.calibration.scorer import CalibratedScorer, convert_to_facts
from kgc_ray.errors import QueryError
from kgc_ray.graph.facts import Facts, Queries
from kgc_ray.graph.graph import Graph
from kgc_ray.inference.evidence import EvidenceFilter
from kgc_ray.inference.fact_scoring import build_scored_facts
from kgc_ray.inference.schemas import ScoredFact
from kgc_ray.progress import create_progress_bar, log, log_duration
from kgc_ray.score_masks import mask_answers
from kgc_ray.scorer import select_top_k
from kgc_ray.stages import BatchStage, MapStage

_DEFAULT_MAX_QUERIES = 60_000  # queries that are scored, unless `top` is more than half of this
_CANDIDATES_PER_QUERY = 50  # maximum candidates that one query contributes to the pool
_POOL_FACTOR = 4  # pool size, as a multiple of `top`
_MIN_POOL_SIZE = 4_000  # lower bound on the pool size at the default number of queries; proportionally less below it
_STAGE_BATCH_SIZE = 2_048  # input rows per call of a batch stage
_ENUMERATION_CHUNK_SIZE = 2**20  # approximate maximum of possible queries that are featurized together
_MIN_RELATIVE_MISSING_COUNT = 1e-3  # queries expected to miss less than this fraction of the highest count are skipped
_QUERY_COLUMNS = ("entity", "relation", "time")


@dataclass(frozen=True)
class DiscoveryFilter:
    """The facts that discovery may return."""

    relation_mask: np.ndarray  # [relations]
    head_mask: np.ndarray  # [entities]
    tail_mask: np.ndarray  # [entities]
    query_entity_mask: np.ndarray  # [entities] a fact must have one of these as its head or its tail
    excluded: Facts  # these and their reverses are never returned
    include_implied: bool = False  # whether to return facts that follow from known ones by transitivity

    def find_allowed(self, graph: Graph, facts: Facts) -> np.ndarray:
        """Return whether each of `facts` passes the filter and the logic of `graph`."""
        is_allowed = self.relation_mask[facts.relations] & self.head_mask[facts.heads] & self.tail_mask[facts.tails]
        is_allowed &= self.query_entity_mask[facts.heads] | self.query_entity_mask[facts.tails]
        is_allowed &= ~(facts.is_in(self.excluded) | graph.logic.find_violations(facts))
        return np.asarray(is_allowed if self.include_implied else is_allowed & ~graph.logic.find_implied(facts))


def discover_facts(
    calibrated_scorer: CalibratedScorer,
    discovery_filter: DiscoveryFilter,
    top: int,
    max_queries: int | None,
    map_stage: MapStage,
    evidence_filter: EvidenceFilter | None = None,
) -> list[ScoredFact]:
    """Return up to `top` unknown facts that pass `discovery_filter`, in descending order of probability.

    Decided facts and those that violate the graph's logic are left out, and a fact stands for its reverse too.
    `map_stage` runs the two scoring stages, in this process or on Ray Data.
    """
    if top < 1 or (max_queries is not None and max_queries < 1):
        raise QueryError(f"top and max_queries must be at least 1; got {top=}, {max_queries=}.")
    max_queries = max_queries or max(_DEFAULT_MAX_QUERIES, 2 * top)
    pool_size = max(_POOL_FACTOR * top, _MIN_POOL_SIZE * min(max_queries, _DEFAULT_MAX_QUERIES) // _DEFAULT_MAX_QUERIES)
    graph = calibrated_scorer.graph
    excluded = graph.logic.add_reverses(discovery_filter.excluded)
    if calibrated_scorer.feedback:
        excluded = Facts.concatenate([excluded, calibrated_scorer.feedback.decided])
    discovery_filter = replace(discovery_filter, excluded=excluded)

    pools = [excluded[:0]]
    if len(queries := select_queries(calibrated_scorer, discovery_filter, max_queries)):
        arguments = (calibrated_scorer, discovery_filter, pool_size)
        rows = _run_stage(map_stage, CandidateStage, arguments, _encode_queries(queries), "Retrieving candidates")
        rows = _select_top_rows(rows.filter(np.isfinite(rows["logit"].to_numpy())), pool_size)
        pools.append(convert_to_facts(_decode_queries(rows), rows["answer"].to_numpy()))
    if calibrated_scorer.incompleteness:
        reverses = calibrated_scorer.incompleteness.missing_reverses.graph.facts
        pools.append(reverses[discovery_filter.find_allowed(graph, reverses)])
    facts = Facts.concatenate(pools).deduplicate()
    facts = facts[np.sort(np.unique(graph.logic.assign_units(facts), return_index=True)[1])]
    if not len(facts):
        return []

    probabilities = calibrated_scorer.compute_fact_probabilities(
        facts, partial(_score_answers, calibrated_scorer, map_stage)
    )
    order = np.argsort(-probabilities, kind="stable")[:top]
    return build_scored_facts(calibrated_scorer.scorer, facts[order], probabilities[order], evidence_filter)


def select_queries(calibrated_scorer: CalibratedScorer, discovery_filter: DiscoveryFilter, max_queries: int) -> Queries:
    """Return up to `max_queries` queries that pass `discovery_filter`, with the highest expected missing counts."""
    selected: Queries | None = None
    missing_counts = np.zeros(0, np.float32)
    total_missing_count = 0.0
    scales = np.exp(calibrated_scorer.log_relation_scales - calibrated_scorer.log_relation_scales.max())
    for chunk in _enumerate_queries(calibrated_scorer, discovery_filter):
        chunk_counts = calibrated_scorer.predict_log_missing_counts(chunk).exp().numpy() * scales[chunk.relations // 2]
        total_missing_count += float(chunk_counts.sum())
        selected = Queries.concatenate([selected, chunk]) if selected else chunk
        missing_counts = np.concatenate([missing_counts, chunk_counts])
        rows = np.sort(np.argpartition(-missing_counts, min(max_queries, len(missing_counts) - 1))[:max_queries])
        selected, missing_counts = selected[rows], missing_counts[rows]
    if not selected:
        return Queries(*np.zeros((3, 0), np.int64))
    is_plausible = missing_counts >= _MIN_RELATIVE_MISSING_COUNT * min(float(missing_counts.max()), 1.0)
    coverage = missing_counts[is_plausible].sum() / total_missing_count
    log.info(
        f"Scoring {is_plausible.sum():,} queries, which are expected to hold {coverage:.0%} of the missing answers. "
        "--max-queries sets the limit."
    )
    return selected[is_plausible]


def _enumerate_queries(calibrated_scorer: CalibratedScorer, discovery_filter: DiscoveryFilter) -> Iterator[Queries]:
    """Yield, in chunks, every query that `discovery_filter` allows: tail queries, then head queries."""
    entities, times = calibrated_scorer.featurizer.list_query_subjects()
    relations = np.flatnonzero(discovery_filter.relation_mask)
    head_mask, tail_mask = discovery_filter.head_mask, discovery_filter.tail_mask
    for direction, (entity_mask, answer_mask) in enumerate([(head_mask, tail_mask), (tail_mask, head_mask)]):
        subjects = np.flatnonzero((entity_mask & discovery_filter.query_entity_mask)[entities])
        if not (len(subjects) and len(relations) and answer_mask.any()):
            continue
        chunk_count = min(len(relations), len(relations) * len(subjects) // _ENUMERATION_CHUNK_SIZE + 1)
        for chunk_relations in np.array_split(relations, chunk_count):
            rows = np.tile(subjects, len(chunk_relations))
            yield Queries(entities[rows], np.repeat(2 * chunk_relations + direction, len(subjects)), times[rows])


def _score_answers(
    calibrated_scorer: CalibratedScorer, map_stage: MapStage, queries: Queries, answers: np.ndarray
) -> np.ndarray:
    """Return the result of `calibrated_scorer.score_answers`, but computed by `map_stage`."""
    rows = _encode_queries(queries).append_column("answer", [answers]).append_column("row", [np.arange(len(queries))])
    # Puts equal queries in one batch, where they are scored once.
    rows = rows.sort_by([(name, "ascending") for name in _QUERY_COLUMNS])
    rows = _run_stage(map_stage, AnswerScoringStage, (calibrated_scorer,), rows, "Scoring both directions")
    rows = rows.sort_by("row")
    return np.column_stack([rows["logit"], rows["softmax"]])


def _select_top_rows(candidates: pa.Table, count: int) -> pa.Table:
    """Return the `count` rows with the highest logits. Ties are broken by index, so batching does not matter."""
    sort_keys = [("logit", "descending"), *((name, "ascending") for name in (*_QUERY_COLUMNS, "answer"))]
    return candidates.take(pc.select_k_unstable(candidates, min(count, len(candidates)), sort_keys))


def _encode_queries(queries: Queries) -> pa.Table:
    return pa.table({"entity": queries.entities, "relation": queries.relations, "time": queries.times})


def _decode_queries(batch: pa.Table) -> Queries:
    return Queries(*(np.array(batch[name], np.int64) for name in _QUERY_COLUMNS))


def _run_stage(
    map_stage: MapStage, cls: type[BatchStage], arguments: tuple[object, ...], rows: pa.Table, label: str
) -> pa.Table:
    outputs = []
    batch_count = math.ceil(len(rows) / _STAGE_BATCH_SIZE)
    with log_duration(label), create_progress_bar(label, batch_count, "batch") as progress_bar:
        for output in map_stage(cls, arguments, rows, _STAGE_BATCH_SIZE):
            outputs.append(output)
            progress_bar.update()
    return pa.concat_tables(outputs)


class CandidateStage(BatchStage):
    """Maps queries to their `pool_size` best candidates: the query's columns, `answer` and `logit`.

    A candidate that is known or filtered out has a logit of -inf.
    """

    def __init__(self, calibrated_scorer: CalibratedScorer, discovery_filter: DiscoveryFilter, pool_size: int) -> None:
        self._calibrated_scorer = calibrated_scorer
        self._pool_size = pool_size
        graph = calibrated_scorer.graph
        self._excluded = Graph(graph.entities, graph.relations, discovery_filter.excluded)
        self._include_implied = discovery_filter.include_implied
        self._log_relation_scales = calibrated_scorer.log_relation_scales
        # [2, entities], indexed by direction: a tail query's allowed answers, then a head query's.
        self._answer_masks = torch.from_numpy(np.stack([discovery_filter.tail_mask, discovery_filter.head_mask]))

    def __call__(self, batch: pa.Table) -> pa.Table:
        queries = _decode_queries(batch)
        batch_size = self._calibrated_scorer.scorer.batch_size
        candidates = pa.concat_tables(
            self._retrieve_candidates(queries[start : start + batch_size])
            for start in range(0, len(queries), batch_size)
        )
        return _select_top_rows(candidates, self._pool_size)

    def _retrieve_candidates(self, queries: Queries) -> pa.Table:
        scorer, calibration = self._calibrated_scorer.scorer, self._calibrated_scorer.calibration
        scores = mask_answers(scorer.score_all(queries), scorer.graph.get_answers(queries)).cpu()
        log_probs = calibration.compute_log_probs(scores)
        is_excluded = scorer.graph.logic.mask_violations(queries)
        if not self._include_implied:
            is_excluded |= scorer.graph.logic.mask_implied(queries)
        is_allowed = scores.isfinite() & self._answer_masks[queries.relations % 2] & ~torch.from_numpy(is_excluded)
        mask_answers(log_probs.masked_fill_(~is_allowed, -torch.inf), self._excluded.get_answers(queries))
        answers, answer_log_probs = select_top_k(log_probs, _CANDIDATES_PER_QUERY)
        log_missing_counts = self._calibrated_scorer.predict_log_missing_counts(queries)[:, None]
        logits = calibration.compute_logits(torch.from_numpy(answer_log_probs), log_missing_counts).numpy()
        logits = logits + self._log_relation_scales[queries.relations // 2, None]
        rows = _encode_queries(queries[np.arange(len(queries)).repeat(answers.shape[1])])
        return rows.append_column("answer", [answers.ravel()]).append_column("logit", [logits.ravel()])


class AnswerScoringStage(BatchStage):
    """Maps rows with a query's columns, `answer` and `row` to `row` and the answer's `logit` and `softmax`."""

    def __init__(self, calibrated_scorer: CalibratedScorer) -> None:
        self._calibrated_scorer = calibrated_scorer

    def __call__(self, batch: pa.Table) -> pa.Table:
        logits, softmax = self._calibrated_scorer.score_answers(_decode_queries(batch), batch["answer"].to_numpy()).T
        return pa.table({"row": batch["row"], "softmax": softmax, "logit": logits})
