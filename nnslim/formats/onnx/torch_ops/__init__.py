"""Differentiable torch implementations of ONNX operators."""
