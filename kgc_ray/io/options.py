"""Options and size limits for reading files."""

from typing import Literal

import webencodings
from pydantic import Field, PositiveInt, field_validator

from kgc_ray.settings import Settings

MAX_CELL_BYTES = 100_000  # size of one cell
MAX_ID_BYTES = 2_000  # size of one id
MAX_LINE_CHARACTERS = 2**22  # length of one line of a text file
MAX_STREAMED_BYTES = 2**33  # decompressed size of a file that is parsed in blocks
MAX_IN_MEMORY_BYTES = 2**29  # decompressed size of a file that is parsed whole

Role = Literal[
    "head",
    "relation",
    "tail",
    "time",
    "verdict",
    "head_name",
    "tail_name",
    "head_type",
    "tail_type",
    "id",
    "name",
    "description",
    "types",
]


class ReadOptions(Settings):
    """How to read files whose columns, dates, encoding or separator are not detected correctly."""

    columns: dict[Role, str | PositiveInt] = Field(
        default_factory=dict,
        description="Column of each role: a header name, a number from 1, or `none`. `A+B` joins description columns.",
    )
    date_format: str | None = Field(
        default=None,
        description="`day-first`, `month-first`, `excel`, `unix`, `steps` or a `strptime` pattern. Default: detected.",
    )
    encoding: str = Field(default="utf-8", description="Encoding of text files that have no byte-order mark.")
    separator: str | None = Field(
        default=None,
        min_length=1,
        max_length=1,
        description="Cell separator: one character, `tab` or `space`. Default: detected.",
    )
    sheet: str | None = Field(default=None, description="Workbook sheet to read. Default: every nonempty sheet.")
    split_by: Literal["random", "date"] = Field(
        default="random", description="Whether random facts or the latest facts are held out of an unsplit graph."
    )

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, name: str) -> str:
        if not webencodings.lookup(name):
            raise ValueError("give a name such as utf-8, windows-1252, utf-16le or shift_jis")
        return name

    @field_validator("date_format")
    @classmethod
    def _validate_date_format(cls, text: str | None) -> str | None:
        if text and "%" not in text and text not in ("day-first", "month-first", "excel", "unix", "steps"):
            raise ValueError("give day-first, month-first, excel, unix, steps, or a pattern such as %d/%m/%y")
        return text

    @field_validator("separator", mode="before")
    @classmethod
    def _resolve_separator_name(cls, text: object) -> object:
        return {"tab": "\t", "\\t": "\t", "space": " "}.get(str(text), text)


DEFAULT_READ_OPTIONS = ReadOptions()
