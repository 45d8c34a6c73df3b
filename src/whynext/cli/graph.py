"""The `graph` commands: statistics, SQL queries and export."""

from pathlib import Path
from typing import Annotated

import typer

from whynext.cli.options import ModelDirectory, OutputFile
from whynext.cli.output import output_table

app = typer.Typer(help="Look into a model's knowledge graph.", no_args_is_help=True)


@app.command("stats")
def show_stats(model_directory: ModelDirectory, output_path: OutputFile = None) -> None:
    """Count nodes and edges. For an intention graph, also its coverage and diversity."""
    from whynext.persistence.store import read_artifact

    output_table(read_artifact(model_directory).graph.stats(), output_path)


@app.command("sql")
def run_sql(
    model_directory: ModelDirectory,
    query: Annotated[str, typer.Argument(metavar="QUERY", help="One SELECT query.")],
    output_path: OutputFile = None,
) -> None:
    """Run DuckDB SQL on nodes(key, type, id, name), edges(relation, head, tail, score, origin, support) and aliases."""
    from whynext.persistence.store import read_artifact

    output_table(read_artifact(model_directory).graph.sql(query), output_path)


@app.command("export")
def export_graph(
    model_directory: ModelDirectory,
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .parquet, .graphml, or .csv file for Neo4j.")],
) -> None:
    """Write the whole graph for another program. Parquet and CSV put the nodes in a second file beside it."""
    from whynext.persistence.store import read_artifact
    from whynext.utils.progress import log

    output_paths = read_artifact(model_directory).graph.export(out)
    log.info(f"Wrote {' and '.join(map(str, output_paths))}.")
