"""Builds the target masks of the `where`, `only` and `exclude` filters, for every job."""

import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from whynext.data.vocabulary import Vocabulary
from whynext.errors import InputError
from whynext.graph.store import Graph
from whynext.inference.id_lists import IdList, IdListReader, Ids
from whynext.inference.id_lookup import Id, suggest_similar_ids, to_ids
from whynext.inference.id_matching import NodeMatcher, QueryMatcher, normalize_text
from whynext.io.parsing.values import parse_numbers
from whynext.io.schema import find_header_by_name
from whynext.utils.formatting import format_names

type Where = str | Iterable[str] | Mapping[str, Id | Iterable[Id]]

CONDITION_PATTERN = re.compile(r"(?s)(.+?)(!=|<=|>=|==?|<|>)(.*)")
_COMPARISON_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_EXAMPLE_VALUE_COUNT = 5


@dataclass(frozen=True)
class TargetFilter:
    """The targets that one call's `where`, `only` and `exclude` allow each query."""

    where_mask: np.ndarray | None
    """What `where` allows, with shape (targets,). It is None only if all three filters are absent."""
    only: IdList | None = None
    exclude: IdList | None = None

    def build_mask(self, query_ids: pl.Series) -> np.ndarray | None:
        """Return the allowed targets, with shape (targets,) or (queries, targets), or None if all are allowed."""
        if self.where_mask is None:
            return None
        mask = self.where_mask
        if self.only is not None:
            mask = mask & self.only.build_mask(query_ids)
        if self.exclude is not None:
            mask = mask & ~self.exclude.build_mask(query_ids)
        return mask


class FilterBuilder:
    """Builds the filters of one model."""

    def __init__(
        self,
        graph: Graph,
        query_type: str,
        target_type: str,
        facets: pl.DataFrame,
        load_training_tables: Callable[[], dict[str, pl.DataFrame]],
    ) -> None:
        """`facets` has the columns `row` (of a target), `column` and `value`. A target may have several values."""
        self._query_type = query_type
        self._target_type = target_type
        self._facets = facets
        self._target_count = len(graph.vocabularies[target_type])
        self._target_matcher = NodeMatcher(graph, target_type)
        self._query_matcher = QueryMatcher(graph, query_type, self._target_matcher, load_training_tables)

    def build_filter(
        self, where: Where | None = None, only: Ids | None = None, exclude: Ids | None = None
    ) -> TargetFilter:
        """Resolve the three filters, which must all hold. None turns one off, and an empty `only` allows nothing.

        Raises:
            InputError: If a condition is malformed, names an unknown column or value, or a list cannot be used.
        """
        masks = [] if where is None else self._build_where_masks(where)
        if not masks and only is None and exclude is None:
            return TargetFilter(None)
        where_mask = np.all(masks, axis=0) if masks else np.ones(self._target_count, dtype=bool)
        return TargetFilter(where_mask, self._read_list("only", only), self._read_list("exclude", exclude))

    def _read_list(self, option: str, provided: Ids | None) -> IdList | None:
        if provided is None:
            return None
        return IdListReader(option, self._query_type, self._query_matcher, self._target_matcher).read(provided)

    def _build_where_masks(self, where: Where) -> list[np.ndarray]:
        """Return masks of shape (targets,) that must all hold. The values for one column are alternatives."""
        masks = []
        alternatives: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(self._target_count, dtype=bool))
        for name, operator_text, values in _parse_conditions(where):
            column = self._resolve_column(name)
            if operator_text in _COMPARISON_OPERATORS:
                masks += [self._build_comparison_mask(column, operator_text, value) for value in values]
            elif operator_text == "!=":
                masks += [~self._build_equality_mask(column, value) for value in values]
            else:
                alternatives[column] |= np.any([self._build_equality_mask(column, value) for value in values], axis=0)
        return [*masks, *alternatives.values()]

    @cached_property
    def _facets_by_column(self) -> dict[str, pl.DataFrame]:
        facets = self._facets.with_columns(normalized=normalize_text(self._facets["value"]))
        return {str(name): rows for (name,), rows in facets.group_by("column", maintain_order=True)}

    def _rows_to_mask(self, rows: pl.Series | np.ndarray) -> np.ndarray:
        return np.bincount(rows, minlength=self._target_count) > 0

    def _resolve_column(self, name: str) -> str:
        columns = list(self._facets_by_column)
        if column := find_header_by_name(name.strip(), columns):
            return column
        hint = f"Choose from: {format_names(columns)}." if columns else "It was fitted with none."
        raise InputError(f"This model's {self._target_type}s have no column {name.strip()!r} to filter on. {hint}")

    def _build_equality_mask(self, column: str, value: str) -> np.ndarray:
        """Return the targets that have `value` in `column`, after normalization. No match raises `InputError`."""
        facets = self._facets_by_column[column]
        rows = facets["row"].filter(facets["normalized"] == normalize_text(pl.Series([value])))
        if rows.is_empty():
            vocabulary = Vocabulary.from_columns(facets["value"])
            examples = format_names(vocabulary.ids.head(_EXAMPLE_VALUE_COUNT).to_list())
            hint = suggest_similar_ids(vocabulary, value) or f"Its values look like {examples}."
            raise InputError(f"No {self._target_type} has the {column} {value!r}. {hint}")
        return self._rows_to_mask(rows)

    def _build_comparison_mask(self, column: str, operator_text: str, value: str) -> np.ndarray:
        """Return the targets with a number in `column` for which `number <operator_text> value` holds."""
        facets = self._facets_by_column[column]
        # One call parses the column and `value`, so that both use the same number format.
        numbers = parse_numbers(pl.concat([facets["value"], pl.Series([value])]))
        threshold = numbers[-1]
        if threshold is None:
            raise InputError(f"{operator_text} compares numbers, and {value!r} is not one. Write it like 1234.5.")
        if numbers.count() == 1:
            raise InputError(f"{operator_text} compares numbers, and {column} holds none.")
        compare = _COMPARISON_OPERATORS[operator_text]
        return self._rows_to_mask(facets["row"].filter(compare(numbers[:-1], threshold)))


def _parse_conditions(where: Where) -> list[tuple[str, str, list[str]]]:
    """Return each condition's column, operator and values."""
    if isinstance(where, Mapping):
        for column, values in where.items():
            if values is None:
                raise InputError(f"`where` gives None for the column {column!r}. Give values, or omit the column.")
        return [(str(column), "=", to_ids(values)) for column, values in where.items()]
    conditions = []
    for text in to_ids(where):
        if not (match := CONDITION_PATTERN.fullmatch(text)):
            raise InputError(
                f"The filter {text!r} is not understood. Write it like city=Leeds, city!=York or price<20."
            )
        conditions.append((match[1], match[2], [match[3]]))
    return conditions
