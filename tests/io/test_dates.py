"""Partial dates, intervals and integer time steps."""

from datetime import date

import numpy as np
import pyarrow as pa
import pytest

from kgc_ray.errors import InputError
from kgc_ray.graph.facts import TIME_BITS, format_time
from kgc_ray.io.dates import check_time_kinds, detect_date_format, parse_formatted_time, parse_time


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1987", "1987-01-01"),
        ("1987-06", "1987-06-01"),
        ("1987-06-##", "1987-06-01"),
        ("1987-XX-XX", "1987-01-01"),
        ("18##-##-##", "1800-01-01"),
        ("768-##-##", "0768-01-01"),
        ("+1987-00-00T00:00:00Z", "1987-01-01"),
        ("####-##-##", ""),
        ("-431-##-##", ""),
        ("1987-06-05/1990-01-01", "1987-06-05"),
        ("[1987, 1990]", "1987-01-01"),
        ("1987-1990", "1987-01-01"),
        ("1987 to present", "1987-01-01"),
        ("../1990-02-03", "1990-02-03"),
    ],
)
def test_a_partial_date_or_an_interval_gives_its_first_day(text, expected):
    assert format_time(parse_time(text)) == expected


@pytest.mark.parametrize("text", ["14-05-13", "1987-13", "1987-02-30", "1990/1987", "1987/06", "12", "/", "1234,5"])
def test_an_invalid_or_ambiguous_time_is_rejected(text):
    assert parse_time(text) is None


@pytest.mark.parametrize("text", ["0", "1987", "542243"])
def test_a_time_step_keeps_its_number(text):
    time = parse_time(text, "steps")
    assert date.max.toordinal() < time < 2**TIME_BITS
    assert format_time(time) == text
    assert parse_formatted_time(text) == time


@pytest.mark.parametrize("text", ["542244", "-1", "1.5", "2014-05-13", "9" * 400])
def test_a_time_step_is_an_integer_in_range(text):
    assert parse_time(text, "steps") is None


@pytest.mark.parametrize(
    ("texts", "expected"),
    [(["0", "", "4800"], "steps"), (["300", "365"], "steps"), (["768", "1987"], None), (["41772"], None), ([""], None)],
)
def test_only_small_integers_are_detected_as_time_steps(texts, expected):
    assert detect_date_format(pa.chunked_array([texts])) == expected


def test_time_steps_and_dates_cannot_be_mixed():
    step, day = parse_time("7", "steps"), parse_time("1987")
    check_time_kinds(np.array([0, step]), "graph")
    with pytest.raises(InputError, match=r"such as 7, with dates, such as 1987-01-01.*--date-format steps"):
        check_time_kinds(np.array([day, step]), "graph")
