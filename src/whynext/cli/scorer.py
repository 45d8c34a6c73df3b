"""The `scorer tune` command, which fine-tunes and calibrates a relation scorer."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import whynext
from whynext.cli.options import Device, Encoding, Llm, LlmUrl, Scorer, Seed
from whynext.cli.output import output_table

app = typer.Typer(help="Tune the model that judges relations between intentions.", no_args_is_help=True)


@app.command("tune")
def tune_scorer(
    out: Annotated[Path, Option(metavar="DIR", help="The folder to write, for `fit sessions --scorer DIR`.")],
    labels: Annotated[
        list[Path] | None, Argument(metavar="[LABELS]...", help="Rows of head, relation, tail and label.")
    ] = None,
    audits: Annotated[
        list[Path] | None, Option("--audit", metavar="FILE", help="A filled-in audit sheet. Repeatable.")
    ] = None,
    test: Annotated[Path | None, Option(metavar="FILE", help="Labels to measure on. Default: a held-out 15%.")] = None,
    scorer: Scorer = None,
    epochs: Annotated[int | None, Option(metavar="N", help="At most. 0 only calibrates. Default: 3.")] = None,
    llm: Llm = None,
    llm_url: LlmUrl = None,
    encoding: Encoding = None,
    seed: Seed = None,
    device: Device = None,
) -> None:
    """Fine-tune and calibrate a scorer. Prints its accuracy, and size against acceptance for several thresholds."""
    from whynext.tuning.scorer import validate_scorer_directory
    from whynext.utils.progress import log

    validate_scorer_directory(out)
    tuned_scorer = whynext.tune_scorer(
        labels or None,
        audits=audits or None,
        test=test,
        scorer=scorer,
        epochs=epochs,
        llm=llm,
        llm_url=llm_url,
        encoding=encoding,
        seed=seed,
        device=device,
    )
    tuned_scorer.save(out)
    output_table(tuned_scorer.accuracy, None)
    print(flush=True)
    output_table(tuned_scorer.thresholds, None)
    log.info(f"Saved the scorer in {out}. Use it with `fit sessions --scorer {out}`.")
