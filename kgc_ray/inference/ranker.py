"""`Ranker`, the Python interface of a trained model. Each of its uses is implemented in a sibling module."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from typing import Any

import numpy as np

from kgc_ray.calibration.incompleteness import estimate_incompleteness
from kgc_ray.calibration.scorer import CalibratedScorer
from kgc_ray.errors import QueryError
from kgc_ray.evaluation.evaluator import Direction, Evaluation, Split
from kgc_ray.graph.facts import Facts, format_time
from kgc_ray.graph.graph import SplitGraph
from kgc_ray.inference import resolution
from kgc_ray.inference.audit.schemas import AuditedFact, DuplicatePair, EntityPair
from kgc_ray.inference.discovery import DiscoveryFilter, discover_facts
from kgc_ray.inference.evaluation import check_evaluation_graph, evaluate_model
from kgc_ray.inference.evidence import EvidenceFilter
from kgc_ray.inference.fact_scoring import score_facts
from kgc_ray.inference.feedback import build_feedback, replace_rejections
from kgc_ray.inference.incompleteness import RelationIncompleteness, list_incompleteness
from kgc_ray.inference.input_tables import FactsInput, Table, convert_to_rows, resolve_facts, resolve_query_rows
from kgc_ray.inference.model_directory import Model
from kgc_ray.inference.prediction import predict_queries
from kgc_ray.inference.prediction_list import PredictionList
from kgc_ray.inference.relation_prediction import (
    RelationPrediction,
    ResolvedRelationQuery,
    predict_relations,
    resolve_relation_query,
)
from kgc_ray.inference.resolution import FactInput, ResolvedQuery
from kgc_ray.inference.review import Decision
from kgc_ray.inference.schemas import Context, Fact, NewEntity, Prediction, PredictRequest, ScoredFact
from kgc_ray.inference.tables import ResultList
from kgc_ray.inference.vectors import select_entity_embeddings
from kgc_ray.isolation import isolate_from_caller
from kgc_ray.scorer import Scorer
from kgc_ray.stages import MapStage, map_locally

Entity = str | int | NewEntity | Mapping[str, str]


class Ranker:
    """A trained model, as `kgc_ray.train`, `kgc_ray.update` and `kgc_ray.load_model` return it.

    Entities and relations are given by id or by name. The `context` argument selects the facts that the model reads
    and treats as known: `"all"` for those of every split, or `"train"` for the training facts, as in `evaluate`.

    Attributes:
        manifest: The model's method, settings, training record and test metrics.
        graph: The model's entities, relations and splits, including any updates.
    """

    def __init__(self, model: Model) -> None:
        self.manifest = model.manifest
        self.graph = model.graph
        self._training_graph = model.training_graph or model.graph
        self._calibrated_scorers = {"train": CalibratedScorer(model.scorer, model.calibration)}
        self._decisions: list[Decision] = []

    def predict(
        self,
        *,
        relation: str,
        head: Entity | None = None,
        tail: Entity | None = None,
        time: str | date | None = None,
        top: int = 10,
        include_known: bool = False,
        context: Context = "all",
        types: Sequence[str] | None = None,
        candidates: Sequence[str] | None = None,
        evidence_types: Sequence[str] | None = None,
        evidence_relations: Sequence[str] | None = None,
    ) -> Prediction:
        """Predict the tails of a head, or the heads of a tail.

        Args:
            relation: The relation's id or name.
            head: The head's id or name, or `{"name": ..., "description": ...}` for an entity outside the graph.
            tail: The tail, in the same forms. Give exactly one of `head` and `tail`.
            time: The query's date. Required if every fact has one, and rejected if none has.
            top: Maximum number of answers.
            include_known: Also list the answers that are facts of the context, marked as `known`.
            context: `"all"` or `"train"`. With `"all"`, negative facts and review rejections are not suggested.
            types: Keep only answers with one of these types. This changes no score.
            candidates: Keep only answers among these ids or names. This changes no score.
            evidence_types: Show only evidence paths whose intermediate entities all have one of these types.
            evidence_relations: Show only evidence paths whose facts all have one of these relations.

        Returns:
            The answers in descending order of score, with probabilities and evidence.

        Raises:
            QueryError: An argument is invalid, or a name is unknown or ambiguous.
        """
        request = {
            "head": head,
            "tail": tail,
            "relation": relation,
            "time": time,
            "top": top,
            "include_known": include_known,
            "context": context,
            "types": types,
            "candidates": candidates,
            "evidence_types": evidence_types,
            "evidence_relations": evidence_relations,
        }
        return self.predict_many([request])[0]

    def predict_many(
        self, requests: Iterable[PredictRequest | Mapping[str, Any]] | Table, **options: Any
    ) -> PredictionList:
        """Answer several queries, scoring them in batches.

        Args:
            requests: For each query, a mapping with the arguments of `predict`. Or a DataFrame or an Arrow table with
                the columns `head`, `relation`, `tail` and optionally `time`, where each row lacks its head or tail.
            **options: Arguments of `predict`, such as `top`, for every mapping or row that does not have its own.

        Returns:
            One prediction per request, in order. The list's `to_pandas()` and `to_arrow()` have a row per answer.

        Raises:
            KgcError: A request is invalid. No query is scored in that case.
        """
        if isinstance(requests, Table):
            return self.predict_resolved(resolve_query_rows(self.graph, convert_to_rows("requests", requests), options))
        requests = (options | dict(request) if isinstance(request, Mapping) else request for request in requests)
        return self.predict_resolved([self.resolve_query(request) for request in requests])

    def predict_relations(
        self,
        head: str | int,
        tail: str | int,
        *,
        time: str | date | None = None,
        top: int = 10,
        include_known: bool = False,
        context: Context = "all",
        relations: Sequence[str] | None = None,
        evidence_types: Sequence[str] | None = None,
        evidence_relations: Sequence[str] | None = None,
    ) -> RelationPrediction:
        """Predict the relations that lead from a head to a tail.

        Args:
            head: The head's id or name.
            tail: The tail's id or name.
            time: The query's date, as in `predict`.
            top: Maximum number of relations.
            include_known: Also list the relations that are facts of the context, marked as `known`.
            context: `"all"` or `"train"`, as in `predict`.
            relations: Keep only these relations.
            evidence_types: As in `predict`.
            evidence_relations: As in `predict`.

        Returns:
            The relations as `answers`, in descending order of the probability that `score` gives, with evidence.

        Raises:
            QueryError: An argument is invalid, or a name is unknown or ambiguous.
        """
        request = {
            "head": head,
            "tail": tail,
            "time": time,
            "top": top,
            "include_known": include_known,
            "context": context,
            "relations": relations,
            "evidence_types": evidence_types,
            "evidence_relations": evidence_relations,
        }
        return self.predict_resolved_relations(resolve_relation_query(self.graph, resolution.convert_cells(request)))

    @isolate_from_caller()
    def score(
        self,
        facts: FactsInput,
        *,
        context: Context = "all",
        evidence_types: Sequence[str] | None = None,
        evidence_relations: Sequence[str] | None = None,
    ) -> ResultList[ScoredFact]:
        """Compute the probability of each given fact.

        Args:
            facts: Tuples `(head, relation, tail)` or `(head, relation, tail, time)` of ids or names, mappings with
                those keys, a DataFrame or an Arrow table with those columns, or a split of `graph`.
            context: `"all"` or `"train"`. A fact of the context has probability 1.
            evidence_types: As in `predict`.
            evidence_relations: As in `predict`.

        Returns:
            The facts in order, with probabilities and evidence.

        Raises:
            KgcError: A fact is malformed, or a name is unknown or ambiguous.
        """
        calibrated_scorer = self.get_calibrated_scorer(context)
        evidence_filter = EvidenceFilter.from_names(self.graph, evidence_types, evidence_relations)
        return ResultList(ScoredFact, score_facts(calibrated_scorer, resolve_facts(self.graph, facts), evidence_filter))

    @isolate_from_caller()
    def discover(
        self,
        top: int = 1_000,
        *,
        context: Context = "all",
        relations: Sequence[str] | None = None,
        head_types: Sequence[str] | None = None,
        tail_types: Sequence[str] | None = None,
        candidates: Sequence[str] | None = None,
        max_queries: int | None = None,
        without: Sequence[Fact] = (),
        include_implied: bool = False,
        evidence_types: Sequence[str] | None = None,
        evidence_relations: Sequence[str] | None = None,
        run: MapStage = map_locally,
    ) -> ResultList[ScoredFact]:
        """Find the most probable facts that the context lacks.

        Args:
            top: Maximum number of facts.
            context: `"all"` or `"train"`. With `"all"`, negative facts and those decided in review are excluded.
            relations: Keep only facts of these relations. The default is the model's target relations, or all.
            head_types: Keep only facts whose head has one of these types.
            tail_types: Keep only facts whose tail has one of these types.
            candidates: Keep only facts with one of these entities as head or tail.
            max_queries: Maximum number of queries to score, taking those that are expected to miss the most answers.
                The default is 60,000, or twice `top` if that is more.
            without: Facts to exclude, such as the results of an earlier call.
            include_implied: Also return facts that follow from known ones by transitivity.
            evidence_types: As in `predict`.
            evidence_relations: As in `predict`.
            run: The function that runs the batch stages. The default runs them in this process.

        Returns:
            The facts in descending order of probability, with the probabilities and evidence that `score` gives.

        Raises:
            QueryError: A name or type is unknown, or `top` or `max_queries` is below 1.
        """
        calibrated_scorer = self.get_calibrated_scorer(context)
        if relations is None and self.manifest.target_relations:
            relations = self.manifest.target_relations
        discovery_filter = DiscoveryFilter(
            head_mask=self.graph.entities.build_mask(types=head_types),
            tail_mask=self.graph.entities.build_mask(types=tail_types),
            relation_mask=self.graph.relations.build_mask(relations),
            query_entity_mask=self.graph.entities.build_mask(candidates),
            excluded=self.find_facts(without),
            include_implied=include_implied,
        )
        evidence_filter = EvidenceFilter.from_names(self.graph, evidence_types, evidence_relations)
        facts = discover_facts(calibrated_scorer, discovery_filter, top, max_queries, run, evidence_filter)
        return ResultList(ScoredFact, facts)

    @isolate_from_caller()
    def audit(
        self,
        top: int = 1_000,
        *,
        relations: Sequence[str] | None = None,
        without: Sequence[Fact] = (),
        run: MapStage = map_locally,
    ) -> ResultList[AuditedFact]:
        """Find the known facts that are likeliest to be wrong. Each is scored as though the graph lacked it.

        Args:
            top: Maximum number of facts.
            relations: List only facts of these relations. This changes no probability.
            without: Facts to leave out, such as those that a reviewer has confirmed.
            run: The function that runs the batch stages. The default runs them in this process.

        Returns:
            Facts of all splits in descending order of error probability, with evidence and suggested replacements.

        Raises:
            QueryError: A relation is unknown, `top` is below 1, or the graph has too few facts.
        """
        from kgc_ray.inference.audit.wrong_facts import audit_facts

        rejected = self.get_calibrated_scorer("all").rejected  # never suggested as replacements
        false_facts = rejected.facts if rejected else self.graph.test[:0]
        skipped = self.find_facts(without)
        return audit_facts(self.graph.full_graph, self.get_scorer("train"), top, relations, skipped, false_facts, run)

    @isolate_from_caller()
    def find_duplicates(
        self,
        top: int = 1_000,
        *,
        types: Sequence[str] | None = None,
        without: Sequence[EntityPair] = (),
        run: MapStage = map_locally,
    ) -> ResultList[DuplicatePair]:
        """Find pairs of entities that are likeliest to be one, by their names, text, types, properties and facts.

        Args:
            top: Maximum number of pairs.
            types: Compare only entities with one of these types.
            without: Pairs to leave out, such as those that a reviewer has found to be distinct.
            run: The function that runs the batch stages. The default runs them in this process.

        Returns:
            The pairs in descending order of probability, with evidence.

        Raises:
            QueryError: A type is unknown, or `top` is below 1.
        """
        from kgc_ray.inference.audit import duplicates

        return duplicates.find_duplicates(self.graph.full_graph, top, types, without, run)

    @isolate_from_caller()
    def evaluate(
        self,
        split: Split = "test",
        direction: Direction = "both",
        graph: SplitGraph | None = None,
        signal: str | None = None,
        sample: int | None = None,
        *,
        relations: Sequence[str] | None = None,
        types: Sequence[str] | None = None,
        baselines: bool = True,
    ) -> Evaluation:
        """Rank held-out facts, with only the training facts as context.

        Args:
            split: `"valid"` or `"test"`.
            direction: The end of each fact to predict: `"head"`, `"tail"` or `"both"`.
            graph: A graph from `kgc_ray.load_graph` to use instead of the model's. It must use the model's relation
                ids, and may have other entities.
            signal: The name of one signal to rank by, instead of the whole model.
            sample: Number of facts to sample from the split. By default all are ranked.
            relations: Rank only facts of these relations. The default is the model's target relations, or all.
            types: Rank only answers with one of these types, and among entities with one. By default all entities
                are candidates; for a target relation, those of the types that its training facts have.
            baselines: Also rank by degree, by frequency in the relation, and by common neighbours.

        Returns:
            Filtered MRR and Hits@k with 95% intervals, overall and by group, and the calibration error.

        Raises:
            InputError: `graph` holds out facts that the model was trained on, or has none of its relations.
            SettingsError: An argument is invalid, or the split is empty.
        """
        if graph:
            check_evaluation_graph(self.graph.train, graph, split)
        calibrated_scorer = self.get_calibrated_scorer("train")
        return evaluate_model(
            calibrated_scorer,
            graph or self.graph,
            split,
            direction,
            signal,
            sample,
            relations=relations,
            types=types,
            target_relations=self.manifest.target_relations,
            baselines=baselines,
        )

    @isolate_from_caller()
    def vectors(self, signal: str | None = None, *, context: Context = "all") -> np.ndarray:
        """Return the entity embeddings.

        Args:
            signal: The signal whose embeddings to return. The default is the first that has any.
            context: `"all"` or `"train"`.

        Returns:
            An array [entities, dim], in the order of `graph.entities.ids`.

        Raises:
            SettingsError: The model, or `signal`, has no entity embeddings.
        """
        return select_entity_embeddings(self.get_scorer(context), self.manifest.method, signal)

    def apply_decisions(self, decisions: Sequence[Decision]) -> None:
        """Replace the review decisions that probabilities obey in the context `"all"`. Nothing is stored.

        An accepted fact gets probability 1. A rejected one gets 0, and its probability passes to its rivals. Together
        they recalibrate all other facts, relation by relation.

        Args:
            decisions: The accepted and the rejected facts, by id, oldest first.
        """
        self._decisions = list(decisions)
        if calibrated_scorer := self._calibrated_scorers.get("all"):
            feedback = build_feedback(self.graph, self._training_graph, self._decisions)
            self._calibrated_scorers["all"] = calibrated_scorer.replace_feedback(feedback)

    def reject(self, facts: FactsInput) -> None:
        """Replace the rejections among the decisions of `apply_decisions`.

        Args:
            facts: The false facts, in any form that `score` takes.

        Raises:
            KgcError: A fact is malformed, or a name is unknown or ambiguous.
        """
        self.apply_decisions(replace_rejections(self.graph, self._decisions, resolve_facts(self.graph, facts)))

    def estimate_incompleteness(self) -> ResultList[RelationIncompleteness]:
        """Estimate how many true facts each relation lacks. Probabilities in the context `"all"` assume this.

        Returns:
            The relations in descending order of missing facts. The list is empty if the validation facts are later
            than the training facts or have other relations: probabilities are then not scaled.
        """
        return ResultList(RelationIncompleteness, list_incompleteness(self.get_calibrated_scorer("all")))

    # The methods below are for the command line, the server and the pipelines.

    def resolve_query(self, fields: PredictRequest | Mapping[str, Any]) -> ResolvedQuery:
        """Validate one request of `predict_many`, and return it as input for `predict_resolved`."""
        return resolution.resolve_query(self.graph, fields)

    def resolve_fact(self, fact: FactInput) -> tuple[int, int, int, int]:
        """Validate one fact of `score`, and return its head, relation and tail indices and its day."""
        return resolution.resolve_fact(self.graph, fact)

    def find_facts(self, facts: Sequence[Fact]) -> Facts:
        """Convert `facts` from ids to indices, dropping those with an id that the graph lacks."""
        return resolution.find_facts(self.graph, facts)

    @isolate_from_caller()
    def predict_resolved(self, queries: Sequence[ResolvedQuery]) -> PredictionList:
        """Return one prediction per query, in order. The queries may have different contexts."""
        predictions: dict[int, Prediction] = {}
        for context in {query.request.context for query in queries}:
            indices = [index for index, query in enumerate(queries) if query.request.context == context]
            results = predict_queries(self.get_calibrated_scorer(context), [queries[index] for index in indices])
            predictions.update(zip(indices, results, strict=True))
        return PredictionList([query.request for query in queries], [predictions[row] for row in range(len(queries))])

    @isolate_from_caller()
    def predict_resolved_relations(self, query: ResolvedRelationQuery) -> RelationPrediction:
        """Return the prediction for a query that `resolve_relation_query` has validated."""
        return predict_relations(self.get_calibrated_scorer(query.request.context), query)

    def get_calibrated_scorer(self, context: Context) -> CalibratedScorer:
        """Return the calibrated scorer that is bound to the facts of `context`, creating it on first use."""
        if context not in ("all", "train"):
            raise QueryError(f"context must be all or train, not {context!r}.")
        if context not in self._calibrated_scorers:
            trained = self._calibrated_scorers["train"]
            scorer = trained.scorer.bind_for_inference(self.graph.full_graph, self._training_graph.full_graph)
            feedback = build_feedback(self.graph, self._training_graph, self._decisions)
            incompleteness = estimate_incompleteness(self.graph)
            self._calibrated_scorers[context] = CalibratedScorer(scorer, trained.calibration, incompleteness, feedback)
        return self._calibrated_scorers[context]

    def get_scorer(self, context: Context) -> Scorer:
        """Return the uncalibrated scorer that is bound to the facts of `context`."""
        return self.get_calibrated_scorer(context).scorer

    def warm_up(self) -> None:
        """Build the indexes, embeddings and compiled kernels that would otherwise delay the first request."""
        head, relation, _, time = self.graph.train.facts.table[0]
        request = {"relation": self.graph.relations.ids[relation], "time": format_time(time) or None}
        for entity in (self.graph.entities.ids[head], NewEntity(name="warming up")):
            self.predict_many([request | {"head": entity}])
