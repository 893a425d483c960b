"""The suite's architectures. Each takes raw values: its scaling is stored with its weights."""

from itertools import pairwise

import torch
from torch import nn

DROPOUT = 0.15


class Rescale(nn.Module):
    def __init__(self, columns):
        super().__init__()
        self.factor = nn.Buffer(torch.ones(columns))
        self.offset = nn.Buffer(torch.zeros(columns))

    def forward(self, x):
        return x * self.factor + self.offset


def build_mlp(*widths, rescales_output=False):
    model = nn.Sequential()
    model.inward = Rescale(widths[0])
    for index, shape in enumerate(pairwise(widths[:-1]), 1):
        for name, part in {"fc": nn.Linear(*shape), "relu": nn.ReLU(), "dropout": nn.Dropout(DROPOUT)}.items():
            model.add_module(f"{name}{index}", part)
    model.head = nn.Linear(widths[-2], widths[-1])
    if rescales_output:
        model.outward = Rescale(widths[-1])
    return model


def mnist():
    return build_mlp(784, 300, 100, 10)


def letter():
    return build_mlp(16, 1024, 1024, 26)


def california():
    return build_mlp(8, 512, 512, 256, 1, rescales_output=True)
