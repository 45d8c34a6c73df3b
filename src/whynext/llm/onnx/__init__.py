"""Converts a chat model to ONNX, and runs it."""
