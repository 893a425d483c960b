"""Model formats. Code above this package uses only the protocols in `base`."""
