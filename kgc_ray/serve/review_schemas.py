"""The request and response bodies of the routes under /v1/review."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from kgc_ray.inference.audit.schemas import AuditedFact, DuplicatePair, FactCorrection, PairCorrection
from kgc_ray.inference.review import Decision, Verdict
from kgc_ray.inference.schemas import MAX_NAME_LENGTH, Name
from kgc_ray.inference.search import EntitySummary
from kgc_ray.serve.schemas import MAX_BATCH_SIZE, ErrorResponse, FactRequest, FactsResponse

_MAX_IDENTIFIER_LENGTH = 200  # characters in a revision or a reviewer's identifier
_MAX_LIMIT = 1_000  # decisions per response


class WriteOptions(BaseModel):
    """Who decides, and which stored decision they saw."""

    model_config = ConfigDict(extra="forbid")

    expected_revision: str | None = Field(
        default=None,
        max_length=_MAX_IDENTIFIER_LENGTH,
        description='The `revision` of the decision to replace, or "" if there is none. If another one is stored, the '
        "response is a 409. Without this field, any stored decision is replaced.",
    )
    reviewer: str | None = Field(
        default=None, max_length=_MAX_IDENTIFIER_LENGTH, description="An identifier to store with the decision."
    )


class DecisionRequest(WriteOptions, FactRequest):
    """A verdict on a suggested fact. `undecided` withdraws an earlier one."""

    verdict: Verdict


class FactCorrectionRequest(WriteOptions, FactRequest):
    """A decision on a fact of the graph. `replace` needs `suggested_head` or `suggested_tail`."""

    action: Literal["remove", "replace", "keep", "undecided"]
    suggested_head: Name | None = None
    suggested_tail: Name | None = None


class PairCorrectionRequest(WriteOptions):
    """A decision on two entities. `merge` keeps `first`."""

    first: Name
    second: Name
    action: Literal["merge", "keep", "undecided"]


class LookupRequest(BaseModel):
    """Facts, by their ids."""

    model_config = ConfigDict(extra="forbid")

    facts: list[FactRequest] = Field(min_length=1, max_length=MAX_BATCH_SIZE)


class HistoryQuery(BaseModel):
    """A page of the stored decisions. An empty filter matches every decision."""

    offset: int = Field(default=0, ge=0, description="Number of matching decisions to skip.")
    limit: int = Field(default=50, ge=1, le=_MAX_LIMIT, description="Maximum number of decisions.")
    verdict: str = Field(default="", max_length=MAX_NAME_LENGTH, description="Keep this verdict or action.")
    entity: str = Field(default="", max_length=MAX_NAME_LENGTH, description="Keep decisions about this entity id.")
    reviewer: str = Field(default="", max_length=MAX_NAME_LENGTH, description="Keep this reviewer's decisions.")
    q: str = Field(default="", max_length=MAX_NAME_LENGTH, description="Keep decisions whose names contain this text.")


class _Stored(BaseModel):
    revision: str = Field(description="Identifies this decision, for `expected_revision`.")
    reviewer: str | None = Field(description="The identifier that the deciding client gave.")
    applied: bool = Field(description="Whether the graph has this change already, so that it cannot be withdrawn.")


class StoredDecision(_Stored, Decision):
    """A stored decision on a suggested fact."""


class StoredFactCorrection(_Stored, FactCorrection):
    """A stored decision on a fact of the graph."""


class StoredPairCorrection(_Stored, PairCorrection):
    """A stored decision on two entities."""


AnyStoredDecision = StoredDecision | StoredFactCorrection | StoredPairCorrection


class HistoryResponse[S](BaseModel):
    """The number of decisions, and one page of them."""

    counts: dict[str, int] = Field(description="Number of decisions by verdict or action, whatever the filters.")
    matching: int = Field(description="Number of decisions that match the filters.")
    latest: list[S] = Field(description="The requested page of those, newest first.")
    decision: S | None = Field(default=None, description="The decision that a POST stored. None after a withdrawal.")


class ReviewResponse(HistoryResponse[StoredDecision]):
    """The number of accepted and rejected facts, and one page of the decisions."""

    accepted: int
    rejected: int


class LookupResponse(BaseModel):
    """The decision on each requested fact or on its reverse, in order."""

    decisions: list[StoredDecision | None]


class ConflictResponse(ErrorResponse):
    """The reason why a decision was not stored."""

    decision: AnyStoredDecision | None = Field(description="The decision that is stored, if there is one.")


class _QueueResponse(BaseModel):
    ready: bool = Field(description="False while the queue is being computed. Repeat the request until true.")
    entities: list[EntitySummary] = Field(description="The listed entities that have a description.")


class SuggestionsResponse(_QueueResponse, FactsResponse):
    """The suggested facts that await review."""

    reranking: bool = Field(description="Whether the probabilities do not reflect the latest decisions yet.")


class FindingsResponse(_QueueResponse):
    """The possibly wrong facts that await review."""

    findings: list[AuditedFact]


class DuplicatesResponse(_QueueResponse):
    """The possible duplicates that await review."""

    pairs: list[DuplicatePair]
