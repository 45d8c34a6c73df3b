"""Parses columns of dates and times. An ambiguous value is null, unless other values in its column resolve it."""

from collections.abc import Callable
from datetime import datetime
from functools import partial

import polars as pl

from whynext.io.parsing.values import evaluate_streaming, map_unique_values, parse_ids

_DATETIME_DTYPE = pl.Datetime("us")
_PROBE_ROW_COUNT = 10
_MIN_DATETIME = datetime(1900, 1, 1)
_MAX_DATETIME = datetime(2100, 1, 1)
_ISO_FORMATS = ("%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S", "%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M:%S UTC", "%Y-%m-%d")
_MONTH_PATTERN = "(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_TIME_OF_DAY_PATTERN = (
    r"(?:^|[t\s,]+|(?:at ))(?<meridiem_prefix>오전|오후)?\s*"
    r"(?<hour>\d{1,2}):(?<minute>\d\d)(?::(?<second>\d\d(?:[.,]\d+)?))?"
    r"\s*(?<meridiem_suffix>[ap])?(?:\.?m\.?)?"
    r"\s*(?:z|utc|gmt)?\s*(?:(?<offset_sign>[+-])(?<offset_hour>\d\d):?(?<offset_minute>\d\d)?)?$"
)
# The magnitude of a recent Unix timestamp identifies its unit: (minimum, maximum, microseconds per unit).
_UNIX_SECONDS = (1e8, 5e9, 1e6)
_UNIX_MILLISECONDS = (1e11, 5e12, 1e3)
_UNIX_MICROSECONDS = (1e14, 5e15, 1.0)
_UNIX_NANOSECONDS = (1e17, 5e18, 1e-3)
_EXCEL_SERIAL_OF_UNIX_EPOCH = 25569
_MIN_EXCEL_SERIAL = 30_000  # In 1982.
_MAX_EXCEL_SERIAL = 60_000  # In 2064.
_SECONDS_PER_DAY = 86_400
_MICROSECONDS_PER_SECOND = 1e6


def parse_datetimes(values: pl.Series) -> pl.Series:
    """Return naive datetimes. A value with a time zone or an offset is converted to UTC."""
    if isinstance(values.dtype, pl.Datetime) and values.dtype.time_zone:
        values = values.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    if values.dtype in (pl.Date, pl.Datetime):
        return values.cast(_DATETIME_DTYPE)
    # Fast path for a column in one format. Click timestamps rarely repeat, so deduplication would gain nothing.
    if values.dtype == pl.String or values.dtype.is_integer():
        parsers = _SINGLE_FORMAT_PARSERS if values.dtype == pl.String else [_parse_unix_timestamps]
        for parse in parsers:
            if parse(values.head(_PROBE_ROW_COUNT)).has_nulls():
                continue
            datetimes = parse(values)
            if datetimes.null_count() == values.null_count():
                return datetimes
    return map_unique_values(parse_ids(values), _parse_mixed_formats)


def combine_date_and_time(dates: pl.Series, times: pl.Series) -> pl.Series | None:
    """Concatenate `dates` and `times` as text, or return None if `times` is not a time-of-day column."""
    if times.dtype not in (pl.String, pl.Time):
        return None
    time_text = parse_ids(times).str.replace(r"^1899-12-3\d ", "")  # Excel's date for a time without one.
    if not time_text.str.contains(r"^(오전|오후)?\s*\d{1,2}:\d\d").all():
        return None
    date_text = parse_ids(dates).str.replace(r" 00:00:00(\.0+)?$", "")
    return (date_text + (" " + time_text).fill_null("")).alias(times.name)


def _parse_mixed_formats(text: pl.Series) -> pl.Series:
    """Apply each parser to the values that are still null. The fast, strict parsers come first."""
    datetimes = pl.Series(dtype=_DATETIME_DTYPE).extend_constant(None, text.len())
    for parse in (_parse_iso, _parse_numeric, _parse_free_form):
        is_unparsed = datetimes.is_null()
        if is_unparsed.any():
            datetimes = datetimes.scatter(is_unparsed.arg_true(), parse(text.filter(is_unparsed)))
    return datetimes


