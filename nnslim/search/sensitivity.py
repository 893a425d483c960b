"""Measures each layer's sensitivity to pruning and its fraction of the model's latency."""

import time
from collections.abc import Sequence

from nnslim.calibration.sequential import SequentialRunner
from nnslim.config.parsing import PruningAmount
from nnslim.formats.base import ModelGraph
from nnslim.formats.inputs import Feed
from nnslim.model import TracedModel
from nnslim.pipeline.builder import CandidateBuilder
from nnslim.pruning.config import PruningConfig
from nnslim.transforms.base import CompressionContext
from nnslim.transforms.layer_index import LayerInfo
from nnslim.transforms.saving import evaluate_candidate
from nnslim.transforms.search_space import create_plan
from nnslim.utils.progress import track_progress

PRUNING_RATIOS = (0.25, 0.5, 0.75, 0.9)
TIMING_BATCH_SIZE = 256
TIMING_REPEAT_COUNT = 7


def measure_metric_drops(
    context: CompressionContext, entries: Sequence[LayerInfo], max_sample_count: int
) -> dict[LayerInfo, dict[float, float]]:
    """Return the metric drop by pruning ratio when each of `entries` alone is pruned and reconstructed."""
    dimensions = list(dict.fromkeys(dimension for entry in entries for dimension in entry.dimensions))
    builder = CandidateBuilder(context, dimensions, PruningConfig(max_sample_count=max_sample_count))

    def measure_drop(entry: LayerInfo, ratio: float) -> float:
        plan = create_plan([(entry, PruningAmount(ratio))], multiple=1)
        return evaluate_candidate(builder.build_candidate(plan), context).max_drop

    drops = {}
    for entry in track_progress(entries, "Measuring sensitivity"):
        prunable_count = sum(dimension.size for dimension in entry.dimensions)
        drops[entry] = {
            ratio: measure_drop(entry, ratio)
            for ratio in PRUNING_RATIOS
            if 0 < PruningAmount(ratio).count_removed(entry.units) < prunable_count
        }
    return drops


def measure_latency_fractions(model: TracedModel, entries: Sequence[LayerInfo]) -> dict[LayerInfo, float]:
    """Return each entry's fraction of the latency, including the operators between it and the next layer."""
    network = model.network
    layers = network.structure.layers
    batch_size = model.batching.fixed_batch_size or min(TIMING_BATCH_SIZE, model.example.get_default_batch_size())
    feed = model.batching.build_feed(model.example.take_first(batch_size))
    runner = SequentialRunner(network, [feed])
    seconds = {}
    values = runner.run_until(layers[0].output)[0]
    segments = list(zip(layers, [*layers[1:], None], strict=True))
    for layer, next_layer in track_progress(segments, "Timing layers"):
        next_values = runner.run_until(next_layer.output)[0] if next_layer else dict.fromkeys(network.flow.outputs)
        seconds[layer] = _measure_min_seconds(network, values, [name for name in next_values if name not in values])
        values = next_values
    total_seconds = sum(seconds.values())
    return {entry: sum(seconds[layer] for layer in entry.uses) / total_seconds for entry in entries}


def _measure_min_seconds(network: ModelGraph, feed: Feed, output_names: list[str]) -> float:
    durations = []
    for _ in range(TIMING_REPEAT_COUNT):
        start = time.perf_counter()
        network.run([feed], output_names)
        durations.append(time.perf_counter() - start)
    return min(durations)
