"""Ranks a graph's known facts by the probability that they are wrong."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
from scipy.special import expit

from kgc_ray.errors import QueryError
from kgc_ray.graph.facts import Facts
from kgc_ray.graph.graph import Graph
from kgc_ray.inference.audit.classifier import ErrorClassifier, calibrate_scores
from kgc_ray.inference.audit.evidence import DoubtDescriber
from kgc_ray.inference.audit.features import PEER_SIMILARITY_FEATURES
from kgc_ray.inference.audit.folds import KNOWN, Examples, ExampleStage, Folds
from kgc_ray.inference.audit.replacements import ReplacementStage
from kgc_ray.inference.audit.schemas import AuditedFact
from kgc_ray.inference.formatting import format_named_facts
from kgc_ray.inference.tables import ResultList
from kgc_ray.progress import create_progress_bar, log, log_duration
from kgc_ray.scorer import Scorer
from kgc_ray.stages import BatchStage, MapStage, map_locally

_RESTATED_ERROR_FRACTION = 0.5  # of errors that are restated as true facts are; a reverse can halve the odds at most
_MAX_REPLACED_FACTS = 5_000  # leading results for which a replacement is sought
_MIN_REPLACED_PROBABILITY = 0.02  # error probability below which no replacement is sought
_MAX_SPARSE_DEGREE = 3  # neighbours of an entity that counts as sparse
_SPARSE_PSEUDO_COUNT = 20  # facts of equally sparse entities at which suspicion is halved
_TEXT_SIGNAL = "text"  # its encoder is frozen, so that its embeddings have memorised no fact


@dataclass(frozen=True)
class FactAudit:
    """The error probability of every fact of a graph."""

    folds: Folds
    classifier: ErrorClassifier
    describer: DoubtDescriber
    log_odds: np.ndarray  # [facts]
    error_rate: float  # the estimated fraction of facts that are wrong

    @classmethod
    def from_graph(cls, graph: Graph, text_embeddings: np.ndarray | None, run: MapStage = map_locally) -> Self:
        """Score each fact from the folds that lack it. `text_embeddings` [entities, dim] must depend on no fact."""
        folds = Folds.from_graph(graph, text_embeddings)
        examples = Examples.from_batches(_map_folds(run, ExampleStage, (folds,), np.arange(folds.count), "Auditing"))
        with log_duration("Fitting the error classifier"):
            classifier, scores = ErrorClassifier.fit(graph, examples)
        known = np.flatnonzero(examples.kinds == KNOWN)
        scores[known] = np.minimum(scores[known], scores[known] * _compute_reliability(graph)[examples.rows[known]])
        log_odds, error_rate = calibrate_scores(scores, examples.kinds)
        order = np.argsort(examples.rows[known])
        is_restated, fractions = folds.measure_restatement()
        likelihood_ratios = np.where(
            is_restated, _RESTATED_ERROR_FRACTION, (1 - _RESTATED_ERROR_FRACTION * fractions) / (1 - fractions)
        )
        describer = DoubtDescriber(folds, examples.features.values[known[order], : max(PEER_SIMILARITY_FEATURES) + 1])
        return cls(folds, classifier, describer, log_odds[order] + np.log(likelihood_ratios), error_rate)

    def list_facts(self, rows: np.ndarray, excluded: Facts, run: MapStage = map_locally) -> ResultList[AuditedFact]:
        """Return the facts at `rows` with evidence and replacements, none of which is in `excluded`."""
        graph = self.folds.graph
        probabilities = expit(self.log_odds[rows])
        suspects = rows[probabilities >= _MIN_REPLACED_PROBABILITY][:_MAX_REPLACED_FACTS]
        table = graph.facts.table.copy()
        arguments = (self.folds, self.classifier, suspects, excluded)
        fold_indices = np.unique(self.folds.indices[suspects])
        for batch in _map_folds(run, ReplacementStage, arguments, fold_indices, "Finding replacements"):
            for column, end in ((0, "head"), (2, "tail")):
                table[batch["row"].to_numpy(), column] = batch[end].to_numpy()
        replacements = Facts(table[rows])
        results = ResultList(AuditedFact)
        for fact, head, tail, probability, evidence in zip(
            format_named_facts(graph, graph.facts[rows]),
            replacements.heads.tolist(),
            replacements.tails.tolist(),
            probabilities.tolist(),
            self.describer.describe_facts(rows, replacements),
            strict=True,
        ):
            fields = dict(fact)
            for end, entity in (("head", head), ("tail", tail)):
                if graph.entities.ids[entity] != fields[end]:
                    fields[f"suggested_{end}"] = graph.entities.ids[entity]
                    fields[f"suggested_{end}_name"] = graph.entities.names[entity]
            results.append(AuditedFact(**fields, error_probability=probability, evidence=evidence))
        return results


def audit_facts(
    graph: Graph,
    scorer: Scorer,
    top: int,
    relations: Sequence[str] | None,
    skipped: Facts,
    false_facts: Facts,
    run: MapStage = map_locally,
) -> ResultList[AuditedFact]:
    """Return the `top` facts of `graph` and `relations` that are likeliest to be wrong, in that order.

    Only the frozen text embeddings of `scorer` are used, if it has any. `skipped` facts and their reverses are not
    listed, and `false_facts` are not suggested.
    """
    if top < 1:
        raise QueryError(f"top must be at least 1, not {top}.")
    is_listed = graph.relations.build_mask(relations)[graph.facts.relations]
    is_listed &= ~graph.facts.is_in(graph.logic.add_reverses(skipped))
    text_signal = scorer.signals.get(_TEXT_SIGNAL)
    audit = FactAudit.from_graph(graph, text_signal.get_entity_embeddings() if text_signal else None, run)
    log.info(f"An estimated {audit.error_rate:.2%} of the {len(graph.facts):,} facts are wrong or look so.")
    order = np.argsort(-audit.log_odds, kind="stable")
    return audit.list_facts(order[is_listed[order]][:top], false_facts, run)


def _compute_reliability(graph: Graph) -> np.ndarray:
    """Return [facts]: the factor in 0-1 by which suspicion shrinks if an entity has unusually few neighbours.

    Nothing supports the fact of such an entity. The classifier learns to allow for that only from enough other facts
    of the relation whose entity has as few.
    """
    queries, _ = graph.facts.to_queries()
    degrees = np.minimum(graph.neighbours.lengths[queries.entities], _MAX_SPARSE_DEGREE + 1)
    histogram = np.zeros((2 * len(graph.relations), _MAX_SPARSE_DEGREE + 2))
    np.add.at(histogram, (queries.relations, degrees), 1)
    counts = histogram.cumsum(axis=1)[queries.relations, degrees]
    reliability = np.where(degrees > _MAX_SPARSE_DEGREE, 1, counts / (counts + _SPARSE_PSEUDO_COUNT))
    return np.asarray(reliability.reshape(2, -1).min(axis=0))


def _map_folds(
    run: MapStage, cls: type[BatchStage], arguments: tuple[Any, ...], fold_indices: np.ndarray, label: str
) -> list[pa.Table]:
    """Return the output of the stage `cls(*arguments)` for each of `fold_indices`, with a progress bar `label`."""
    batches = []
    with create_progress_bar(label, len(fold_indices), "fold") as progress_bar:
        for batch in run(cls, arguments, pa.table({"fold": fold_indices}), 1) if len(fold_indices) else ():
            batches.append(batch)
            progress_bar.update(1)
    return batches
