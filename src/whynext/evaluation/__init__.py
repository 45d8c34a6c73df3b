"""Measures a fitted model against baselines and ablations."""
