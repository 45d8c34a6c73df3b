"""The public model class and `load`. Pipelines, evaluation and tuning are imported only when they are called."""

import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Unpack, cast

import polars as pl

from whynext.api.options import UpdateOptions
from whynext.errors import InputError
from whynext.inference.batch import recommend_all
from whynext.inference.engine import Engine, FilterOptions, Keys, NewQuery, RecommendOptions
from whynext.inference.factory import create_engine, load_engine
from whynext.inference.filters import Where
from whynext.inference.id_lists import Ids
from whynext.inference.id_lookup import Id
from whynext.io.source import Source, Sources
from whynext.persistence.artifact import ModelArtifact
from whynext.persistence.local import DirectoryPath
from whynext.utils.entry_points import entry_point, entry_point_methods

if TYPE_CHECKING:
    from whynext.api.intentions import Intentions
    from whynext.api.trade import Trade
    from whynext.inference.kg_engine import KgEngine
    from whynext.inference.session_engine import SessionEngine


@entry_point_methods
class Recommender:
    """A fitted model, from a fit function or `whynext.load`. It takes the data's own ids and returns Polars tables.

    Attributes:
        query_type: What the model recommends for: "session", "supplier" or "user".
        target_type: What the model recommends: "item" or "buyer".
        graph: The knowledge graph, with the methods `stats`, `sql` and `export`.
        notes: The messages that the fit logged.
        settings: The settings of the fit.

    Example:
        >>> model = whynext.load("model")
        >>> model.recommend("Alder Dairy", k=3).select("rank", "name", "reason")
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.artifact = engine.artifact
        self.graph = engine.graph
        self.notes = engine.notes
        self.settings = engine.settings
        self.query_type = engine.query_type
        self.target_type = engine.target_type

    def __repr__(self) -> str:
        query_count = len(self.graph.vocabularies[self.query_type])
        return (
            f"<Recommender job={self.artifact.manifest['job']!r} model={self.settings.model!r} "
            f"ranker={self.settings.ranker} {self.query_type}s={query_count} "
            f"{self.target_type}s={self.engine.target_count} edges={len(self.graph.edges)}>"
        )

    @classmethod
    def from_artifact(cls, artifact: ModelArtifact) -> Recommender:
        """Create the model of a pipeline's result. Applications use a fit function or `whynext.load` instead."""
        return cls(create_engine(artifact))

    @cached_property
    def intentions(self) -> Intentions[Recommender]:
        """The queries and audits of a sessions model's intention graph.

        Raises:
            InputError: If the model is of another job, or its fit built no intention graph.

        Example:
            >>> model.intentions.top(5)
        """
        if self.query_type != "session":
            raise InputError("Only a model from `fit sessions` has intentions. Use `graph stats` or `graph sql` here.")
        if "intention" not in self.graph.vocabularies:
            reason = next(note for note in self.notes if "no intention graph" in note)
            raise InputError(f"This model cannot be asked about intentions. Its fit said: {reason}")
        from whynext.api.intentions import Intentions

        return Intentions(cast("SessionEngine", self.engine), Recommender.from_artifact)

    @property
    def trade(self) -> Trade:
        """The queries of a prospects model's trade graph.

        Raises:
            InputError: If the model is of another job.

        Example:
            >>> model.trade.similar("Alder Bakery")
        """
        if self.query_type != "supplier":
            raise InputError("Only a model from `fit prospects` has firms and keywords. Use `graph sql` on this one.")
        from whynext.api.trade import Trade

        return Trade(cast("KgEngine", self.engine))

    def recommend(
        self, key: Id | None = None, k: int = 10, *, reasons: bool = True, **options: Unpack[RecommendOptions]
    ) -> pl.DataFrame:
        """Rank the top `k` targets for one fitted or new query.

        Args:
            key: The id of a fitted session, supplier or user. Omit it to describe a new one with the keywords below.
            k: The maximum number of targets.
            reasons: False skips the explanations, which is faster.

        Keyword Args:
            items: The item ids of a new session (in order) or user.
            sells: What a new supplier sells, as one text or several.
            industry: A new supplier's industry, by code or name.
            customers: The ids of a new supplier's customers.
            where: Conditions on the targets' columns, such as "city=Leeds", ["price<20"] or {"city": ["Leeds"]}.
            only: The targets to keep: a path, a table, or a list of ids, `pathlib.Path` objects and tables. A table
                with a query column applies each row to that query alone.
            exclude: The targets to remove, in the same forms as `only`.

        Returns:
            One row per target, with the columns `query`, `rank`, `target`, `name`, `score` and `reason`. With
            `reasons`, it also has `base` and `parts`, which sum to the score, and `paths` in the graph.

        Raises:
            InputError: Unless exactly one of `key` and a new query is given, or if an id is unknown, `k` is not a
                positive integer, or a filter is invalid.

        Example:
            >>> model.recommend("Alder Dairy", k=5, where="region=North")
            >>> model.recommend(sells="butter", customers=["Alder Hotel"])
        """
        return self.engine.recommend(key, k, reasons=reasons, **options)

    def recommend_many(
        self, queries: Iterable[Id | NewQuery], k: int = 10, *, reasons: bool = True, **filters: Unpack[FilterOptions]
    ) -> list[pl.DataFrame]:
        """Rank the top `k` targets for several queries in batches, which is faster than calling `recommend` for each.

        Args:
            queries: Fitted ids, and dictionaries of new queries with the keys `items`, `sells`, `industry` and
                `customers`.
            k: The maximum number of targets per query.
            reasons: False skips the explanations, which is faster.
            **filters: `where`, `only` and `exclude`, as in `recommend`.

        Returns:
            One table per query, in order, with the columns of `recommend`.

        Raises:
            InputError: If any query, `k` or a filter is invalid.

        Example:
            >>> fitted_list, new_list = model.recommend_many(["Alder Dairy", {"sells": "butter"}], k=5)
        """
        return self.engine.recommend_many(queries, k, reasons=reasons, **filters)

    def recommend_all(
        self, k: int = 10, *, reasons: bool = True, cluster: str | None = None, **filters: Unpack[FilterOptions]
    ) -> pl.DataFrame:
        """Rank the top `k` targets for every fitted session, supplier or user.

        Args:
            k: The maximum number of targets per query.
            reasons: False skips the explanations, which is faster.
            cluster: The address of a Dask scheduler whose workers can read the directory that the model came from.
            **filters: `where`, `only` and `exclude`, as in `recommend`.

        Returns:
            One table with the columns of `recommend`.

        Raises:
            InputError: If `k` or a filter is invalid, or if `cluster` is given and the model was not loaded from a
                directory.

        Example:
            >>> model.recommend_all(k=5, exclude="contacted.csv").write_parquet("prospects.parquet")
        """
        return pl.concat(self.recommend_all_in_parts(k, reasons=reasons, cluster=cluster, **filters))

    def recommend_all_in_parts(
        self, k: int = 10, *, reasons: bool = True, cluster: str | None = None, **filters: Unpack[FilterOptions]
    ) -> Iterator[pl.DataFrame]:
        """Stream the rows of `recommend_all`, so that the full result is never in memory.

        Args:
            k: The maximum number of targets per query.
            reasons: False skips the explanations, which is faster.
            cluster: The address of a Dask scheduler, as in `recommend_all`.
            **filters: `where`, `only` and `exclude`, as in `recommend`.

        Returns:
            An iterator of tables, each with the complete lists of up to a few thousand queries.

        Raises:
            InputError: During iteration, in the same cases as `recommend_all`.

        Example:
            >>> for index, table in enumerate(model.recommend_all_in_parts(k=5)):
            ...     table.write_parquet(f"lists-{index}.parquet")
        """
        yield from recommend_all(self.engine, k, filters, reasons, cluster)

    def explain(
        self,
        key: Id | None = None,
        target: Id | None = None,
        *,
        picture: str | os.PathLike[str] | None = None,
        where: Where | None = None,
        only: Ids | None = None,
        exclude: Ids | None = None,
        **new_query: Unpack[NewQuery],
    ) -> pl.DataFrame:
        """Return the row that `recommend` gives for one target, with the same query and filters.

        Args:
            key: The id of a fitted session, supplier or user. Omit it to describe a new one with `new_query`.
            target: The id of the item or buyer to explain.
            picture: An .svg or .html output file for a diagram of the row's paths.
            where: Conditions on the targets' columns, as in `recommend`.
            only: The targets to keep, as in `recommend`.
            exclude: The targets to remove, as in `recommend`.
            **new_query: `items`, `sells`, `industry` or `customers`, as in `recommend`.

        Returns:
            One row. If the target is never offered, or a filter removes it, the rank is null and the reason says why.

        Raises:
            InputError: If an id is unknown or a filter is invalid.

        Example:
            >>> model.explain("Alder Dairy", "Elm Hotel", picture="paths.svg")
        """
        table = self.engine.explain(key, target, new_query, FilterOptions(where=where, only=only, exclude=exclude))
        if picture is not None:
            from whynext.reports.path_diagram import write_diagram

            write_diagram(table.row(0, named=True), Path(picture))
        return table

    def evaluate(
        self,
        test: Source | None = None,
        *,
        quick: bool = False,
        report: str | os.PathLike[str] | None = None,
        encoding: str | None = None,
    ) -> pl.DataFrame:
        """Measure ranking accuracy over the full catalog, for the model and for baselines and ablations.

        Args:
            test: A path or table with the columns query and target. Default: the fit's validation rows.
            quick: Skip the baselines and ablations that need training.
            report: An .html output file for the plots.
            encoding: The text encoding of `test`. Default: detected.

        Returns:
            One row per `method` and cutoff `k`, with the metrics `recall`, `ndcg`, `hit`, `precision` and `mrr`.

        Raises:
            InputError: If `test` cannot be read or has no known query, or if it is omitted and the fit held out no
                validation rows.

        Example:
            >>> model.evaluate("test.csv", report="accuracy.html")
        """
        from whynext.evaluation.evaluate import evaluate_model

        return evaluate_model(self.engine, test, quick, report, encoding)

    def tune(self, minutes: float = 10, *, out: str | os.PathLike[str] | None = None) -> pl.DataFrame:
        """Search the training hyperparameters on the validation rows. This model is not modified.

        Args:
            minutes: The time budget.
            out: A .toml output file for the best settings, which a fit takes as `config`.

        Returns:
            One row per trial, best first, with its validation `ndcg@100` and its hyperparameters.

        Raises:
            InputError: If `minutes` is not positive, `out` is not a .toml file, or the fit held out no validation rows.

        Example:
            >>> model.tune(minutes=5, out="best.toml")
        """
        from whynext.tuning.hyperparameters import tune_hyperparameters

        return tune_hyperparameters(self.engine, minutes, out)

    def update(
        self,
        sources: Sources | None = None,
        *,
        left_out: str | os.PathLike[str] | None = None,
        **options: Unpack[UpdateOptions],
    ) -> Recommender:
        """Add rows to the training data, and continue training from this model's weights.

        Args:
            sources: New events, invoice lines or interactions. They may overlap the fitted rows.
            left_out: An output file for the dropped rows, with the reason for each.

        Keyword Args:
            columns: The header of each field that is not recognized. The fit's values remain as a fallback.
            encoding: The text encoding of the files. Default: detected.
            device: "cpu", "cuda" or "auto".
            items: Sessions only. New or changed rows of the catalog.
            locale: Sessions only. The one locale to read from Amazon M2 files, or "all".
            llm_url: Sessions only. The URL of an OpenAI-compatible server, which a model never saves.
            llm_sessions: Sessions only. The maximum number of new sessions to annotate, or "all".
            cluster: Sessions only. The address of a Dask scheduler.
            companies: Prospects only. New or changed rows of the company table.
            codes: Prospects only. A table of industry codes and their names.
            words: Prospects only. A reviewed table from `model.trade.words()`.
            merge: Prospects only. A reviewed table from `model.trade.spellings()`.
            triples: Graph only. Further triples.
            links: Graph only. Further links between items and entities.

        Returns:
            A new model, or this one if no row is new. This one is not modified.

        Raises:
            InputError: If no file is given, a file cannot be read, or an option does not apply to the model's job.

        Example:
            >>> whynext.load("model").update("invoices-march.csv").save("model")
        """
        from whynext.pipelines.update import update_model

        artifact = update_model(self.engine, sources, left_out, dict(options))
        return self if artifact is None else Recommender.from_artifact(artifact)

    def forget(self, *, user: Keys | None = None, session: Keys | None = None, firm: Keys | None = None) -> Recommender:
        """Remove the rows of users, sessions or companies, and record their ids so that later updates skip them.

        Args:
            user: One or more user ids, for a sessions or graph model.
            session: One or more session ids, for a sessions model.
            firm: One or more supplier or buyer ids, for a prospects model.

        Returns:
            A new model without those rows. Saving it also deletes the directory's previous versions.

        Raises:
            InputError: If no id is given, an id is unknown or its type does not apply to the job, or no row is left.

        Example:
            >>> whynext.load("model").forget(firm="Elm Hotel").save("model")
        """
        from whynext.pipelines.forget import forget_ids

        return Recommender.from_artifact(forget_ids(self.engine, {"user": user, "session": session, "firm": firm}))

    def save(self, path: DirectoryPath) -> None:
        """Write a model directory for `whynext.load`. An existing model there is replaced atomically.

        The decisions already stored in that directory are applied first: forgotten ids, rejected edges, reviewed words
        and merges.

        Args:
            path: The model directory, local or remote.

        Raises:
            InputError: If the directory's model has changed since this one was loaded from it, or if the directory
                cannot be written.

        Example:
            >>> model.save("model")
        """
        from whynext.pipelines.saving import save_model

        save_model(self.engine, path)


@entry_point
def load(path: DirectoryPath) -> Recommender:
    """Load a saved model. It needs no training file or language model, and a local one needs no network.

    Args:
        path: A directory written by `Recommender.save` or `whynext fit --out`, local or remote (such as s3://).

    Returns:
        The directory's current version of the model.

    Raises:
        InputError: If `path` is not a model directory, or one of its files is missing or corrupt.

    Example:
        >>> model = whynext.load("model")
    """
    return Recommender(load_engine(path))
