"""Restores the leading zero that a spreadsheet strips from an industry code: 1110 for 01110.

Codes nest by prefix, so 1110 would put a farm under 11, beverages.
"""

from collections.abc import Set

import polars as pl

from whynext.io.parsing.values import map_unique_values
from whynext.trade.industry_codes import AMBIGUOUS_ZERO, build_code_keys, list_code_ancestors
from whynext.utils.formatting import format_count
from whynext.utils.progress import FitLog

_DIVISION_LENGTH = 2
_MAX_CODE_LENGTH = 8
# The two digits after the zero in the codes of ISIC (and so NACE, KSIC and UK SIC), US SIC and CPV.
_DIGITS_AFTER_ZERO = frozenset(
    {*range(11, 26), 27, 29, *range(30, 35), 51, 52, 61, 62, 71, 72, 74, 75, 76, 78, 80, 81, 83, 85, 89}
    | {*range(90, 94), 97, 99}
)
# NAICS has no code with a leading zero.
_NAICS_LENGTH = 6
_NAICS_SECTORS = frozenset({11, 21, 22, 23, 31, 32, 33, 42, 44, 45, 48, 49, *range(51, 57), 61, 62, 71, 72, 81, 92})
# A column mixes levels of the hierarchy if this fraction of its short codes cannot have lost a zero.
_MIN_GENUINE_FRACTION = 0.25


def restore_leading_zeros(
    tables: dict[str, pl.DataFrame], columns: pl.Expr, code_table: pl.DataFrame | None, fit_log: FitLog
) -> dict[str, pl.DataFrame]:
    """Restore the stripped zeros of industry codes, and mark the ambiguous codes so that they do not nest.

    Args:
        tables: Tables by name, with codes as `normalize_codes` returns them.
        columns: Selects the industry columns. Those of one name are treated as one column.
        code_table: The table of `--codes`, if any.
        fit_log: Receives the count of restored codes and of ambiguous ones.

    Returns:
        `tables`, with 1110 replaced by 01110 where the zero is evident, and by (0)1110 where it is ambiguous.
    """
    codes_by_column: dict[str, set[str]] = {}
    for table in tables.values():
        for column in table.select(columns):
            codes_by_column.setdefault(column.name, set()).update(_get_numeric_codes(column))
    used_codes = set().union(*codes_by_column.values())
    reference_codes = _get_reference_codes(code_table)
    tables = dict(tables)
    all_replacements: dict[str, str] = {}
    for column_name, codes in codes_by_column.items():
        replacements = find_code_replacements(codes, used_codes, reference_codes)
        all_replacements |= replacements
        for name, table in tables.items():
            if replacements and column_name in table.columns:
                tables[name] = table.with_columns(_replace_codes(table[column_name], replacements))
    _log_replacements(all_replacements, fit_log)
    return tables


def find_code_replacements(codes: Set[str], used_codes: Set[str], reference_codes: Set[str]) -> dict[str, str]:
    """Return the replacement for each code that has, or may have, lost a zero.

    A code that is more probably an ancestor code maps to itself.

    Args:
        codes: The distinct all-digit codes of one column.
        used_codes: Those of all columns.
        reference_codes: Those of the code table, or an empty set.
    """
    if codes.isdisjoint(reference_codes) and not any(f"0{code}" in reference_codes for code in codes):
        reference_codes = frozenset()  # The table is of another classification.
    restored = _find_stripped_codes(codes, used_codes, reference_codes)
    replacements = {code: f"0{code}" for code in restored}
    max_length = max((len(replacements.get(code, code)) for code in codes), default=0)
    short_codes = {code for code in codes - restored if _DIVISION_LENGTH <= len(code) < max_length}
    candidates = {code for code in short_codes if _may_be_stripped(code, reference_codes)}
    if not candidates:
        return replacements

    is_fixed_width = candidates == short_codes and all(len(code) == max_length - 1 for code in candidates)
    if restored:  # This column has lost zeros, so no candidate can be used unchanged.
        return replacements | {code: _add_zero_prefix(code, is_certain=is_fixed_width) for code in candidates}
    if any(code.startswith("0") for code in codes) or _is_naics(codes):
        return {}
    if not is_fixed_width and _mixes_levels(short_codes, candidates, used_codes):
        return {code: code for code in candidates - _get_ancestor_codes(used_codes)}
    divisions = {code[:_DIVISION_LENGTH] for code in used_codes if len(code) >= max_length}
    return {
        code: _add_zero_prefix(code, is_certain=is_fixed_width and code[:_DIVISION_LENGTH] not in divisions)
        for code in candidates
    }


