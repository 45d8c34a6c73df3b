"""The `inspect` command, which shows how a fit would read the input files."""

from typing import Annotated

from typer import Argument

import whynext
from whynext.cli.options import Columns, DroppedRowsFile, Encoding, Locale, parse_column_options
from whynext.cli.output import sanitize_terminal_text, write_output


def inspect(
    sources: Annotated[list[str], Argument(metavar="FILE...", help="Any files that a fit takes, or patterns.")],
    columns: Columns = None,
    encoding: Encoding = None,
    locale: Locale = None,
    left_out: DroppedRowsFile = None,
) -> None:
    """Show how files will be read, and roughly what a fit will cost."""
    from whynext.utils.progress import log

    inspection = whynext.inspect(
        sources, columns=parse_column_options(columns), encoding=encoding, locale=locale, left_out=left_out
    )
    write_output(sanitize_terminal_text(str(inspection)) + "\n")
    if left_out:
        log.info(f"Wrote the rows left out to {left_out}.")
