"""The two-stage ranker and the training of its reranker."""
