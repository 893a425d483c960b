"""Builders for small PyTorch modules."""

import itertools

from torch import nn


def build_mlp(*widths):
    layers = [part for a, b in itertools.pairwise(widths) for part in (nn.Linear(a, b), nn.Tanh())]
    return nn.Sequential(*layers[:-1])
