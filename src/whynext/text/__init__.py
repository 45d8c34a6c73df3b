"""Tokenization, keyword extraction and entity resolution."""
