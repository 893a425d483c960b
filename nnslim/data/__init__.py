"""Data loading, splitting and batched inference."""
