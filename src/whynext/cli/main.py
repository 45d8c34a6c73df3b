"""The `whynext` command. Each command imports what it needs when it runs, so that --help is instant."""

import atexit
import gc
import sys
from typing import Annotated

import typer

import whynext
from whynext.cli import audit, demo, fit, graph, inspect, intentions, recommend, scorer, serve, trade, update
from whynext.cli.output import configure_streams, flush_output, sanitize_terminal_text, write_output
from whynext.cli.repeated_options import SingleValueGroup
from whynext.errors import InputError

_GC_THRESHOLD = 100_000
_INPUT_ERROR_STATUS = 2

app = typer.Typer(
    cls=SingleValueGroup,
    help="Business records in, a knowledge graph, and recommendations with reasons out.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("demo")(demo.run_demo)
app.command("inspect")(inspect.inspect)
app.add_typer(fit.app, name="fit")
app.command("recommend")(recommend.recommend_targets)
app.command("explain")(recommend.explain_target)
app.command("evaluate")(recommend.evaluate_model)
app.command("tune")(recommend.tune_model)
app.command("update")(update.update_model)
app.command("forget")(update.forget_ids)
app.command("serve")(serve.serve_model)
app.command("similar")(trade.list_similar_buyers)
app.command("suppliers")(trade.recommend_suppliers)
app.command("words")(trade.list_words)
app.command("spellings")(trade.list_name_variants)
app.command("study")(trade.run_study)
app.add_typer(graph.app, name="graph")
app.add_typer(intentions.app, name="intentions")
app.add_typer(audit.app, name="audit")
app.add_typer(scorer.app, name="scorer")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        write_output(f"whynext {whynext.__version__}\n")
        raise typer.Exit


@app.callback()
def declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Declare the options that precede a command. Each acts through its own callback."""


def _skip_final_gc() -> None:
    """Skip the garbage collection at interpreter shutdown, by freezing all objects."""
    if "triton" in sys.modules:  # PyTorch's CUDA build imports it, and it reports uncollected objects as leaks.
        gc.unfreeze()
    else:
        gc.freeze()


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments` (default: `sys.argv`) and exit. An `InputError` gives status 2."""
    # Imports create about a million long-lived objects, which the garbage collector would traverse repeatedly.
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(_skip_final_gc)
    configure_streams()
    try:
        app(arguments, prog_name="whynext")
    except InputError as error:
        print(f"Error: {sanitize_terminal_text(str(error))}", file=sys.stderr)
        sys.exit(_INPUT_ERROR_STATUS)
    finally:
        flush_output()
