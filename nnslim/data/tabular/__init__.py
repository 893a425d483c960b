"""Parsing of CSV, TSV, Parquet and JSON Lines tables."""
