"""The commands that apply to a model of any job: `recommend`, `explain`, `evaluate` and `tune`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import whynext
from whynext.cli.options import Cluster, Encoding, Items, ModelDirectory, OutputFile, QueryId, RowCount
from whynext.cli.output import is_terminal_output, output_table, show_explanation
from whynext.errors import InputError

if TYPE_CHECKING:
    import polars as pl

Sells = Annotated[list[str] | None, Option(metavar="TEXT", help="What a new supplier sells. Repeatable.")]
Industry = Annotated[str | None, Option(metavar="CODE", help="A new supplier's industry, by code or name.")]
Customers = Annotated[
    list[str] | None, Option("--customer", metavar="ID", help="A new supplier's customer. Repeatable.")
]
Where = Annotated[
    list[str] | None, Option(metavar="COLUMN=VALUE", help="Keep only such targets. Also !=, <, >. Repeatable.")
]
Only = Annotated[
    list[str] | None,
    Option(metavar="FILE", help="Keep only these targets, or query,target pairs. Repeat it to keep those of any file."),
]
Exclude = Annotated[
    list[str] | None, Option(metavar="FILE", help="Leave out these targets, or query,target pairs. Repeatable.")
]
_NEW_QUERY_HINT = "a new one's --item, --sells, --industry or --customer"
_DIAGRAM_EXTENSIONS = (".svg", ".html")
_NESTED_FORMAT_EXTENSIONS = (".jsonl", ".parquet")


@dataclass(frozen=True)
class _FileName:
    """Marks text in a list as a file name and not an id. `Path` would drop a slash from s3://bucket."""

    text: str

    def __fspath__(self) -> str:
        return self.text


def _build_filters(where: list[str] | None, only: list[str] | None, exclude: list[str] | None) -> dict[str, Any]:
    file_names = {"only": only, "exclude": exclude}
    return {"where": where} | {option: list(map(_FileName, names)) for option, names in file_names.items() if names}


def _build_new_query(
    items: list[str] | None, sells: list[str] | None, industry: str | None, customers: list[str] | None
) -> dict[str, Any]:
    """Return the keywords of a cold-start query, for the options that were given."""
    values = {"items": items or None, "sells": sells or None, "industry": industry, "customers": customers or None}
    return {name: value for name, value in values.items() if value is not None}


def recommend_targets(
    model_directory: ModelDirectory,
    key: QueryId = None,
    items: Items = None,
    sells: Sells = None,
    industry: Industry = None,
    customers: Customers = None,
    all_queries: Annotated[bool, Option("--all", help="Every session, supplier or user of the fitted data.")] = False,
    k: RowCount = 10,
    where: Where = None,
    only: Only = None,
    exclude: Exclude = None,
    no_reasons: Annotated[bool, Option("--no-reasons", help="Leave out the reasons, which is faster.")] = False,
    cluster: Cluster = None,
    output_path: OutputFile = None,
) -> None:
    """Recommend next items or new buyers, each with its reason."""
    from whynext.io.writers import validate_table_path

    new_query = _build_new_query(items, sells, industry, customers)
    if [key is not None, bool(new_query), all_queries].count(True) != 1:
        raise InputError(f"Say whom to recommend for, with just one of --for KEY, --all, and {_NEW_QUERY_HINT}.")
    if cluster and not all_queries:
        raise InputError("--cluster goes with --all. One list is quicker to make here.")
    if output_path:
        validate_table_path(output_path)
    options: dict[str, Any] = {"reasons": not no_reasons, **_build_filters(where, only, exclude)}
    model = whynext.load(model_directory)
    hidden_columns = _list_hidden_columns(model, output_path)
    if all_queries:
        chunks = model.recommend_all_in_parts(k, cluster=cluster, **options)
        output_table((chunk.drop(hidden_columns, strict=False) for chunk in chunks), output_path)
    else:
        table = model.recommend(key, k, **options, **new_query)
        output_table(table.drop(hidden_columns, strict=False), output_path)


def _list_hidden_columns(model: whynext.Recommender, output_path: str | None) -> list[str]:
    """Return the result columns to omit. Only formats that support nested values get all of them."""
    if output_path and output_path.lower().endswith(_NESTED_FORMAT_EXTENSIONS):
        return []
    columns = ["base", "parts", "paths"]
    queries = model.graph.vocabularies[model.query_type]
    if queries.ids.equals(queries.names):
        columns.append("query_name")
    if is_terminal_output(output_path):
        columns += ["shared_keywords", "similar_customers"]
    return columns


def explain_target(
    model_directory: ModelDirectory,
    target: Annotated[str, Option(metavar="ID", help="The item or buyer to explain.")],
    key: QueryId = None,
    items: Items = None,
    sells: Sells = None,
    industry: Industry = None,
    customers: Customers = None,
    where: Where = None,
    only: Only = None,
    exclude: Exclude = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Draw it as .svg or .html, or write it as a table.")
    ] = None,
) -> None:
    """Show one target's rank, reason, score parts and graph paths."""
    new_query = _build_new_query(items, sells, industry, customers)
    if (key is not None) == bool(new_query):
        raise InputError(f"Say whom to explain for, with either --for KEY or {_NEW_QUERY_HINT}.")
    is_diagram = out is not None and out.suffix.lower() in _DIAGRAM_EXTENSIONS
    filters = _build_filters(where, only, exclude)
    diagram_path = out if is_diagram else None
    table = whynext.load(model_directory).explain(key, target, picture=diagram_path, **filters, **new_query)
    if out is None or is_diagram:
        show_explanation(table.row(0, named=True))
    else:
        output_table(table, out)


def evaluate_model(
    model_directory: ModelDirectory,
    test: Annotated[
        str | None,
        Argument(metavar="[TEST]", help="A file with the columns query and target. Default: held-out rows."),
    ] = None,
    quick: Annotated[
        bool, Option("--quick", help="Train no controls. With no TEST, show only the fit's own validation figures.")
    ] = False,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Also write a page with plots.")] = None,
    encoding: Encoding = None,
    output_path: OutputFile = None,
) -> None:
    """Measure accuracy over all targets, beside controls that show what the graph and the ranker add."""
    from whynext.io.writers import validate_table_path

    if output_path:
        validate_table_path(output_path)
    table = whynext.load(model_directory).evaluate(test, quick=quick, report=report, encoding=encoding)
    output_table(_format_margins(table) if is_terminal_output(output_path) else table, output_path)


def _format_margins(table: pl.DataFrame) -> pl.DataFrame:
    """Merge each metric and its `_margin` column into one text column, to fit the width of a terminal."""
    import polars as pl

    metrics = [name for name in table.columns if f"{name}_margin" in table.columns]
    formatted_columns = {
        name: pl.Series(map("{:.3f} \u00b1{:.3f}".format, table[name], table[f"{name}_margin"], strict=True))
        for name in metrics
    }
    return table.with_columns(**formatted_columns).drop(pl.selectors.ends_with("_margin"), "queries")


def tune_model(
    model_directory: ModelDirectory,
    out: Annotated[Path, Option(metavar="FILE.toml", help="The settings to write, for `fit --config`.")],
    minutes: Annotated[float, Option(metavar="N", help="The time budget.")] = 10,
) -> None:
    """Search the training settings on validation rows."""
    from whynext.utils.progress import log

    output_table(whynext.load(model_directory).tune(minutes, out=out), None)
    log.info(f"Wrote the best settings to {out}. Fit again with --config {out}.")
