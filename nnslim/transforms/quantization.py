"""Int8 quantization of layers. It is applied at export, because no other transform can follow it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from nnslim.config.compute_budget import get_compute_budget
from nnslim.data.padding import has_token_input
from nnslim.formats.base import ModelGraph
from nnslim.formats.inputs import Feed
from nnslim.graph.dependency_graph import Layer
from nnslim.transforms.base import (
    Candidate,
    CompressionContext,
    CompressionPlan,
    KindRules,
    Transform,
    TransformDimension,
    get_changed_settings,
)
from nnslim.utils.progress import log_info

CALIBRATION_BATCH_COUNT = 16
MIN_CALIBRATION_SAMPLES = 16
# Every candidate is calibrated anew. The time of a convolutional network follows its activations, hence its inputs.
MAX_CALIBRATION_MACS = 2e10
MAX_CALIBRATION_INPUT_VALUES = 4e6
PACKED_BITS = 4
# A smaller table saves little. In a narrower one, the scale of each row takes much of the saving.
MIN_PACKED_TABLE_SIZE = 1 << 20
MIN_PACKED_TABLE_WIDTH = 64


@dataclass(frozen=True, eq=False)
class PrecisionDimension(TransformDimension):
    """The precision of `layer`. The setting is the number of bits per weight: 8, `size`, or 4 if `can_pack`."""

    kind = "int8"
    min_width = 8

    layer: Layer
    can_pack: bool = False

    @property
    def tensors(self) -> Iterable[str]:
        return [self.layer.weight.tensor]

    def get_cost_fraction(self, tensor: str, shape: Sequence[float], setting: int) -> float:
        return setting / self.size

    def round_width(self, setting: float, multiple: int = 1) -> int:
        if self.can_pack and setting <= PACKED_BITS:
            return PACKED_BITS
        return self.size if setting >= self.size else self.min_width


class Int8Transform(Transform):
    """Writes the selected layers in int8 with the export format's quantizer."""

    kinds = MappingProxyType({"int8": KindRules(is_selectable=False)})
    applies_at_export = True

    def __init__(self) -> None:
        self._quantizers: WeakKeyDictionary[ModelGraph, Any] = WeakKeyDictionary()

    def find_dimensions(self, context: CompressionContext) -> list[TransformDimension]:
        if not context.export_format.int8:
            return []
        quantizer = self._get_quantizer(context.model.network, context)
        unscored_names = context.evaluator.unscored_layers if context.evaluator else {}
        layers_by_name = {layer.name: layer for layer in quantizer.layers if layer.name not in unscored_names}
        return [
            PrecisionDimension(f"{name}.bits", 32, layer, _is_large_table(layer) and quantizer.can_pack_table(layer))
            for name, layer in layers_by_name.items()
        ]

    def write_model(self, candidate: Candidate, context: CompressionContext, path: Path) -> None:
        """Write `candidate` to `path`. Both factors of a factorized layer have that layer's precision."""
        changed = get_changed_settings(candidate.plan)
        layer_names = {dimension.layer.name for dimension in changed if isinstance(dimension, PrecisionDimension)}
        network = candidate.network
        if candidate.added_parameters:
            network = context.model.retrace_network(network).network
        original_layers = [layer for layer in context.model.network.structure.layers if layer.name in layer_names]
        output_names = {layer.output for layer in original_layers}
        table_names = {layer.weight.tensor for layer in original_layers if layer.kind == "embedding"}
        quantizer = self._get_quantizer(network, context)
        selected = [
            layer
            for layer in quantizer.layers
            if layer.output in output_names
            or layer.name.rpartition(".basis")[0] in layer_names
            or (layer.weight.tensor in table_names and network.flow.use_counts[layer.weight.tensor] == 1)
        ]
        selected = [layer for layer in selected if layer.output in network.flow.producer_index]
        packed_names = {
            dimension.layer.weight.tensor
            for dimension, bits in changed.items()
            if isinstance(dimension, PrecisionDimension) and bits == PACKED_BITS
        }
        packed = [layer for layer in selected if layer.kind == "embedding" and layer.weight.tensor in packed_names]
        quantizer.write_model(selected, path, packed)

    def estimate_noise_ratios(self, context: CompressionContext) -> dict[str, float]:
        """Return, by layer name, a proxy for the error that int8 causes there. It takes one pass over a few samples."""
        quantizer = self._get_quantizer(context.model.network, context)
        feeds = _create_calibration_feeds(context) or [context.model.example_feed]
        return {layer.name: ratio for layer, ratio in quantizer.estimate_noise_ratios(feeds).items()}

    def has_dynamic_ranges(self, plan: CompressionPlan, context: CompressionContext) -> bool:
        """Return whether the original, with the int8 layers of `plan`, computes activation ranges at each inference."""
        layers = [dimension.layer for dimension in plan if isinstance(dimension, PrecisionDimension)]
        return self._get_quantizer(context.model.network, context).has_dynamic_ranges(layers)

    def log_opset_change(self, context: CompressionContext) -> None:
        """Tell the user if the int8 file has a later opset than the model, since that excludes older runtimes."""
        quantizer = self._get_quantizer(context.model.network, context)
        if quantizer.opset > quantizer.original_opset:
            log_info(f"int8 raises the opset from {quantizer.original_opset} to {quantizer.opset}.")

    def _get_quantizer(self, network: ModelGraph, context: CompressionContext) -> Any:
        if network not in self._quantizers:
            # Static ranges make a sample's output independent of its batch, but the activation outliers of token
            # models make them inaccurate.
            feeds = None if has_token_input(context.model.specs) else _create_calibration_feeds(context)
            quantizer = context.export_format.create_quantizer(network, feeds, context.model.example_feed)
            self._quantizers[network] = quantizer
        return self._quantizers[network]


def _is_large_table(layer: Layer) -> bool:
    is_large = math.prod(layer.shape) >= MIN_PACKED_TABLE_SIZE and layer.shape[0] >= MIN_PACKED_TABLE_WIDTH
    return layer.kind == "embedding" and is_large


def _create_calibration_feeds(context: CompressionContext) -> list[Feed] | None:
    """Return the batches on which activations are observed, or None if there is no data."""
    samples = context.calibration_samples
    model = context.model
    if samples is None:
        return None
    values_per_sample = sum(np.size(array) for array in model.example_feed.values()) / model.example_batch_size
    reference_count = min(
        MAX_CALIBRATION_MACS / model.macs_per_sample, MAX_CALIBRATION_INPUT_VALUES / values_per_sample
    )
    sample_count = min(
        max(512, CALIBRATION_BATCH_COUNT * samples.get_default_batch_size()),
        512 * model.batching.get_batch_size(samples),
        max(int(get_compute_budget().scale_work(reference_count)), MIN_CALIBRATION_SAMPLES),
    )
    return model.batching.build_feeds(samples.draw_subset(sample_count, context.seed))
