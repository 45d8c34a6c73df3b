"""Models that score the plausibility of a statement."""
