"""Computes the report's data for one model: metrics, baselines, signal ablations and misranked queries."""

from dataclasses import dataclass

import numpy as np
import torch

from kgc_ray.evaluation.evaluator import Z_95, Evaluation, Split, compute_mean_and_margin, evaluate_baselines
from kgc_ray.evaluation.ranks import compute_filtered_ranks
from kgc_ray.evaluation.scope import EvaluationScope
from kgc_ray.graph.facts import Facts, format_time
from kgc_ray.graph.logic.description import RelationLogic
from kgc_ray.inference.formatting import format_named_facts
from kgc_ray.inference.incompleteness import RelationIncompleteness
from kgc_ray.inference.model_directory import Manifest
from kgc_ray.inference.ranker import Ranker
from kgc_ray.inference.schemas import NamedFact
from kgc_ray.progress import log_duration
from kgc_ray.report.weaknesses import Weaknesses, find_weaknesses
from kgc_ray.score_masks import mask_answers
from kgc_ray.scorer import Scorer, select_top_k

_MAX_MISRANKED_QUERIES = 12  # listed per model
_MAX_GOOD_RANK = 10  # a query whose answer has a higher rank counts as misranked
_LISTED_PREDICTIONS = 3  # top entities shown for a misranked query
_MAX_ABLATION_FACTS = 1_500  # validation facts on which the model is refitted without each signal


@dataclass(frozen=True)
class MisrankedQuery:
    """A query whose held-out answer ranked poorly. Entities and the relation are given by name."""

    entity: str
    relation: str
    is_tail_query: bool
    time: str
    answer: str
    rank: float
    top_predictions: list[str]


@dataclass(frozen=True)
class SignalAblation:
    """One signal's contribution. `mrr_loss` and `margin` are None if no ablation was run."""

    standalone_mrr: float
    mrr_loss: float | None  # decrease in the model's MRR without the signal
    margin: float | None  # half-width of the 95% confidence interval of `mrr_loss`


@dataclass(frozen=True)
class ModelReport:
    """Everything that the report shows about one model."""

    name: str
    manifest: Manifest
    evaluation: Evaluation  # always with baselines
    weaknesses: Weaknesses
    example_fact: NamedFact  # a held-out fact of the most tested relation
    logic: list[RelationLogic]  # relations with only type constraints come last
    incompleteness: list[RelationIncompleteness]  # empty if the graph allows no estimate
    relation_names: dict[str, str]  # by id
    ranks: dict[tuple[str, str, str, int], np.ndarray]  # [2] tail and head rank, by a sampled fact's ids and day
    signals: dict[str, SignalAblation]  # in descending order of `mrr_loss`
    misranked_queries: list[MisrankedQuery]

    def compare_mrr(self, baseline: "ModelReport") -> tuple[float, float] | None:
        """Return the paired MRR difference from `baseline` and its 95% margin, or None if they ranked other facts."""
        if self.ranks.keys() != baseline.ranks.keys() or len(self.ranks) < 2:
            return None
        differences = np.array([(1 / ranks - 1 / baseline.ranks[key]).mean() for key, ranks in self.ranks.items()])
        return compute_mean_and_margin(differences)


def build_model_report(name: str, ranker: Ranker, sample: int) -> ModelReport:
    """Rank `sample` random test facts, or validation facts if there are none, with the model and with each signal."""
    graph = ranker.graph
    scope = EvaluationScope.from_names(graph.train, target_relations=ranker.manifest.target_relations)
    split: Split = "test" if len(scope.select_facts(graph.test)) else "valid"
    scorer = ranker.get_scorer("train")
    if split == "valid":
        scorer = scorer.bind_for_validation()
    facts = scope.select_facts(graph.splits[split]).sample(sample)
    with log_duration(f"Evaluating {name}"):
        evaluation = _evaluate_with_baselines(ranker, split, scope, sample)
        ranks = compute_filtered_ranks(scorer, *facts.to_queries(), graph.full_graph, scope=scope)
        signals = _evaluate_signals(ranker, scorer, facts, split, scope)
    example_facts = facts[facts.relations == np.bincount(facts.relations).argmax()].sample(1)
    entity_ids, relation_ids = graph.entities.ids, graph.relations.ids
    keys = [
        (entity_ids[head], relation_ids[relation], entity_ids[tail], time) for head, relation, tail, time in facts.table
    ]
    return ModelReport(
        name=name,
        manifest=ranker.manifest,
        evaluation=evaluation,
        weaknesses=find_weaknesses(evaluation),
        example_fact=format_named_facts(graph.train, example_facts)[0],
        logic=sorted(graph.full_graph.logic.describe(), key=_has_only_type_constraints),
        incompleteness=list(ranker.estimate_incompleteness()),
        relation_names=dict(zip(relation_ids, graph.relations.names, strict=True)),
        ranks=dict(zip(keys, ranks.reshape(2, -1).T, strict=True)),
        signals=signals,
        misranked_queries=_sample_misranked_queries(ranker, facts, ranks, scope),
    )


