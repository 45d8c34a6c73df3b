"""Preprocesses the tables of a prospects or graph model: merges duplicates, filters the k-core and encodes ids."""

from dataclasses import dataclass

import polars as pl

from whynext.data.tables import TrainingTables
from whynext.data.vocabulary import Vocabulary
from whynext.errors import InputError
from whynext.graph.schema import TRADE_SCHEMA, TRIPLE_SCHEMA, InteractionSchema
from whynext.inference.kg_engine import KgEngine
from whynext.inference.kg_jobs import SCHEMA_BY_JOB
from whynext.io.parsing.values import map_unique_values
from whynext.pipelines.cost import FitCost
from whynext.settings import KgSettings, ProspectSettings
from whynext.text.tokenizer import TokenizedNames
from whynext.trade.base import GraphBuilder
from whynext.trade.companies import (
    TRADE_SIDES,
    apply_merges,
    build_company_vocabulary,
    find_duplicate_companies,
    resolve_merge_chains,
    select_categorical_columns,
)
from whynext.trade.industry_codes import find_code_names, normalize_codes
from whynext.trade.interactions import Interactions, filter_k_core
from whynext.trade.invoice_graph import TradeGraphBuilder, tokenize_item_names
from whynext.trade.leading_zeros import restore_leading_zeros
from whynext.trade.triple_graph import TripleGraphBuilder, link_items
from whynext.utils.formatting import format_count
from whynext.utils.progress import FitLog

_INDUSTRY_COLUMNS = pl.selectors.by_name("supplier_industry", "buyer_industry", "company_industry", require_all=False)


@dataclass(frozen=True)
class KgDataset:
    """The inputs of a graph builder."""

    job: str
    training_tables: TrainingTables
    """The tables as they were read, which the model saves."""
    interactions: Interactions
    side_tables: dict[str, pl.DataFrame]
    """The other inputs by name, such as "companies" and "triples"."""
    item_names: TokenizedNames | None = None

    @classmethod
    def from_rows(cls, job: str, tables: TrainingTables, settings: KgSettings, fit_log: FitLog) -> KgDataset:
        """Preprocess the training `tables` of `job`, which is "prospects" or "graph"."""
        if isinstance(settings, ProspectSettings):
            interactions, side_tables = _preprocess_trade_tables(tables, settings, fit_log)
            interactions, item_names = tokenize_item_names(interactions)
            return cls(job, tables, interactions, side_tables, item_names)
        interactions = _build_interactions(tables, TRIPLE_SCHEMA, settings, fit_log)
        links = link_items(interactions.items, tables["triples"], tables.get("links"), fit_log)
        return cls(job, tables, interactions, {"triples": tables["triples"], "links": links})

    @classmethod
    def from_engine(cls, engine: KgEngine) -> KgDataset:
        """Return the dataset that `engine` was fitted on."""
        return cls.from_rows(
            engine.artifact.manifest["job"],
            engine.artifact.load_training_tables(),
            engine.settings,
            FitLog(silent=True),
        )

    def build_outside_k_core_mask(self) -> pl.Expr:
        """Return an expression over the interactions as they were read: true where the k-core filter dropped one."""
        schema = SCHEMA_BY_JOB[self.job]
        merges = self.side_tables.get("merges")
        canonical_ids = {} if merges is None else dict(merges.select("id", "same_as").rows())
        k_core = self.interactions.frame
        return ~pl.all_horizontal(
            pl.col(side).replace(canonical_ids).is_in(k_core[side].unique().implode())
            for side in (schema.user_type, schema.item_type)
        )

    def create_graph_builder(self, interactions: Interactions, settings: KgSettings) -> GraphBuilder:
        """Return the job's graph builder for `interactions`, which may be a subset of this dataset's."""
        if isinstance(settings, ProspectSettings):
            return TradeGraphBuilder(interactions, self.side_tables, settings, self.item_names)
        triples = self.side_tables["triples"]
        return TripleGraphBuilder(interactions, triples, self.side_tables["links"], settings.relations)


def _preprocess_trade_tables(
    raw_tables: TrainingTables, settings: ProspectSettings, fit_log: FitLog
) -> tuple[Interactions, dict[str, pl.DataFrame]]:
    """Merge duplicate companies and normalize industry codes. Return `(interactions, side_tables)`."""
    duplicates = find_duplicate_companies(raw_tables["lines"], raw_tables.get("companies"), raw_tables.get("settled"))
    merges = _resolve_merges(duplicates, raw_tables.get("merges"), merge_certain=settings.merge_certain)
    _log_merges(duplicates, merges, fit_log)
    tables: TrainingTables = {
        name: _normalize_industry_codes(apply_merges(raw_tables[name], merges))
        for name in ("lines", "returns", "companies")
        if name in raw_tables
    }
    codes = raw_tables.get("codes")
    tables = restore_leading_zeros(tables, _INDUSTRY_COLUMNS, codes, fit_log)
    companies = tables.get("companies")
    if companies is not None and companies.is_empty():
        companies = None
    # After a fit, `forget` or a void may remove the only rows that matched the companies or the codes.
    is_new_fit = "settled" not in raw_tables
    company_vocabulary = None if companies is None else build_company_vocabulary(companies)
    interactions = _build_interactions(tables, TRADE_SCHEMA, settings, fit_log, company_vocabulary)

    side_tables = {"spellings": duplicates, "merges": merges}
    if "verdicts" in raw_tables:
        side_tables["verdicts"] = raw_tables["verdicts"]
    if companies is not None:
        _check_company_overlap(interactions, companies, fit_log, is_new_fit=is_new_fit)
        side_tables["companies"] = select_categorical_columns(companies, fit_log)
        side_tables["listed_columns"] = companies
    side_tables["industry_names"] = _find_industry_names(tables, codes, fit_log, is_new_fit=is_new_fit)
    return interactions, side_tables


