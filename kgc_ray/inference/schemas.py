"""The request and result types that the Python API, the command line and the HTTP API share."""

from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator

from kgc_ray.inference.tables import ResultList

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

Context = Literal["all", "train"]  # the facts that the model reads and treats as known: every split's, or training ones
FactKey = tuple[str, str, str, str | None]  # head id, relation id, tail id, time
MAX_NAME_LENGTH = 2_000  # characters in an id or a name
_MAX_DESCRIPTION_LENGTH = 20_000  # characters in a new entity's description
_PROBABILITY_DESCRIPTION = (
    "Probability that the fact is true, with no assumption about its queries. "
    "1 for a known or accepted fact, and 0 for a rejected or negative one."
)
_IMPLIED_DESCRIPTION = "Whether the fact is unknown, but follows from known facts by transitivity."
Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_NAME_LENGTH)]


class NewEntity(BaseModel):
    """An entity that is not in the graph, given by its text."""

    model_config = ConfigDict(extra="forbid")

    name: Name = Field(description="The entity's name.")
    description: str = Field(default="", max_length=_MAX_DESCRIPTION_LENGTH, description="Text about the entity.")


class PredictRequest(BaseModel):
    """One link-prediction query. Exactly one of `head` and `tail` is given, and the other is predicted."""

    model_config = ConfigDict(extra="forbid")

    head: Name | NewEntity | None = Field(default=None, description="The head's id or name, or a new entity.")
    tail: Name | NewEntity | None = Field(default=None, description="The tail's id or name, or a new entity.")
    relation: Name = Field(description="The relation's id or name.")
    time: Name | None = Field(default=None, description="The query's date on a temporal graph, like 2014-05-13.")
    top: int = Field(default=10, ge=1, description="Maximum number of answers.")
    include_known: bool = Field(default=False, description="Also list the answers that are facts of the context.")
    context: Context = Field(default="all", description="The facts that the model reads: `all`, or `train` only.")
    types: list[Name] | None = Field(default=None, min_length=1, description="Keep answers with one of these types.")
    candidates: list[Name] | None = Field(
        default=None, min_length=1, description="Keep answers that are among these ids or names."
    )
    evidence_types: list[Name] | None = Field(
        default=None,
        min_length=1,
        description="Show only evidence paths whose intermediate entities all have one of these types.",
    )
    evidence_relations: list[Name] | None = Field(
        default=None, min_length=1, description="Show only evidence paths whose facts all have one of these relations."
    )

    @model_validator(mode="after")
    def _check_one_entity(self) -> Self:
        if (self.head is None) == (self.tail is None):
            raise ValueError("give either a head or a tail; the other is predicted")
        return self


class Fact(BaseModel):
    """A fact, by the ids of its entities and relation."""

    head: str = Field(description="The head entity's id.")
    relation: str = Field(description="The relation's id.")
    tail: str = Field(description="The tail entity's id.")
    time: str | None = Field(default=None, description="The fact's ISO date, or None if it has none.")

    @property
    def key(self) -> FactKey:
        """The hashable tuple (head, relation, tail, time)."""
        return self.head, self.relation, self.tail, self.time


class NamedFact(Fact):
    """A fact with the names of its entities and relation."""

    head_name: str = Field(description="The head entity's name.")
    relation_name: str = Field(description="The relation's name.")
    tail_name: str = Field(description="The tail entity's name.")


class Evidence(BaseModel):
    """A path of known facts that supports a prediction."""

    signal: str = Field(description="The signal that found the path.")
    text: str = Field(description="The path's facts as one line of text.")
    facts: list[NamedFact] = Field(description="The path's facts, in order.")


class Answer(BaseModel):
    """One candidate entity for a query."""

    id: str = Field(description="The entity's id.")
    name: str = Field(description="The entity's name.")
    score: float = Field(description="The model's score, by which answers are sorted. Higher is likelier.")
    probability: float = Field(description=_PROBABILITY_DESCRIPTION)
    conditional_probability: float = Field(
        description="Probability that this is a missing answer, given that the query is missing at least one. "
        "1 for a known answer."
    )
    known: bool = Field(description="Whether the fact is in the context.")
    implied: bool = Field(default=False, description=_IMPLIED_DESCRIPTION)
    evidence: list[Evidence] = Field(description="Supporting paths. Empty if no path supports the answer.")
    signals: dict[str, float] = Field(
        default={},
        description="By signal name, the fraction of this answer's lead over the other candidates that is attributed "
        "to the signal. Empty for a known answer, and for a method without attributions.",
    )


class ScoredFact(NamedFact):
    """A fact with its probability and evidence."""

    probability: float = Field(description=_PROBABILITY_DESCRIPTION)
    known: bool = Field(description="Whether the fact is in the context.")
    implied: bool = Field(default=False, description=_IMPLIED_DESCRIPTION)
    evidence: list[Evidence] = Field(description="Supporting paths. Empty if no path supports the fact.")


class Prediction(BaseModel):
    """The result of one query."""

    answers: ResultList[Answer] = Field(description="The answers, in descending order of score.")
    complete_probability: float = Field(
        default=0.0, description="Probability that the context already has every answer of the query."
    )
    probably_complete: bool = Field(
        default=False, description="Whether the query probably misses no answer, so that every suggestion is unlikely."
    )

    def to_arrow(self) -> "pa.Table":
        """Return the answers as an Arrow table."""
        return self.answers.to_arrow()

    def to_pandas(self) -> "pd.DataFrame":
        """Return the answers as a DataFrame."""
        return self.answers.to_pandas()

    def _repr_html_(self) -> str:
        return self.answers._repr_html_()
