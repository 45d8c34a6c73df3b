"""Aggregates completed audit sheets into acceptance rates, inter-rater agreement and the edges to remove."""

import os
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from whynext.errors import InputError
from whynext.graph.schema import SIMULTANEOUS
from whynext.graph.store import Graph
from whynext.intentions.audit_sheet import RANDOM_ORIGIN, RELATION_NODE_TYPES, TYPICAL_QUESTION, AuditCase
from whynext.intentions.templates import TEMPLATES
from whynext.io.readers.labels import read_audit_answers
from whynext.io.source import Sources
from whynext.metrics.statistics import compute_agreement, compute_wilson_interval
from whynext.utils.progress import log

_CASE_SCHEMA = dict.fromkeys(AuditCase._fields, pl.String) | {"edge_count": pl.Int64}
_REPORT_SCHEMA = {
    "relation": pl.String,
    "question": pl.String,
    "origin": pl.String,
    "edges": pl.Int64,
    "rated": pl.Int64,
    "acceptance": pl.Float64,
    "low": pl.Float64,
    "high": pl.Float64,
    "agreement": pl.Float64,
    "alpha": pl.Float64,
}
_REPORT_DECIMALS = 4


def read_audit_labels(sheets: Sources, encoding: str | None = None) -> pl.DataFrame:
    """Return one row per answered question: the `AuditCase` fields and the counts `accepted` and `raters`."""
    sources = sheets if isinstance(sheets, Sequence) and not isinstance(sheets, str) else [sheets]
    paths = [Path(source).resolve() for source in sources if isinstance(source, str | os.PathLike)]
    if len(set(paths)) < len(paths) or not sources:
        raise InputError("Give each rater's sheet exactly once.")
    rater_labels = []
    for sheet_number, source in enumerate(sources, 1):
        read_result = read_audit_answers(source, encoding=encoding)
        summary = " ".join(line for line in read_result.summarize() if not line.startswith("Columns"))
        log.info(f"Sheet {sheet_number}: {summary}")
        labels = read_result.frame.unique(maintain_order=True)
        if labels["code"].is_duplicated().any():
            raise InputError(
                f"Sheet {sheet_number} answers one question in two ways. Give each rater a sheet of their own."
            )
        rater_labels.append(labels)
    counts = pl.concat(rater_labels).group_by("code", maintain_order=True).agg(pl.sum("accepted"), raters=pl.len())
    cases = pl.DataFrame([tuple(AuditCase.decode(code)) for code in counts["code"]], schema=_CASE_SCHEMA, orient="row")
    return cases.hstack(counts.select("accepted", "raters").cast(pl.Int64))


def audit_report(sheets: Sources, *, encoding: str | None = None) -> pl.DataFrame:
    """Compute acceptance rates and inter-rater agreement from completed audit sheets.

    Args:
        sheets: One completed sheet from `model.intentions.draw_audit`, or a sequence with one sheet per rater. A
            sheet is a path or a table with the columns `code` and `answer`. Rows without an answer are skipped.
        encoding: The character encoding of text files. By default it is detected.

    Returns:
        One row per `relation`, `question` and `origin`. Control pairs have the origin "random pair". The other
        columns, with rates rounded to four decimals, are:

        - `edges`: The number of such edges in the audited graph. Null for control pairs.
        - `rated`: The number of sheet rows that at least one rater answered.
        - `acceptance`: The fraction of a row's raters who accepted it, averaged over those rows.
        - `low`, `high`: The Wilson 95% confidence interval of `acceptance`.
        - `agreement`: The fraction of rater pairs who gave a row the same label.
        - `alpha`: Krippendorff's alpha, which corrects `agreement` for chance.

        `agreement` and `alpha` use the rows with at least two raters, and are null if there are none. `alpha` is
        also null if all labels of those rows are equal.

    Raises:
        InputError: `sheets` is empty or repeats a path, or a sheet is unreadable, has no answers, has an invalid
            `answer` or a corrupt `code`, or has conflicting answers to one question.

    Example:
        ```python
        model = whynext.load("shop")
        model.intentions.draw_audit("sheet.xlsx")
        # Each rater fills in the column `answer` in a copy of the sheet.
        report = whynext.audit_report(["ann.xlsx", "ben.xlsx"])
        print(report.select("relation", "question", "origin", "acceptance", "alpha"))
        ```
    """
    labels = read_audit_labels(sheets, encoding)
    sort_keys = (
        pl.col("relation").cast(pl.Enum(list(RELATION_NODE_TYPES))),
        "question",
        pl.col("origin") == RANDOM_ORIGIN,
        "origin",
    )
    rows = []
    for group_key, group in labels.sort(sort_keys).group_by("relation", "question", "origin", maintain_order=True):
        accepted_counts = group["accepted"].to_numpy()
        rater_counts = group["raters"].to_numpy()
        accepted_total = (accepted_counts / rater_counts).sum()
        rated_count = len(group)
        acceptance = accepted_total / rated_count
        interval = compute_wilson_interval(accepted_total, rated_count)
        has_multiple_raters = rater_counts > 1
        agreement = compute_agreement(accepted_counts[has_multiple_raters], rater_counts[has_multiple_raters])
        rows.append((*group_key, group["edge_count"].max(), rated_count, acceptance, *interval, *agreement))
    report = pl.DataFrame(rows, schema=_REPORT_SCHEMA, orient="row")
    return report.with_columns(pl.col(pl.Float64).round(_REPORT_DECIMALS))


def select_relation_labels(labels: pl.DataFrame) -> pl.DataFrame:
    """Return the majority label of each intention pair in `labels`. Control pairs are included and ties excluded."""
    has_majority = 2 * pl.col("accepted") != pl.col("raters")
    decided = labels.filter(pl.col("relation").is_in(list(TEMPLATES)), has_majority)
    return decided.select("relation", "head", "tail", accepted=2 * pl.col("accepted") > pl.col("raters"))


def select_rejected_edges(labels: pl.DataFrame) -> pl.DataFrame:
    """Return `relation, head, tail` of the edges that a majority rejected. `TYPICAL_QUESTION` does not count."""
    return labels.filter(
        pl.col("origin") != RANDOM_ORIGIN,
        pl.col("question") != TYPICAL_QUESTION,
        2 * pl.col("accepted") < pl.col("raters"),
    ).select("relation", "head", "tail")


def remove_edges(graph: Graph, rejected: pl.DataFrame) -> Graph:
    """Return `graph` without the edges in `rejected`, whose columns are relation and the ids of head and tail."""
    edges = graph.edges
    for (relation,), group in rejected.group_by("relation", maintain_order=True):
        head_type, tail_type = RELATION_NODE_TYPES[relation]
        keys = {"head": graph.find_keys(head_type, group["head"]), "tail": graph.find_keys(tail_type, group["tail"])}
        pairs = pl.DataFrame(keys).cast(pl.Int32)
        if relation == SIMULTANEOUS:
            pairs = pl.concat([pairs, pairs.select(head="tail", tail="head")])
        removed = pairs.with_columns(relation=pl.lit(relation))
        edges = edges.join(removed, on=removed.columns, how="anti", maintain_order="left")
    return Graph(graph.vocabularies, edges, graph.aliases)
