"""The frozen prefix of a student: the nodes that no trainable tensor precedes, such as input scaling and selection.

For a small student they can take most of a step, so a dataset runs them once for all its samples.
"""

from collections.abc import Collection, Sequence

import numpy as np
import torch

from nnslim.formats.base import DifferentiableFunction, ModelGraph

CHUNK_VALUE_COUNT = 1 << 18  # of the inputs of one call, so that intermediate values stay in the processor's cache
PROBE_SAMPLE_COUNT = 3

TensorDict = dict[str, torch.Tensor]


def find_prefix_outputs(
    network: ModelGraph, output_names: Sequence[str], trainable_names: Collection[str]
) -> list[str]:
    """Return the last values on the way to `output_names` that depend on the inputs and are constant in training."""
    flow = network.flow
    varying_names = flow.find_downstream_values([*trainable_names, *network.find_random_values()])
    nodes = (flow.nodes[index] for index in flow.find_required_nodes(output_names))
    consumed_names = [name for node in nodes if not varying_names.isdisjoint(node.outputs) for name in node.inputs]
    constant_names = flow.input_dependent - varying_names
    return [name for name in dict.fromkeys([*consumed_names, *output_names]) if name in constant_names]


@torch.no_grad()
def compute_prefix_outputs(
    function: DifferentiableFunction, names: Sequence[str], inputs: TensorDict
) -> TensorDict | None:
    """Return the outputs `names` of `function` for the batch-first `inputs` of a whole dataset.

    Returns None unless they have one independent row for each sample, and have no more values than `inputs`.
    """

    def run_rows(start: int, stop: int) -> list[torch.Tensor]:
        return function({name: tensor[start:stop] for name, tensor in inputs.items()})

    def has_independent_rows(batch: object, last_rows: object) -> bool:
        return (
            isinstance(batch, torch.Tensor)
            and isinstance(last_rows, torch.Tensor)
            and batch.shape[:1] == (PROBE_SAMPLE_COUNT,)
            and batch[1:].shape == last_rows.shape
            and torch.allclose(batch[1:], last_rows)
        )

    sample_count = len(next(iter(inputs.values())))
    if sample_count < PROBE_SAMPLE_COUNT:
        return None
    probes = run_rows(0, PROBE_SAMPLE_COUNT)
    if not all(map(has_independent_rows, probes, run_rows(1, PROBE_SAMPLE_COUNT))):
        return None
    values_per_sample = sum(tensor[0].numel() for tensor in inputs.values())
    if sum(probe[0].numel() for probe in probes) > values_per_sample:
        return None
    # NumPy requests huge pages, which are five times as fast to fill for the first time.
    outputs = [torch.from_numpy(np.empty((sample_count, *probe.shape[1:]), probe.numpy().dtype)) for probe in probes]
    chunk_size = max(CHUNK_VALUE_COUNT // values_per_sample, PROBE_SAMPLE_COUNT)
    for start in range(0, sample_count, chunk_size):
        # A last chunk of one sample would lose its batch axis in a model that squeezes.
        first_index = min(start, sample_count - PROBE_SAMPLE_COUNT)
        for output, chunk in zip(outputs, run_rows(first_index, start + chunk_size), strict=True):
            output[first_index : start + chunk_size] = chunk
    return dict(zip(names, outputs, strict=True))
