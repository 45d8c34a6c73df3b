"""How a file numbers and arranges its documents, which decides what a difference between two files proves."""

from dataclasses import asdict, dataclass

import polars as pl

from whynext.io.merge.schema import MAX_DATE_GAP, add_keys, hash_columns
from whynext.io.readers.documents import IS_CONTINUED

SAMPLE_ROW_COUNT = 20_000
# Real exports have a few irregular documents. Above these fractions, the irregularity is the file's convention.
_MAX_INTERLEAVED_FRACTION = 0.1
_MAX_REUSED_FRACTION = 0.01


@dataclass(frozen=True)
class Layout:
    """The conventions that some file has shown. The field names are saved column names."""

    is_interleaved: bool = False
    """The lines of a document are not adjacent, so the end of a file may split any document."""
    repeats_items: bool = False
    """A document may have several lines of one item."""
    shares_numbers: bool = False
    """Several parties have the same number at the same time."""
    reuses_numbers: bool = False
    """One party has the same number on several days, as with a contract's installments."""

    def __or__(self, other: Layout) -> Layout:
        return Layout(**{name: value or getattr(other, name) for name, value in asdict(self).items()})


@dataclass(frozen=True)
class FileProfile:
    """The layout of one file, and its entries at which a document may have been truncated."""

    layout: Layout
    is_purchase_ledger: bool
    """One party buys from several issuers, so the numbers may be the party's own."""
    first: pl.DataFrame
    """The first entry with a number, if any."""
    last: pl.DataFrame
    continued: pl.DataFrame
    """`first`, if its status is in another file."""


def profile_file(sales: pl.DataFrame) -> FileProfile:
    """Return the profile of a file from the entries of its `sales`. The layout is measured on the first rows."""
    has_number = sales["number"].is_not_null()
    numbered = sales if has_number.all() else sales.filter(has_number)
    sample = add_keys(numbered.head(SAMPLE_ROW_COUNT))
    first = sample.head(1)
    return FileProfile(
        layout=_measure_layout(sample),
        is_purchase_ledger=sample["party"].n_unique() == 1 and sample["issuer"].n_unique() > 1,
        first=first,
        last=add_keys(numbered.tail(1)),
        continued=first.filter(IS_CONTINUED),
    )


def is_split(*group: str) -> pl.Expr:
    """Return whether other rows lie between the first and the last `row` of an entry's `group`."""
    row = pl.col("row")
    return row.max().over(group) - row.min().over(group) >= pl.len().over(group)


def _measure_layout(sample: pl.DataFrame) -> Layout:
    if sample.is_empty():
        return Layout()
    sample = sample.with_columns(document=hash_columns("key", "party", "time"))
    repeats_items = sample.select(hash_columns("document", "item").n_unique()).item() < sample.height
    documents = sample.with_columns(is_split=is_split("document"), line_count=pl.len().over("document"))
    documents = documents.unique("document")
    time = pl.col("time")
    time_span = time.max().over("key", "party") - time.min().over("key", "party")
    fractions = documents.select(
        interleaved=pl.col("is_split").filter(pl.col("line_count") > 1).mean(),
        shared=(pl.len().over("key", "time") > 1).mean(),
        reused=time_span.dt.total_days().is_between(1, MAX_DATE_GAP.days).mean(),
    ).fill_null(0)
    return Layout(
        is_interleaved=fractions["interleaved"].item() > _MAX_INTERLEAVED_FRACTION,
        repeats_items=repeats_items,
        shares_numbers=fractions["shared"].item() > _MAX_REUSED_FRACTION,
        reuses_numbers=fractions["reused"].item() > _MAX_REUSED_FRACTION,
    )