def _resolve_merges(duplicates: pl.DataFrame, reviewed: pl.DataFrame | None, *, merge_certain: bool) -> pl.DataFrame:
    """Return `id, same_as`: the `reviewed` merges and, if `merge_certain`, the other certain `duplicates`."""
    if reviewed is None:
        reviewed = duplicates.select("id", "same_as").clear()
    certain = duplicates.filter(pl.lit(merge_certain), merge="yes")
    certain = certain.join(reviewed, on="id", how="anti", maintain_order="left")
    return resolve_merge_chains(pl.concat([reviewed, certain.select(reviewed.columns)]))


def _build_interactions(
    tables: TrainingTables,
    schema: InteractionSchema,
    settings: KgSettings,
    fit_log: FitLog,
    company_vocabulary: Vocabulary | None = None,
) -> Interactions:
    """Apply the k-core filter and encode the ids. Raise InputError if memory is insufficient for the fit."""
    frame = tables["lines"]
    if settings.core > 1:
        frame = filter_k_core(frame, schema, settings.core)
        dropped_count = len(tables["lines"]) - len(frame)
        fit_log.add(f"Left out {dropped_count:,} rows of parties with fewer than {settings.core} partners.")
    interactions = Interactions.from_frame(frame, tables["returns"], schema, company_vocabulary)
    pair_count = interactions.count_pairs().nnz
    user_count = len(interactions.users)
    item_count = len(interactions.items)
    fit_log.add(
        f"Found {format_count(pair_count, 'pair')} among {format_count(user_count, schema.user_type)} "
        f"and {format_count(item_count, schema.item_type)}."
    )
    cost = FitCost.estimate_kg_fit(len(frame), pair_count, item_count, trains_model=settings.model != "none")
    cost.check_memory("fit on fewer lines, or keep the busier parties with --core")
    if pair_count == user_count * item_count:
        hint = " Give firms that it has not sold to with --companies." if schema == TRADE_SCHEMA else ""
        fit_log.add(
            f"Every {schema.user_type} already has every {schema.item_type}, "
            f"so there will be nothing to recommend.{hint}"
        )
    return interactions


def _normalize_industry_codes(table: pl.DataFrame) -> pl.DataFrame:
    return table.with_columns(
        map_unique_values(column, normalize_codes).alias(column.name) for column in table.select(_INDUSTRY_COLUMNS)
    )


def _find_industry_names(
    tables: TrainingTables, codes: pl.DataFrame | None, fit_log: FitLog, *, is_new_fit: bool
) -> pl.DataFrame:
    """Return `code, name` for the industries in `tables`: from `codes`, or else from the invoices' name columns."""
    empty = pl.Series([], dtype=pl.String)
    code_columns = (column for table in tables.values() for column in table.select(_INDUSTRY_COLUMNS))
    used_codes = Vocabulary.from_columns(empty, *code_columns)
    if codes is not None and not len(used_codes):
        message = "No column holds industries for --codes to name. Name one with --column buyer_industry=NAME."
        if is_new_fit:
            raise InputError(message)
        fit_log.add(message)
        codes = None
    if codes is None:
        name_tables = [pl.DataFrame({"code": empty, "name": empty})]
    else:
        name_tables = [find_code_names(codes, used_codes.ids, fit_log)]
    invoices = tables["lines"]
    for side in TRADE_SIDES:
        code_column = f"{side}_industry"
        name_column = f"{side}_industry_name"
        if code_column in invoices.columns and name_column in invoices.columns:
            names = used_codes.find_most_common_values(invoices[code_column], invoices[name_column])
            name_tables.append(pl.DataFrame({"code": used_codes.ids, "name": names}))
    return pl.concat(name_tables).drop_nulls().unique("code", keep="first", maintain_order=True)


def _log_merges(duplicates: pl.DataFrame, merges: pl.DataFrame, fit_log: FitLog) -> None:
    if len(merges):
        example = f"{merges['id'][0]!r} into {merges['same_as'][0]!r}"
        fit_log.add(f"Merged {format_count(len(merges), 'id')} into others, such as {example}.")
    unmerged = duplicates.join(merges, on="id", how="anti", maintain_order="left")
    if len(unmerged):
        example = f"{unmerged['id'][0]!r} and {unmerged['same_as'][0]!r}"
        fit_log.add(
            f"Kept apart {format_count(len(unmerged), 'id')} that may be another firm's, such as {example}. "
            "`whynext spellings` lists them, for --merge."
        )


def _check_company_overlap(
    interactions: Interactions, companies: pl.DataFrame, fit_log: FitLog, *, is_new_fit: bool
) -> None:
    """Log how many of `companies` are on an invoice. In a new fit, raise InputError if none is."""
    invoice_ids = pl.concat([interactions.frame[side].unique() for side in TRADE_SIDES])
    is_on_invoice = companies["company"].unique().is_in(invoice_ids.implode())
    if is_new_fit and not is_on_invoice.any():
        raise InputError(
            f"No firm of the companies, such as {companies['company'][0]!r}, is on an invoice, where ids are like "
            f"{interactions.frame['buyer'][0]!r}. Name the column that holds such ids with --column company=NAME, "
            "check for lost leading zeros, or match the firms by name with --merge auto."
        )
    fit_log.add(
        f"Of the companies, {is_on_invoice.sum():,} are on invoices. "
        f"The other {(~is_on_invoice).sum():,} can be recommended too."
    )
