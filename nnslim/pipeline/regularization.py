"""Selects units with a sparsity penalty: trains a wider network, and prunes the units that shrink to zero."""

from collections.abc import Callable

import numpy as np

from nnslim.config.options import PruneOptions
from nnslim.formats.base import ModelGraph
from nnslim.graph.masks import PruningMask
from nnslim.graph.unit_selection import select_kept_units
from nnslim.pipeline.builder import CandidateBuilder
from nnslim.training.trainer import Regularizer
from nnslim.transforms.base import Candidate, CompressionPlan, get_widths

# Units trained under the penalty for each unit that is kept. The others are pruned first, with reconstruction.
CANDIDATE_UNIT_RATIO = 2.0


def prune_with_penalty(
    builder: CandidateBuilder,
    initial_mask: PruningMask,
    plan: CompressionPlan,
    options: PruneOptions,
    fit: Callable[[ModelGraph, Regularizer], ModelGraph],
) -> Candidate:
    """Apply `plan` with the units that the penalty `options.method` selects while `fit` trains the network.

    `initial_mask` is the selection by importance alone. The result is reconstructed, but not finalized.
    """
    from nnslim.training.regularization import ProximalTrimming
    from nnslim.training.variational_dropout import VariationalTrimming

    pruner = builder.pruner
    widths = get_widths(plan)
    structure = initial_mask.structure
    orders = {}
    importances = {}
    for group in widths:
        ranking = pruner.rankings[group]
        # The units of `initial_mask` rank first, because they were selected jointly across layers.
        is_kept = np.isin(ranking.order, initial_mask.kept_units.get(group, ranking.order))
        orders[group] = ranking.order[np.argsort(~is_kept, kind="stable")]
        descending_costs = np.sort(ranking.costs)[::-1]
        importances[group] = np.sqrt(descending_costs.clip(1e-30))[np.argsort(orders[group])]
    training_widths = {
        group: group.round_width(CANDIDATE_UNIT_RATIO * width)
        for group, width in widths.items()
        if not group.inexact_reason
    }
    training_mask = PruningMask(structure, select_kept_units(structure, orders, training_widths))
    regularizer_class = VariationalTrimming if options.method == "trimmed-bayes" else ProximalTrimming
    regularizer = regularizer_class(
        training_mask, widths, importances, options.lam, untrimmed=options.method == "group-l1"
    )
    trained = fit(pruner.apply_mask(training_mask), regularizer)
    padded = _pad_to_original_width(pruner.network, trained, training_mask)
    return builder.apply_plan(plan, pruner=pruner.clone_for_network(padded), mask=regularizer.build_mask())


def _pad_to_original_width(original: ModelGraph, pruned: ModelGraph, mask: PruningMask) -> ModelGraph:
    """Return a network with the shape of `original` and the function of `pruned`, by zero-padding its weights."""
    padded = original.replace_tensors({})
    weight_names = {layer.weight.tensor for layer in mask.structure.layers}
    for name in filter(pruned.flow.use_counts.get, mask.structure.parameters):
        stored = original.read_tensor(name)
        values = np.zeros(stored.shape, stored.dtype) if name in weight_names else stored.copy()
        kept_indices = mask.slice_array(name, np.arange(stored.size).reshape(stored.shape))
        values.flat[kept_indices] = pruned.read_tensor(name)
        padded.write_tensor(name, values)
    return padded
