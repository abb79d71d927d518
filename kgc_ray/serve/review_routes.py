"""The routes under /v1/review: three queues, the decisions on their items, and the files for `kgc update`."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
from fastapi import APIRouter, Depends, Query, Response
from pydantic import ValidationError

from kgc_ray.errors import QueryError, prefix_query_errors
from kgc_ray.graph.facts import Facts
from kgc_ray.inference.audit.files import make_correction_table
from kgc_ray.inference.audit.schemas import EntityPair, FactCorrection, PairCorrection
from kgc_ray.inference.formatting import format_named_facts
from kgc_ray.inference.review import Decision
from kgc_ray.inference.schemas import MAX_NAME_LENGTH, Fact, NamedFact
from kgc_ray.inference.search import EntitySummary
from kgc_ray.io.writers import write_rows
from kgc_ray.serve.loaded_model import LoadedModel
from kgc_ray.serve.review_ledger import Ledger, Subject, list_entity_ids
from kgc_ray.serve.review_schemas import (
    ConflictResponse,
    DecisionRequest,
    DuplicatesResponse,
    FactCorrectionRequest,
    FindingsResponse,
    HistoryQuery,
    HistoryResponse,
    LookupRequest,
    LookupResponse,
    PairCorrectionRequest,
    ReviewResponse,
    StoredDecision,
    StoredFactCorrection,
    StoredPairCorrection,
    SuggestionsResponse,
    WriteOptions,
)
from kgc_ray.serve.schemas import FactRequest
from kgc_ray.serve.service import Service
from kgc_ray.settings import format_validation_error

_MAX_QUEUE_ITEMS = 100  # per response
_Relation = Annotated[str, Query(max_length=MAX_NAME_LENGTH, description="Keep only this relation.")]
_History = Annotated[HistoryQuery, Query()]
_CONFLICT: dict[int | str, dict[str, Any]] = {
    409: {"model": ConflictResponse, "description": "Another decision is stored, or the graph has changed."}
}
_CSV: dict[int | str, dict[str, Any]] = {200: {"content": {"text/csv": {}}}}


def build_suggestion_router(service: Service) -> APIRouter:
    """Return the routes for the review of missing facts."""
    router = APIRouter(prefix="/v1/review")
    synced_model = Depends(service.sync_decisions)

    @router.get("/suggestions")
    def get_suggestions(relation: _Relation = "", model: LoadedModel = synced_model) -> SuggestionsResponse:
        """List the most probable facts that have no decision, as the decisions so far rank them."""
        facts, is_stale = model.suggestion_queue.list_undecided(_resolve_relation(model, relation))
        page = [fact for fact in facts or () if not _is_removed(model, fact)][:_MAX_QUEUE_ITEMS]
        entities = _describe_entities(model, page)
        return SuggestionsResponse(facts=page, entities=entities, ready=facts is not None, reranking=is_stale)

    @router.get("/decisions")
    def get_decisions(query: _History, model: LoadedModel = synced_model) -> ReviewResponse:
        """Count the decisions, and list a page of them."""
        return _add_totals(model.suggestion_ledger.read_history(query))

    @router.post("/decisions", responses=_CONFLICT)
    def record_decision(body: DecisionRequest, model: LoadedModel = synced_model) -> ReviewResponse:
        """Accept or reject a fact and its reverse, or withdraw a decision."""
        ledger = model.suggestion_ledger
        decision = Decision(**_resolve_fact(model, ledger, body), verdict=body.verdict)
        return _add_totals(_record(model, ledger, decision, body))

    @router.post("/decisions/lookup")
    def look_up_decisions(body: LookupRequest, model: LoadedModel = synced_model) -> LookupResponse:
        """Return the decision on each given fact, however old."""
        ledger = model.suggestion_ledger
        entries = [ledger.find_entry(Fact(**dict(fact))) for fact in body.facts]
        return LookupResponse(decisions=ledger.describe_entries(entries))

    @router.get("/accepted.csv", response_class=Response, responses=_CSV)
    def download_accepted_facts(model: LoadedModel = synced_model) -> Response:
        """Return the accepted facts and their reverses as a CSV file for `kgc update`."""
        decisions = [entry.record for entry in model.suggestion_ledger.list_entries()]
        accepted = [fact for fact in decisions if fact.verdict == "accepted" and not _is_removed(model, fact)]
        graph = model.entity_search.graph
        indexed = model.ranker.find_facts(accepted)
        reverses = format_named_facts(graph, graph.logic.reverse(indexed[graph.logic.inverses[indexed.relations] >= 0]))
        facts = {fact.key: fact for fact in (*accepted, *reverses)}.values()
        columns = [name for name in NamedFact.model_fields if name != "time" or any(fact.time for fact in facts)]
        return _send_csv("accepted.csv", pa.table({name: [getattr(fact, name) for fact in facts] for name in columns}))

    return router


def build_audit_router(service: Service) -> APIRouter:
    """Return the routes for the review of wrong facts and duplicate entities."""
    router = APIRouter(prefix="/v1/review")
    synced_model = Depends(service.sync_decisions)

    @router.get("/findings")
    def get_findings(relation: _Relation = "", model: LoadedModel = synced_model) -> FindingsResponse:
        """List the known facts that are likeliest to be wrong and have no decision."""
        findings, _ = model.finding_queue.list_undecided(_resolve_relation(model, relation))
        page = (findings or [])[:_MAX_QUEUE_ITEMS]
        return FindingsResponse(findings=page, entities=_describe_entities(model, page), ready=findings is not None)

    @router.get("/findings/decisions")
    def get_fact_corrections(
        query: _History, model: LoadedModel = synced_model
    ) -> HistoryResponse[StoredFactCorrection]:
        """Count the decisions on known facts, and list a page of them."""
        return model.finding_ledger.read_history(query)

    @router.post("/findings/decisions", responses=_CONFLICT)
    def record_fact_correction(
        body: FactCorrectionRequest, model: LoadedModel = synced_model
    ) -> HistoryResponse[StoredFactCorrection]:
        """Keep, remove or replace a known fact and its reverse, or withdraw a decision."""
        fields = _resolve_fact(model, model.finding_ledger, body)
        for field in ("suggested_head", "suggested_tail"):
            if body.action == "replace" and getattr(body, field):
                fields |= _resolve_entity(model, field, getattr(body, field))
        return _record(model, model.finding_ledger, _validate(FactCorrection, fields, body.action), body)

    @router.get("/duplicates")
    def get_duplicates(model: LoadedModel = synced_model) -> DuplicatesResponse:
        """List the pairs of entities that are likeliest to be one and have no decision."""
        pairs, _ = model.duplicate_queue.list_undecided(None)
        page = (pairs or [])[:_MAX_QUEUE_ITEMS]
        return DuplicatesResponse(pairs=page, entities=_describe_entities(model, page), ready=pairs is not None)

    @router.get("/duplicates/decisions")
    def get_pair_corrections(
        query: _History, model: LoadedModel = synced_model
    ) -> HistoryResponse[StoredPairCorrection]:
        """Count the decisions on pairs of entities, and list a page of them."""
        return model.duplicate_ledger.read_history(query)

    @router.post("/duplicates/decisions", responses=_CONFLICT)
    def record_pair_correction(
        body: PairCorrectionRequest, model: LoadedModel = synced_model
    ) -> HistoryResponse[StoredPairCorrection]:
        """Merge two entities or keep both, or withdraw a decision."""
        ledger = model.duplicate_ledger
        entry = ledger.find_entry(EntityPair(first=body.first, second=body.second, first_name="", second_name=""))
        if entry and body.action == "undecided":  # the graph may lack the entities by now
            fields = dict(entry.record)
        else:
            fields = _resolve_entity(model, "first", body.first) | _resolve_entity(model, "second", body.second)
        return _record(model, ledger, _validate(PairCorrection, fields, body.action), body)

    @router.get("/corrections.csv", response_class=Response, responses=_CSV)
    def download_corrections(model: LoadedModel = synced_model) -> Response:
        """Return the decisions on known facts and on pairs as a CSV file for `kgc update --corrections`."""
        return _send_csv("corrections.csv", make_correction_table(model.review_store.corrections))

    return router


def _record(model: LoadedModel, ledger: Ledger[Any], record: Subject, options: WriteOptions) -> HistoryResponse[Any]:
    stored = ledger.record_decision(record, options, is_graph_current=model.is_current())
    model.sync_decisions()
    return ledger.read_history(HistoryQuery()).model_copy(update={"decision": stored})


def _add_totals(history: HistoryResponse[StoredDecision]) -> ReviewResponse:
    counts = history.counts
    return ReviewResponse(**dict(history), accepted=counts.get("accepted", 0), rejected=counts.get("rejected", 0))


def _is_removed(model: LoadedModel, fact: Fact) -> bool:
    entry = model.finding_ledger.find_entry(fact)
    return entry is not None and entry.record.action != "keep"


def _resolve_relation(model: LoadedModel, text: str) -> int | None:
    with prefix_query_errors("relation"):
        return model.ranker.graph.relations.resolve(text) if text else None


def _resolve_entity(model: LoadedModel, field: str, text: str) -> dict[str, Any]:
    entities = model.ranker.graph.entities
    with prefix_query_errors(field):
        index = entities.resolve(text)
    return {field: entities.ids[index], f"{field}_name": entities.names[index]}


def _resolve_fact(model: LoadedModel, ledger: Ledger[Any], body: FactRequest) -> dict[str, Any]:
    """Return the fields of the `NamedFact` that `body` names. A stored decision's ids need not be in the graph."""
    fact = Fact(head=body.head, relation=body.relation, tail=body.tail, time=body.time)
    if entry := ledger.log.entries.get(fact.key):
        return {name: getattr(entry.record, name) for name in NamedFact.model_fields}
    facts = Facts(np.array([model.ranker.resolve_fact(dict(fact))], np.int32))
    return dict(format_named_facts(model.entity_search.graph, facts)[0])


def _validate[C: (FactCorrection, PairCorrection)](cls: type[C], fields: dict[str, Any], action: str) -> C:
    try:
        return cls.model_validate(fields | {"action": action})
    except ValidationError as error:
        raise QueryError(f"body: {format_validation_error(error)}") from None


def _describe_entities(model: LoadedModel, subjects: Sequence[Subject]) -> list[EntitySummary]:
    ids = dict.fromkeys(id_ for subject in subjects for id_ in list_entity_ids(subject))
    search = model.entity_search
    summaries = (search.summarize_entity(search.graph.entities.resolve(id_)) for id_ in ids)
    return [summary for summary in summaries if summary.description]


def _send_csv(file_name: str, table: pa.Table) -> Response:
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, file_name)
        write_rows(path, table)
        headers = {"Content-Disposition": f'attachment; filename="{file_name}"'}
        return Response(path.read_bytes(), headers=headers, media_type="text/csv")
