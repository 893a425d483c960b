"""Decides which compression plans to try."""
