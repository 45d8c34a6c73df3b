"""Pretrained language models behind protocols, and their call cache."""
