"""Sample text from a causal language model, for calibration without data and for distillation."""

from collections.abc import Sequence

import numpy as np

from nnslim.data.padding import INPUT_IDS, build_token_samples, get_fixed_length, has_token_input
from nnslim.data.predictor import Predictor
from nnslim.data.samples import SampleSet
from nnslim.formats.base import NextLogitsFunction, Runtime
from nnslim.formats.inputs import InputSpec
from nnslim.utils.progress import track_progress

MIN_VOCABULARY_SIZE = 32


def is_causal_language_model(model: Predictor, example: SampleSet) -> bool:
    """Return whether the first output has logits for each position, none of which depend on a later token."""
    specs = [spec for spec in model.batching.specs if spec.name in example.inputs]
    if not has_token_input(specs):
        return False
    example_tokens = example.inputs[INPUT_IDS]
    if example_tokens.ndim != 2 or example_tokens.shape[1] < 2:
        return False
    length = get_fixed_length(specs) or min(example_tokens.shape[1], 8)
    tokens = np.ones((2, length), np.int64)
    tokens[1, -1] = 0  # the two sequences differ only in their last token
    logits = model.predict_first_output(build_token_samples({INPUT_IDS: tokens}, specs))
    if logits.ndim != 3 or logits.shape[1] != length:
        return False
    if logits.shape[2] <= max(example_tokens.max(), MIN_VOCABULARY_SIZE):
        return False
    differences = np.abs(logits[0] - logits[1]).max(axis=1)
    return bool(differences[:-1].max() < 1e-3 * differences[-1])


def generate_tokens(next_logits: NextLogitsFunction, vocabulary: int, count: int, length: int, seed: int) -> np.ndarray:
    """Sample `count` sequences of `length` token ids below `vocabulary`.

    Each sequence starts from a uniformly random token, so that the sequences differ in topic.
    """
    rng = np.random.default_rng(seed)
    tokens = rng.integers(vocabulary, size=(count, 1))
    for _ in track_progress(range(length - 1), "Generating text"):
        logits = next_logits(tokens).astype(np.float32)
        cumulative_weights = np.exp(logits - logits.max(axis=1, keepdims=True)).cumsum(axis=1)
        thresholds = rng.random((count, 1)) * cumulative_weights[:, -1:]
        next_tokens = (cumulative_weights < thresholds).sum(axis=1)
        tokens = np.hstack([tokens, next_tokens.clip(max=vocabulary - 1)[:, None]])
    return tokens


def has_kv_cache(specs: Sequence[InputSpec], output_names: Sequence[str]) -> bool:
    """Return whether the model returns a KV cache that can be fed back to it."""
    past_count = sum("past" in spec.name for spec in specs)
    present_count = sum("present" in name for name in output_names)
    return past_count > 0 and past_count == present_count and not get_fixed_length(specs)


def create_next_logits_function(
    runtime: Runtime, specs: Sequence[InputSpec], output_names: Sequence[str], logits_name: str
) -> NextLogitsFunction:
    """Return a function from token prefixes to next-token logits, for one generation run.

    It uses the model's KV cache if there is one; otherwise each step recomputes the entire prefix.
    """
    past_names = [spec.name for spec in specs if "past" in spec.name]
    present_names = [name for name in output_names if "present" in name]
    use_cache = has_kv_cache(specs, output_names)
    cache: dict[str, np.ndarray] = {}

    def compute_next_logits(tokens: np.ndarray) -> np.ndarray:
        count, length = tokens.shape
        padding_length = (get_fixed_length(specs) or length) - length
        padded_tokens = np.pad(tokens, [(0, 0), (0, padding_length)])  # causal attention ignores right padding
        feed = build_token_samples({INPUT_IDS: padded_tokens}, specs).take_first(count).build_feed(specs)
        if cache:
            feed |= cache
            for name in (INPUT_IDS, "position_ids", "token_type_ids"):
                if name in feed:
                    feed[name] = feed[name][:, -1:].copy()
            if "use_cache_branch" in feed:
                feed["use_cache_branch"] = ~feed["use_cache_branch"]
        logits, *present_values = runtime(feed, [logits_name, *(present_names if use_cache else [])])
        cache.update(zip(past_names, present_values, strict=False))
        return logits[:, min(length, logits.shape[1]) - 1]

    return compute_next_logits
