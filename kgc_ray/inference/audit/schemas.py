"""The results of an audit, and a reviewer's corrections."""

from typing import Literal, Self

from pydantic import BaseModel, Field, model_validator

from kgc_ray.inference.schemas import Evidence, Fact, FactKey, NamedFact


class ReplaceableFact(NamedFact):
    """A known fact, with an optional replacement for its head or its tail."""

    suggested_head: str | None = Field(default=None, description="The id of the entity to replace the head with.")
    suggested_head_name: str | None = Field(default=None, description="That entity's name.")
    suggested_tail: str | None = Field(default=None, description="The id of the entity to replace the tail with.")
    suggested_tail_name: str | None = Field(default=None, description="That entity's name.")

    @property
    def replacement(self) -> Fact | None:
        """The fact with the suggested head or tail, or None if there is neither."""
        if not (self.suggested_head or self.suggested_tail):
            return None
        head, tail = self.suggested_head or self.head, self.suggested_tail or self.tail
        return Fact(head=head, relation=self.relation, tail=tail, time=self.time)


class AuditedFact(ReplaceableFact):
    """A known fact with the probability that it is wrong."""

    error_probability: float = Field(description="Probability that the fact is wrong, given the rest of the graph.")
    evidence: list[Evidence] = Field(description="The reasons to doubt the fact, and to prefer its replacement.")


class EntityPair(BaseModel):
    """Two entities. A merge keeps `first`, and moves the facts of `second` to it."""

    first: str = Field(description="The id of the entity that a merge keeps.")
    second: str = Field(description="The id of the entity that a merge retires.")
    first_name: str = Field(description="The first entity's name.")
    second_name: str = Field(description="The second entity's name.")

    @property
    def key(self) -> tuple[str, str]:
        """The two ids, sorted."""
        return min(self.first, self.second), max(self.first, self.second)


class DuplicatePair(EntityPair):
    """Two entities with the probability that they are one. `first` has at least as many facts as `second`."""

    probability: float = Field(description="Probability that both ids denote the same entity.")
    evidence: list[Evidence] = Field(description="The names, types, properties and facts that agree or conflict.")


class FactCorrection(ReplaceableFact):
    """A reviewer's decision on a known fact."""

    action: Literal["remove", "replace", "keep", "undecided"] = Field(
        description="`remove` the fact, `replace` it as suggested, `keep` it, or `undecided` to withdraw a decision."
    )

    @model_validator(mode="after")
    def _check_replacement(self) -> Self:
        if self.action == "replace" and not self.replacement:
            raise ValueError("action=replace requires suggested_head or suggested_tail")
        return self


class PairCorrection(EntityPair):
    """A reviewer's decision on two entities."""

    action: Literal["merge", "keep", "undecided"] = Field(
        description="`merge` the second into the first, `keep` both, or `undecided` to withdraw a decision."
    )

    @model_validator(mode="after")
    def _check_distinct_ids(self) -> Self:
        if self.first == self.second:
            raise ValueError(f"first and second are the same entity, {self.first!r}")
        return self


Correction = FactCorrection | PairCorrection
CorrectionKey = FactKey | tuple[str, str]
