"""The `update` and `forget` commands, which add and remove a fitted model's training rows."""

from typing import Annotated, Any

from typer import Argument, Option

import whynext
from whynext.cli.options import (
    Cluster,
    Columns,
    Device,
    DroppedRowsFile,
    Encoding,
    LlmUrl,
    Locale,
    ModelDirectory,
    parse_column_options,
)


def _create_file_option(help_text: str) -> object:
    return Option(metavar="FILE", help=help_text)


def update_model(
    model_directory: ModelDirectory,
    sources: Annotated[
        list[str] | None, Argument(metavar="[FILE]...", help="New rows. They may overlap old ones.")
    ] = None,
    items: Annotated[str | None, _create_file_option("Sessions: new or changed rows of the catalogue.")] = None,
    llm_url: LlmUrl = None,
    llm_sessions: Annotated[
        str | None, Option(metavar="N|all", help="Sessions: how many uncovered new ones to describe at most.")
    ] = None,
    companies: Annotated[str | None, _create_file_option("Prospects: new or changed rows of the master file.")] = None,
    codes: Annotated[str | None, _create_file_option("Prospects: a table of industry codes.")] = None,
    words: Annotated[str | None, _create_file_option("Prospects: a reviewed list from `whynext words`.")] = None,
    merge: Annotated[str | None, _create_file_option("Prospects: a reviewed list from `whynext spellings`.")] = None,
    triples: Annotated[str | None, _create_file_option("Graph: further triples.")] = None,
    links: Annotated[str | None, _create_file_option("Graph: further links.")] = None,
    columns: Columns = None,
    encoding: Encoding = None,
    locale: Locale = None,
    left_out: DroppedRowsFile = None,
    device: Device = None,
    cluster: Cluster = None,
) -> None:
    """Take in new rows, and go on from the saved model."""
    # Before the imports, so that `locals()` contains only the parameters.
    options: dict[str, Any] = dict(locals(), columns=parse_column_options(columns) or None)
    del options["model_directory"], options["sources"]
    from whynext.io.remote import resolve_location
    from whynext.persistence.store import check_writable
    from whynext.utils.progress import log

    model = whynext.load(model_directory)
    check_writable(model_directory)
    updated_model = model.update(sources or None, **options)
    if updated_model is not model:
        updated_model.save(model_directory)
        log.info(f"Saved the model in {resolve_location(model_directory)}.")


def forget_ids(
    model_directory: ModelDirectory,
    user: Annotated[list[str] | None, Option(metavar="ID", help="A shopper, or a user of a graph. Repeatable.")] = None,
    session: Annotated[list[str] | None, Option(metavar="ID", help="A session. Repeatable.")] = None,
    firm: Annotated[list[str] | None, Option(metavar="ID", help="A supplier or buyer. Repeatable.")] = None,
) -> None:
    """Remove a user, session or firm from the model, its earlier versions and the call cache."""
    from whynext.io.remote import resolve_location
    from whynext.utils.progress import log

    whynext.load(model_directory).forget(user=user, session=session, firm=firm).save(model_directory)
    log.info(f"Saved the model in {resolve_location(model_directory)}, and deleted every version that held their rows.")
