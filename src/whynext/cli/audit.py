"""The `audit` commands: sample an intention graph's edges for raters, and report or apply their labels."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import whynext
from whynext.cli.options import Encoding, ModelDirectory, OutputFile
from whynext.cli.output import output_table

app = typer.Typer(help="Have people check an intention graph.", no_args_is_help=True)

Sheets = Annotated[list[Path], Argument(metavar="SHEET...", help="Filled-in sheets, one for each rater.")]


@app.command("draw")
def draw_audit_sheet(
    model_directory: ModelDirectory,
    out: Annotated[Path, Option(metavar="FILE", help="The .xlsx or .csv sheet to write.")],
    edges: Annotated[int, Option(min=1, metavar="N", help="Edges of each kind.")] = 100,
    controls: Annotated[int, Option(min=0, metavar="N", help="Random pairs mixed in for each relation.")] = 25,
    seed: Annotated[int, Option(min=0, metavar="N", help="Another seed draws other edges.")] = 0,
) -> None:
    """Draw random edges into a sheet of questions. Give each rater a copy."""
    from whynext.utils.progress import log

    sheet = whynext.load(model_directory).intentions.draw_audit(out, edges=edges, controls=controls, seed=seed)
    log.info(f"Wrote {len(sheet):,} questions to {out}. Have its column 'answer' filled in, then run `audit report`.")


@app.command("report")
def report_audit(sheets: Sheets, encoding: Encoding = None, output_path: OutputFile = None) -> None:
    """Acceptance with 95% intervals, and agreement between raters."""
    output_table(whynext.audit_report(sheets, encoding=encoding), output_path)


@app.command("apply")
def apply_audit(model_directory: ModelDirectory, sheets: Sheets, encoding: Encoding = None) -> None:
    """Remove the edges that most of their raters rejected."""
    whynext.load(model_directory).intentions.without_rejected(sheets, encoding=encoding).save(model_directory)
