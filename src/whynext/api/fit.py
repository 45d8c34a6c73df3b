"""The public functions that fit a model. Each imports its pipeline, and so PyTorch, only when it is called."""

import os
from typing import Literal, Unpack

from whynext.api.options import GraphOptions, ProspectOptions, SessionOptions
from whynext.api.recommender import Recommender
from whynext.io.source import Source, Sources
from whynext.persistence.local import DirectoryPath
from whynext.utils.entry_points import entry_point


@entry_point
def fit_sessions(
    events: Sources,
    items: Source | None = None,
    *,
    intentions: str | os.PathLike[str] | None = None,
    earlier: DirectoryPath | None = None,
    left_out: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | None = None,
    **options: Unpack[SessionOptions],
) -> Recommender:
    """Build an intention graph from a click or order log, and train a next-item recommender.

    Args:
        events: The log: a path, a pandas, Polars or Arrow table, or a list of them.
        items: The catalog, as a path or a table. Without item titles, no intention graph is built.
        intentions: A JSON Lines file of intentions to import.
        earlier: A model directory whose decisions (forgotten ids and rejected edges) apply to this fit.
        left_out: An output file for the dropped rows, with the reason for each.
        config: A TOML file of the keyword arguments below. A keyword overrides the file.

    Keyword Args:
        model: "rigrec" (default), "rig-gru", "sasrec", "gru", or "none" to train no sequence model.
        training: The sequence model's hyperparameters, with the keys of `SequenceTrainingOptions`.
        repeats: Whether to recommend items that are already in the session. Default: inferred from the data.
        item_graph: Any of "concepts", "relations", "titles" and "co-occurrence". Default: all.
        locale: The one locale to read from Amazon M2 files, or "all".
        llm: The language model that generates intentions. Default: an embedded one.
        llm_url: The URL of an OpenAI-compatible server. Its key is read from WHYNEXT_LLM_KEY.
        llm_concurrency: The maximum number of concurrent requests to `llm_url`. Default: 4.
        llm_timeout: The timeout of each request, in seconds. Default: 300.
        llm_sessions: The number of sessions that the language model annotates, or "all". Default: 200, or 0 with
            `intentions` or `model="none"`.
        drop_intentions: Whether to filter out vague or implausible intentions. False drops only empty ones.
            Default: True.
        embedder: A sentence-transformers model name or directory. Default: selected by the catalog's language.
        scorer: The model that scores the plausibility of edges. Default: "google/flan-t5-large".
        link_calls: The maximum number of item-intention statements to score. Default: 1000.
        relation_calls: The maximum number of intention-intention statements to score. Default: 2400.
        relation_threshold: The minimum score of an edge between intentions. Default: the scorer's own.
        relation_paths: The number of meta-paths that connect two sessions. Default: 6.
        cluster: The address of a Dask scheduler.
        columns: The header of each field that is not recognized, such as `{"item": "SKU"}`.
        encoding: The text encoding of the files. Default: detected.
        seed: The random seed. Default: 0.
        device: "cpu", "cuda" or "auto" (default).
        ranker: False ranks by the model's own score, without the reranker. Default: True.
        ranker_training: The reranker's hyperparameters, with the keys of `TrainingOptions`.
        validation_share: The fraction of the data held out for validation, up to 0.5. Default: 0.1.

    Returns:
        The fitted model. Its `save` method writes it to a directory.

    Raises:
        InputError: If a file cannot be read, a required column is missing, or an option is unknown or invalid.

    Example:
        >>> model = whynext.fit_sessions("events.csv", "items.csv", llm_sessions=500)
        >>> model.recommend(items=["P049", "P050"], k=5)
    """
    from whynext.pipelines.sessions.fit import run_sessions_fit

    artifact = run_sessions_fit(
        events, items, intentions=intentions, earlier=earlier, left_out=left_out, config=config, **options
    )
    return Recommender.from_artifact(artifact)


