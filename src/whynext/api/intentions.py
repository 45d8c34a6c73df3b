"""`model.intentions`: the queries, audits and evaluation of an intention graph."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import polars as pl

from whynext.errors import InputError
from whynext.inference.id_lookup import validate_count
from whynext.inference.intention_queries import IntentionQueries
from whynext.inference.session_engine import SessionEngine
from whynext.io.source import Sources
from whynext.persistence.artifact import ModelArtifact, derive_artifact
from whynext.utils.entry_points import entry_point_methods
from whynext.utils.progress import log


@entry_point_methods
class Intentions[Model](IntentionQueries):
    """The intention graph of a sessions model. Only text that is not a node's name loads the embedding model."""

    def __init__(self, engine: SessionEngine, create_model: Callable[[ModelArtifact], Model]) -> None:
        super().__init__(engine)
        self._create_model = create_model

    def evaluate(self) -> pl.DataFrame:
        """Retrain the models behind `session`, `concepts` and `products`, and measure them on held-out edges.

        Returns:
            Ranking metrics such as `mrr` and `hit@1` for each task, for the model and for a cosine similarity baseline.

        Raises:
            InputError: If too few sessions were annotated to hold some out.

        Example:
            >>> model.intentions.evaluate()
        """
        from whynext.evaluation.intention_tasks import evaluate_tasks

        return evaluate_tasks(self._artifact)

    def draw_audit(
        self, path: str | os.PathLike[str] | None = None, *, edges: int = 100, controls: int = 25, seed: int = 0
    ) -> pl.DataFrame:
        """Sample edges into a blind audit sheet, in which raters fill in the column `answer`.

        Args:
            path: An output file for the sheet, such as an .xlsx or .csv file. It must not exist.
            edges: The number of edges to sample per edge type.
            controls: The number of random control pairs per relation.
            seed: The random seed.

        Returns:
            The sheet, with one question per row.

        Raises:
            InputError: If `path` exists or has an unsupported extension, or if a count is out of range.

        Example:
            >>> model.intentions.draw_audit("audit.xlsx", edges=50)
        """
        from whynext.intentions.audit_sheet import sample_audit_sheet
        from whynext.io.writers import validate_table_path, write_table

        validate_count(edges, "edges")
        validate_count(controls, "controls", minimum=0)
        validate_count(seed, "seed", minimum=0)
        if path is not None:
            validate_table_path(path)
            if Path(path).exists():
                raise InputError(f"{path} exists, and may hold a rater's answers. Name another file, or delete it.")
        item_embeddings = self._arrays["item_text"]
        intention_embeddings = self._arrays["intention_text"]
        sheet = sample_audit_sheet(
            self._graph, item_embeddings, intention_embeddings, edges=edges, controls=controls, seed=seed
        )
        if path is not None:
            write_table(sheet, path, choices={"answer": sheet["choices"].str.split(", ").to_list()})
        return sheet

    def without_rejected(self, sheets: Sources, *, encoding: str | None = None) -> Model:
        """Remove the edges that a majority of raters rejected. The model is not retrained, so its scores are unchanged.

        Args:
            sheets: Completed sheets from `draw_audit`, one per rater.
            encoding: The text encoding of the sheets. Default: detected.

        Returns:
            A new `Recommender` without those edges. This one is not modified.

        Raises:
            InputError: If a sheet cannot be read or has an invalid answer.

        Example:
            >>> model.intentions.without_rejected(["rater-1.xlsx", "rater-2.xlsx"]).save("model")
        """
        from whynext.intentions.audit import read_audit_labels, select_rejected_edges

        rejected_edges = select_rejected_edges(read_audit_labels(sheets, encoding))
        decisions = self._artifact.decisions.add_rejected_edges(rejected_edges)
        artifact = replace(self._artifact, graph=decisions.remove_rejected_edges(self._graph))
        removed_count = len(self._graph.edges) - len(artifact.graph.edges)
        message = f"Raters rejected {len(rejected_edges):,} edges. Removed {removed_count:,}."
        if removed_count < len(rejected_edges):
            message += f" The other {len(rejected_edges) - removed_count:,} are not in this graph."
        log.info(message)
        return self._create_model(derive_artifact(self._artifact, artifact, decisions))
