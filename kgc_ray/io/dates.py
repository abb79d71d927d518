"""Parses dates, intervals and integer time steps to times. An ambiguous date is rejected, never guessed."""

import re
from contextlib import suppress
from datetime import date, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from dateutil.parser import parse

from kgc_ray.errors import InputError
from kgc_ray.graph.facts import FIRST_STEP_TIME, NO_TIME, TIME_BITS

DATE_FORM = "Write dates as year-month-day, like 2014-05-13."
_TIME_OF_DAY = (
    r"(?:T|,? +)\d\d?:\d\d(?::\d\d(?:[.,]\d+)?)? ?(?:[AaPp][Mm])? ?(?:Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)?(?:\[.*\])?"
)
_YEAR_FIRST = re.compile(r"(\d{4})(?:[-/.年] ?(\d\d?)[-/.月] ?(\d\d?)[.日]?|(\d\d)(\d\d))")
_YEAR_LAST = re.compile(r"(\d\d?)[-/.] ?(\d\d?)[-/.] ?(\d{4})")
# Unknown digits are #, X or ?, and an unknown month or day may be 00, as in Wikidata.
_PARTIAL_DATE = re.compile(r"([-+]?)([\d#Xx?]{1,4})-([\d#Xx?]{2})(?:-([\d#Xx?]{2}))?")
_UNKNOWN_DIGIT = re.compile(r"[#Xx?]")
_INTERVAL = re.compile(
    r"[\[(]?\s*(\d{4}[-\d]*?|[-\d]*#[-\d#]*|\.\.)?\s*(?:/|--|\.\.|[,\u2013]| - | to |-(?=\d{4}$))\s*"
    r"(\d{4}[-\d]*|[-\d]*#[-\d#]*|\.\.|present|now)?\s*[\])]?"
)
STEP_PREFIX = "step "  # marks a number as a time step, whatever the date format
_STEP = re.compile(rf"(?:{STEP_PREFIX})?(\d+)(?:\.0+)?")
_MAX_STEP = 2**TIME_BITS - 1 - FIRST_STEP_TIME  # the largest time step that fits in a time
_MAX_FIRST_STEP = 99  # integers that start at or below this are time steps, not years or serial dates
_MIN_YEAR = 1_000  # integers that all stay below this are time steps too
_FIELD_ORDERS = ("day-first", "month-first")
_EPOCHS = {"excel": (date(1899, 12, 30), 1), "unix": (date(1970, 1, 1), 86_400)}  # format: (epoch, units per day)
_MAX_DATE_CHARACTERS = 40  # longer text is not passed to dateutil


def parse_time(text: str, date_format: str | None = None) -> int | None:
    """Return the time of `text`: `NO_TIME` if it is empty, and None if it is invalid or ambiguous.

    `date_format` is as in `ReadOptions`.
    """
    return parse_times(pa.chunked_array([[text]]), date_format, allow_periods=True)[0][0].as_py()


def parse_formatted_time(text: str | None) -> int:
    """Return the time that `format_time` writes as `text`, or `NO_TIME` if `text` is empty or None."""
    if not text:
        return NO_TIME
    return FIRST_STEP_TIME + int(text) if text.isdigit() else date.fromisoformat(text).toordinal()


def detect_date_format(texts: pa.ChunkedArray) -> str | None:
    """Return "steps" if the time cells `texts` are integers too small to be years or serial dates, else None."""
    distinct = pc.unique(texts)
    distinct = distinct.filter(pc.not_equal(distinct, ""))
    if not pc.all(pc.match_substring_regex(distinct, r"^\d{1,18}(?:\.0)?$")).as_py():
        return None
    numbers = np.asarray(distinct.cast(pa.float64()))
    return "steps" if numbers.min() <= _MAX_FIRST_STEP or numbers.max() < _MIN_YEAR else None


def check_time_kinds(times: np.ndarray, source: str) -> None:
    """Raise an `InputError` that names `source` if `times` has both dates and time steps."""
    is_step = times >= FIRST_STEP_TIME
    if is_step.any() and len(days := times[~is_step & (times != NO_TIME)]):
        raise InputError(
            f"{source} mixes time steps, such as {times.max() - FIRST_STEP_TIME}, with dates, such as "
            f"{date.fromordinal(days[0])}. If every time is an integer step, add --date-format steps."
        )