def _has_only_type_constraints(logic: RelationLogic) -> bool:
    return not (logic.symmetric or logic.inverse or logic.asymmetric or logic.transitive)


def _evaluate_with_baselines(ranker: Ranker, split: Split, scope: EvaluationScope, sample: int) -> Evaluation:
    """Return the stored test metrics, adding baselines on the same facts if they have none, or else new metrics."""
    stored = ranker.manifest.test
    if not stored:  # an update drops them
        return ranker.evaluate(split, sample=sample)
    if stored.baselines:
        return stored
    facts = scope.select_facts(ranker.graph.test).sample(stored.queries // 2)
    return stored.model_copy(update={"baselines": evaluate_baselines(ranker.graph, facts, scope)})


def _evaluate_signals(
    ranker: Ranker, scorer: Scorer, facts: Facts, split: Split, scope: EvaluationScope
) -> dict[str, SignalAblation]:
    graph = ranker.graph
    losses: dict[str, tuple[float, float]] = {}
    if split == "test":  # the ablation refits on validation facts, so it cannot be evaluated on them
        valid_facts = scope.select_facts(graph.valid).sample(_MAX_ABLATION_FACTS)
        losses = ranker.manifest.get_method().ablate_signals(scorer, valid_facts, facts, graph.full_graph)
    signals = {}
    for name, signal_scorer in scorer.signals.items():
        ranks = compute_filtered_ranks(signal_scorer, *facts.to_queries(), graph.full_graph, scope=scope)
        mrr = float((1 / ranks).mean())
        if name in losses:
            mrr_loss, standard_error = losses[name]
            signals[name] = SignalAblation(mrr, mrr_loss, Z_95 * standard_error)
        else:
            signals[name] = SignalAblation(mrr, None, None)
    return dict(sorted(signals.items(), key=lambda item: -(item[1].mrr_loss or 0)))


def _sample_misranked_queries(
    ranker: Ranker, facts: Facts, ranks: np.ndarray, scope: EvaluationScope
) -> list[MisrankedQuery]:
    rows = np.random.default_rng(0).permutation(np.flatnonzero(ranks > _MAX_GOOD_RANK))[:_MAX_MISRANKED_QUERIES]
    if not len(rows):
        return []
    graph = ranker.graph
    queries, answers = facts.to_queries()
    scores = ranker.get_scorer("train").score_all(queries[rows])
    mask_answers(scores, graph.full_graph.get_answers(queries[rows]))
    if (is_excluded := scope.mask_excluded(queries[rows], len(graph.entities))) is not None:
        scores.masked_fill_(torch.as_tensor(is_excluded, device=scores.device), -torch.inf)
    top_entities, _ = select_top_k(scores, _LISTED_PREDICTIONS)
    names = graph.entities.names
    return [
        MisrankedQuery(
            entity=names[queries.entities[row]],
            relation=graph.relations.names[queries.relations[row] // 2],
            is_tail_query=not queries.relations[row] % 2,
            time=format_time(queries.times[row]),
            answer=names[answers[row]],
            rank=ranks[row],
            top_predictions=[names[entity] for entity in entities],
        )
        for row, entities in zip(rows, top_entities, strict=True)
    ]
