"""Runs the B2B paper's ablation study of relations (sections 5.1 and 6.4) on a model's own invoices."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from scipy import sparse

from whynext.data.ranked_lists import RankedLists
from whynext.errors import InputError
from whynext.evaluation.evaluate import rank_test_queries
from whynext.evaluation.ground_truth import GroundTruth
from whynext.evaluation.relation_report import (
    ALL_RELATIONS,
    NO_NEW_WORDS,
    NO_RELATION,
    render_study_page,
    summarize_seeds,
)
from whynext.features.base import split_query_blocks
from whynext.features.kg_store import LOG_DEGREE_COLUMN, list_item_attributes
from whynext.graph.schema import BOUGHT_KEYWORD, IN_INDUSTRY, SELLS_IN_INDUSTRY
from whynext.inference.kg_engine import KgEngine
from whynext.linalg.sparse import binarize
from whynext.metrics.ranking import compute_mean_metrics
from whynext.pipelines.kg.dataset import KgDataset
from whynext.pipelines.kg.train import train_kg_engine
from whynext.retrieval.top_k import select_top_k
from whynext.splitting import split_pairs
from whynext.trade.industry_codes import get_major_industries
from whynext.utils.atomic_write import validate_report_path, write_text
from whynext.utils.progress import FitLog, create_progress_bar, suppress_logging

_METRIC_CUTOFFS = (5, 10, 20, 30, 40)
_F1_CUTOFFS = (1, 2, 3, 5, 10, 20, 30, 50, 90)
_TEST_FRACTION = 0.1


def run_relation_study(
    engine: KgEngine, report_path: str | os.PathLike[str] | None, seed_count: int
) -> dict[str, pl.DataFrame]:
    """Return the study's tables by name, and write its report to `report_path` unless that is None.

    Each seed holds out a tenth of the pairs. KGAT is trained on the others, once for each subset of the relations.
    """
    if report_path is not None:
        validate_report_path(Path(report_path))
    dataset = KgDataset.from_engine(engine)
    variants = _list_variants(engine)
    metric_rows = []
    f1_rows = []
    with create_progress_bar("Studying", seed_count * len(variants), "fits") as progress_bar, suppress_logging():
        for seed in range(seed_count):
            train_dataset, ground_truth = _split_dataset(dataset, seed)
            for variant, changes in variants.items():
                settings = engine.settings.with_changes({"model": "kgat", "ranker": False, "seed": seed} | changes)
                variant_engine = train_kg_engine(train_dataset, settings, FitLog(silent=True))
                ranked_lists = rank_test_queries(variant_engine, ground_truth)
                triple_count = len(list_item_attributes(variant_engine.graph))
                for k in _METRIC_CUTOFFS:
                    metrics = compute_mean_metrics(ranked_lists, ground_truth.relevant_items, k)
                    metric_rows.append({"seed": seed, "relations": variant, "triples": triple_count, "N": k} | metrics)
                if variant in (ALL_RELATIONS, NO_NEW_WORDS):
                    f1_rows += _evaluate_single_relations(variant_engine, ground_truth, variant)
                progress_bar.update()
    tables = {"summary": _summarize_interactions(engine), "industries": _count_companies_by_industry(engine)}
    tables |= summarize_seeds(pl.DataFrame(metric_rows), f1_rows)
    if report_path is not None:
        write_text(Path(report_path), [render_study_page(tables, seed_count)])
    return tables


def _list_variants(engine: KgEngine) -> dict[str, dict[str, Any]]:
    """Return the changes to the settings of each variant, by its name."""
    relations = list_item_attributes(engine.graph)["relation"].unique().sort().to_list()
    variants: dict[str, dict[str, Any]] = {ALL_RELATIONS: {"new_words": True}}
    if len(relations) > 1:
        variants |= {relation: {"relations": [relation]} for relation in relations}
    if relations:
        variants[NO_RELATION] = {"relations": []}
    if BOUGHT_KEYWORD in relations:
        variants[NO_NEW_WORDS] = {"new_words": False}
    return variants


def _split_dataset(dataset: KgDataset, seed: int) -> tuple[KgDataset, GroundTruth]:
    interactions = dataset.interactions
    rng = np.random.default_rng([seed, 1])
    holdout = split_pairs(binarize(interactions.count_pairs()), _TEST_FRACTION, rng, interactions.in_company_table)
    if not holdout.nnz:
        raise InputError("The invoices are too thin to hold any pair out, so there is nothing to study.")
    return replace(dataset, interactions=interactions.drop_pairs(holdout)), GroundTruth.from_holdout(holdout)


def _evaluate_single_relations(engine: KgEngine, ground_truth: GroundTruth, variant: str) -> list[dict[str, Any]]:
    """Return the F1 score of each relation without a model, at each cutoff (the paper's figure 5)."""
    feature_store = engine.feature_store
    f1_rows = []
    for relation, matrices in zip(feature_store.relations, feature_store.item_attribute_matrices, strict=True):
        # Word discovery affects only the keywords.
        if variant != ALL_RELATIONS and relation != BOUGHT_KEYWORD:
            continue
        label = relation if variant == ALL_RELATIONS else f"{relation}, no new words"
        ranked_lists = _rank_by_shared_attributes(feature_store.tables, *matrices, ground_truth.rows)
        for k in _F1_CUTOFFS:
            metrics = compute_mean_metrics(ranked_lists, ground_truth.relevant_items, k)
            f1_rows.append({"relation": label, "N": k, "F1": _compute_f1(metrics["precision"], metrics["recall"])})
    return f1_rows


def _rank_by_shared_attributes(
    tables: dict[str, Any], item_attributes: sparse.csr_array, attribute_items: sparse.csr_array, query_rows: np.ndarray
) -> RankedLists:
    """Rank the buyers by their popularity times the attributes that they share with each supplier's customers."""
    popularity = np.expm1(tables["activity"][:, LOG_DEGREE_COLUMN])
    user_items = tables["chosen"]
    excluded = tables["barred"]
    block_results = []
    for block in split_query_blocks(np.arange(len(query_rows)), len(popularity)):
        user_rows = query_rows[block]
        scores = (user_items[user_rows] @ item_attributes @ attribute_items).toarray() * popularity
        top_k = select_top_k(scores, max(_F1_CUTOFFS), excluded[user_rows])
        block_results.append((block, RankedLists.from_dense(*top_k)))
    return RankedLists.concatenate(block_results)


def _compute_f1(precision: float, recall: float) -> float:
    denominator = precision + recall
    return 2 * precision * recall / denominator if denominator else 0.0


def _summarize_interactions(engine: KgEngine) -> pl.DataFrame:
    user_items = engine.schema.get_user_items(engine.graph)
    supplier_count, buyer_count = user_items.shape
    return pl.DataFrame(
        {
            "suppliers": supplier_count,
            "buyers": buyer_count,
            "pairs": user_items.nnz,
            "lines": int(user_items.sum(dtype=np.float64)),
            "sparsity": 1 - user_items.nnz / supplier_count / buyer_count,
        }
    )


def _count_companies_by_industry(engine: KgEngine) -> pl.DataFrame:
    """Return `side, industry, firms`: the number of suppliers and of buyers in each major industry."""
    graph = engine.graph
    edges = graph.edges.filter(pl.col("relation").is_in([IN_INDUSTRY, SELLS_IN_INDUSTRY]))
    codes = graph.nodes["id"].gather(edges["tail"])
    side = pl.col("relation").replace({IN_INDUSTRY: "buyers", SELLS_IN_INDUSTRY: "suppliers"})
    memberships = edges.select(side=side, industry=graph.nodes["name"].gather(edges["tail"]))
    is_section_letter = codes.str.contains(r"^[A-Z]$")
    is_major = (codes == get_major_industries(codes)) & ~is_section_letter
    counts = memberships.filter(is_major).group_by("side", "industry").len("firms")
    return counts.sort("side", "firms", "industry", descending=[True, True, False])
