"""Company master data: names, categorical attributes, and the detection and merging of duplicate ids."""

import polars as pl

from whynext.data.vocabulary import Vocabulary
from whynext.errors import InputError
from whynext.io.parsing.values import parse_numbers
from whynext.io.reader import ATTRIBUTE_PREFIX
from whynext.text.entity_resolution import find_name_variants
from whynext.utils.progress import FitLog

TRADE_SIDES = ("supplier", "buyer")
_MAX_LOW_CARDINALITY = 20
_MIN_NUMERIC_FRACTION = 0.9
# Telephone numbers and postcodes are numeric too, but their lengths hardly vary.
_MAX_CODE_LENGTH_COUNT = 2


def build_company_vocabulary(companies: pl.DataFrame) -> Vocabulary:
    """Return the ids of the company table, each with its most common name."""
    vocabulary = Vocabulary.from_columns(companies["company"])
    names = companies.get_column("company_name", default=companies["company"])
    return Vocabulary(vocabulary.ids, vocabulary.find_most_common_values(companies["company"], names))


def select_categorical_columns(companies: pl.DataFrame, fit_log: FitLog) -> pl.DataFrame:
    """Return `companies` without its high-cardinality attribute columns, and with quantities binned."""
    selected = companies.select(~pl.selectors.starts_with(ATTRIBUTE_PREFIX))
    dropped_names = []
    for column in companies.select(pl.selectors.starts_with(ATTRIBUTE_PREFIX)):
        cardinality = column.drop_nulls().n_unique()
        numbers = parse_numbers(column)
        is_quantity = (
            cardinality > _MAX_LOW_CARDINALITY
            and numbers.count() > _MIN_NUMERIC_FRACTION * column.count()
            and column.str.len_chars().n_unique() > _MAX_CODE_LENGTH_COUNT
        )
        if is_quantity:
            lower_bounds = 10 ** numbers.clip(1).log10().floor()
            bins = [_format_bin(lower_bound) for lower_bound in lower_bounds]
            selected = selected.with_columns(pl.Series(column.name, bins, pl.String))
        elif cardinality < column.count() and cardinality <= max(_MAX_LOW_CARDINALITY, column.count() // 2):
            selected = selected.with_columns(column)
        else:
            dropped_names.append(column.name.removeprefix(ATTRIBUTE_PREFIX))
    if dropped_names:
        fit_log.add(
            "These columns of the companies differ from firm to firm, and serve only to filter: "
            f"{', '.join(dropped_names)}."
        )
    return selected


def _format_bin(lower_bound: float | None) -> str | None:
    """Return the label of the order-of-magnitude bin that starts at `lower_bound`, such as "100 to 999"."""
    if lower_bound is None:
        return None
    if lower_bound > 1:
        return f"{lower_bound:,.0f} to {10 * lower_bound - 1:,.0f}"
    return "under 10"


def find_duplicate_companies(
    invoices: pl.DataFrame, companies: pl.DataFrame | None, canonical_ids: pl.DataFrame | None
) -> pl.DataFrame:
    """Return the ids in `invoices` or `companies` whose name matches that of another id.

    The columns are those of `find_name_variants`, with `merge` ("yes" or "no") instead of `certain`. An `id` of
    `canonical_ids` is preferred as the `same_as` of its group.
    """
    # Each source is ids, names, and the number of interactions that a row counts as.
    sources = [(invoices[side], invoices.get_column(f"{side}_name", default=invoices[side]), 1) for side in TRADE_SIDES]
    if companies is not None:
        sources.append((companies["company"], companies.get_column("company_name", default=companies["company"]), 0))
    name_counts = pl.concat(
        pl.DataFrame({"id": ids, "name": names}).group_by("id", "name").agg(interaction_count=pl.len() * weight)
        for ids, names, weight in sources
    ).sort("interaction_count", "name", descending=True, nulls_last=True)
    candidates = name_counts.group_by("id").agg(
        pl.col("name").drop_nulls().first(), pl.sum("interaction_count").cast(pl.Int64)
    )
    if canonical_ids is not None:
        max_count = len(TRADE_SIDES) * len(invoices)
        is_canonical = pl.col("id").is_in(canonical_ids["id"].implode())
        candidates = candidates.with_columns(pl.col("interaction_count") + max_count * is_canonical)
    should_merge = pl.when("certain").then(pl.lit("yes")).otherwise(pl.lit("no"))
    return find_name_variants(candidates).with_columns(merge=should_merge).drop("certain")


def resolve_merge_chains(merges: pl.DataFrame) -> pl.DataFrame:
    """Return `id` and `same_as`, with each chain of `merges` resolved to its last id by pointer jumping.

    Raises:
        InputError: If an id has two `same_as` values, or the merges form a cycle.
    """
    pairs = merges.select("id", "same_as").filter(pl.col("id") != pl.col("same_as")).unique(maintain_order=True)
    conflicting_ids = pairs["id"].filter(pairs["id"].is_duplicated())
    if len(conflicting_ids):
        raise InputError(
            f"The list of merges makes {conflicting_ids[0]!r} the same as two firms. Keep one of its rows."
        )
    for _ in range(len(pairs).bit_length()):
        pairs = pairs.with_columns(pl.col("same_as").replace(pairs["id"], pairs["same_as"]))
    cyclic_ids = pairs["id"].filter(pairs["same_as"].is_in(pairs["id"].implode()))
    if len(cyclic_ids):
        raise InputError(f"The list of merges leads from {cyclic_ids[0]!r} round in a circle. Delete one of its rows.")
    return pairs


def apply_merges(table: pl.DataFrame, merges: pl.DataFrame) -> pl.DataFrame:
    """Replace each merged `id` with its `same_as` in the company id columns of `table`."""
    id_columns = pl.selectors.by_name(*TRADE_SIDES, "company", require_all=False)
    return table.with_columns(id_columns.replace(merges["id"], merges["same_as"]))
