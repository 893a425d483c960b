"""Create the `Evaluator` of a model: select its outputs, infer their tasks, and assign the labels to one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from nnslim.config.options import (
    DEFAULT_CONFIDENCE,
    CommonOptions,
    EvalOptions,
    LossOptions,
    PruneOptions,
    QuantizeOptions,
    RequirementOptions,
)
from nnslim.config.parsing import parse_list
from nnslim.data.dataset import Dataset
from nnslim.data.padding import has_token_input
from nnslim.data.predictor import Predictor, concatenate_padded
from nnslim.data.samples import SampleSet
from nnslim.data.splits import DataSplit
from nnslim.errors import NnslimError, UsageError, format_names
from nnslim.evaluation import data_checks
from nnslim.evaluation.branches import find_unscored_layers
from nnslim.evaluation.custom import CustomMetric
from nnslim.evaluation.detectors import drop_unrelated_labels, find_detector
from nnslim.evaluation.early_stopping import assign_parts
from nnslim.evaluation.evaluator import Evaluator
from nnslim.evaluation.input_baselines import compute_unexplained_fractions, find_reconstructed_input
from nnslim.evaluation.output import OutputEvaluator, ReferenceItems, create_output_evaluator
from nnslim.evaluation.streaming import create_rollout
from nnslim.evaluation.tolerance import AccuracyTolerance
from nnslim.model import RunnableModel, TracedModel, is_language_model
from nnslim.tasks.base import Task, decode_input
from nnslim.tasks.classification import ClassificationTask, DiscreteOutputTask
from nnslim.tasks.detection import DetectionTask
from nnslim.tasks.language_modeling import LanguageModelingTask
from nnslim.tasks.metrics import SPEARMAN, Metric
from nnslim.tasks.regression import RegressionTask
from nnslim.tasks.task_inference import TASK_TYPES, OutputEvidence, get_tasks_for_metric, infer_tasks
from nnslim.utils.hooks import is_hook, load_hook
from nnslim.utils.progress import log_info

MAX_EVIDENCE_VALUES = 4 << 20  # output values from which the tasks are inferred


def create_evaluator(
    model: RunnableModel, dataset: Dataset, split: DataSplit, options: CommonOptions
) -> Evaluator | None:
    """Return the evaluator of `model`, or None if there is neither a validation set nor a custom metric.

    Logs the original's score. Raises if the data does not match the model, unless `options.force` is set.
    """
    is_custom = callable(options.metric) or is_hook(options.metric)
    metric_name = None if is_custom else options.metric
    if metric_name:
        get_tasks_for_metric(metric_name)  # raises for an unknown metric
    if split.validation is None and not is_custom:
        return None
    original = _select_scored_outputs(model, options)
    evaluator = Evaluator(samples=None, outputs=[])
    if samples := split.validation:
        data_checks.require_imputed_missing_values(model, original, dataset)
        outputs = _create_output_evaluators(
            model, original, dataset=dataset, split=split, metric_name=metric_name, options=options
        )
        evaluator = Evaluator(
            samples=samples,
            outputs=outputs,
            seen_in_training=split.seen_in_training,
            original=original,
            calibration_samples=split.calibration,
            checks_subgroups=metric_name is None,
            required_metrics=_select_required_metrics(outputs[0], options),
            part_indices=assign_parts(model, samples) if isinstance(model, TracedModel) and not is_custom else None,
            unscored_layers=_find_protected_layers(model, samples, options),
        )
        evaluator = _add_rollout(evaluator, model, options.ignore_output)
        if not is_custom and (outputs[0].bootstraps[0].labelled or outputs[0].task.self_labelled):
            log_info(f"Original: {evaluator.metric_name} {evaluator.original_score:.4f} on {len(samples):,} samples.")
        if not is_custom and not options.force:
            data_checks.require_compatible_data(model, original, samples=samples, output=outputs[0])
    if is_custom:
        function = load_hook(options.metric) if isinstance(options.metric, str) else options.metric
        primary_name = evaluator.output_names[0] if evaluator.outputs else next(iter(original.output_specs))
        evaluator = replace(evaluator, custom_metric=CustomMetric(function, original, primary_name))
        log_info(f"Original: {evaluator.metric_name} {evaluator.original_score:.4f}.")
        other_names = [name for name in original.output_specs if name != primary_name]
        if evaluator.samples is None and other_names:
            evaluator = replace(evaluator, unevaluated_outputs=other_names)
    return evaluator


def create_tolerance_from_options(
    evaluator: Evaluator | None, options: LossOptions, force: bool
) -> AccuracyTolerance | None:
    """Return the tolerance that `--max-loss` sets, or None without it. `force` skips the class coverage check."""
    if options.max_loss is None:
        return None
    if evaluator is None:
        raise UsageError("--max-loss needs data to measure the metric drop. Pass --data, or leave it out.")
    if not force:
        data_checks.require_class_coverage(evaluator)
    return evaluator.create_tolerance(options.max_loss, options.confidence or DEFAULT_CONFIDENCE)


def _find_protected_layers(model: RunnableModel, samples: SampleSet, options: CommonOptions) -> dict[str, str]:
    """Return the layers that the command must not change because `samples` would not show it, each with the reason."""
    if not isinstance(model, TracedModel) or isinstance(options, EvalOptions):
        return {}
    has_limit, trains = isinstance(options, QuantizeOptions), False
    if isinstance(options, PruneOptions):
        has_limit, trains = options.searches or options.limits_metric_drop, options.trains
    reasons = find_unscored_layers(model, samples, has_limit=has_limit, trains=trains, force=options.force)
    if reasons:
        log_info(f"Left unchanged, since the data does not cover a branch that uses them: {format_names(reasons, 3)}.")
    return reasons


def _select_required_metrics(output: OutputEvaluator, options: CommonOptions) -> list[Metric]:
    """Return the metrics that `--require` names, as far as the labels of `output` can measure them."""
    if not isinstance(options, RequirementOptions) or not output.bootstraps[0].labelled:
        return []
    quantities = {requirement.quantity for requirement in options.requirements}
    metrics = (*output.task.metrics, SPEARMAN) if type(output.task) is RegressionTask else output.task.metrics
    return [metric for metric in metrics if metric.name in quantities]


def _add_rollout(evaluator: Evaluator, model: RunnableModel, ignored_outputs: Sequence[str]) -> Evaluator:
    """Return `evaluator`, which for a streaming model also compares the outputs with the state fed back."""
    original = evaluator.original
    assert original and evaluator.samples
    sources = [output for output in evaluator.outputs if not output.task.self_labelled and not output.is_derived]
    rollout = create_rollout(model, original, evaluator.samples, ignored_outputs) if sources else None
    if rollout is None:
        return evaluator
    tasks = [(output.name, output.task) for output in sources]
    references = _collect_references(original, rollout.predict_batches(original), tasks, labelled=False)
    outputs = [
        create_output_evaluator(
            name=source.name,
            task=source.task,
            items=items,
            duplicate_ids=np.arange(len(rollout.block_ids)),
            block_ids=rollout.block_ids,
            is_reported=source.is_reported,
        )
        for source, items in zip(sources, references, strict=True)
        if (items.reference != items.reference[0]).any()
        and (items.reference.dtype.kind != "f" or np.isfinite(items.reference).all())
    ]
    pairs = format_names(f"{name} to {input_name}" for name, input_name in rollout.state_inputs.items())
    log_info(f"Also scoring streams of {len(rollout.indices)} calls with the state fed back: {pairs}.")
    return replace(evaluator, rollout=rollout, rollout_outputs=outputs)


def _select_scored_outputs(model: RunnableModel, options: CommonOptions) -> Predictor:
    """Return a predictor of the outputs that are not in `--ignore-output`, with `--output-name` first."""
    original = model.create_runtime_predictor()
    for name in filter(None, (options.output_name, *options.ignore_output)):
        if name not in model.output_names and name not in model.handler.get_output_names(model.example_feed):
            raise UsageError(
                f'{model.handler.name} has no output "{name}". Its outputs: {format_names(model.output_names)}.'
            )
    if options.output_name and options.output_name not in original.output_specs:
        raise UsageError(
            f'"{options.output_name}" is constant, or state. Name one of {format_names(original.output_specs)}.'
        )
    names = [name for name in original.output_specs if name.partition("#")[0] not in options.ignore_output]
    if not names or options.output_name in options.ignore_output:
        raise UsageError("--ignore-output excludes the output to be scored. Ignore fewer outputs.")
    return original.select_outputs(*sorted(names, key=lambda name: name != options.output_name))


def _create_output_evaluators(
    model: RunnableModel,
    original: Predictor,
    dataset: Dataset,
    split: DataSplit,
    metric_name: str | None,
    options: CommonOptions,
) -> list[OutputEvaluator]:
    """Return one evaluator for each plausible task of each output, the primary output first."""
    samples = split.validation
    assert samples is not None
    values_per_sample = sum(array.size for array in original(samples.take_first(1)).values())
    max_subset_size = max(8, min(512, 4 * samples.get_default_batch_size()))
    subset = samples.draw_subset(int(np.clip(MAX_EVIDENCE_VALUES // values_per_sample, 1, max_subset_size)))
    requested_tasks = _parse_requested_tasks(options, original)
    has_token_inputs = has_token_input(model.specs)
    subset_outputs = original(subset)
    detector = find_detector(
        model, original, outputs=subset_outputs, samples=subset, requested_tasks=requested_tasks, options=options
    )
    evidence_by_name = {
        name: OutputEvidence(
            name=name,
            sample=values,
            has_token_inputs=has_token_inputs,
            requested_task=requested_tasks.get(name),
            stored_classes=model.handler.classes,
        )
        for name, values in subset_outputs.items()
        if not detector or name == detector.name or name not in detector.covered_names
    }
    labelled_sets = []
    if samples.target is not None and samples.label_kind != "boxes":
        labelled_sets = [sample_set for sample_set in dataset.sample_sets if sample_set.target is not None]

    def get_primary_evidence(name: str) -> OutputEvidence:
        evidence = evidence_by_name[name]
        return replace(
            evidence,
            requested_task=evidence.requested_task or requested_tasks.get(""),
            metric=metric_name,
            labelled_sets=labelled_sets,
            classes=options.classes,
        )

    def compute_skill(name: str) -> float:
        if detector and name == detector.name:
            return -np.inf
        return _compute_skill_score(get_primary_evidence(name), subset, original)

    def infer_output_tasks(evidence: OutputEvidence) -> list[Task]:
        if detector and evidence.name == detector.name:
            return list(detector.tasks)
        if evidence.requested_task in (None, "language") and evidence.sample.ndim == 3:
            if "decoder_input_ids" in samples.inputs and "logit" in evidence.name:
                return [LanguageModelingTask(prefix="decoder_")]
            if is_language_model(original.select_outputs(evidence.name), model.example):
                return [LanguageModelingTask()]
        return infer_tasks(evidence)

    varying_names = [
        name for name, evidence in evidence_by_name.items() if (evidence.sample != evidence.sample[0]).any()
    ]
    if labelled_sets and samples.is_target_inferred and not any(compute_skill(name) > 0 for name in varying_names):
        log_info("No output predicts the labels that came with the files, so the original's outputs are the reference.")
        labelled_sets = []
    primary_name = options.output_name or (varying_names or list(evidence_by_name))[0]
    if labelled_sets and not options.output_name and len(varying_names) > 1:
        primary_name = max(varying_names, key=compute_skill)
    if detector and not (labelled_sets or options.output_name in evidence_by_name):
        primary_name = detector.name

    ordered_evidence = [get_primary_evidence(primary_name)]
    ordered_evidence += [evidence for name, evidence in evidence_by_name.items() if name != primary_name]
    tasks = [(evidence.name, task) for evidence in ordered_evidence for task in infer_output_tasks(evidence)]
    _, primary_task = tasks[0]
    labelled = bool(labelled_sets) and not primary_task.self_labelled
    if isinstance(primary_task, DetectionTask):
        labelled = samples.label_kind == "boxes"
        if labelled_sets:
            log_info("Box labels are read only from YOLO label files, so the original's detections are the reference.")
    reconstructed_inputs = {name: find_reconstructed_input(evidence_by_name[name].sample, subset) for name, _ in tasks}
    references = _collect_references(
        original, original.predict_batches(samples), tasks, labelled=labelled, reconstructed_inputs=reconstructed_inputs
    )
    if isinstance(primary_task, DetectionTask):
        references[0] = drop_unrelated_labels(primary_task, references[0])
    duplicate_ids = np.arange(len(samples)) if split.duplicate_ids is None else split.duplicate_ids
    outputs: list[OutputEvaluator] = []
    for (name, task), items in zip(tasks, references, strict=True):
        is_discrete = isinstance(task, DiscreteOutputTask)
        if outputs and not is_discrete and (items.reference == items.reference[0]).all():
            continue
        source = next((output for output in outputs if is_discrete and _is_derived_from(items, output)), None)
        if source and source.bootstraps[0].labelled:
            items = _copy_labels(source, items)
        if type(task) is RegressionTask and items.target is None and len(items.reference) == len(samples):
            fractions = compute_unexplained_fractions(evidence_by_name[name].sample, subset)
            items = replace(items, unexplained_fractions=fractions)
        outputs.append(
            create_output_evaluator(
                name=name,
                task=task,
                items=items,
                duplicate_ids=duplicate_ids,
                block_ids=split.block_ids,
                metric_name=None if outputs else metric_name,
                is_reported=all(name != output.name for output in outputs),
                is_derived=source is not None,
            )
        )
    return outputs


def _parse_requested_tasks(options: CommonOptions, original: Predictor) -> dict[str, str]:
    """Return the `--task` values by output name. The empty name denotes the primary output."""
    if isinstance(options.task, Mapping):
        entries = [f"{name}={task_name}" for name, task_name in options.task.items()]
    else:
        entries = parse_list(options.task)
    requested_tasks = {}
    for entry in entries:
        name, _, task_name = entry.rpartition("=")
        requested_tasks[name.strip()] = task_name.strip().lower()
    for name, task_name in requested_tasks.items():
        if task_name not in TASK_TYPES:
            raise UsageError(f'There is no task "{task_name}". Choose from {format_names(TASK_TYPES)}.')
        if name and name not in original.output_specs:
            raise UsageError(
                f'--task names no scored output: "{name}". They are: {format_names(original.output_specs)}.'
            )
    return requested_tasks


def _compute_skill_score(evidence: OutputEvidence, samples: SampleSet, original: Predictor) -> float:
    """Return the fraction of a constant predictor's error that this output removes, or -inf if that is undefined."""
    assert samples.labels is not None
    try:
        task = infer_tasks(evidence)[0]
        predictor = original.select_outputs(evidence.name)
        outputs = {evidence.name: evidence.sample}
        items = _create_reference_items(task, outputs, samples, labelled=True, predictor=predictor)
    except NnslimError:
        return -np.inf
    metric = next((metric for metric in task.metrics if metric.value_range[1] == 1), None)
    if metric is None or items.target is None:
        return -np.inf
    constant_predictor = task.fit_constant_predictor(items.target, metric)
    if constant_predictor is None:
        return -np.inf
    constant_task, constant = constant_predictor
    baseline = metric.compute_value(constant_task, np.tile(constant, (len(items.target), 1)), items.target)
    score = metric.compute_value(task, items.reference, items.target)
    return round((score - baseline) / max(1 - baseline, 1e-9), 9)