@entry_point
def fit_prospects(
    invoices: Sources,
    *,
    companies: Source | None = None,
    codes: Source | None = None,
    words: Source | None = None,
    merge: Source | Literal["auto"] | None = None,
    earlier: DirectoryPath | None = None,
    left_out: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | None = None,
    **options: Unpack[ProspectOptions],
) -> Recommender:
    """Build a trade graph from invoice lines, and train a recommender of new buyers for each supplier.

    Args:
        invoices: Lines with a supplier and a buyer: a path, a pandas, Polars or Arrow table, or a list of them.
        companies: A company table with ids, names, industries and attributes.
        codes: A table of industry codes and their names.
        words: A reviewed table from `model.trade.words()`.
        merge: A reviewed table from `model.trade.spellings()`, or "auto" to merge the certain name variants.
        earlier: A model directory whose decisions (forgotten ids, reviewed words and merges) apply to this fit.
        left_out: An output file for the dropped rows, with the reason for each.
        config: A TOML file of the keyword arguments below. A keyword overrides the file.

    Keyword Args:
        attributes: Further columns that become relations of the buyer, such as `["city"]`.
        ledger_of: The supplier of every line, for one company's own ledger.
        new_words: Whether to discover new words and compounds in the item names. Default: True.
        merge_certain: The same as `merge="auto"`. Default: False.
        model: "kgat" (default), "bpr", or "none" to train no embedding model.
        core: Keep only the suppliers and buyers with at least this many neighbors (the k-core). Default: 1.
        relations: The attribute relations to keep. Default: all.
        training: The embedding model's hyperparameters, with the keys of `KgTrainingOptions`.
        columns: The header of each field that is not recognized, such as `{"buyer": "Client"}`.
        encoding: The text encoding of the files. Default: detected.
        seed: The random seed. Default: 0.
        device: "cpu", "cuda" or "auto" (default).
        ranker: False ranks by the model's own score, without the reranker. Default: True.
        ranker_training: The reranker's hyperparameters, with the keys of `TrainingOptions`.
        validation_share: The fraction of the data held out for validation, up to 0.5. Default: 0.1.

    Returns:
        The fitted model. Its `save` method writes it to a directory.

    Raises:
        InputError: If a file cannot be read, a required column is missing, or an option is unknown or invalid.

    Example:
        >>> model = whynext.fit_prospects("invoices.csv", attributes=["region"])
        >>> model.recommend("Alder Dairy", k=5)
    """
    from whynext.pipelines.kg.fit import run_prospects_fit

    artifact = run_prospects_fit(
        invoices,
        companies=companies,
        codes=codes,
        words=words,
        merge=merge,
        earlier=earlier,
        left_out=left_out,
        config=config,
        **options,
    )
    return Recommender.from_artifact(artifact)


@entry_point
def fit_graph(
    interactions: Sources,
    triples: Source,
    links: Source | None = None,
    *,
    earlier: DirectoryPath | None = None,
    left_out: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | None = None,
    **options: Unpack[GraphOptions],
) -> Recommender:
    """Train a recommender of new items for each user, from interactions and an existing knowledge graph.

    Args:
        interactions: Rows of user and item: a path, a pandas, Polars or Arrow table, or a list of them.
        triples: The knowledge graph, as rows of head, relation and tail.
        links: Rows of item and entity, which map items to the nodes of `triples`. Without it, `triples` uses item ids.
        earlier: A model directory whose forgotten users are excluded from this fit.
        left_out: An output file for the dropped rows, with the reason for each.
        config: A TOML file of the keyword arguments below. A keyword overrides the file.

    Keyword Args:
        model: "kgat" (default), "bpr", or "none" to train no embedding model.
        core: Keep only the users and items with at least this many neighbors (the k-core). Default: 1.
        relations: The attribute relations to keep. Default: all.
        training: The embedding model's hyperparameters, with the keys of `KgTrainingOptions`.
        columns: The header of each field that is not recognized, such as `{"item": "SKU"}`.
        encoding: The text encoding of the files. Default: detected.
        seed: The random seed. Default: 0.
        device: "cpu", "cuda" or "auto" (default).
        ranker: False ranks by the model's own score, without the reranker. Default: True.
        ranker_training: The reranker's hyperparameters, with the keys of `TrainingOptions`.
        validation_share: The fraction of the data held out for validation, up to 0.5. Default: 0.1.

    Returns:
        The fitted model. Its `save` method writes it to a directory.

    Raises:
        InputError: If a file cannot be read, a required column is missing, or an option is unknown or invalid.

    Example:
        >>> model = whynext.fit_graph("interactions.csv", "triples.csv", "links.csv")
        >>> model.recommend("u1", k=5)
    """
    from whynext.pipelines.kg.fit import run_graph_fit

    artifact = run_graph_fit(interactions, triples, links, earlier=earlier, left_out=left_out, config=config, **options)
    return Recommender.from_artifact(artifact)
