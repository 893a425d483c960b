"""The outputs and hidden states of the original that importance ranking and distillation preserve."""

import itertools
from dataclasses import dataclass, replace

import numpy as np

from nnslim.data.predictor import OutputSpec, Predictor
from nnslim.evaluation.detectors import find_detector_values
from nnslim.evaluation.evaluator import Evaluator
from nnslim.formats.sentence_encoders import find_token_state_output
from nnslim.graph.blocks import find_residual_blocks
from nnslim.graph.masks import PruningMask
from nnslim.model import TracedModel, filter_learned_float_values
from nnslim.tasks.base import Task
from nnslim.tasks.classification import ClassificationTask, DiscreteOutputTask
from nnslim.tasks.detection import DetectionTask
from nnslim.tasks.embedding import EmbeddingTask
from nnslim.tasks.feature_loss import HiddenStateTask
from nnslim.tasks.language_modeling import LanguageModelingTask
from nnslim.tasks.regression import RegressionTask
from nnslim.tasks.task_inference import OutputEvidence, infer_tasks


@dataclass(frozen=True)
class DistillationTarget:
    """An output or intermediate value of the original, with the task that defines its loss."""

    output_spec: OutputSpec
    task: Task
    labelled: bool = False  # whether the labels belong to this value

    @property
    def predicts_input_tokens(self) -> bool:
        """Whether this is the output of a decoder-only language model, whose input text can serve as labels."""
        return isinstance(self.task, LanguageModelingTask) and not self.task.prefix


def find_distillation_targets(model: TracedModel, evaluator: Evaluator | None) -> list[DistillationTarget]:
    """Return the values to match for the outputs that `evaluator` scores.

    A discrete output has no gradient, so the scores that it is computed from replace it. If no output is scored,
    the model is treated as a language model that generates its own calibration text.
    """
    output_specs = model.original.output_specs
    if evaluator is None or not evaluator.outputs:
        return [DistillationTarget(next(iter(output_specs.values())), LanguageModelingTask())]
    targets = []
    for output in evaluator.outputs:
        spec = output_specs.get(output.name)
        if spec is None or spec.is_batch_aggregate or output.is_derived:
            continue
        if isinstance(output.task, DiscreteOutputTask):
            targets += _find_upstream_targets(model, spec.value_name)
        elif isinstance(output.task, DetectionTask):
            targets += [DistillationTarget(*value) for value in find_detector_values(model, output.task)]
        else:
            labelled = output is evaluator.outputs[0] and output.bootstraps[0].labelled and output.task.trains_on_labels
            targets.append(DistillationTarget(spec, output.task, labelled))
    if targets and evaluator.rollout:  # a streaming model is also scored with its state fed back
        known_specs = {target.output_spec for target in targets}
        state_specs = [spec for spec in evaluator.rollout.state_specs.values() if spec not in known_specs]
        targets += [DistillationTarget(spec, RegressionTask()) for spec in state_specs]
    return targets


def _find_upstream_targets(model: TracedModel, value_name: str) -> list[DistillationTarget]:
    """Return the nearest floating-point values upstream of the discrete value `value_name`, by breadth-first search."""
    flow = model.network.flow
    frontier = [value_name]
    float_names: list[str] = []
    while not float_names:
        producers = [flow.nodes[flow.producer_index[name]] for name in frontier if name in flow.producer_index]
        frontier = list(dict.fromkeys(name for producer in producers for name in producer.inputs))
        if not frontier:
            return []
        float_names = filter_learned_float_values(model.network, frontier, model.example_feed)
    predictor = _create_value_predictor(model, float_names)
    values = predictor(model.example.draw_subset(64))
    targets = []
    for name, spec in predictor.output_specs.items():
        if not spec.is_batch_aggregate:
            task_name = "classes" if values[name][0].size > 1 else "values"
            evidence = OutputEvidence(name, values[name], requested_task=task_name)
            targets.append(DistillationTarget(spec, infer_tasks(evidence)[0]))
    return targets


def _create_value_predictor(model: TracedModel, value_names: list[str]) -> Predictor:
    outputs = {name: name for name in value_names}
    return Predictor.from_example(model.network.run, model.batching, outputs, model.example)


def is_softmax_only_output(
    targets: list[DistillationTarget], logits: np.ndarray, output: np.ndarray, preserve_logits: bool
) -> bool:
    """Return whether only the softmax of `logits` matters for the first of `targets`, whose value is `output`."""
    task = targets[0].task
    has_other_task = any(other.output_spec == targets[0].output_spec for other in targets[1:])
    if type(task) is not ClassificationTask or has_other_task or (task.activation == "logits" and preserve_logits):
        return False
    if logits.shape[1] <= 1 or output.size != logits.size:
        return False
    expected = ClassificationTask().to_probabilities(logits)
    return np.allclose(expected, task.to_probabilities(output.reshape(logits.shape)), atol=1e-4)


def has_raw_logits(targets: list[DistillationTarget]) -> bool:
    """Return whether the first of `targets` holds the logits of a per-sample classifier."""
    if not targets:
        return False
    task = targets[0].task
    return type(task) is ClassificationTask and task.activation == "logits"


def find_token_state_targets(model: TracedModel) -> list[DistillationTarget]:
    """Return the token states that a sentence encoder pools, which teach far more per text than their pooled vector."""
    name = find_token_state_output(model.output_names)
    if name is None:
        return []
    return [DistillationTarget(_create_value_predictor(model, [name]).output_specs[name], EmbeddingTask())]


def find_hidden_state_targets(model: TracedModel) -> list[DistillationTarget]:
    """Return the residual stream at the end of each stage, a run of blocks with one shape.

    A target inside a stage would constrain a student with fewer blocks.
    """
    structure = model.network.structure
    blocks = find_residual_blocks(model.network.flow, structure)
    if not blocks or model.batching.fixed_batch_size:
        return []
    stages = itertools.groupby((block.exit for block in blocks), key=structure.shapes.__getitem__)
    predictor = _create_value_predictor(model, [[*names][-1] for _, names in stages])
    specs = predictor.output_specs.values()
    return [DistillationTarget(spec, HiddenStateTask()) for spec in specs if spec.batch_axis == 0]


def get_pruned_task(target: DistillationTarget, mask: PruningMask) -> Task:
    """Return the task of `target` for a student pruned by `mask`, which can narrow a hidden state but no output."""
    if not isinstance(target.task, HiddenStateTask):
        return target.task
    return replace(target.task, kept_indices=mask.get_axis_masks(target.output_spec.value_name))
