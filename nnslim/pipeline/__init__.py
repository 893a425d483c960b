"""Turns one compression plan into one candidate model."""
