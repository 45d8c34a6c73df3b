"""Saves a model so that it undoes no decision that is stored in the target directory."""

from dataclasses import replace

from whynext.inference.engine import Engine
from whynext.persistence import local, store
from whynext.persistence.artifact import ModelArtifact
from whynext.persistence.decisions import Decisions, apply_decisions, count_records
from whynext.pipelines.rebuild import UPDATE_EPOCHS, WEIGHTS_NOTE, are_rows_equal, rebuild_without_new_sessions
from whynext.utils.progress import FitLog, log


def save_model(engine: Engine, path: local.DirectoryPath) -> None:
    """Write `engine` as the current version at `path`, with the decisions stored there. `engine` is unchanged."""
    artifact = engine.artifact
    while True:
        try:
            store.write_artifact(path, artifact)
        except store.UnappliedDecisionsError as error:
            # Done outside the directory's lock, so another writer may add decisions in the meantime.
            artifact = _apply_stored_decisions(engine, error.decisions)
        else:
            engine.artifact.saved_uris.add(store.get_uri(path))
            return


def _apply_stored_decisions(engine: Engine, decisions: Decisions) -> ModelArtifact:
    original = engine.artifact
    fit_log = FitLog()
    fit_log.extend(engine.notes)
    tables, decisions = apply_decisions(original.load_training_tables(), decisions, original.manifest["job"], fit_log)
    if are_rows_equal(tables, original.load_training_tables()):
        artifact = replace(original, graph=decisions.remove_rejected_edges(original.graph))
    else:
        # Reviewed words and merges add nodes, whose embeddings need training.
        has_new_reviews = (decisions.words, decisions.merges) != (original.decisions.words, original.decisions.merges)
        artifact = rebuild_without_new_sessions(engine, tables, decisions, UPDATE_EPOCHS if has_new_reviews else 0)
    if count_records(tables) < count_records(original.load_training_tables()):
        fit_log.add(f"{WEIGHTS_NOTE} To fit without them, pass the model's directory to the fit as `earlier`.")
    if artifact.graph is not original.graph:
        log.warning("The saved model has the directory's decisions applied, and this one in memory has not. Load it.")
    # The history stays that of `engine`, so that it and its updates can be saved here again.
    manifest = original.manifest | artifact.manifest | {"notes": list(fit_log)}
    return replace(artifact, manifest=manifest, decisions=decisions, source_uris=original.source_uris)