def _parse_iso(text: pl.Series) -> pl.Series:
    """Parse ISO 8601 datetimes with optional fractional seconds and no numeric offset."""
    iso_text = pl.first().str.extract(r"^(?:19|20)\d\d-.*", 0).str.replace("T", " ", literal=True).str.strip_suffix("Z")
    parsed = iso_text.str.to_datetime("%Y-%m-%d %H:%M:%S%.f", time_unit="us", strict=False, cache=False)
    return text.to_frame().select(parsed).to_series()


def _parse_with_format(datetime_format: str, text: pl.Series) -> pl.Series:
    is_date_only = "%H" not in datetime_format
    parsed = pl.first().str.to_datetime(datetime_format, time_unit="us", strict=False, cache=is_date_only)
    datetimes = evaluate_streaming(text, parsed).to_series().alias(text.name)
    return datetimes.set(~datetimes.is_between(_MIN_DATETIME, _MAX_DATETIME), None)


def _parse_unix_timestamps(values: pl.Series) -> pl.Series:
    """Parse integer Unix timestamps in seconds or milliseconds."""
    number = pl.first().cast(pl.Int64, strict=False)
    microseconds = pl.coalesce(
        pl.when(number.is_between(int(minimum), int(maximum))).then(number * int(scale))
        for minimum, maximum, scale in (_UNIX_SECONDS, _UNIX_MILLISECONDS)
    )
    is_compact_datetime = number.is_between(1900_00_00_00_00, 2100_00_00_00_00)  # Such as 202401310930.
    return values.to_frame().select(pl.when(~is_compact_datetime).then(microseconds).cast(_DATETIME_DTYPE)).to_series()


_SINGLE_FORMAT_PARSERS: list[Callable[[pl.Series], pl.Series]] = [
    *(partial(_parse_with_format, datetime_format) for datetime_format in _ISO_FORMATS),
    _parse_iso,
    _parse_unix_timestamps,
]


def _parse_numeric(values: pl.Series) -> pl.Series:
    """Parse compact dates (202401, 20240131, 20240131093000), Unix timestamps and Excel serial dates."""
    text = pl.col("text")
    number = pl.col("number")
    compact_digits = text.str.extract(r"^(?:19|20)\d{6}(?:\d{4}|\d{6})?$", 0).str.pad_end(14, "0")
    compact_datetime = compact_digits.str.to_datetime("%Y%m%d%H%M%S", time_unit="us", strict=False)

    # 201012 could be YYMMDD, but not in a column that also has 201812.
    is_month_column = text.str.contains(r"^(?:19|20)\d\d(?:0[1-9]|1[0-2])$").all() & text.str.slice(2, 2).gt("12").any()
    month_start = (pl.when(is_month_column).then(text) + "01").str.to_datetime("%Y%m%d", time_unit="us", strict=False)

    microseconds = [
        pl.when(number.is_between(minimum, maximum)).then(number * scale)
        for minimum, maximum, scale in (_UNIX_SECONDS, _UNIX_MILLISECONDS, _UNIX_MICROSECONDS, _UNIX_NANOSECONDS)
    ]
    is_excel_column = number.is_between(_MIN_EXCEL_SERIAL, _MAX_EXCEL_SERIAL).all()
    excel_seconds = ((number - _EXCEL_SERIAL_OF_UNIX_EPOCH) * _SECONDS_PER_DAY).round()
    microseconds.append(pl.when(is_excel_column).then(excel_seconds * _MICROSECONDS_PER_SECOND))
    timestamp = pl.coalesce(microseconds).round().cast(pl.Int64, strict=False).cast(_DATETIME_DTYPE)

    frame = pl.DataFrame({"text": values, "number": values.cast(pl.Float64, strict=False)})
    return frame.select(pl.coalesce(compact_datetime, month_start, timestamp)).to_series()


