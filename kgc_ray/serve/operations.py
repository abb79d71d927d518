"""The model's operations that the HTTP routes and the MCP tools share: admit, validate, then score.

Each raises `QueryError` for an invalid request, and `OverloadError` if the queue is full.
"""

from asyncio import to_thread
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from kgc_ray.errors import QueryError, prefix_query_errors
from kgc_ray.graph.facts import Facts
from kgc_ray.inference.relation_prediction import RelationPrediction, RelationRequest, resolve_relation_query
from kgc_ray.inference.schemas import Prediction, PredictRequest, ScoredFact
from kgc_ray.serve.service import Service

_ENTITY_DISCOVERY_QUERIES = 12  # queries that are scored to find one entity's missing facts


async def predict_query(service: Service, request: PredictRequest) -> Prediction:
    """Answer one query."""
    ranker = service.loaded_model.ranker
    with service.batcher.reserve_capacity():
        query = await to_thread(ranker.resolve_query, request)
        return (await service.batcher.predict(ranker, [query]))[0]


async def predict_queries(service: Service, requests: Sequence[PredictRequest]) -> list[Prediction]:
    """Answer several queries, in order."""
    ranker = service.loaded_model.ranker
    with service.batcher.reserve_capacity(len(requests)):
        queries = await to_thread(resolve_items, ranker.resolve_query, requests, "queries")
        return await service.batcher.predict(ranker, queries)


async def predict_relations(service: Service, request: RelationRequest) -> RelationPrediction:
    """Rank the relations from one entity to another."""
    ranker = service.loaded_model.ranker
    with service.batcher.reserve_capacity():
        query = await to_thread(resolve_relation_query, ranker.graph, request)
        return await service.batcher.run(partial(ranker.predict_resolved_relations, query), "relations")


async def score_facts(service: Service, facts: Sequence[Mapping[str, Any]], **options: Any) -> list[ScoredFact]:
    """Return `facts` with their probabilities and evidence. `options` are those of `Ranker.score`."""
    ranker = service.loaded_model.ranker
    with service.batcher.reserve_capacity(len(facts)):
        rows = await to_thread(resolve_items, ranker.resolve_fact, facts, "facts")
        return await service.batcher.run_in_chunks(
            lambda chunk: ranker.score(Facts(np.array(chunk, np.int32)), **options), rows
        )


async def discover_entity_facts(service: Service, entity: str, top: int) -> list[ScoredFact]:
    """Return the `top` most probable missing facts that have `entity`, an id or a name, as head or tail."""
    ranker = service.loaded_model.ranker
    with service.batcher.reserve_capacity():
        with prefix_query_errors("id"):
            await to_thread(ranker.graph.entities.resolve, entity)
        discover = partial(ranker.discover, top, candidates=[entity], max_queries=_ENTITY_DISCOVERY_QUERIES)
        return await service.batcher.run(discover, "discover")


def resolve_items[T](resolve: Callable[[Any], T], items: Sequence[Any], field: str) -> list[T]:
    """Apply `resolve` to each item. A `QueryError` is prefixed with `field` and the item's index."""
    results = []
    for index, item in enumerate(items):
        try:
            results.append(resolve(item))
        except QueryError as error:
            raise QueryError(f"{field}.{index}.{error}") from None
    return results
