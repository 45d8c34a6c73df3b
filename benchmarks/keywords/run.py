"""Measures keyword extraction throughput in distinct names per second, and prints a sample of the accepted new words.

FILE is CSV, gzipped CSV or Parquet. Several COLUMNs are concatenated into one list of names.
"""

import argparse
import time

import polars as pl

from whynext.text.keywords import NEW_WORD, extract_keywords
from whynext.text.tokenizer import TokenizedNames
from whynext.text.word_discovery import discover_words


def read_name_group_pairs(path: str, name_columns: list[str], group_column: str | None) -> pl.DataFrame:
    """Return the distinct `name` and `group` pairs. Without `group_column`, all names are in one group."""
    table = pl.read_parquet(path) if path.endswith(".parquet") else pl.read_csv(path, infer_schema=False)
    group = pl.col(group_column) if group_column else pl.lit("all")
    return pl.concat(table.select(name=column, group=group) for column in name_columns).drop_nulls().unique()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("columns", metavar="COLUMN", nargs="+")
    parser.add_argument("--group", help="the column of the supplier's industry, or of the supplier")
    parser.add_argument("--draw", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    pairs = read_name_group_pairs(options.file, options.columns, options.group)

    wall_start_time = time.perf_counter()
    cpu_start_time = time.process_time()
    words = discover_words(TokenizedNames.from_series(pairs["name"]), pairs["group"])
    keywords = extract_keywords(pairs["name"], words)
    wall_seconds = time.perf_counter() - wall_start_time
    cpu_seconds = time.process_time() - cpu_start_time

    name_count = pairs["name"].n_unique()
    print(f"{name_count:,} names, {keywords['keyword'].n_unique():,} keywords")
    print(f"{name_count / wall_seconds:,.0f} names a second by the clock, {name_count / cpu_seconds:,.0f} by CPU time")
    counts_by_type = words.group_by("kind").agg(pl.len(), pl.col("keep").sum()).sort("kind")
    for word_type, candidate_count, accepted_count in counts_by_type.iter_rows():
        print(f"{word_type}: {candidate_count:,} found, {accepted_count:,} kept")
    new_words = words.filter("keep", kind=NEW_WORD)
    sample = new_words.sample(min(options.draw, len(new_words)), seed=options.seed)
    print(sample.select("word", "example").write_csv(), end="")


if __name__ == "__main__":
    main()
