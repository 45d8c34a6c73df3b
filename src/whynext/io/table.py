"""`RawTable`: an input file or in-memory table, before its columns are mapped to fields and parsed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import polars as pl


@dataclass(frozen=True)
class RawTable:
    """A table with its original headers. `len()` counts the rows of `frame` and the lines of `footer`."""

    name: str
    frame: pl.DataFrame
    format: str
    """A description of the file format, for display."""
    messages: Sequence[str] = ()
    footer: Sequence[str] = ()
    """The lines of text below the last row."""
    row_numbers: int | Callable[[], pl.Series] = 1
    """The 1-based number of the first row in the file or, if the numbers have gaps, a function that returns all."""
    sheets: Sequence[tuple[str, int]] = ()
    """`(title, row_count)` of each workbook sheet that was concatenated into `frame`."""
    has_header: bool = True
    original_frame: pl.DataFrame | None = None
    """The rows as they are in the file, if `frame` was reshaped."""
    original_row_indices: pl.Series | None = None
    """For each row of `frame`, its row index in `original_frame`. None if the rows correspond one to one."""

    def __len__(self) -> int:
        return self.frame.height + len(self.footer)

    def reshape(self, frame: pl.DataFrame, original_row_indices: pl.Series | None = None, *messages: str) -> RawTable:
        """Return a copy that has `frame` as its rows, the current rows as `original_frame`, and `messages` added."""
        return replace(
            self,
            frame=frame,
            messages=[*self.messages, *messages],
            has_header=True,
            original_frame=self.frame,
            original_row_indices=original_row_indices,
        )

    def get_original_rows(self, row_indices: pl.Series) -> tuple[pl.DataFrame, pl.DataFrame]:
        """Return the location (`file, row`) and the original values of each of the sorted `row_indices`.

        Indices from `frame.height` upward refer to the lines of `footer`.
        """
        original_frame = self.frame if self.original_frame is None else self.original_frame
        body_indices = row_indices.filter(row_indices < self.frame.height)
        footer_indices = row_indices.filter(row_indices >= self.frame.height) - self.frame.height
        if self.original_row_indices is not None:
            body_indices = self.original_row_indices.gather(body_indices)
        indices = pl.concat([body_indices.cast(pl.Int64), footer_indices.cast(pl.Int64) + original_frame.height])
        locations = pl.DataFrame({"file": self._get_file_names(indices), "row": self._get_row_numbers(indices)})

        original_rows = original_frame[body_indices]
        footer_rows = pl.Series(original_frame.columns[0], self.footer, pl.String).gather(footer_indices).to_frame()
        if len(footer_indices):
            original_rows = pl.concat([original_rows, footer_rows], how="diagonal")
        return locations, original_rows

    def _get_row_numbers(self, original_indices: pl.Series) -> pl.Series:
        if isinstance(self.row_numbers, int):
            return (original_indices + self.row_numbers).cast(pl.Int64)
        return self.row_numbers().gather(original_indices).cast(pl.Int64)

    def _get_file_names(self, original_indices: pl.Series) -> pl.Series:
        """Return `name` for each index, followed by the sheet title if there are several sheets."""
        if len(self.sheets) <= 1:
            return pl.repeat(self.name, len(original_indices), eager=True)
        sheet_ends = pl.Series([row_count for _, row_count in self.sheets]).cum_sum()
        sheet_names = pl.Series([f"{self.name} [{title}]" for title, _ in self.sheets])
        return sheet_names.gather(sheet_ends.search_sorted(original_indices, side="right"))
