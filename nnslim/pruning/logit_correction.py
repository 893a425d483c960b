"""Restore each sample's mean logit. A softmax ignores it, so it drifts during reconstruction and distillation."""

from collections.abc import Sequence

import torch

from nnslim.calibration.layer_inputs import to_float_tensor
from nnslim.calibration.moments import ActivationBatch
from nnslim.formats.base import ModelGraph
from nnslim.formats.inputs import Feed
from nnslim.formats.tensor_executor import TensorExecutor
from nnslim.graph.dependency_graph import Layer
from nnslim.graph.masks import PruningMask
from nnslim.pruning.ridge import solve_ridge

TARGET_ROW_COUNT = 2048


class LogitShiftCorrector:
    """Adds the same vector to the weights of every class in `layer`, which changes no probability."""

    def __init__(
        self, original: ModelGraph, layer: Layer, output_name: str, *, feeds: Sequence[Feed], device: str
    ) -> None:
        self._device = device
        run_original = TensorExecutor(original, device).run_to_host
        self._layer = layer
        self._output_name = output_name
        first_logits = run_original(feeds[:1], [output_name])[0][output_name]
        row_count = len(feeds) * first_logits.size // len(layer.row_units)
        self._feeds = feeds[:: max(1, row_count // TARGET_ROW_COUNT)]
        self._original_means = [
            self._compute_mean_logits(values) for values in run_original(self._feeds, [output_name])
        ]

    def _compute_mean_logits(self, values: Feed) -> torch.Tensor:
        logits = to_float_tensor(values[self._output_name]).reshape(-1, len(self._layer.row_units))
        return logits.mean(1, keepdim=True)

    def correct_shift(self, network: ModelGraph, mask: PruningMask, update_weight: bool, update_bias: bool) -> None:
        """Regress the drift of the mean logit on the layer's input, and add the fit to `network` in place."""
        layer = self._layer
        selected_columns = mask.get_selected_columns(layer)
        feed_values = TensorExecutor(network, self._device).run_to_host(self._feeds, [layer.input, self._output_name])
        batches = []
        for values, original_mean in zip(feed_values, self._original_means, strict=True):
            inputs = to_float_tensor(values[layer.input]).reshape(len(original_mean), -1)
            if not update_weight:
                inputs = torch.zeros(len(inputs), 1)
            elif selected_columns is not None:
                inputs = inputs[:, selected_columns]
            batches.append(ActivationBatch(inputs, original_mean - self._compute_mean_logits(values)))
        prior = torch.zeros(1, batches[0].x.shape[1])
        weight_shift, bias_shift = solve_ridge(batches, prior, centered=update_bias, damping=1e-4)
        if update_weight:
            weight = network.read_tensor(layer.weight.tensor)
            network.write_tensor(layer.weight.tensor, weight + layer.to_stored_layout(weight_shift.numpy()))
        if update_bias and layer.bias:
            network.write_tensor(layer.bias.tensor, network.read_tensor(layer.bias.tensor) + bias_shift.item())
