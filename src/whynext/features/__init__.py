"""Features of query and target pairs, for retrieval and reranking."""
