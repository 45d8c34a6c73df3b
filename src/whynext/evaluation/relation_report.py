"""Renders the relation study as one HTML page: the B2B paper's tables 2 and 5 and figures 2, 5 and 7."""

from typing import Any

import polars as pl

from whynext.metrics.summary import PRIMARY_K
from whynext.reports.html import Heading, Section, render_page

ALL_RELATIONS = "all relations"
NO_RELATION = "no relation"
NO_NEW_WORDS = "all, without new words"
_METRIC_NAMES = ("recall", "precision", "hit", "ndcg", "mrr")
_MAX_PLOTTED_INDUSTRIES = 15


def summarize_seeds(metrics: pl.DataFrame, f1_rows: list[dict[str, Any]]) -> dict[str, pl.DataFrame]:
    """Return the tables of means over the seeds. The column `spread` is the standard deviation of recall."""
    f1_scores = pl.DataFrame(f1_rows, schema={"relation": pl.String, "N": pl.Int64, "F1": pl.Float64})
    primary_metrics = metrics.filter(N=PRIMARY_K)
    return {
        "F1": f1_scores.group_by("relation", "N", maintain_order=True).mean(),
        "by N": metrics.group_by("relations", "N", maintain_order=True).agg(pl.mean(*_METRIC_NAMES)),
        "by relation": primary_metrics.group_by("relations", maintain_order=True).agg(
            pl.mean("recall"),
            pl.std("recall").fill_null(0).alias("spread"),
            pl.mean("precision", "hit", "ndcg"),
            pl.mean("triples").cast(pl.Int64),
        ),
    }


def _compare_with_best_subset(by_relation: pl.DataFrame) -> str:
    """Return a sentence that compares the recall of all relations, the first row, with that of the best subset."""
    full_model = by_relation.row(0, named=True)
    subsets = by_relation.filter(~pl.col("relations").is_in([ALL_RELATIONS, NO_NEW_WORDS]))
    if subsets.is_empty():
        return "The invoices have no item names, industries or attributes, so there are no relations to compare."
    best_subset = subsets.sort("recall").row(-1, named=True)
    difference = full_model["recall"] - best_subset["recall"]
    if abs(difference) <= full_model["spread"]:
        comparison = "within the spread of"
    elif difference > 0:
        comparison = "above"
    else:
        comparison = "below"
    return (
        f"All relations together are {comparison} the best other choice, "
        f"{best_subset['relations']} ({difference:+.4f} in recall)."
    )


def render_study_page(tables: dict[str, pl.DataFrame], seed_count: int) -> str:
    """Return the HTML report of the `tables` from `run_relation_study`."""
    from whynext.reports import plots

    sections: list[Section] = [
        f"Each figure is the mean over {seed_count} random tenths of the supplier-buyer pairs, held out in turn. "
        "The model is KGAT alone, with no ranker.",
        Heading("The data"),
        tables["summary"],
    ]
    for (side,), industries in tables["industries"].group_by("side", maintain_order=True):
        largest = industries.head(_MAX_PLOTTED_INDUSTRIES)
        sections.append(plots.plot_bars(largest["industry"], largest["firms"], f"The {side}' largest industries"))
    if len(tables["F1"]):
        sections += [
            Heading("Each relation without a model"),
            "A supplier is offered the N most popular buyers that share the relation's values with its customers.",
            plots.plot_lines(tables["F1"], "N", ["F1"], "relation"),
        ]
    by_relation = tables["by relation"]
    sections += [
        Heading("Accuracy by the length of the list"),
        plots.plot_lines(tables["by N"], "N", _METRIC_NAMES, "relations"),
        Heading(f"Accuracy by relation, at {PRIMARY_K}"),
        _compare_with_best_subset(by_relation),
        plots.plot_bars(
            by_relation["relations"], by_relation["recall"], "Recall, with its spread", by_relation["spread"]
        ),
        by_relation,
    ]
    return render_page("What helps to find buyers", sections)
