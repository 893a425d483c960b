"""Recognize a detector among a model's outputs, and find the values that its distillation matches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnslim.config.options import CommonOptions
from nnslim.data.predictor import OutputSpec, Predictor
from nnslim.data.samples import PADDING_CLASS, SampleSet
from nnslim.data.ultralytics import has_ultralytics_metadata, read_class_names
from nnslim.errors import UsageError, format_names
from nnslim.evaluation.output import ReferenceItems
from nnslim.model import RunnableModel, TracedModel
from nnslim.tasks.base import Task
from nnslim.tasks.detection import DetectionTask, ExtraColumnsTask, find_image_input
from nnslim.tasks.detection_layouts import LayoutEvidence, find_detection_layout, infer_matrix_layout
from nnslim.tasks.detection_loss import CandidateTask, JoinedOutputTask
from nnslim.tasks.mean_average_precision import MAP, create_detection_target
from nnslim.tasks.metrics import normalize_metric_name
from nnslim.tasks.task_inference import OutputEvidence, infer_tasks
from nnslim.utils.hooks import load_hook
from nnslim.utils.progress import log_info

MIN_LABELLED_MAP = 0.01  # below this, the labels describe other objects or use other class indices
HUGGING_FACE_OUTPUTS = ("pred_boxes", "logits")
MAX_INSPECTED_VALUES = 8


@dataclass(frozen=True)
class Detector:
    """The outputs of a model that together give its detections."""

    name: str  # the output under which the score is reported
    tasks: Sequence[Task]  # of that output: a `DetectionTask`, then one for any further columns
    covered_names: Sequence[str]  # the outputs that need no score of their own


def find_detector(
    model: RunnableModel,
    original: Predictor,
    *,
    outputs: Mapping[str, np.ndarray],
    samples: SampleSet,
    requested_tasks: Mapping[str, str],
    options: CommonOptions,
) -> Detector | None:
    """Return the detector in `outputs`, which are the `original`'s on `samples`, or None if there is none.

    Raises `UsageError` if the options or the metadata say that there is one, and its layout is unknown.
    """
    metadata = model.handler.metadata
    asks_for_map = isinstance(options.metric, str) and normalize_metric_name(options.metric) == MAP.name
    is_requested = bool(options.postprocess) or asks_for_map or DetectionTask.name in requested_tasks.values()
    primary_task_name = requested_tasks.get("", DetectionTask.name)
    outputs = {
        name: values
        for name, values in outputs.items()
        if requested_tasks.get(name, primary_task_name) == DetectionTask.name
    }
    is_declared = is_requested or (bool(outputs) and metadata.get("task") == "detect")
    image_name = find_image_input(samples)
    evidence = LayoutEvidence(
        image_size=max(samples.inputs[image_name].shape[1:]) if image_name else 0,
        class_count=len(read_class_names(metadata) or model.handler.classes or ()) or None,
        expects_detector=is_declared or has_ultralytics_metadata(metadata) or samples.label_kind == "boxes",
    )
    names, layout = (find_detection_layout(outputs, evidence) if image_name else None) or ((), None)
    if options.postprocess and outputs:
        if aggregate_names := [name for name in outputs if original.output_specs[name].is_batch_aggregate]:
            raise UsageError(
                f'"{aggregate_names[0]}" has no batch axis, so it cannot be divided among the images. '
                "Export the model with a batch size of 1."
            )
        postprocess = load_hook(options.postprocess) if isinstance(options.postprocess, str) else options.postprocess
        output_names = tuple(name for name in original.output_specs if name in outputs)
        covers_outputs = layout and names == output_names and layout.score_stop == layout.width
        task = DetectionTask(
            output_names=output_names,
            evidence=evidence,
            layout=layout if covers_outputs else None,
            postprocess=postprocess,
        )
        return Detector(output_names[0], [task], output_names)
    if layout is None:
        if is_declared:
            shapes = format_names(f"{name} {values.shape[1:]}" for name, values in outputs.items())
            raise UsageError(
                f"No output has a known detection layout ({shapes or 'all have another task'}). "
                "Pass --postprocess file.py:fn, where fn(outputs) returns one image's boxes, scores and classes."
            )
        return None
    tasks: list[Task] = [DetectionTask(output_names=names, evidence=evidence, layout=layout)]
    if layout.score_stop < layout.width:
        tasks.append(ExtraColumnsTask(first_column=layout.score_stop, channel_axis=1 if layout.is_transposed else -1))
    # Both libraries also return intermediate values, such as hidden states and the raw maps of the heads.
    if names == HUGGING_FACE_OUTPUTS:
        auxiliary_names = [name for name in outputs if "mask" not in name]
    else:
        auxiliary_names = list(outputs) if metadata.get("task") == "detect" else []
    return Detector(names[-1], tasks, [*names, *(name for name in auxiliary_names if name != options.output_name)])


def drop_unrelated_labels(task: DetectionTask, items: ReferenceItems) -> ReferenceItems:
    """Return `items` without its box labels if the original does not predict them, since they would limit nothing."""
    if items.target is None or not np.isfinite(items.reference).all():
        return items
    score = MAP.compute_value(task, items.reference, create_detection_target(items.reference, items.target))
    if score >= MIN_LABELLED_MAP:
        return items
    label_count = (items.target[..., 0] != PADDING_CLASS).sum()
    log_info(f"The original has mAP {score:.4f} on the {label_count:,} labelled boxes, so its detections replace them.")
    return replace(items, target=None)


def find_detector_values(model: TracedModel, task: DetectionTask) -> list[tuple[OutputSpec, Task]]:
    """Return the values that distillation matches for `task`, each with the task that defines its loss.

    These are the candidates before suppression or selection or, if no value holds them in a known layout, the outputs
    of the last layers.
    """
    specs = [model.original.output_specs[name] for name in task.output_names]
    if task.layout and not task.layout.is_decoded:
        candidate_task = CandidateTask(layout=task.layout, joins_previous_output=len(specs) > 1)
        return [*((spec, JoinedOutputTask()) for spec in specs[:-1]), (specs[-1], candidate_task)]
    flow, structure = model.network.flow, model.network.structure

    def find_upstream_values(names: Sequence[str]) -> list[str]:
        return [name for index in sorted(flow.find_required_nodes(names)) for name in flow.nodes[index].outputs]

    required_values = find_upstream_values([spec.value_name for spec in specs])
    required_value_set = set(required_values)
    layers = [layer for layer in structure.layers if layer.output in required_value_set]
    hidden_values = set(find_upstream_values([layer.input for layer in layers if layer.input]))
    head_outputs = [layer.output for layer in layers if layer.output not in hidden_values]
    merged_values = required_value_set.intersection(*(flow.find_downstream_values([name]) for name in head_outputs))
    matrix_names = [
        name for name in required_values if name in merged_values and len(structure.shapes.get(name, ())) == 3
    ]
    evidence = replace(task.evidence, expects_detector=False)
    for spec, values in _sample_values(model, matrix_names[:MAX_INSPECTED_VALUES]):
        layout = infer_matrix_layout(values, evidence) if values.ndim == 3 and values.dtype.kind == "f" else None
        if layout and not layout.is_decoded and layout.score_stop == layout.width:
            return [(spec, CandidateTask(layout=layout))]
    return [
        (spec, infer_tasks(OutputEvidence(spec.value_name, values, requested_task="values"))[0])
        for spec, values in _sample_values(model, head_outputs)
    ]


def _sample_values(model: TracedModel, names: Sequence[str]) -> list[tuple[OutputSpec, np.ndarray]]:
    """Return each of the graph values `names` that has a batch axis, on two example images."""
    if not names:
        return []
    predictor = Predictor.from_example(model.network.run, model.batching, {name: name for name in names}, model.example)
    values = predictor(model.example.take_first(2))
    return [(spec, values[name]) for name, spec in predictor.output_specs.items() if not spec.is_batch_aggregate]
