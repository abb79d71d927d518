"""`ResultList`: a list of results that converts to a DataFrame or an Arrow table, and renders as a table."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self, SupportsIndex, get_args, overload

import pyarrow as pa
from pydantic import BaseModel, GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema

if TYPE_CHECKING:
    import pandas as pd

_MAX_RENDERED_ROWS = 60  # a longer table is rendered as its first and last rows
_ARROW_TYPES: dict[Any, pa.DataType] = {bool: pa.bool_(), int: pa.int64(), float: pa.float64()}


class TableView(ABC):
    """Results that convert to a table, and render as one in a notebook."""

    @abstractmethod
    def to_arrow(self) -> pa.Table:
        """Return the results as an Arrow table."""

    def to_pandas(self) -> "pd.DataFrame":
        """Return the table of `to_arrow` as a DataFrame."""
        return self.to_arrow().to_pandas()

    def _repr_html_(self) -> str:
        # The classes stop notebooks from typesetting text between two dollar signs.
        classes = "tex2jax_ignore mathjax_ignore"
        return self.to_pandas().to_html(max_rows=_MAX_RENDERED_ROWS, float_format="{:.3f}".format, classes=classes)


class ResultList[T: BaseModel](list[T], TableView):
    """A list of results. As a table, it has a row for each result and a column for each field.

    Args:
        result_type: The class of the results, which gives an empty list its columns.
        results: The results.
    """

    def __init__(self, result_type: type[T], results: Iterable[T] = ()) -> None:
        super().__init__(results)
        self.result_type = result_type

    @overload
    def __getitem__(self, index: SupportsIndex) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: SupportsIndex | slice) -> T | Self:
        if isinstance(index, slice):
            return type(self)(self.result_type, super().__getitem__(index))
        return super().__getitem__(index)

    def to_arrow(self) -> pa.Table:
        """Return the results as an Arrow table. Evidence, and any other nested field, is one cell of text."""
        return pa.table(
            {
                name: _build_column([getattr(result, name) for result in self], field.annotation)
                for name, field in self.result_type.model_fields.items()
            }
        )

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        """Validate and serialize a field of type `ResultList[T]` as a list of `T`."""
        (result_type,) = get_args(source)
        list_schema = core_schema.list_schema(handler.generate_schema(result_type))
        return core_schema.no_info_after_validator_function(lambda results: cls(result_type, results), list_schema)


def _build_column(values: list[Any], annotation: Any) -> pa.Array:
    """Return the Arrow array of a field of type `annotation`: numbers and booleans as such, and all else as text."""
    scalar_type = next((key for key in _ARROW_TYPES if annotation in (key, key | None)), None)
    if scalar_type:
        return pa.array(values, _ARROW_TYPES[scalar_type])
    return pa.array([None if value is None else _format_cell(value) for value in values], pa.string())


def _format_cell(value: Any) -> str:
    if isinstance(value, list):
        return " | ".join(map(_format_cell, value))
    if isinstance(value, dict):
        return ", ".join(f"{name} {fraction:.2f}" for name, fraction in value.items())
    return str(getattr(value, "text", value))
