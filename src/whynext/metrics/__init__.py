"""Ranking, classification and agreement metrics."""