def _find_stripped_codes(codes: Set[str], used_codes: Set[str], reference_codes: Set[str]) -> set[str]:
    """Return the codes that the code table, or else another row, has with a zero and not without."""
    unmatched_codes = {code for code in codes - reference_codes if not code.startswith("0")}
    stripped = {code for code in unmatched_codes if f"0{code}" in reference_codes}
    max_length = max(map(len, codes), default=0)
    if all(_may_be_stripped(code, reference_codes) for code in codes - stripped if len(code) < max_length):
        ancestor_codes = _get_ancestor_codes(used_codes)
        stripped |= {code for code in unmatched_codes - ancestor_codes if f"0{code}" in used_codes}
    return stripped


def _get_ancestor_codes(codes: Set[str]) -> set[str]:
    return {ancestor for code in codes for ancestor in list_code_ancestors(code)[1:]}


def _may_be_stripped(code: str, reference_codes: Set[str]) -> bool:
    if code.startswith("0"):
        return False
    if code in reference_codes:
        return f"0{code}" in reference_codes
    return int(code[:_DIVISION_LENGTH]) in _DIGITS_AFTER_ZERO


def _is_naics(codes: Set[str]) -> bool:
    has_naics_sectors = all(int(code[:_DIVISION_LENGTH]) in _NAICS_SECTORS for code in codes)
    return has_naics_sectors and max(map(len, codes)) == _NAICS_LENGTH


def _mixes_levels(short_codes: Set[str], candidates: Set[str], used_codes: Set[str]) -> bool:
    """Return whether the short codes are mostly ancestor codes. A single prefix match may be a coincidence."""
    if len(short_codes - candidates) >= _MIN_GENUINE_FRACTION * len(short_codes):
        return True
    ancestor_codes = _get_ancestor_codes(used_codes)
    prefix_count = len(short_codes & ancestor_codes)
    return prefix_count > 1 and prefix_count > len(short_codes - ancestor_codes)


def _add_zero_prefix(code: str, *, is_certain: bool) -> str:
    return f"0{code}" if is_certain else AMBIGUOUS_ZERO + code


def _get_numeric_codes(values: pl.Series) -> set[str]:
    unique_values = values.unique()
    return set(unique_values.filter(unique_values.str.contains(rf"^[0-9]{{1,{_MAX_CODE_LENGTH}}}$")))


def _get_reference_codes(code_table: pl.DataFrame | None) -> set[str]:
    """Return the table's codes, or none if the table may itself have lost its zeros."""
    if code_table is None:
        return set()
    codes = _get_numeric_codes(build_code_keys(code_table["code"]))
    has_zeros = any(code.startswith("0") for code in codes)
    # A hierarchy that lost its zeros has one-digit divisions.
    starts_at_divisions = min(map(len, codes), default=0) == _DIVISION_LENGTH
    return codes if has_zeros or starts_at_divisions else set()


def _replace_codes(column: pl.Series, replacements: dict[str, str]) -> pl.Series:
    return map_unique_values(column, lambda codes: codes.replace(replacements)).alias(column.name)


def _log_replacements(replacements: dict[str, str], fit_log: FitLog) -> None:
    ambiguous = sorted(code for code, replacement in replacements.items() if replacement.startswith(AMBIGUOUS_ZERO))
    restored = sorted(code for code, replacement in replacements.items() if replacement == f"0{code}")
    unchanged = sorted(code for code, replacement in replacements.items() if replacement == code)
    if unchanged:
        fit_log.add(
            f"The industry codes mix several levels, so short ones such as {unchanged[0]!r} are read as wider "
            "industries. If a spreadsheet removed leading zeros, export the codes again as text."
        )
    if restored:
        fit_log.add(
            f"Restored the leading zero of {format_count(len(restored), 'industry code')}, "
            f"such as {restored[0]!r} to {replacements[restored[0]]!r}."
        )
    if ambiguous:
        fit_log.add(
            f"{format_count(len(ambiguous), 'industry code')} may have lost a leading zero, such as {ambiguous[0]!r}, "
            f"which is kept as {replacements[ambiguous[0]]!r} and belongs to no wider industry. "
            "To nest such codes, give the classification with --codes, or write them with their section letter."
        )