def _create_reference_items(
    task: Task, outputs: Mapping[str, np.ndarray], samples: SampleSet, labelled: bool, predictor: Predictor
) -> ReferenceItems:
    """Return the items of the only output of `predictor`, from a batch's `outputs`."""
    (name,) = predictor.output_specs
    position_mask = task.get_position_mask(outputs[name], samples)
    target = task.encode_labels(samples.labels) if labelled and samples.labels is not None else None
    if position_mask is None:
        sample_indices = np.arange(len(samples))
    else:
        sample_indices = position_mask.nonzero()[0]
        position_count = position_mask.shape[1]
        if target is not None:
            if target.ndim < 2 or target.shape[1] < position_count:
                raise NnslimError(
                    "The output has several positions, but the labels have fewer. Check --target and --task."
                )
            target = target[:, :position_count][position_mask]
    reference = task.collect_batch_items(outputs, name, samples, predictor.predict_first_output)
    return ReferenceItems(reference, sample_indices, target)


def _collect_references(
    original: Predictor,
    batches: Iterable[tuple[dict[str, np.ndarray], SampleSet]],
    tasks: Sequence[tuple[str, Task]],
    labelled: bool,
    reconstructed_inputs: Mapping[str, str | None] | None = None,
) -> list[ReferenceItems]:
    """Return the items in the original's `batches` for each (output name, task) pair.

    If `labelled`, the first pair gets the labels. `reconstructed_inputs` names the input that each output reproduces.
    """
    batches_by_task: list[list[ReferenceItems]] = [[] for _ in tasks]
    offset = 0
    for values, batch in batches:
        for index, (name, task) in enumerate(tasks):
            items = _create_reference_items(
                task, values, batch, labelled=labelled and index == 0, predictor=original.select_outputs(name)
            )
            input_name = (reconstructed_inputs or {}).get(name)
            if input_name and items.target is None and type(task) is RegressionTask:
                inputs = decode_input(batch, input_name).reshape(values[name].shape)
                items = replace(items, reconstructed_input=task.extract_items(inputs, batch))
            batches_by_task[index].append(replace(items, sample_indices=items.sample_indices + offset))
        offset += len(batch)
    return [_concatenate_items(task_batches) for task_batches in batches_by_task]


