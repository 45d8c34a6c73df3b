from datetime import UTC, date, datetime, timedelta, timezone

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from whynext.io.parsing.datetimes import parse_datetimes
from whynext.io.parsing.values import is_negative, parse_numbers, parse_text

deterministic = settings(derandomize=True, deadline=None, max_examples=60)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["1,234", "1,234,567", "(5.50)", "7-", "\u22128", "1e3"], [1234, 1234567, -5.5, -7, -8, 1000]),
        (["1.234", "12,5", "1 000,25 EUR"], [1234, 12.5, 1000.25]),
        (["1.234", "0.125"], [1.234, 0.125]),
        (["£1,234", "-US$5", "3,000원", "\uff11\uff12"], [1234, -5, 3000, 12]),
        (["1,234", "5", "n/a", "", None], [None, 5, None, None, None]),
    ],
)
def test_parse_numbers_infers_the_decimal_mark(values, expected):
    assert parse_numbers(pl.Series(values)).to_list() == expected


def test_is_negative_works_with_an_ambiguous_decimal_mark():
    values = ["-1,234", "($1.234)", "5 CR", "-0.00", "-", "SKU-1", "1e-3", None]
    assert is_negative(pl.Series(values)).to_list() == [True] * 3 + [False] * 5


@deterministic
@given(st.lists(st.integers(-(10**11), 10**11), min_size=1, max_size=5), st.sampled_from([",.", ".,", " ,", "'."]))
def test_formatted_amounts_round_trip_with_any_separators(cents, separators):
    values = [f"{amount / 100:,.2f} €".translate(str.maketrans(",.", separators)) for amount in cents]
    assert parse_numbers(pl.Series(values)).to_list() == [amount / 100 for amount in cents]


@pytest.mark.parametrize(
    "value",
    [
        "2024-01-31 21:30",
        "2024-01-31T21:30:00.000Z",
        "2024-02-01T06:30:00+09:00",
        "2024-01-31 21:30:00 UTC",
        "31/01/2024 21:30:00",
        "1/31/24 9:30 PM",
        "31-Jan-24 21:30",
        "Wednesday, January 31st, 2024 at 9:30 p.m.",
        "2024년 1월 31일 오후 9:30",
        "2024. 1. 31. 21:30",
        "202401312130",
        1706736600,
        1706736600000,
        45322.895833333,
        datetime(2024, 1, 31, 21, 30, tzinfo=UTC).astimezone(timezone(timedelta(hours=9))),
    ],
)
def test_equivalent_datetime_formats_parse_to_the_same_value(value):
    assert parse_datetimes(pl.Series([value, None])).to_list() == [datetime(2024, 1, 31, 21, 30), None]


@pytest.mark.parametrize(
    ("values", "dates"),
    [
        (["01/02/2024", "13/02/2024"], [date(2024, 2, 1), date(2024, 2, 13)]),
        (["01/02/2024", "02/13/2024"], [date(2024, 1, 2), date(2024, 2, 13)]),
        (["01/02/2024", "03/03/2024", "soon"], [None, date(2024, 3, 3), None]),
        (["01/02/2024", "13/02/2024", "02/14/2024"], [None, date(2024, 2, 13), date(2024, 2, 14)]),
        (["01.02.2024"], [date(2024, 2, 1)]),
        (["24.01.05", "24.01.28"], [None, None]),
        (["05.01.24", "28.01.24"], [date(2024, 1, 5), date(2024, 1, 28)]),
    ],
)
def test_day_month_order_is_inferred_from_the_column_or_the_date_is_null(values, dates):
    assert parse_datetimes(pl.Series(values)).dt.date().to_list() == dates


@deterministic
@given(
    st.lists(st.dates(date(1990, 1, 1), date(2050, 1, 1)), min_size=1, max_size=6),
    st.sampled_from(["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%Y/%m/%d", "%Y%m%d", "%d %B %Y", "%b %d, %Y", "%d-%b-%y"]),
)
def test_formatted_date_round_trips_or_is_null_when_ambiguous(dates, date_format):
    parsed_dates = parse_datetimes(
        pl.Series([expected_date.strftime(date_format) for expected_date in dates])
    ).dt.date()
    for expected_date, actual in zip(dates, parsed_dates, strict=True):
        assert actual == expected_date or (actual is None and expected_date.day <= 12 and date_format.endswith("/%Y"))


def test_parse_text_decodes_entities_and_removes_tags():
    values = ["Tea &amp;amp; cake&nbsp;\n set", "cut&copy R&D; <3", "<p>Soft</p><br/>wool", " ", None]
    assert parse_text(pl.Series(values)).to_list() == ["Tea & cake set", "cut&copy R&D; <3", "Soft wool", None, None]


def test_yyyymm_column_is_parsed_unless_it_could_be_yymmdd():
    assert parse_datetimes(pl.Series(["201812", "201001"])).cast(pl.Date).cast(str).to_list() == [
        "2018-12-01",
        "2010-01-01",
    ]
    assert parse_datetimes(pl.Series(["201012", "201101"])).null_count() == 2
