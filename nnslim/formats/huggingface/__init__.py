"""Hugging Face model directories: loading, config probing and saving."""