def _concatenate_items(batches: Sequence[ReferenceItems]) -> ReferenceItems:
    def concatenate_optional(arrays: Sequence[np.ndarray | None]) -> np.ndarray | None:
        return None if arrays[0] is None else np.concatenate([np.asarray(array) for array in arrays])

    return ReferenceItems(
        reference=concatenate_padded([items.reference for items in batches]),
        sample_indices=np.concatenate([items.sample_indices for items in batches]),
        target=concatenate_optional([items.target for items in batches]),
        reconstructed_input=concatenate_optional([items.reconstructed_input for items in batches]),
    )


def _is_derived_from(items: ReferenceItems, source: OutputEvaluator) -> bool:
    """Return whether the discrete `items` map one-to-one to the classes that `source` predicts."""
    is_classifier = isinstance(source.task, ClassificationTask) and source.is_reported
    if not is_classifier or len(items.reference) != len(source.reference):
        return False
    values = items.reference[:, 0].tolist()
    predictions = source.task.to_predictions(source.reference).tolist()
    pair_count = len(set(zip(values, predictions, strict=True)))
    return pair_count == len(set(values)) == len(set(predictions)) > 1


def _copy_labels(source: OutputEvaluator, items: ReferenceItems) -> ReferenceItems:
    """Return `items` with the labels of `source`, translated to the values of the derived output."""
    predictions = source.task.to_predictions(source.reference).tolist()
    value_by_class = dict(zip(predictions, items.reference[:, 0].tolist(), strict=True))
    labels = source.bootstraps[0].target.tolist()
    return replace(items, target=np.array([value_by_class.get(label, "") for label in labels]))
