"""The type of a model's training data."""

import polars as pl

type TrainingTables = dict[str, pl.DataFrame]
"""The tables that the readers returned, by name."""
