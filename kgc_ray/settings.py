"""The base class of every group of settings."""

from collections.abc import Sequence
from typing import Any, Protocol, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from kgc_ray.errors import SettingsError


class Settings(BaseModel):
    """A frozen, typed group of settings that rejects unknown keys and non-finite numbers."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        """Return the settings for `values`, or raise `SettingsError` naming each invalid field."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise SettingsError(f"Invalid setting. {format_validation_error(error)}") from None


class _ValidationFailure(Protocol):
    """A validation error of pydantic or FastAPI."""

    def errors(self) -> Sequence[Any]: ...


def format_validation_error(error: _ValidationFailure) -> str:
    """Return one line that names each invalid field in `error`, with its problem."""
    problems = []
    for problem in error.errors():
        field = ".".join(map(str, problem["loc"]))
        message = problem["msg"].removeprefix("Value error, ")
        problems.append(f"{field}: {message}" if field else message)
    return "; ".join(problems)
