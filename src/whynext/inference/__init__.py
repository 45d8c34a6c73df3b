"""Inference: the engines that rank and explain targets, with their filters, id resolution and graph queries."""
