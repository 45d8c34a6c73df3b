"""The public functions that need no fitted model. Each imports its implementation only when it is called."""

import os
from typing import TYPE_CHECKING, Unpack

import polars as pl

from whynext.api.options import TuningOptions
from whynext.io.column_mapping import ColumnOptions
from whynext.io.source import Sources
from whynext.utils.entry_points import entry_point

if TYPE_CHECKING:
    from whynext.pipelines.inspection import Inspection
    from whynext.tuning.scorer import TunedScorer


@entry_point
def inspect(
    sources: Sources,
    *,
    columns: ColumnOptions | None = None,
    encoding: str | None = None,
    locale: str | None = None,
    left_out: str | os.PathLike[str] | None = None,
) -> Inspection:
    """Read files as a fit would, without training. Each file's table type is detected from its headers.

    Args:
        sources: A path, a glob pattern, a table, or a list of them.
        columns: The header of each field that is not recognized, such as `{"buyer": "Client"}`.
        encoding: The text encoding of the files. Default: detected.
        locale: The one locale to read from Amazon M2 files, or "all".
        left_out: An output file for the dropped rows, with the reason for each.

    Returns:
        The tables that were read. Printing the result shows the column mapping, the dropped rows and the estimated
        cost of a fit.

    Raises:
        InputError: If a file cannot be read or its table type cannot be detected.

    Example:
        >>> print(whynext.inspect("invoices.csv"))
    """
    from whynext.pipelines import inspection

    return inspection.inspect(sources, columns=columns, encoding=encoding, locale=locale, left_out=left_out)


@entry_point
def audit_report(sheets: Sources, *, encoding: str | None = None) -> pl.DataFrame:
    """Compute the acceptance rate of an intention graph's edges, and the agreement between raters.

    Args:
        sheets: Completed sheets from `model.intentions.draw_audit`, one per rater.
        encoding: The text encoding of the sheets. Default: detected.

    Returns:
        One row per relation, question and origin. `acceptance` has the 95% interval `low` to `high`. `agreement` is
        the fraction of rater pairs that gave the same label, and `alpha` is Krippendorff's alpha, which corrects for
        chance. Both need rows that two raters labeled.

    Raises:
        InputError: If a sheet cannot be read or has an invalid answer.

    Example:
        >>> whynext.audit_report(["rater-1.xlsx", "rater-2.xlsx"])
    """
    from whynext.intentions import audit

    return audit.audit_report(sheets, encoding=encoding)


@entry_point
def tune_scorer(
    labels: Sources | None = None,
    *,
    audits: Sources | None = None,
    test: Sources | None = None,
    **options: Unpack[TuningOptions],
) -> TunedScorer:
    """Fine-tune and calibrate the model that scores relations between intentions.

    Args:
        labels: Rows of head, relation, tail and label.
        audits: Completed audit sheets, used as further labels.
        test: Labels for the test metrics. Default: a holdout of `labels` and `audits`.

    Keyword Args:
        scorer: The base model. Default: "google/flan-t5-large".
        epochs: The maximum number of epochs. 0 only calibrates. Default: 3.
        llm: The language model of `scorer="chat"`. Default: an embedded one.
        llm_url: The URL of an OpenAI-compatible server. Its key is read from WHYNEXT_LLM_KEY.
        encoding: The text encoding of the files. Default: detected.
        seed: The random seed. Default: 0.
        device: "cpu", "cuda" or "auto" (default).

    Returns:
        The tuned scorer, with the tables `accuracy` and `thresholds`. Its `save` method writes a directory for the
        `scorer` option of `fit_sessions`.

    Raises:
        InputError: If there are too few accepted or rejected pairs, `scorer` is already tuned, or an option is invalid.

    Example:
        >>> whynext.tune_scorer(audits=["rater-1.xlsx", "rater-2.xlsx"]).save("scorer")
    """
    from whynext.tuning import scorer

    return scorer.tune_scorer(labels, audits=audits, test=test, **options)
