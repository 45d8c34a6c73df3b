"""Checks recommendations' public columns against the input rows. It shares no code with the explanations."""
