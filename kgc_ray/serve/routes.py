"""The routes that run the model and that describe the graph. Nothing slow runs on the event loop."""

from typing import Annotated

from fastapi import APIRouter, Query

from kgc_ray.errors import prefix_query_errors
from kgc_ray.graph.facts import NO_TIME, format_time
from kgc_ray.inference.relation_prediction import RelationPrediction
from kgc_ray.inference.schemas import MAX_NAME_LENGTH, Prediction
from kgc_ray.inference.search import EntityDetails, EntityMatch, KnownFacts, RelationSummary
from kgc_ray.serve import operations
from kgc_ray.serve.schemas import (
    BatchRequest,
    BatchResponse,
    BoundedPredictRequest,
    BoundedRelationRequest,
    FactsResponse,
    ModelResponse,
    ScoreRequest,
)
from kgc_ray.serve.service import Service

_IdOrName = Annotated[str, Query(min_length=1, max_length=MAX_NAME_LENGTH, description="An id or a name.")]
_OptionalText = Annotated[str, Query(max_length=MAX_NAME_LENGTH)]
_FactLimit = Annotated[int, Query(ge=1, le=1_000, description="Maximum number of facts per relation and direction.")]
_OmitReverses = Annotated[
    bool, Query(description="Omit a fact with the entity as its tail if the graph also has its reverse.")
]


def build_ranking_router(service: Service) -> APIRouter:
    """Return the routes that run the model."""
    router = APIRouter(prefix="/v1")

    @router.post("/predict")
    async def predict_query(body: BoundedPredictRequest) -> Prediction:
        """Predict the tails of a head, or the heads of a tail."""
        return await operations.predict_query(service, body)

    @router.post("/predict/batch")
    async def predict_batch(body: BatchRequest) -> BatchResponse:
        """Answer several queries, in order."""
        return BatchResponse(predictions=await operations.predict_queries(service, body.queries))

    @router.post("/predict/relations")
    async def predict_relations(body: BoundedRelationRequest) -> RelationPrediction:
        """Predict the relations that lead from a head to a tail."""
        return await operations.predict_relations(service, body)

    @router.post("/score")
    async def score_facts(body: ScoreRequest) -> FactsResponse:
        """Compute the probability of each given fact."""
        options = body.model_dump(exclude={"facts"})
        return FactsResponse(facts=await operations.score_facts(service, list(map(dict, body.facts)), **options))

    @router.get("/entity/missing")
    async def discover_entity_facts(id: _IdOrName, top: Annotated[int, Query(ge=1, le=50)] = 10) -> FactsResponse:
        """Find the most probable missing facts that have this entity as head or tail."""
        return FactsResponse(facts=await operations.discover_entity_facts(service, id, top))

    return router


def build_search_router(service: Service) -> APIRouter:
    """Return the routes that describe the graph and the model."""
    router = APIRouter(prefix="/v1")

    @router.get("/entities")
    def search_entities(q: _OptionalText = "", limit: Annotated[int, Query(ge=1, le=100)] = 10) -> list[EntityMatch]:
        """Search by id or by a substring of the name. An empty `q` lists the entities with the most facts."""
        return service.loaded_model.entity_search.search(q, limit)

    @router.get("/entity")
    def get_entity(id: _IdOrName, limit: _FactLimit = 50, omit_reverses: _OmitReverses = False) -> EntityDetails:
        """Return an entity with its properties and its known facts."""
        entity_search = service.loaded_model.entity_search
        with prefix_query_errors("id"):
            entity = entity_search.graph.entities.resolve(id)
        return entity_search.get_entity_details(entity, limit, omit_reverses=omit_reverses)

    @router.get("/entity/facts")
    def list_entity_facts(
        id: _IdOrName,
        relation: _IdOrName,
        is_head: bool = True,
        time: _OptionalText = "",
        offset: Annotated[int, Query(ge=0, le=2**31)] = 0,
        limit: _FactLimit = 50,
        omit_reverses: _OmitReverses = False,
    ) -> KnownFacts:
        """Return a page of an entity's facts of one relation and direction, optionally of one date."""
        loaded_model = service.loaded_model
        graph = loaded_model.entity_search.graph
        with prefix_query_errors("id"):
            entity = graph.entities.resolve(id)
        with prefix_query_errors("relation"):
            directed_relation = 2 * graph.relations.resolve(relation) + (not is_head)
        day = loaded_model.ranker.resolve_fact((id, relation, id, time))[3] if time else None
        page = slice(offset, offset + limit)
        return loaded_model.entity_search.list_known_facts(
            entity, directed_relation, page, time=day, omit_reverses=omit_reverses
        )

    @router.get("/relations")
    def list_relations() -> list[RelationSummary]:
        """List every relation with its number of facts."""
        return service.loaded_model.entity_search.list_relations()

    @router.get("/model")
    def get_model() -> ModelResponse:
        """Describe the model that is being served."""
        loaded_model = service.loaded_model
        graph = loaded_model.entity_search.graph
        manifest = loaded_model.ranker.manifest
        return ModelResponse(
            version=loaded_model.version,
            method=manifest.method,
            entities=len(graph.entities),
            relations=len(graph.relations),
            facts=len(graph.facts),
            has_times=graph.is_temporal,
            has_time_steps=graph.has_time_steps,
            latest_time=format_time(graph.facts.times.max(initial=NO_TIME)) or None,
            review_queue=loaded_model.review_file.queue_name,
            test=manifest.test,
        )

    return router
