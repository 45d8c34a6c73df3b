"""Explanations: the sentence and the graph paths of each recommendation."""
