"""The `fit` commands, one per job."""

from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer import Argument, Option

import whynext
from whynext.cli.options import (
    Cluster,
    Columns,
    Device,
    DroppedRowsFile,
    Encoding,
    Llm,
    LlmUrl,
    Locale,
    Scorer,
    Seed,
    parse_column_options,
)

app = typer.Typer(help="Build a graph and a recommender from your files.", no_args_is_help=True)

OutputDirectory = Annotated[str, Option(metavar="DIR", help="The model folder to write.")]
NoRanker = Annotated[bool, Option("--no-ranker", help="Rank by the model's own score.")]
Config = Annotated[str | None, Option(metavar="FILE.toml", help="Further settings. Options given here win.")]
KgModelName = Annotated[str | None, Option(metavar="NAME", help="kgat (default), bpr, or none for a quick look.")]
Core = Annotated[
    int | None, Option(metavar="N", help="Keep only parties with N or more partners. The paper uses 10. Default: all.")
]


def _fit_and_save(fit_function: Callable[..., whynext.Recommender], options: dict[str, Any]) -> None:
    """Convert a command's parameters, `options`, to the keywords of `fit_function`, and save the model in --out."""
    from whynext.io.remote import resolve_location
    from whynext.models.nn import distributed
    from whynext.persistence.store import check_writable
    from whynext.settings import read_device_setting
    from whynext.utils.device import resolve_device
    from whynext.utils.progress import log

    sources = options.pop("sources")
    output_directory = options.pop("out")
    columns = parse_column_options(options.pop("columns"))
    ranker = False if options.pop("no_ranker") else None  # None leaves the setting to the config file.
    device = resolve_device(read_device_setting(options["config"], options["device"]))
    # Under torchrun, only rank zero runs the pipeline. The other processes compute gradients until it finishes.
    with distributed.join_process_group(device) as is_rank_zero:
        if is_rank_zero:
            check_writable(output_directory)
            model = fit_function(sources, columns=columns, ranker=ranker, earlier=output_directory, **options)
            model.save(output_directory)
            log.info(f"Saved the model in {resolve_location(output_directory)}.")


@app.command("sessions")
def fit_sessions(
    sources: Annotated[list[str], Argument(metavar="EVENTS...", help="A click or order log.")],
    out: OutputDirectory,
    items: Annotated[str | None, Option(metavar="FILE", help="The catalogue.")] = None,
    llm: Llm = None,
    llm_url: LlmUrl = None,
    llm_sessions: Annotated[
        str | None, Option(metavar="N|all", help="How many sessions the language model describes. Default: 200.")
    ] = None,
    intentions: Annotated[str | None, Option(metavar="FILE", help="Intentions to import, as JSON Lines.")] = None,
    embedder: Annotated[
        str | None, Option(metavar="NAME", help="A sentence-transformers model. Default: by the catalogue's language.")
    ] = None,
    scorer: Scorer = None,
    cluster: Cluster = None,
    locale: Locale = None,
    item_graph: Annotated[
        str | None,
        Option(metavar="SOURCE,...", help="Any of concepts, relations, titles, co-occurrence. Default: all."),
    ] = None,
    repeats: Annotated[
        bool | None,
        Option("--repeats/--no-repeats", help="Recommend items already in the session. Default: from the data."),
    ] = None,
    model: Annotated[
        str | None, Option(metavar="NAME", help="rigrec (default), rig-gru, sasrec, gru, or none for a quick look.")
    ] = None,
    columns: Columns = None,
    encoding: Encoding = None,
    left_out: DroppedRowsFile = None,
    no_ranker: NoRanker = False,
    seed: Seed = None,
    device: Device = None,
    config: Config = None,
) -> None:
    """For a shop: an intention graph, and the next items for any session."""
    _fit_and_save(whynext.fit_sessions, dict(locals()))


@app.command("prospects")
def fit_prospects(
    sources: Annotated[list[str], Argument(metavar="INVOICES...", help="Invoice lines, with a supplier and a buyer.")],
    out: OutputDirectory,
    attributes: Annotated[
        list[str] | None,
        Option("--attribute", metavar="COLUMN", help="Make a column a relation of the buyer. Repeatable."),
    ] = None,
    companies: Annotated[
        str | None, Option(metavar="FILE", help="A master file of firms: ids, names, industries and attributes.")
    ] = None,
    codes: Annotated[str | None, Option(metavar="FILE", help="A table of industry codes and their names.")] = None,
    words: Annotated[
        str | None, Option(metavar="FILE", help="A reviewed list from `whynext words`. Later fits into DIR keep it.")
    ] = None,
    merge: Annotated[
        str | None, Option(metavar="auto|FILE", help="Merge spellings of one firm: the certain ones, or those listed.")
    ] = None,
    ledger_of: Annotated[
        str | None, Option(metavar="NAME", help="The supplier of every line, for one company's own ledger.")
    ] = None,
    core: Core = None,
    model: KgModelName = None,
    columns: Columns = None,
    encoding: Encoding = None,
    left_out: DroppedRowsFile = None,
    no_ranker: NoRanker = False,
    seed: Seed = None,
    device: Device = None,
    config: Config = None,
) -> None:
    """For suppliers: a trade graph, and new buyers for each."""
    _fit_and_save(whynext.fit_prospects, dict(locals()))


@app.command("graph")
def fit_graph(
    sources: Annotated[list[str], Argument(metavar="INTERACTIONS...", help="Rows of user and item.")],
    triples: Annotated[str, Option(metavar="FILE", help="Rows of head, relation and tail.")],
    out: OutputDirectory,
    links: Annotated[
        str | None,
        Option(metavar="FILE", help="Rows of item and entity. Default: the triples use the items' own ids."),
    ] = None,
    core: Core = None,
    model: KgModelName = None,
    columns: Columns = None,
    encoding: Encoding = None,
    left_out: DroppedRowsFile = None,
    no_ranker: NoRanker = False,
    seed: Seed = None,
    device: Device = None,
    config: Config = None,
) -> None:
    """The prospects engine on your own interactions and triples."""
    _fit_and_save(whynext.fit_graph, dict(locals()))
