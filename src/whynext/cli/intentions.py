"""The `intentions` commands, which query an intention graph."""

from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import whynext
from whynext.cli.options import Items, ModelDirectory, OutputFile, RowCount
from whynext.cli.output import output_table
from whynext.errors import InputError

if TYPE_CHECKING:
    from whynext.api.intentions import Intentions

app = typer.Typer(help="Ask what shoppers want.", no_args_is_help=True)

IntentionText = Annotated[
    str, Argument(metavar="TEXT", help='An intention in your own words, such as "prepare for a newborn".')
]


def _load_intentions(model_directory: str, output_path: str | None) -> Intentions:
    """Validate `output_path` first, because loading the model is slow."""
    from whynext.io.writers import validate_table_path

    if output_path:
        validate_table_path(output_path)
    return whynext.load(model_directory).intentions


@app.command("top")
def list_top_intentions(model_directory: ModelDirectory, k: RowCount = 20, output_path: OutputFile = None) -> None:
    """What shoppers want most."""
    output_table(_load_intentions(model_directory, output_path).top(k), output_path)


@app.command("related")
def list_related_intentions(
    model_directory: ModelDirectory,
    text: IntentionText,
    k: Annotated[int, Option("-k", min=1, metavar="N", help="How many of each relation at most.")] = 5,
    output_path: OutputFile = None,
) -> None:
    """What comes before an intention, after it, with it, and because of it."""
    output_table(_load_intentions(model_directory, output_path).related(text, k), output_path)


@app.command("served")
def list_served_intentions(
    model_directory: ModelDirectory,
    item: Annotated[str, Argument(metavar="ITEM", help="Its id.")],
    output_path: OutputFile = None,
) -> None:
    """The intentions that a product serves."""
    output_table(_load_intentions(model_directory, output_path).served(item), output_path)


@app.command("session")
def list_session_intentions(
    model_directory: ModelDirectory,
    key: Annotated[str | None, Option("--for", metavar="KEY", help="A session of the fitted data.")] = None,
    items: Items = None,
    output_path: OutputFile = None,
) -> None:
    """The intentions of a fitted session, or of a new one."""
    if (key is not None) == bool(items):
        raise InputError("Name the session, with either --for KEY or --item ID.")
    output_table(_load_intentions(model_directory, output_path).session(key, items=items or None), output_path)


@app.command("concepts")
def rank_concepts(
    model_directory: ModelDirectory, text: IntentionText, k: RowCount = 5, output_path: OutputFile = None
) -> None:
    """The concepts of a new intention."""
    output_table(_load_intentions(model_directory, output_path).concepts(text, k), output_path)


@app.command("products")
def rank_products(
    model_directory: ModelDirectory, text: IntentionText, k: RowCount = 10, output_path: OutputFile = None
) -> None:
    """The products for an intention."""
    output_table(_load_intentions(model_directory, output_path).products(text, k), output_path)


@app.command("dropped")
def list_dropped_intentions(model_directory: ModelDirectory, output_path: OutputFile = None) -> None:
    """The intentions and concepts that made no edge, with the cause of each."""
    output_table(_load_intentions(model_directory, output_path).dropped(), output_path)


@app.command("evaluate")
def evaluate_intentions(model_directory: ModelDirectory, output_path: OutputFile = None) -> None:
    """Measure session, concepts and products on held-out descriptions, beside plain text likeness."""
    output_table(_load_intentions(model_directory, output_path).evaluate(), output_path)
