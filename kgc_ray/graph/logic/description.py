"""The logic of one relation, in the user's ids and names."""

from pydantic import BaseModel, Field, computed_field

# Maximum number of types that `RelationLogic.text` lists for a domain or a range.
_MAX_LISTED_TYPES = 3


class RelationLogic(BaseModel):
    """What the facts and the schema say about one relation."""

    relation: str = Field(description="The relation's id.")
    relation_name: str = Field(description="The relation's name.")
    symmetric: bool = Field(description="Whether a fact and its reverse state the same thing.")
    inverse: str | None = Field(description="The id of the other relation that states the same facts in reverse.")
    inverse_name: str | None = Field(description="The name of `inverse`.")
    asymmetric: bool = Field(description="Whether the reverse of a fact is ruled out.")
    acyclic: bool = Field(description="Whether a fact that closes a cycle is ruled out.")
    transitive: bool = Field(description="Whether a path of facts implies the fact between its ends.")
    head_types: list[str] = Field(description="The types that a head may have, most common first. Empty allows any.")
    tail_types: list[str] = Field(description="The types that a tail may have, most common first. Empty allows any.")

    @computed_field(description="The properties as one line of text.")  # type: ignore[prop-decorator]
    @property
    def text(self) -> str:
        properties = {
            "symmetric": self.symmetric,
            f"inverse of {self.inverse_name}": self.inverse is not None,
            "acyclic" if self.acyclic else "asymmetric": self.asymmetric,
            "transitive": self.transitive,
            f"{_format_types(self.head_types)} → {_format_types(self.tail_types)}": self.head_types or self.tail_types,
        }
        return "; ".join(text for text, is_present in properties.items() if is_present)


def _format_types(types: list[str]) -> str:
    omitted_count = len(types) - _MAX_LISTED_TYPES
    return (", ".join(types[:_MAX_LISTED_TYPES]) or "any type") + (f" or {omitted_count} more" * (omitted_count > 0))
