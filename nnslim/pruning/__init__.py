"""Importance criteria and layer-wise reconstruction, independent of the model format."""
