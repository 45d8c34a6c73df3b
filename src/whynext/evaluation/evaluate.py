"""Compares a model with single-feature baselines, and with ablations that omit one component each."""

import os
from pathlib import Path

import numpy as np
import polars as pl

from whynext.data.ranked_lists import RankedLists
from whynext.data.vocabulary import UNKNOWN
from whynext.errors import InputError
from whynext.evaluation.ground_truth import GroundTruth
from whynext.features.base import POPULARITY_GROUP
from whynext.inference.engine import Engine
from whynext.io.readers.interactions import read_ground_truth
from whynext.io.source import Source
from whynext.metrics.ranking import MAX_K, compute_mean_metrics
from whynext.metrics.summary import PRIMARY_K, compute_metrics, format_comparison
from whynext.pipelines.refit import NO_RERANKER_ABLATION
from whynext.pipelines.registry import create_refitter
from whynext.retrieval.top_k import select_top_k
from whynext.utils.atomic_write import validate_report_path, write_text
from whynext.utils.progress import log

METHOD_NAME = "whynext"
_METRIC_NAMES = ("recall", "ndcg", "hit", "precision", "mrr", "coverage")


def evaluate_model(
    engine: Engine,
    test_source: Source | None,
    quick: bool,
    report_path: str | os.PathLike[str] | None,
    encoding: str | None,
) -> pl.DataFrame:
    """Return the metrics of each method at each cutoff k. `Recommender.evaluate` documents the arguments."""
    if report_path is not None:
        validate_report_path(Path(report_path))
    validation_metrics = engine.artifact.manifest["validation"]
    if test_source is None and not validation_metrics:
        raise InputError("The fit held out no validation rows. Give a test file with the columns query and target.")
    if test_source is None and quick:
        summaries = ["These are the fit's validation rows, as measured before the model was trained on them too."]
        metrics = pl.DataFrame(validation_metrics).select(pl.lit(METHOD_NAME).alias("method"), pl.all())
    else:
        metrics, summaries = _compare_methods(engine, test_source, quick, encoding)
    log.info("\n".join(summaries))
    if report_path is not None:
        write_text(Path(report_path), [_render_report(metrics, summaries)])
    return metrics


def _compare_methods(
    engine: Engine, test_source: Source | None, quick: bool, encoding: str | None
) -> tuple[pl.DataFrame, list[str]]:
    """Return the metrics of the model, the baselines and, unless `quick`, the ablations, and a sentence on each."""
    refitter = None if quick else create_refitter(engine)
    queries = engine.graph.vocabularies[engine.query_type]
    targets = engine.graph.vocabularies[engine.target_type]
    if test_source is not None:
        read_result = read_ground_truth(test_source, encoding=encoding)
        log.info(" ".join(read_result.summarize()))
        ground_truth = GroundTruth.from_pairs(read_result.frame, queries, targets)
    else:
        assert refitter
        log.info("Holding rows out, and fitting again without them. --quick shows the fit's own figures instead.")
        ground_truth = GroundTruth.from_holdout(refitter.hold_out())
        engine = refitter.fit({})
    relevant_items = ground_truth.relevant_items

    lists_by_method = {METHOD_NAME: rank_test_queries(engine, ground_truth)}
    baselines = _rank_with_baselines(engine, ground_truth)
    lists_by_method[POPULARITY_GROUP] = baselines.pop(POPULARITY_GROUP)
    best_name = max(
        baselines, key=lambda name: compute_mean_metrics(baselines[name], relevant_items, PRIMARY_K)["ndcg"]
    )
    lists_by_method[f"best simple signal ({best_name})"] = baselines[best_name]
    # Each comparison is (label, reference method, compared method).
    comparisons = [(f"whynext against {name}", METHOD_NAME, name) for name in lists_by_method if name != METHOD_NAME]
    if refitter:
        for name, (component, changes) in refitter.list_ablations().items():
            log.info(f"Control: {name}.")
            # No ablation has a reranker, so the later ones are compared with the model without one.
            reference = NO_RERANKER_ABLATION if NO_RERANKER_ABLATION in lists_by_method else METHOD_NAME
            lists_by_method[name] = rank_test_queries(refitter.fit(changes), ground_truth)
            comparisons.append((component, reference, name))

    metrics = [
        {"method": name} | row
        for name, ranked_lists in lists_by_method.items()
        for row in compute_metrics(ranked_lists, relevant_items, len(targets))
    ]
    summaries = [
        format_comparison(label, lists_by_method[reference], lists_by_method[compared], relevant_items)
        for label, reference, compared in comparisons
    ]
    return pl.DataFrame(metrics), summaries


def rank_test_queries(engine: Engine, ground_truth: GroundTruth) -> RankedLists:
    """Return the top `MAX_K` targets of each query of `ground_truth` that the model knows."""

    def rank_block(block: np.ndarray) -> tuple[np.ndarray, RankedLists]:
        return block, engine.ranker.rank(engine.create_extractor(ground_truth.rows[block]), MAX_K)

    query_indices = np.flatnonzero(ground_truth.rows != UNKNOWN)
    return RankedLists.concatenate(engine.map_query_blocks(rank_block, query_indices, "Ranking"))


def _rank_with_baselines(engine: Engine, ground_truth: GroundTruth) -> dict[str, RankedLists]:
    """Like `rank_test_queries`, for each single-feature baseline by name."""

    def rank_block(block: np.ndarray) -> dict[str, tuple[np.ndarray, RankedLists]]:
        extractor = engine.create_extractor(ground_truth.rows[block])
        return {
            name: (block, RankedLists.from_dense(*select_top_k(scores, MAX_K, extractor.excluded)))
            for name, scores in extractor.compute_baseline_scores().items()
        }

    query_indices = np.flatnonzero(ground_truth.rows != UNKNOWN)
    block_results = list(engine.map_query_blocks(rank_block, query_indices, "Trying simple signals"))
    return {name: RankedLists.concatenate(result[name] for result in block_results) for name in block_results[0]}


def _render_report(metrics: pl.DataFrame, summaries: list[str]) -> str:
    from whynext.reports import plots
    from whynext.reports.html import Heading, Section, render_page

    primary = metrics.filter(k=PRIMARY_K)
    sections: list[Section] = [
        f"Means over {metrics['queries'][0]:,} queries, ranking all targets. Bands and whiskers are 95% intervals.",
        *summaries,
        plots.plot_bars(primary["method"], primary["ndcg"], f"NDCG@{PRIMARY_K}", primary["ndcg_margin"]),
        Heading("By the length of the list"),
        plots.plot_lines(metrics, "k", _METRIC_NAMES, "method"),
        metrics.select("method", "k", *_METRIC_NAMES),
    ]
    return render_page("Accuracy", sections)
