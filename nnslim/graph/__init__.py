"""Dependency analysis: which tensor slices must be pruned together. Independent of frameworks and file formats."""
