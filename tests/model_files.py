"""Inspects the files of a model directory."""

import polars as pl


def read_all_text(directory):
    """Return the text of every file in `directory`, with Parquet decoded."""
    texts = []
    for file in directory.rglob("*"):
        if file.suffix == ".parquet":
            texts.append(str(pl.read_parquet(file).rows()))
        elif file.is_file():
            texts.append(file.read_bytes().decode("latin1"))
    return "\n".join(texts)
