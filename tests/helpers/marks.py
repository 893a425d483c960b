"""Pytest parameters that run only with `make test-slow`."""

import pytest


def mark_slow(*values):
    """Return one parameter set with the `slow` marker."""
    return pytest.param(*values, marks=pytest.mark.slow)
