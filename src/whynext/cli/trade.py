"""The commands that query the trade graph of a prospects model."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import whynext
from whynext.cli.options import ModelDirectory, OutputFile, RowCount
from whynext.cli.output import output_table

Buyer = Annotated[str, Argument(metavar="BUYER", help="Its id.")]


def list_similar_buyers(
    model_directory: ModelDirectory, buyer: Buyer, k: RowCount = 10, output_path: OutputFile = None
) -> None:
    """The buyers most like one buyer."""
    output_table(whynext.load(model_directory).trade.similar(buyer, k), output_path)


def recommend_suppliers(
    model_directory: ModelDirectory, buyer: Buyer, k: RowCount = 10, output_path: OutputFile = None
) -> None:
    """The best new suppliers for a buyer."""
    output_table(whynext.load(model_directory).trade.suppliers(buyer, k), output_path)


def list_words(model_directory: ModelDirectory, output_path: OutputFile = None) -> None:
    """The new words found in item names. Review the column keep, then fit again with --words."""
    output_table(whynext.load(model_directory).trade.words(), output_path)


def list_name_variants(model_directory: ModelDirectory, output_path: OutputFile = None) -> None:
    """Ids that look like one firm. Review the column merge, then fit again with --merge."""
    output_table(whynext.load(model_directory).trade.spellings(), output_path)


def run_study(
    model_directory: ModelDirectory,
    out: Annotated[Path, Option(metavar="FILE.html", help="The report to write.")],
    seeds: Annotated[int, Option(min=1, metavar="N", help="How many random splits each figure is the mean of.")] = 5,
) -> None:
    """Which relations and keywords help on your invoices, as a report with plots. It fits several models a seed."""
    from whynext.utils.progress import log

    tables = whynext.load(model_directory).trade.study(out, seeds=seeds)
    output_table(tables["by relation"], None)
    log.info(f"Wrote the report to {out}.")
