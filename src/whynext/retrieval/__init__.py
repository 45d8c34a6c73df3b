"""Exact and approximate top-k search."""
