"""Scores a model against labels or the original, with confidence bounds."""
