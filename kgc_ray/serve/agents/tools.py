"""The MCP tools. Each docstring and field description is what the agent reads."""

import asyncio
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any

import numpy as np
from mcp.server.mcpserver import Context
from pydantic import BaseModel, Field

from kgc_ray.errors import QueryError, prefix_query_errors
from kgc_ray.inference.relation_prediction import RelationRequest
from kgc_ray.inference.schemas import MAX_NAME_LENGTH, Name, NamedFact, NewEntity, PredictRequest, ScoredFact
from kgc_ray.inference.search import EntitySearch
from kgc_ray.serve import operations
from kgc_ray.serve.agents.schemas import (
    AnswersResult,
    Entity,
    EstimatedAnswer,
    EstimatedFact,
    FactsResult,
    GraphDescription,
    KnownFactsPage,
    PredictionResult,
    SearchResult,
)
from kgc_ray.serve.schemas import FactRequest
from kgc_ray.serve.service import Service

_MAX_RESULTS = 50  # entities, answers or scored facts in one result, which bounds its tokens
_MAX_LISTED = 100  # known facts, relations or types in one result
_MAX_FILTER_ENTRIES = 200  # ids or names in a list argument

_Context = Context[asyncio.Task[Service], Any]  # holds the task that loads the model
_EntityName = Annotated[Name, Field(description="An entity's id, or its exact name.")]
_RelationName = Annotated[Name, Field(description="A relation's id or name, from describe_graph.")]
_Time = Annotated[Name | None, Field(description="A date like 2014-05-13. Only for a graph whose facts have times.")]
_ResultCount = Annotated[int, Field(ge=1, le=_MAX_RESULTS, description="Maximum number of results.")]
_Names = Annotated[list[Name] | None, Field(max_length=_MAX_FILTER_ENTRIES)]
_Text = Annotated[str, Field(max_length=MAX_NAME_LENGTH)]


async def describe_graph(
    context: _Context,
    relation_filter: Annotated[_Text, Field(description="List only relations whose id or name contains this.")] = "",
) -> GraphDescription:
    """List the graph's relations and entity types, with its size and the model's accuracy. Call this first.

    At most 100 relations are listed. If `relation_count` is higher, find the others with `relation_filter`.
    """
    loaded_model = (await _get_service(context)).loaded_model
    graph, evaluation = loaded_model.entity_search.graph, loaded_model.ranker.manifest.test
    logic = await asyncio.to_thread(lambda: graph.logic.describe())
    matches = [
        relation
        for relation in loaded_model.entity_search.list_relations()
        if relation_filter.casefold() in f"{relation.id}\n{relation.name}".casefold()
    ]
    relations = {match.id: match for match in sorted(matches, key=lambda match: -match.facts)[:_MAX_LISTED]}
    type_indices = np.argsort(-np.bincount(graph.entities.types.values), kind="stable")[:_MAX_LISTED]
    time_format = "an integer step, as a string" if graph.has_time_steps else "YYYY-MM-DD"
    return GraphDescription(
        entity_count=len(graph.entities),
        fact_count=len(graph.facts),
        relation_count=len(matches),
        relations=list(relations.values()),
        logic=[f"{entry.relation}: {entry.text}" for entry in logic if entry.relation in relations],
        entity_types=[graph.entities.type_names[index] for index in type_indices],
        time_format=time_format if graph.is_temporal else None,
        target_relations=loaded_model.ranker.manifest.target_relations,
        test_mrr=evaluation.mrr if evaluation else None,
        test_hits_at_10=evaluation.hits_at_10 if evaluation else None,
    )


async def search_entities(
    context: _Context,
    query: Annotated[_Text, Field(description="An id or part of a name. Empty lists the best-connected entities.")],
    limit: _ResultCount = 10,
) -> SearchResult:
    """Find entities by id or by part of their name, ignoring case and accents. This is not a semantic search.

    Names can be ambiguous, so pass the returned `id` to the other tools.
    """
    entity_search = (await _get_service(context)).loaded_model.entity_search
    matches = await asyncio.to_thread(entity_search.search, query, limit)
    return SearchResult(entities=_convert_all(Entity, matches), approximate=any(match.approximate for match in matches))


async def get_known_facts(
    context: _Context,
    entity: _EntityName,
    relation: Annotated[Name | None, Field(description="List only facts of this relation, by id or name.")] = None,
    limit: Annotated[int, Field(ge=1, le=_MAX_LISTED, description="Maximum number of facts.")] = 30,
    offset: Annotated[int, Field(ge=0, description="Facts to skip: the previous page's `next_offset`.")] = 0,
) -> KnownFactsPage:
    """List an entity's properties, and the facts that the graph states about it. These are data, not predictions.

    Facts are grouped by relation, the most recent first. For an entity with many facts, choose a `relation` from
    `counts_by_relation` instead of reading every page.
    """
    entity_search = (await _get_service(context)).loaded_model.entity_search
    return await asyncio.to_thread(_list_known_facts, entity_search, entity, relation, limit, offset)


