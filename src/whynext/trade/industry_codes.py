"""Normalizes hierarchical industry codes, such as KSIC and NAICS, where a prefix is an ancestor, and names them."""

import re

import polars as pl

from whynext.utils.progress import FitLog

_CODE_PATTERN = re.compile(r"([A-Z]?)(\d{2,8})")
_MIN_DIGIT_COUNT = 2
AMBIGUOUS_ZERO = "(0)"
"""The prefix of a code that may have lost a leading zero. Such a code has no ancestors."""


def normalize_codes(values: pl.Series) -> pl.Series:
    """Convert codes such as "c 25111" and "C25.111" to "C25111". Other text is unchanged."""
    value = pl.first()
    is_code = value.str.contains(r"^[A-Za-z]?[ -]?\d\d[\d.]*$")
    normalized = value.str.replace_all(r"[ .-]", "").str.to_uppercase()
    return values.to_frame().select(pl.when(is_code).then(normalized).otherwise(value)).to_series()


def list_code_ancestors(code: str) -> list[str]:
    """Return `code`, followed by its ancestors: C2511, C251, C25, C."""
    match = _CODE_PATTERN.fullmatch(code)
    if match is None:
        return [code]
    section, digits = match.groups()
    ancestors = [section + digits[:end] for end in range(len(digits), _MIN_DIGIT_COUNT - 1, -1)]
    if section:
        ancestors.append(section)
    return ancestors


def list_zero_prefixed_codes(code: str) -> list[str]:
    """Return the ids that a fit may have given to `code` if it lost a leading zero: 01110 and (0)1110 for 1110."""
    return [f"0{code}", AMBIGUOUS_ZERO + code] if code.isdecimal() else []


def get_major_industries(codes: pl.Series) -> pl.Series:
    """Return the two-digit ancestor of each of `codes`. Other text is unchanged."""
    return codes.str.replace(r"^([A-Z]?\d\d)\d{1,6}$", "$1")


def build_code_keys(codes: pl.Series) -> pl.Series:
    """Return join keys without KSIC's section letter (code tables omit it) or CPV's check digit (invoices may)."""
    return normalize_codes(codes).str.replace(r"^[A-Z](\d+)$", "$1").str.replace(r"^(\d{8})-\d$", "$1")


def _adapt_to_stripped_zeros(
    keys: pl.DataFrame, code_table: pl.DataFrame, used_codes: pl.Series
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return `keys` and `code_table`, adapted to a code table that may have lost its leading zeros."""
    key = pl.col("key")
    if code_table["key"].str.contains(r"^\d$").any():
        # In a hierarchy without zeros, 011 and 11 are both 11, and either name may be the wrong one.
        key_columns = pl.selectors.by_name("key", "revision", require_all=False)
        code_table = code_table.filter(pl.struct(key_columns).is_unique())
    stripped_key = key.str.strip_prefix("0").str.strip_prefix(AMBIGUOUS_ZERO)
    is_used = pl.col("code").is_in(used_codes.implode())
    return keys.with_columns(key=pl.when(is_used).then(stripped_key).otherwise(key)), code_table


def find_code_names(code_table: pl.DataFrame, used_codes: pl.Series, fit_log: FitLog) -> pl.DataFrame:
    """Return `code` and `name` for `used_codes` and their ancestors, preferring the revision with the most matches."""
    ancestors = {ancestor for code in used_codes for ancestor in list_code_ancestors(code)}
    codes = pl.Series("code", sorted(ancestors), dtype=pl.String)
    code_table = code_table.with_columns(key=build_code_keys(code_table["code"]), name="code_name").drop("code")
    keys = codes.to_frame().with_columns(key=build_code_keys(codes))
    if not code_table["key"].str.starts_with("0").any():
        keys, code_table = _adapt_to_stripped_zeros(keys, code_table, used_codes)
    matches = keys.join(code_table, on="key", maintain_order="left_right")
    if not used_codes.is_in(matches["code"].implode()).any():
        matches = matches.clear()  # Matches of ancestors alone are coincidental.
    if "revision" in matches.columns and matches["revision"].n_unique() > 1:
        match_counts = matches.group_by("revision", maintain_order=True).len()
        revision = match_counts["revision"][match_counts["len"].arg_max() or 0]
        fit_log.add(
            f"Industries take their names from revision {revision} of the code table, which knows most of them."
        )
        matches = matches.sort(pl.col("revision") != revision, maintain_order=True)
    matches = matches.unique("code", keep="first", maintain_order=True).select("code", "name")
    unnamed_codes = used_codes.filter(~used_codes.is_in(matches["code"].implode())).sort()
    if len(unnamed_codes):
        fit_log.add(
            f"The code table has no name for {len(unnamed_codes):,} of the {len(used_codes):,} industries, "
            f"such as {unnamed_codes[0]!r}."
        )
    return matches