def _parse_free_form(text: pl.Series) -> pl.Series:
    """Parse a date in any format of `_parse_dates`, followed by an optional time of day and UTC offset."""
    text = text.str.to_lowercase()
    dates = map_unique_values(text.str.replace(_TIME_OF_DAY_PATTERN, ""), _parse_dates)
    time_groups = text.str.extract_groups(_TIME_OF_DAY_PATTERN).struct.unnest()

    def parse_group(name: str) -> pl.Expr:
        return pl.col(name).str.replace(",", ".").cast(pl.Float64, strict=False).fill_null(0)

    meridiem = pl.coalesce("meridiem_prefix", "meridiem_suffix")
    is_pm = meridiem.is_in(["p", "오후"])
    hour = pl.when(meridiem.is_null()).then(parse_group("hour")).otherwise(parse_group("hour") % 12 + 12 * is_pm)
    minute = parse_group("minute")
    offset_sign = pl.when(pl.col("offset_sign") == "-").then(-1).otherwise(1)
    offset_minutes = (60 * parse_group("offset_hour") + parse_group("offset_minute")) * offset_sign
    seconds = pl.when(hour <= 24, minute < 60).then(60 * (60 * hour + minute - offset_minutes) + parse_group("second"))
    since_midnight = pl.duration(microseconds=(seconds * _MICROSECONDS_PER_SECOND).round().cast(pl.Int64))
    return time_groups.select(pl.lit(dates).cast(_DATETIME_DTYPE) + since_midnight).to_series()


def _parse_dates(text: pl.Series) -> pl.Series:
    """Parse lowercase dates with any separators, inferring the order of day and month from the entire column."""
    text = text.str.replace(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\W*", "").str.replace(r"(\d)(st|nd|rd|th)\b", "$1")
    tokens = text.str.replace(r"\bof\b", "").str.extract_all(r"[0-9]+|[a-z]{3,}")
    tokens = tokens.list.eval(pl.element().str.replace(r"^([a-z]{3}).*", "$1"))
    frame = pl.DataFrame({"tokens": tokens.list.join(" "), "is_dotted": text.str.contains(r"^\d+\. ?\d+\.")})

    def parse_matching(pattern: str, *date_formats: str) -> pl.Expr:
        match = pl.col("tokens").str.extract(f"^{pattern}$", 0)
        return pl.coalesce(match.str.to_date(date_format, strict=False) for date_format in date_formats)

    day_and_month_name = rf"(?:\d\d? {_MONTH_PATTERN}|{_MONTH_PATTERN} \d\d?)"
    with_short_year = r"\d\d? \d\d? \d\d"
    with_full_year = r"\d\d? \d\d? [12]\d{3}"
    frame = frame.with_columns(
        unambiguous=pl.coalesce(
            parse_matching(r"[12]\d{3} \w+ \d\d?", "%Y %m %d", "%Y %b %d"),
            parse_matching(rf"{day_and_month_name} \d{{4}}", "%d %b %Y", "%b %d %Y"),
            parse_matching(rf"{day_and_month_name} \d\d", "%d %b %y", "%b %d %y"),
        ),
        dmy=pl.coalesce(parse_matching(with_full_year, "%d %m %Y"), parse_matching(with_short_year, "%d %m %y")),
        mdy=pl.coalesce(parse_matching(with_full_year, "%m %d %Y"), parse_matching(with_short_year, "%m %d %y")),
        ymd=parse_matching(with_short_year, "%y %m %d"),
    )
    dmy = pl.col("dmy")
    mdy = pl.col("mdy")
    ymd = pl.col("ymd")
    has_mdy_evidence = (mdy.is_not_null() & dmy.is_null()).any()
    has_dmy_evidence = (dmy.is_not_null() & mdy.is_null()).any() | (pl.col("is_dotted").any() & ~has_mdy_evidence)
    year_last = (
        pl.when(dmy.is_null() | mdy.is_null() | (dmy == mdy))
        .then(pl.coalesce(dmy, mdy))
        .when(has_dmy_evidence != has_mdy_evidence)
        .then(pl.when(has_dmy_evidence).then(dmy).otherwise(mdy))
    )
    # 24/01/05 and 24/01/28 are more likely days of one month than 24 January of two distant years.
    may_be_ymd = (ymd.count() >= year_last.count()) & (ymd.max() - ymd.min() < year_last.max() - year_last.min())
    return frame.select(pl.coalesce("unambiguous", pl.when(~may_be_ymd.fill_null(False)).then(year_last))).to_series()
