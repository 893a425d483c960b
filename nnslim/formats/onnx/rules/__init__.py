"""Dependency rules for ONNX operators."""
