"""Output paths, staged writing and the reload check."""
