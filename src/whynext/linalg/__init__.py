"""Sparse and dense linear algebra."""
