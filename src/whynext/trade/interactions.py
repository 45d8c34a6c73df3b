"""Invoice lines or interactions, with encoded user and item ids."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl
from scipy import sparse

from whynext.data.vocabulary import UNKNOWN, Vocabulary
from whynext.errors import InputError
from whynext.graph.schema import InteractionSchema
from whynext.linalg.sparse import count_pairs, get_values


@dataclass(frozen=True)
class Interactions:
    """One row for each interaction, with its indices into `users` and `items` in `user_row` and `item_row`."""

    frame: pl.DataFrame
    users: Vocabulary
    items: Vocabulary
    return_only_pairs: sparse.csr_array
    """Shape (users, items): the pairs with credit notes and no interaction, which traded before the data begins."""
    in_company_table: np.ndarray
    """Shape (items,): whether the company table has the item, with or without interactions."""

    @classmethod
    def from_frame(
        cls, frame: pl.DataFrame, returns: pl.DataFrame, schema: InteractionSchema, companies: Vocabulary | None = None
    ) -> Interactions:
        """Encode the ids in `frame`.

        Args:
            frame: The interactions.
            returns: The user and item ids of the credit notes.
            schema: Names the user and item columns.
            companies: Their names override those in `frame`. Each company that is not a user becomes an item.
        """
        companies = companies or Vocabulary(pl.Series([], dtype=pl.String))
        named_companies = pl.DataFrame([companies.ids, companies.names]).filter(pl.col("id") != pl.col("name"))

        def build_vocabulary(id_column: str, *extra_ids: pl.Series) -> Vocabulary:
            vocabulary = Vocabulary.from_columns(frame[id_column], *extra_ids)
            name_column = f"{id_column}_name"
            fallback_names = vocabulary.ids
            if name_column in frame.columns:
                fallback_names = vocabulary.find_most_common_values(frame[id_column], frame[name_column])
            names = vocabulary.find_most_common_values(named_companies["id"], named_companies["name"])
            return Vocabulary(vocabulary.ids, names.fill_null(fallback_names))

        users = build_vocabulary(schema.user_type)
        items = build_vocabulary(schema.item_type, companies.ids.filter(users.encode(companies.ids) == UNKNOWN))
        encoded = frame.with_columns(
            user_row=users.encode(frame[schema.user_type]), item_row=items.encode(frame[schema.item_type])
        )
        returns = returns.join(frame, on=[schema.user_type, schema.item_type], how="anti")
        return_indices = np.stack([users.encode(returns[schema.user_type]), items.encode(returns[schema.item_type])])
        return_indices = return_indices[:, (return_indices != UNKNOWN).all(axis=0)]
        return_only_pairs = count_pairs(return_indices[0], return_indices[1], (len(users), len(items)))
        in_company_table = companies.encode(items.ids) != UNKNOWN
        return cls(encoded, users, items, return_only_pairs, in_company_table)

    @cached_property
    def pair_indices(self) -> tuple[np.ndarray, np.ndarray]:
        """The user indices and the item indices, each of shape (interactions,)."""
        return self.frame["user_row"].to_numpy(writable=True), self.frame["item_row"].to_numpy(writable=True)

    @cached_property
    def days(self) -> np.ndarray:
        """Shape (interactions,): days since the Unix epoch. A null date counts as the earliest date."""
        if "date" not in self.frame.columns or not self.frame["date"].count():
            return np.zeros(len(self.frame), dtype=np.int32)
        return self.frame["date"].to_physical().fill_null(strategy="min").to_numpy()

    def count_pairs(self) -> sparse.csr_array:
        """Return the interaction count of each pair, with shape (users, items)."""
        return count_pairs(*self.pair_indices, (len(self.users), len(self.items)))

    def drop_pairs(self, pairs: sparse.csr_array) -> Interactions:
        """Return the interactions whose entry in `pairs`, of shape (users, items), is zero."""
        return replace(self, frame=self.frame.filter(get_values(pairs, *self.pair_indices) == 0))


def filter_k_core(frame: pl.DataFrame, schema: InteractionSchema, min_degree: int) -> pl.DataFrame:
    """Return the k-core of `frame`: repeatedly remove the users and items with a degree below `min_degree`."""
    id_columns = [schema.user_type, schema.item_type]
    has_min_degree = pl.all_horizontal(pl.len().over(column) >= min_degree for column in id_columns)
    pairs = frame.select(id_columns).unique()
    while len(remaining_pairs := pairs.filter(has_min_degree)) < len(pairs):
        pairs = remaining_pairs
    if pairs.is_empty():
        raise InputError(
            f"No {schema.user_type} and {schema.item_type} are left with {min_degree} partners each. "
            "Give a lower --core."
        )
    return frame.join(pairs, on=id_columns, how="semi", maintain_order="left")
