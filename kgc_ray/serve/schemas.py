"""The request and response bodies that only the HTTP API has, and their size limits."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from kgc_ray.evaluation.evaluator import Metrics
from kgc_ray.inference.relation_prediction import RelationRequest
from kgc_ray.inference.schemas import Context, Name, Prediction, PredictRequest, ScoredFact

QueueName = Literal["suggestions", "findings", "duplicates"]
MAX_BODY_BYTES = 2**20  # size of a request body
MAX_BATCH_SIZE = 256  # queries or facts per request
_MAX_TOP = 1_000  # answers per query
_MAX_BATCH_ANSWERS = 10_000  # sum of `top` over a request's queries
_MAX_CANDIDATES = 10_000  # entries in a query's `candidates`
_MAX_TYPES = 100  # entries in a list of types
_MAX_RELATIONS = 1_000  # entries in a list of relations


class _StrictRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _EvidenceOptions(BaseModel):
    evidence_types: list[Name] | None = Field(
        default=None,
        min_length=1,
        max_length=_MAX_TYPES,
        description="Show only evidence paths whose intermediate entities all have one of these types.",
    )
    evidence_relations: list[Name] | None = Field(
        default=None,
        min_length=1,
        max_length=_MAX_RELATIONS,
        description="Show only evidence paths whose facts all have one of these relations.",
    )


class BoundedPredictRequest(_EvidenceOptions, PredictRequest):
    """One query, within the server's size limits. Exactly one of `head` and `tail` is given."""

    top: int = Field(default=10, ge=1, le=_MAX_TOP, description="Maximum number of answers.")
    types: list[Name] | None = Field(
        default=None, min_length=1, max_length=_MAX_TYPES, description="Keep answers with one of these types."
    )
    candidates: list[Name] | None = Field(
        default=None, min_length=1, max_length=_MAX_CANDIDATES, description="Keep answers among these ids or names."
    )


class BoundedRelationRequest(_EvidenceOptions, RelationRequest):
    """One query for the relations from `head` to `tail`, within the server's size limits."""

    top: int = Field(default=10, ge=1, le=MAX_BATCH_SIZE, description="Maximum number of relations.")
    relations: list[Name] | None = Field(
        default=None, min_length=1, max_length=_MAX_RELATIONS, description="Keep only these relations."
    )


class BatchRequest(_StrictRequest):
    """Several queries."""

    queries: list[BoundedPredictRequest] = Field(min_length=1, max_length=MAX_BATCH_SIZE)

    @model_validator(mode="after")
    def _check_answer_count(self) -> Self:
        if sum(query.top for query in self.queries) > _MAX_BATCH_ANSWERS:
            raise ValueError(f"the sum of top over all queries must be at most {_MAX_BATCH_ANSWERS:,}")
        return self


class BatchResponse(BaseModel):
    """One prediction per query, in order."""

    predictions: list[Prediction]


class FactRequest(_StrictRequest):
    """A fact, by ids or names."""

    head: Name
    relation: Name
    tail: Name
    time: Name | None = None


class ScoreRequest(_EvidenceOptions, _StrictRequest):
    """Facts to score."""

    facts: list[FactRequest] = Field(min_length=1, max_length=MAX_BATCH_SIZE)
    context: Context = "all"


class FactsResponse(BaseModel):
    """Facts with probabilities and evidence."""

    facts: list[ScoredFact]


class ModelResponse(BaseModel):
    """The served model's method, graph size and test metrics."""

    version: str = Field(description="A hash of the manifest, which changes when the model is replaced.")
    method: str
    entities: int
    relations: int
    facts: int
    has_times: bool
    has_time_steps: bool
    latest_time: str | None = Field(description="The date or step of the most recent fact.")
    review_queue: QueueName = Field(description="The review queue that `--suggestions` fills, or else `suggestions`.")
    test: Metrics | None


class HealthResponse(BaseModel):
    """The result of a health check."""

    status: str


class ErrorResponse(BaseModel):
    """An error message."""

    detail: str
