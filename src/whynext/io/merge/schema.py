"""The columns and states that the merge of invoices and orders works on.

The merge converts sales, voids and the saved history to one table of *entries* with these columns:

    row       Unique index. The sales come first, in the order of the saved rows and then of the files.
    source    Index of the file, or SAVED_SOURCE.
    state     A `State`.
    issuer, number, party, time, item, amount
              The document line. `party` is the buyer or the user.
    key       Hash of `issuer` and `number`. It is not stable across Polars versions and is never saved.
    void_scope
              For a void, its `VoidScope`.
"""

from dataclasses import dataclass
from datetime import timedelta
from enum import StrEnum

import polars as pl

from whynext.io.reader import VOID_SCOPE
from whynext.io.readers.documents import IS_CONTINUED, IS_ORDER

SAVED_SOURCE = -1
LINE_FIELDS = ("item", "amount")
DETAIL_PREFIX = "detail:"
# A void may carry the date of the cancellation. Further apart than this, equal numbers are separate documents.
MAX_DATE_GAP = timedelta(days=90)
BOOKKEEPING_COLUMNS = ("source", IS_CONTINUED, IS_ORDER)


class State(StrEnum):
    """What an entry is. The values from VOID on are saved in the history table."""

    INCOMING = "incoming"
    """A sale in the file that is being merged."""
    INCOMING_VOID = "incoming void"
    ACTIVE = "active"
    """A sale from an earlier file that still counts."""
    VOID = "void"
    """A void row from an earlier file."""
    VOIDED = "voided"
    """A sale that a void removed."""
    REPLACED = "replaced"
    """A sale that a correction or a restatement removed."""
    BOUNDARY = "boundary"
    """Marks the first or last document of a file, which may have more lines in another file."""
    ASSEMBLED = "assembled"
    """Marks a document whose active lines are not those of one file."""
    CONTINUED = "continued"
    """Marks a document whose status is on a first line that its file lacks."""
    REASSIGNED = "reassigned"
    """Marks a document whose party was corrected."""


MARKER_STATES = (State.BOUNDARY, State.ASSEMBLED, State.CONTINUED, State.REASSIGNED)
ENTRY_DTYPES = pl.Schema(
    {
        "issuer": pl.String(),
        "number": pl.String(),
        "party": pl.String(),
        "time": pl.Datetime("us"),
        "item": pl.String(),
        "amount": pl.Float64(),
        VOID_SCOPE: pl.String(),
    }
)


@dataclass(frozen=True)
class DocumentSchema:
    """Where one job's rows hold the parts of a document."""

    noun: str
    table: str
    """The name of the table of sales among a model's rows."""
    issuer: str | None
    number: str
    party: str
    time: str
    number_is_session: bool = False
    """Whether the number is a session id, which the history may hold only as a digest."""

    @property
    def column_names(self) -> dict[str, str]:
        """The job's column name for each entry column."""
        names = {"number": self.number, "party": self.party, "time": self.time, "item": "item", "amount": "amount"}
        if self.issuer:
            names["issuer"] = self.issuer
        return names


INVOICE_SCHEMA = DocumentSchema("invoice", "lines", issuer="supplier", number="invoice", party="buyer", time="date")
ORDER_SCHEMA = DocumentSchema(
    "order", "events", issuer=None, number="session", party="user", time="time", number_is_session=True
)


def select_entry_columns(frame: pl.DataFrame, names: dict[str, str]) -> pl.DataFrame:
    """Return the ENTRY_DTYPES columns of `frame`, read from the columns in `names`. Absent ones are null."""
    columns = []
    for name, dtype in ENTRY_DTYPES.items():
        source_name = names.get(name, name)
        if source_name in frame.columns:
            columns.append(frame[source_name].cast(dtype).alias(name))
        else:
            columns.append(pl.repeat(None, frame.height, dtype=dtype, eager=True).alias(name))
    return pl.DataFrame(columns)


def build_entries(rows: pl.DataFrame, schema: DocumentSchema) -> pl.DataFrame:
    """Return the entry columns and `source` for a job's `rows`. `number` is null where a row is of no document."""
    entries = select_entry_columns(rows, schema.column_names).with_columns(rows["source"])
    if not schema.number_is_session:
        return entries
    # Rows that were saved without IS_ORDER may be orders, unless they are views or carts.
    may_be_order = pl.col("event").fill_null("purchase") == "purchase" if "event" in rows.columns else pl.lit(True)
    is_order = rows.select(pl.col(IS_ORDER).fill_null(may_be_order)).to_series()
    return entries.with_columns(pl.when(is_order).then("number").alias("number"))


def add_keys(entries: pl.DataFrame) -> pl.DataFrame:
    """Return the `entries` that have a number, with their `key`."""
    return entries.drop_nulls("number").with_columns(key=hash_columns("issuer", "number"))


def hash_columns(*columns: str | pl.Expr) -> pl.Expr:
    """Return a 64-bit hash of `columns`, in which nulls are equal."""
    fields = [pl.col(column) if isinstance(column, str) else column for column in columns]
    return pl.struct(field.alias(str(index)) for index, field in enumerate(fields)).hash()


def has_state(*states: State) -> pl.Expr:
    """Return whether an entry is in one of `states`."""
    return pl.col("state").is_in([state.value for state in states])


def set_state(entries: pl.DataFrame, state: State) -> pl.DataFrame:
    """Return `entries` in `state`."""
    return entries.with_columns(state=pl.lit(state.value))


def is_among(column: str, other: pl.DataFrame) -> pl.Expr:
    """Return whether the value in `column` occurs in the same column of `other`."""
    return pl.col(column).is_in(other[column].implode())
