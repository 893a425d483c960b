"""Find the layers of branches that no validation sample selects. Any damage to them would go unmeasured."""

import numpy as np

from nnslim.data.samples import SampleSet
from nnslim.errors import NnslimError, format_names
from nnslim.formats.base import ModelGraph
from nnslim.graph.dependency_graph import ConditionalBranch, Layer
from nnslim.model import TracedModel


def find_unscored_layers(
    model: TracedModel, samples: SampleSet, *, has_limit: bool, trains: bool, force: bool
) -> dict[str, str]:
    """Return the layers that must stay unchanged, by name, each with the reason.

    If `has_limit`, scores decide what is removed, and these include the layers that feed an unselected branch. Raises
    `NnslimError` if that cannot keep the branch's results, unless `force` is set.
    """
    network = model.network
    reasons: dict[str, str] = {}
    for branch in _find_unselected_branches(model, samples):
        if not has_limit and (force or branch.is_training_only):
            continue
        other_layers = [layer for layer in network.structure.layers if layer not in branch.layers]
        shared_tensors = {layer.weight.tensor for layer in other_layers}
        own_names = [layer.name for layer in branch.layers if layer.weight.tensor not in shared_tensors]
        location = f"{branch.description}, which the data does not cover"
        reasons |= dict.fromkeys(own_names, f"it runs only {location}; pass samples for that branch")
        if not has_limit or force or branch.is_training_only or _repeats_other_layers(network, branch, other_layers):
            continue
        upstream_indices = set(network.flow.find_required_nodes(branch.inputs))
        downstream_values = network.flow.find_downstream_values(branch.outputs)
        upstream_names = [
            layer.name for layer in other_layers if network.flow.producer_index[layer.output] in upstream_indices
        ]
        # Reconstruction refits later layers, and training changes all of them.
        changed_names = [
            layer.name
            for layer in other_layers
            if layer.input in downstream_values and layer.output not in branch.outputs
        ]
        changed_names += [layer.name for layer in branch.layers if layer.weight.tensor in shared_tensors]
        changed_names += upstream_names if trains else []
        if changed_names:
            raise NnslimError(
                f"{branch.layers[0].name} runs only {location}, so the drop in that branch cannot be measured, and it "
                f"shares {format_names(dict.fromkeys(changed_names), 3)} with the scored outputs. Pass samples that "
                "select the branch, or --force if it is never used."
            )
        for name in upstream_names:
            reasons.setdefault(
                name, f"it feeds layers that run only {location}; pass samples for that branch, or --force"
            )
    return reasons


def _find_unselected_branches(model: TracedModel, samples: SampleSet) -> list[ConditionalBranch]:
    branches = model.network.structure.branches
    pending = {branch.condition for branch in branches if branch.condition}
    for batch in samples.iter_batches(model.batching.get_batch_size(samples)):
        if not pending:
            break
        values = model.network.run([model.batching.build_feed(batch)], sorted({name for name, _ in pending}))[0]
        pending -= {(name, bool(np.all(value))) for name, value in values.items()}
    return [branch for branch in branches if branch.condition is None or branch.condition in pending]


def _repeats_other_layers(network: ModelGraph, branch: ConditionalBranch, other_layers: list[Layer]) -> bool:
    """Return whether `branch` only calls weights that other layers have, as for a missing initial state or cache."""
    shapes = network.structure.shapes
    other_tensors = {layer.weight.tensor for layer in other_layers}

    def has_copy(tensor: str) -> bool:
        return tensor in other_tensors or any(
            shapes[other] == shapes[tensor] and np.array_equal(network.read_tensor(other), network.read_tensor(tensor))
            for other in other_tensors
        )

    return all(has_copy(layer.weight.tensor) for layer in branch.layers)
