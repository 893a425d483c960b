"""Replace elementary attention by ONNX Runtime's MultiHeadAttention, which the runtime does not do by itself."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from nnslim.formats.onnx.attention_matching import AttentionMatch, match_attention
from nnslim.formats.onnx.editing import insert_node_before, remove_dead_code, replace_value, set_contrib_domain
from nnslim.formats.onnx.example_run import ExampleRun
from nnslim.formats.onnx.graph import get_constant_tensor, get_name

MAX_MASKED_SCORE = -1e4  # a bias at or below this removes a key
MIN_PROBED_LENGTH = 4
MAX_PROBED_CONSTANT = 2  # a larger constant in a mask could be a window size that the example does not exceed
MIN_SENTINEL_CONSTANT = 2**31 - 1  # the end of an open slice
PROBE_COUNT = 6


@dataclass(frozen=True)
class PaddingMask:
    """A graph input that is zero at the keys whose score is lowered by `masked_score`."""

    source: ir.Value
    masked_score: float


def fuse_attention(run: ExampleRun) -> None:
    """Fuse each attention of the main graph of `run.model`, in place."""
    model = run.model
    matches = [match for node in model.graph if node.op_type == "Softmax" and (match := match_attention(node, run))]
    masks_by_terms: dict[object, PaddingMask | None] = {}
    for match in matches:  # the probes need the unmodified graph
        if _get_mask_key(match) not in masks_by_terms:
            masks_by_terms[_get_mask_key(match)] = _find_padding_mask(match, run)

    integer_masks: dict[ir.Value, ir.Value] = {}
    summed_biases: dict[tuple[ir.Value, ir.Value], ir.Value] = {}
    replacements = []
    for match in matches:
        anchor = match.output.producer()
        assert anchor is not None
        inputs: list[ir.Value | None] = [match.query, match.key, match.value]
        attributes: dict[str, Any] = {"num_heads": match.head_count, "scale": match.scores.scale}
        if mask := masks_by_terms[_get_mask_key(match)]:
            if mask.source not in integer_masks:
                cast = insert_node_before(model, anchor, "Cast", [mask.source], to=int(ir.DataType.INT32))
                integer_masks[mask.source] = cast
            inputs += None, integer_masks[mask.source]
            attributes["mask_filter_value"] = mask.masked_score
        elif not _supports_biases(match, run):
            continue
        elif match.scores.biases:
            bias, *others = match.scores.biases
            for other in others:
                if (bias, other) not in summed_biases:
                    summed_biases[bias, other] = insert_node_before(model, anchor, "Add", [bias, other])
                    shape = np.broadcast_shapes(run.get_shape(bias), run.get_shape(other))
                    run.set_shape(summed_biases[bias, other], shape)
                bias = summed_biases[bias, other]
            inputs += None, None, bias
        output = insert_node_before(model, anchor, "MultiHeadAttention", inputs, **attributes)
        set_contrib_domain(model, output.producer())
        replacements.append((match.output, output))
    for old_output, new_output in replacements:
        replace_value(model, old_output, new_output)
    remove_dead_code(model)


def _get_mask_key(match: AttentionMatch) -> object:
    return match.scores.biases, match.scores.selections


def _supports_biases(match: AttentionMatch, run: ExampleRun) -> bool:
    """Return whether the masks of `match` are one additive tensor of the shape that the fused operator takes."""
    biases = match.scores.biases
    if match.scores.selections or (match.replaces_nan and not all(map(_is_finite_selection, biases))):
        return False
    shape = np.broadcast_shapes(*map(run.get_shape, biases))
    return not biases or (len(shape) == 4 and shape[2:] == match.score_shape[2:])


def _is_finite_selection(value: ir.Value) -> bool:
    node = value.producer()
    if node is None or node.op_type != "Where":
        return False
    tensors = [get_constant_tensor(choice) for choice in node.inputs[1:] if choice is not None]
    return all(tensor is not None and np.isfinite(tensor.numpy()).all() for tensor in tensors)


def _find_padding_mask(match: AttentionMatch, run: ExampleRun) -> PaddingMask | None:
    """Return the mask input, if the biases and selections of `match` do nothing but remove its zero positions.

    Exporters write this function in many ways, so it is recognized by its results on random masks.
    """
    terms = [*match.scores.biases, *(node.inputs[0] for node in match.scores.selections)]
    sources = run.find_content_sources(*terms)
    batch_size, _, _, key_count = match.score_shape
    if len(sources.inputs) != 1 or not all(map(_is_length_independent, sources.constants)):
        return None
    source = sources.inputs[0]
    example = run.get_array(source)
    if "mask" not in get_name(source).lower() or example.shape != (batch_size, key_count):
        return None
    if key_count < MIN_PROBED_LENGTH or example.dtype.kind not in "iub":
        return None

    random_masks = np.random.default_rng(0).random((PROBE_COUNT, *example.shape)) < 0.5
    masks = [np.ones(example.shape, bool), *random_masks, *~random_masks]
    feeds = [run.example | {get_name(source): mask.astype(example.dtype)} for mask in masks]
    masked_scores: set[float] = set()
    for mask, values in zip(masks, run.executor.run(feeds, [get_name(term) for term in terms]), strict=True):
        offsets = _compute_score_offsets(match, values)
        offsets, is_kept = np.broadcast_arrays(offsets, mask[:, None, None, :])
        if offsets[is_kept].any():
            return None
        masked_scores.update(np.unique(offsets[~is_kept]).tolist())
    if len(masked_scores) != 1 or not (masked_score := masked_scores.pop()) <= MAX_MASKED_SCORE:
        return None
    return PaddingMask(source, max(masked_score, float(np.finfo(np.float32).min)))


def _is_length_independent(constant: ir.TensorProtocol) -> bool:
    if constant.size != 1:
        return constant.size == 0
    magnitude = abs(float(constant.numpy().item()))
    min_sentinel = -MAX_MASKED_SCORE if constant.dtype.is_floating_point() else MIN_SENTINEL_CONSTANT
    return magnitude <= MAX_PROBED_CONSTANT or magnitude >= min_sentinel


def _compute_score_offsets(match: AttentionMatch, values: dict[str, np.ndarray]) -> np.ndarray:
    """Return what the biases and selections of `match` turn a score of zero into."""
    offsets = sum((values[get_name(bias)].astype(np.float64) for bias in match.scores.biases), np.zeros(()))
    for node in match.scores.selections:
        tensors = [get_constant_tensor(choice) for choice in node.inputs[1:] if choice is not None]
        choices = [offsets if tensor is None else tensor.numpy() for tensor in tensors]
        offsets = np.where(values[get_name(node.inputs[0])], *choices)
    return offsets
