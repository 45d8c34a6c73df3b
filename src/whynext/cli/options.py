"""Arguments and options that several commands share."""

from typing import Annotated

from typer import Argument, Option

from whynext.errors import InputError

# A str, because Path would drop a slash from a URL such as s3://bucket.
ModelDirectory = Annotated[str, Argument(metavar="DIR", help="A model folder.")]
Encoding = Annotated[str | None, Option(metavar="NAME", help="The text encoding, where it is not recognised.")]
OutputFile = Annotated[
    str | None,
    Option("--out", metavar="FILE", help="Write a .csv, .jsonl, .parquet or .xlsx file instead of printing."),
]
RowCount = Annotated[int, Option("-k", min=1, metavar="N", help="How many rows at most.")]
Seed = Annotated[int | None, Option(metavar="N", help="The random seed. Default: 0.")]
Device = Annotated[str | None, Option(metavar="D", help="cpu, cuda or auto (default).")]
QueryId = Annotated[str | None, Option("--for", metavar="KEY", help="A session, supplier or user of the fitted data.")]
Items = Annotated[
    list[str] | None, Option("--item", metavar="ID", help="An item of a new session or user. Repeat it, in order.")
]
Llm = Annotated[str | None, Option(metavar="NAME", help="The language model. Default: an embedded one.")]
LlmUrl = Annotated[
    str | None, Option(metavar="URL", help="An OpenAI-compatible server. Its key is read from WHYNEXT_LLM_KEY.")
]
Scorer = Annotated[
    str | None,
    Option(metavar="NAME", help="Judges relations: a flan-t5 model (default), vera, chat, or a tuned folder."),
]
Columns = Annotated[
    list[str] | None,
    Option(
        "--column", metavar="ROLE=NAME", help="Name a column that is not recognised. Repeatable, also for one role."
    ),
]
Locale = Annotated[str | None, Option(metavar="NAME", help="The one shop to read from Amazon M2's files, or all.")]
Cluster = Annotated[str | None, Option(metavar="ADDRESS", help="A Dask scheduler whose workers do the heavy work.")]
DroppedRowsFile = Annotated[
    str | None, Option(metavar="FILE", help="Write the rows that are not used, with their causes.")
]


def parse_column_options(columns: list[str] | None) -> dict[str, list[str]]:
    """Group the values of every `--column ROLE=NAME` by field, in the order given."""
    values_by_field: dict[str, list[str]] = {}
    for column in columns or []:
        field, separator, value = column.partition("=")
        if not separator:
            raise InputError(f"--column {column} lacks its role. Write it as ROLE=NAME, such as item={column}.")
        values_by_field.setdefault(field.strip(), []).append(value)
    return values_by_field