def parse_times(texts: pa.ChunkedArray, date_format: str | None, *, allow_periods: bool) -> tuple[pa.ChunkedArray, str]:
    """Return the times of `texts`, null where a text is invalid or ambiguous, and the error message for those.

    `date_format` is as in `ReadOptions`. A partial date gives its first day, and an interval its start, or its end if
    the start is unknown. A bare year is a date only with `allow_periods=True`.
    """
    if not (date_format and "%" in date_format):
        texts = (
            pc.replace_substring_regex(texts, _TIME_OF_DAY, "")
            if pc.any(pc.match_substring(texts, ":")).as_py()
            else texts
        )
    distinct = pc.unique(texts)
    distinct_texts = distinct.to_pylist()
    days_by_format = [
        [_parse_cell(text, candidate, allow_periods) for text in distinct_texts]
        for candidate in ([date_format] if date_format else _FIELD_ORDERS)
    ]
    # One date such as 13/05/2014 determines the field order of the whole column.
    days = min(days_by_format, key=lambda days: days.count(None))
    remedy = (
        f"this is not a date. {DATE_FORM} Or say how they are written, as in --date-format %d/%m/%y, %Y for years, "
        "excel, unix, or steps for integer time steps."
    )
    if date_format == "steps" or (distinct_texts and distinct_texts[0].startswith(STEP_PREFIX)):
        remedy = (
            f"a time step must be an integer from 0 to {_MAX_STEP:,}. Renumber the steps, or for seconds since 1970 "
            "add --date-format unix."
        )
    if days_by_format[0] != days_by_format[-1] and days_by_format[0].count(None) == days_by_format[-1].count(None):
        days = [
            day_first if day_first == month_first else None
            for day_first, month_first in zip(*days_by_format, strict=True)
        ]
        remedy = "the day or the month could come first in this date. Add --date-format day-first or month-first."
    return pa.array(days, pa.int32()).take(pc.index_in(texts, distinct)), remedy


def _parse_cell(text: str, date_format: str, allow_periods: bool) -> int | None:
    if text and (date_format == "steps" or text.startswith(STEP_PREFIX)):
        match = _STEP.fullmatch(text)
        return FIRST_STEP_TIME + int(float(match[1])) if match and float(match[1]) <= _MAX_STEP else None
    day = _parse_day(text, date_format, allow_periods)
    if day is not None or not (match := _INTERVAL.fullmatch(text)):
        return day
    start, end = (
        _parse_day(bound if bound and bound[0] in "0123456789#-" else "", date_format, True) for bound in match.groups()
    )
    return None if start is None or end is None or NO_TIME < end < start else start or end or None


def _parse_partial_date(sign: str, year: str, month: str, day: str | None) -> int | None:
    """Return the first day that the fields allow: `NO_TIME` if the year is unknown or before year 1."""
    has_unknown_digit = _UNKNOWN_DIGIT.search(year + month + (day or ""))
    if not has_unknown_digit and len(year) < (3 if day else 4):  # 14-05-13 has no certain field order
        return None
    first_year, first_month, first_day = (int(_UNKNOWN_DIGIT.sub("0", field or "0")) for field in (year, month, day))
    if sign == "-" or not year[0].isdigit() or not first_year:
        return NO_TIME
    return date(first_year, first_month or 1, first_day or 1).toordinal()


def _parse_day(text: str, date_format: str, allow_periods: bool) -> int | None:
    if not text:
        return NO_TIME
    with suppress(ValueError, OverflowError):
        if date_format in _EPOCHS:
            epoch, units_per_day = _EPOCHS[date_format]
            return date.fromordinal(epoch.toordinal() + int(float(text) // units_per_day)).toordinal()
        if "%" in date_format:
            return datetime.strptime(text, date_format).toordinal()
        if match := _PARTIAL_DATE.fullmatch(text):
            return _parse_partial_date(*match.groups())
        if match := _YEAR_FIRST.fullmatch(text):
            return date(*(int(part) for part in match.groups() if part)).toordinal()
        if match := _YEAR_LAST.fullmatch(text):
            day, month = (int(part) for part in match.groups()[:2][:: 1 if date_format == "day-first" else -1])
            return date(int(match[3]), month, day).toordinal()
        if allow_periods and re.fullmatch(r"\d{4}(?:\.0+)?", text):
            return date(int(text[:4]), 1, 1).toordinal()
        if len(text) < _MAX_DATE_CHARACTERS and re.search(r"[A-Za-z]{3}", text) and re.search(r"\d{4}", text):
            # dateutil fills missing fields from `default`, so a field is given if two defaults agree on it.
            first_result, second_result = (
                parse(text, default=datetime(year, day, day)).date() for year, day in ((2000, 1), (2001, 2))
            )
            has_month = (first_result.year, first_result.month) == (second_result.year, second_result.month)
            return first_result.toordinal() if has_month else None
    return None
