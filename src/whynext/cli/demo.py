"""The `demo` command, which runs the prospects and sessions jobs on generated data."""

from pathlib import Path
from typing import Annotated

from typer import Option

import whynext
from whynext.cli.options import Llm, Scorer
from whynext.cli.output import show_table
from whynext.cli.serve import DEFAULT_PORT, LOOPBACK_HOST, Port
from whynext.errors import InputError

_SUPPLIER = "Alder Dairy"
_BASKET = ["Espresso machine", "Burr coffee grinder", "Espresso tamper"]
_LIST_LENGTH = 3
_LLM_SESSION_COUNT = 32
_RELATION_CALL_COUNT = 600


def run_demo(
    out: Annotated[Path, Option(metavar="DIR", help="Where the samples and models go.")] = Path("whynext-demo"),
    llm: Llm = None,
    scorer: Scorer = None,
    serve: Annotated[bool, Option("--serve", help="Then show both in a browser, on two ports.")] = False,
    port: Port = DEFAULT_PORT,
) -> None:
    """Run both jobs on a small generated sample. The first run downloads about 9.5 GB of models."""
    from whynext.data.samples import generate_invoices, generate_shop
    from whynext.io.writers import write_table

    events, catalog = generate_shop()
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"The folder {out} cannot be made ({error}). Choose another with --out.") from None
    for name, table in {"events": events, "items": catalog, "invoices": generate_invoices()}.items():
        write_table(table, out / f"sample-{name}.csv")
    print(f"The samples in {out} are generated: every product, firm and sale in them is made up.", flush=True)

    prospects_directory = out / "prospects"
    whynext.fit_prospects(out / "sample-invoices.csv", attributes=["region"]).save(prospects_directory)
    print(f"\nNew buyers for {_SUPPLIER}:\n", flush=True)
    show_table(whynext.load(prospects_directory).recommend(_SUPPLIER, k=_LIST_LENGTH).select("rank", "name", "reason"))
    print(flush=True)

    sessions_directory = out / "sessions"
    sessions_model = whynext.fit_sessions(
        out / "sample-events.csv",
        out / "sample-items.csv",
        llm=llm,
        scorer=scorer,
        llm_sessions=_LLM_SESSION_COUNT,
        relation_calls=_RELATION_CALL_COUNT,
    )
    sessions_model.save(sessions_directory)
    item_ids = [catalog.filter(title=title)["item"][0] for title in _BASKET]
    print(f"\nA shopper has chosen: {', '.join(_BASKET)}.")
    intentions = sessions_model.intentions.session(items=item_ids)["intention"]
    print(f"Likely intentions: {'; '.join(intentions)}.\n")
    show_table(sessions_model.recommend(items=item_ids, k=_LIST_LENGTH).select("rank", "name", "reason"))
    print(
        "\nAsk more:\n"
        f"  whynext recommend {prospects_directory} --all --out prospects.xlsx\n"
        f"  whynext explain {sessions_directory} --item {item_ids[0]} --target {item_ids[1]}\n"
        f"  whynext intentions top {sessions_directory}\n"
        f'  whynext intentions products {sessions_directory} "prepare for a newborn"'
    )
    if serve:
        _serve_models([prospects_directory, sessions_directory], port)


def _serve_models(model_directories: list[Path], port: int) -> None:
    """Evaluate each model for the web page's accuracy table, and then serve them all on the loopback interface."""
    from whynext.io.writers import write_table
    from whynext.server import run
    from whynext.server.auth import AccessPolicy
    from whynext.server.routes.model import ACCURACY_FILE
    from whynext.utils.progress import log, suppress_logging

    for model_directory in model_directories:
        log.info(f"Measuring {model_directory} beside its controls, for the page.")
        with suppress_logging():
            write_table(whynext.load(model_directory).evaluate(), model_directory / ACCURACY_FILE)
    print("\nOpen these URLs in a browser, whole: the fragment signs you in. Ctrl+C stops the server.", flush=True)
    run.serve(model_directories, LOOPBACK_HOST, port, AccessPolicy.from_address(LOOPBACK_HOST))