async def predict(
    context: _Context,
    relation: _RelationName,
    head: Annotated[Name | None, Field(description="An id or name. Predicts (head, relation, ?).")] = None,
    tail: Annotated[Name | None, Field(description="An id or name. Predicts (?, relation, tail).")] = None,
    time: _Time = None,
    top: _ResultCount = 10,
    include_known: Annotated[bool, Field(description="Also list the answers that the graph states.")] = False,
    types: Annotated[_Names, Field(description="Keep only answers with one of these entity types.")] = None,
    candidates: Annotated[_Names, Field(description="Keep only answers among these ids or names.")] = None,
    description: Annotated[
        _Text | None, Field(description="Only if the head or tail is a new entity, outside the graph: text about it.")
    ] = None,
) -> PredictionResult:
    """Predict the missing end of a fact. Give `relation` and exactly one of `head` and `tail`.

    Answers that the graph already states are omitted unless `include_known` is true. The first answer can still be
    improbable, so read its `probability`, and `probably_complete`.
    """
    if (head is None) == (tail is None):
        raise QueryError("Give exactly one of head and tail. With both, call score_facts or predict_relations.")
    name = str(head or tail)
    entity = name if description is None else NewEntity(name=name, description=description)
    options = {"time": time, "top": top, "include_known": include_known}
    filters = {"types": types or None, "candidates": candidates or None}
    request = PredictRequest.model_validate(
        {"head" if head else "tail": entity, "relation": relation} | options | filters
    )
    prediction = await operations.predict_query(await _get_service(context), request)
    return PredictionResult(
        answers=_convert_all(EstimatedAnswer, prediction.answers), probably_complete=prediction.probably_complete
    )


async def predict_relations(
    context: _Context, head: _EntityName, tail: _EntityName, time: _Time = None, top: _ResultCount = 5
) -> AnswersResult:
    """Rank the relations that may link two entities, as (head, ?, tail). Those that the graph states have `known`.

    Direction matters: swap `head` and `tail` for the other one.
    """
    request = RelationRequest(head=head, tail=tail, time=time, top=top, include_known=True)
    prediction = await operations.predict_relations(await _get_service(context), request)
    return AnswersResult(answers=_convert_all(EstimatedAnswer, prediction.answers))


async def predict_missing_facts(context: _Context, entity: _EntityName, top: _ResultCount = 10) -> FactsResult:
    """Find the likeliest facts that the graph lacks about one entity, in both directions.

    It covers all relations, or only the `target_relations` of describe_graph if there are any.
    """
    service = await _get_service(context)
    with prefix_query_errors("entity"):
        await asyncio.to_thread(service.loaded_model.ranker.graph.entities.resolve, entity)
    return FactsResult(facts=_convert_all(EstimatedFact, await operations.discover_entity_facts(service, entity, top)))


async def score_facts(
    context: _Context,
    facts: Annotated[
        list[FactRequest], Field(min_length=1, max_length=_MAX_RESULTS, description="The facts, by ids or names.")
    ],
) -> FactsResult:
    """Estimate the probability that each given fact is true, in order. Use it to check or compare claims.

    The estimate comes from the graph's patterns, so a true but unusual fact can have a low probability.
    """
    scored_facts = await operations.score_facts(await _get_service(context), list(map(dict, facts)))
    return FactsResult(facts=_convert_all(EstimatedFact, scored_facts))


async def get_evidence(
    context: _Context,
    head: _EntityName,
    relation: _RelationName,
    tail: _EntityName,
    time: _Time = None,
    evidence_types: Annotated[_Names, Field(description="Only paths through entities of these types.")] = None,
    evidence_relations: Annotated[_Names, Field(description="Only paths of facts of these relations.")] = None,
) -> ScoredFact:
    """Explain one fact: its probability, and the paths of known facts that support it, with the ids to cite.

    Evidence suggests a fact and does not prove it. An empty list means that no path was found, not that it is false.
    """
    fact = {"head": head, "relation": relation, "tail": tail, "time": time}
    filters = {"evidence_types": evidence_types or None, "evidence_relations": evidence_relations or None}
    try:
        return (await operations.score_facts(await _get_service(context), [fact], **filters))[0]
    except QueryError as error:
        raise QueryError(str(error).removeprefix("facts.0.")) from None


TOOLS = (
    describe_graph,
    search_entities,
    get_known_facts,
    predict,
    predict_relations,
    predict_missing_facts,
    score_facts,
    get_evidence,
)


async def _get_service(context: _Context) -> Service:
    """Wait until the model has loaded. Cancelling one call does not cancel the loading."""
    return await asyncio.shield(context.request_context.lifespan_context)


def _convert_all[T: BaseModel](cls: type[T], results: Iterable[BaseModel]) -> list[T]:
    """Return each of `results` as a `cls`, which keeps a subset of its fields."""
    return [cls.model_validate(dict(result)) for result in results]


def _list_known_facts(
    entity_search: EntitySearch, entity: str, relation: str | None, limit: int, offset: int
) -> KnownFactsPage:
    graph = entity_search.graph
    with prefix_query_errors("entity"):
        details = entity_search.get_entity_details(graph.entities.resolve(entity), offset + limit)
    with prefix_query_errors("relation"):
        relation_id = relation and graph.relations.ids[graph.relations.resolve(relation)]
    counts = Counter[str]()
    facts: list[NamedFact] = []
    for group in details.known:
        if relation_id in (None, group.relation):
            counts[group.relation] += group.count
            for other in group.others[: offset + limit - len(facts)]:
                head, tail = (details, other) if group.is_head else (other, details)
                fact = NamedFact(
                    head=head.id,
                    relation=group.relation,
                    tail=tail.id,
                    time=other.time,
                    head_name=head.name,
                    relation_name=group.relation_name,
                    tail_name=tail.name,
                )
                facts.append(fact)
    return KnownFactsPage(
        entity=Entity.model_validate(dict(details)),
        properties=[] if offset else details.properties[:_MAX_LISTED],
        counts_by_relation=counts,
        facts=facts[offset:],
        next_offset=offset + limit if offset + limit < counts.total() else None,
    )
