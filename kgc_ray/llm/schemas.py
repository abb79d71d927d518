"""Building blocks of response schemas and prompts. A changed schema changes cache keys, which orphans responses."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

MAX_NAME_CHARACTERS = 200  # of a name in a prompt
_LETTER_OR_DIGIT = re.compile(r"[^\W_]")


def collapse_whitespace(text: str, characters: int | None = MAX_NAME_CHARACTERS) -> str:
    """Return the first `characters` of `text` (all if None), with each run of whitespace as one space."""
    return " ".join(text[:characters].split())


def append_description(name: str, description: str, characters: int) -> str:
    """Return "name (description)", with at most `characters` of the description; `name` alone if that is empty."""
    return f"{name} ({collapse_whitespace(description, characters)})" if description else name


def has_words(text: str) -> bool:
    """Return whether `text` has a letter or a digit, in any script."""
    return _LETTER_OR_DIGIT.search(text) is not None


def find_wordless_field(response: Mapping[str, Any]) -> str | None:
    """Return the name of the first field of `response` that has no words, or None.

    A list needs words in one item only, since a name such as "!!!" is a valid answer among others.
    """
    for name, value in response.items():
        if not any(has_words(str(item)) for item in (value if isinstance(value, list) else [value])):
            return name
    return None


def _normalize_text(text: str) -> str:
    if not text.strip():
        raise ValueError("is blank")
    return collapse_whitespace(text, None)


def make_bounded_field(characters: int) -> Any:
    """Return a string field whose JSON schema, but not its validation, limits it to `characters`."""
    # The bounds end constrained decoding. A longer response from a server that ignores them is still usable.
    return Field(json_schema_extra={"minLength": 1, "maxLength": characters})


def _make_schema_strict(schema: dict[str, Any]) -> None:
    for subschema in (schema, *schema["properties"].values()):
        subschema.pop("title", None)
    schema["additionalProperties"] = False


Text = Annotated[str, AfterValidator(_normalize_text)]


# Base class of response models. Neither it nor a subclass may have a docstring, which would enter the JSON schema.
class StrictResponse(BaseModel):
    model_config = ConfigDict(json_schema_extra=_make_schema_strict)

    @model_validator(mode="after")
    def _require_words(self) -> Self:
        if name := find_wordless_field(dict(self)):
            raise ValueError(f"{name}: has no words")
        return self
