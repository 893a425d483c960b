"""Removal of residual blocks from PyTorch modules."""

from pathlib import Path

import torch
from torch import nn

from nnslim.formats.loader import open_model_handler
from nnslim.graph.blocks import find_residual_blocks


def test_block_removal_requires_pt2_for_user_class():
    class Model(nn.Sequential):
        def forward(self, x):
            return self[2](x + self[1](self[0](x).relu()))

    model, x = Model(nn.Linear(4, 8), nn.Linear(8, 4), nn.Linear(4, 2)), torch.randn(3, 4)
    graph = open_model_handler(model).trace_graph({"x": x.numpy()})
    short = graph.bypass_blocks(find_residual_blocks(graph.flow, graph.structure))
    assert "-o model.pt2" in short.get_unsupported_reason(".pt", {})
    short.save(Path("model.pt2"))
    loaded = torch.export.load("model.pt2").module()
    assert len(list(loaded.parameters())) == 2
    torch.testing.assert_close(loaded(x), model[2](x))
