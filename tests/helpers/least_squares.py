"""Least-squares problems with reference solutions in NumPy."""

import numpy as np
import torch
from hypothesis import strategies as st

seeds = st.integers(0, 10_000)


def make_problem(seed, columns):
    """Return correlated activations and the weight of a layer that consumes them."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(200, columns)) @ (rng.normal(size=(columns, columns)) + np.eye(columns))
    return x, rng.normal(size=(3, columns))


def compute_residual(x, weight, kept):
    target = x @ weight.T
    return np.square(target - x[:, kept] @ np.linalg.lstsq(x[:, kept], target, rcond=None)[0]).sum() / len(x)


def to_covariance_and_weight(x, weight):
    return torch.from_numpy(x.T @ x / len(x)), torch.from_numpy(weight)
