"""`model.trade`: the queries and the relation study of a trade graph."""

import os

import polars as pl

from whynext.inference.id_lookup import validate_count
from whynext.inference.trade_queries import TradeQueries
from whynext.utils.entry_points import entry_point_methods


@entry_point_methods
class Trade(TradeQueries):
    """The trade graph of a prospects model. Results contain all suppliers' data, and must not be shown to one."""

    def study(self, path: str | os.PathLike[str] | None = None, *, seeds: int = 5) -> dict[str, pl.DataFrame]:
        """Run an ablation study of the relations and keywords, with the tables and figures of the B2B paper.

        Each seed holds out a tenth of the supplier-buyer pairs, and trains KGAT once per choice of relations.

        Args:
            path: An .html output file for the report.
            seeds: The number of random splits to average over.

        Returns:
            The report's tables by name, such as "summary", "industries" and "by relation".

        Raises:
            InputError: If `path` is not an .html file, `seeds` is not a positive integer, or there are too few pairs.

        Example:
            >>> model.trade.study("study.html", seeds=3)["by relation"]
        """
        from whynext.evaluation.relation_study import run_relation_study

        return run_relation_study(self._engine, path, validate_count(seeds, "seeds"))
