"""Merges overlapping exports, and applies voided and corrected documents."""
