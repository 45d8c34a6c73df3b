"""Builds the intention graph from sessions, and the item graph from the intention graph."""
