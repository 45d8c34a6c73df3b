"""Hyperparameter search and scorer fine-tuning."""
