"""The tools' results. They are smaller than the HTTP API's, because every token enters the agent's context."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from kgc_ray.inference.schemas import NamedFact
from kgc_ray.inference.search import EntityProperty, EntitySummary, RelationSummary

_MAX_DESCRIPTION_LENGTH = 500  # characters of an entity's description
_MAX_LISTED_TYPES = 20  # types of an entity
_SIGNIFICANT_DIGITS = 4  # of a probability or a metric

Fraction = Annotated[float, AfterValidator(lambda value: float(f"{value:.{_SIGNIFICANT_DIGITS}g}"))]


class GraphDescription(BaseModel):
    """The graph's size, relations and types, and the model's accuracy."""

    entity_count: int
    fact_count: int
    relation_count: int = Field(description="Number of relations that match `relation_filter`.")
    relations: list[RelationSummary] = Field(description="The largest of those relations.")
    logic: list[str] = Field(description="Symmetry, hierarchy and type constraints of the listed relations.")
    entity_types: list[str] = Field(description="The most frequent types, for the `types` argument of `predict`.")
    time_format: str | None = Field(description="The form of the `time` argument, or null if facts have no times.")
    target_relations: list[str] = Field(description="The relations that the model is tested on. Empty means all.")
    test_mrr: Fraction | None = Field(description="Mean of 1 / rank of held-out answers; 1 is perfect.")
    test_hits_at_10: Fraction | None = Field(description="Fraction of held-out answers that ranked in the top 10.")


class Entity(EntitySummary):
    """An entity, with a shortened description and list of types."""

    description: Annotated[str, AfterValidator(lambda text: text[:_MAX_DESCRIPTION_LENGTH])]
    types: Annotated[list[str], AfterValidator(lambda types: types[:_MAX_LISTED_TYPES])]


class SearchResult(BaseModel):
    """The entities that match a search."""

    entities: list[Entity] = Field(description="The matches, best first.")
    approximate: bool = Field(description="Whether no name contains the query, so these names only resemble it.")


class KnownFactsPage(BaseModel):
    """One page of an entity's known facts."""

    entity: Entity
    properties: list[EntityProperty] = Field(description="The entity's properties, on the first page only.")
    counts_by_relation: dict[str, int] = Field(description="Number of matching facts by relation id, on all pages.")
    facts: list[NamedFact]
    next_offset: int | None = Field(description="The `offset` of the next page, or null on the last page.")


class Estimate(BaseModel):
    """The model's estimate of one fact."""

    probability: Fraction = Field(description="Probability that the fact is true; 1 if it is known.")
    known: bool = Field(description="Whether the graph states the fact.")
    implied: bool = Field(default=False, description="Whether the fact follows from known facts by transitivity.")
    evidence: Annotated[list[str], BeforeValidator(lambda paths: [path.text for path in paths])] = Field(
        description="Paths of known facts, or property values, that support the fact."
    )


class EstimatedAnswer(Estimate):
    """An entity or a relation that may complete a fact."""

    id: str
    name: str


class EstimatedFact(Estimate, NamedFact):
    """A fact with the model's estimate."""


class AnswersResult(BaseModel):
    """The answers to one query."""

    answers: list[EstimatedAnswer] = Field(description="The likeliest first.")


class PredictionResult(AnswersResult):
    """The entities that may complete a fact."""

    probably_complete: bool = Field(description="Whether the graph probably has every answer of the query already.")


class FactsResult(BaseModel):
    """Facts with the model's estimates."""

    facts: list[EstimatedFact]
