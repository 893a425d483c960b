"""Tokenize text with the model's tokenizer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nnslim.data.file_formats import open_text
from nnslim.data.padding import (
    INPUT_IDS,
    RaggedTokens,
    build_padded_samples,
    build_token_samples,
    get_fixed_length,
    has_token_input,
)
from nnslim.data.reader_config import ReaderConfig
from nnslim.data.samples import SampleSet
from nnslim.errors import NnslimError, UsageError
from nnslim.utils.progress import log_info

DEFAULT_MAX_LENGTH = 512  # tokens per sample, unless the model or --input-shape fixes the length


def load_tokenizer(location: str | Path | None) -> Any:
    """Load a Hugging Face tokenizer from the directory or model id `location`; raise if it is None."""
    if location is None:
        raise UsageError(
            "Text needs the model's tokenizer, and none was found beside the model. Name one with --tokenizer."
        )
    from nnslim.formats.huggingface.tokenizer import load_pretrained_tokenizer

    return load_pretrained_tokenizer(str(location))


def get_max_sequence_length(config: ReaderConfig) -> int:
    """Return the fixed sequence length, or else the smallest of the default, tokenizer and model limits."""
    if has_token_input(config.specs) and (fixed_length := get_fixed_length(config.specs)):
        return fixed_length
    tokenizer_limit = config.tokenizer.model_max_length
    model_limit = (config.handler and config.handler.max_tokens) or DEFAULT_MAX_LENGTH
    return min(DEFAULT_MAX_LENGTH, tokenizer_limit, model_limit)


def encode_texts(columns: Sequence[list[Any]], config: ReaderConfig, **options: bool) -> Any:
    """Tokenize one column of texts, or two columns of text pairs, with truncation. `options` go to the tokenizer."""
    if preprocessing := config.handler and config.handler.text_preprocessing:
        columns = [[preprocessing.prepare_text(text) for text in columns[0]], *columns[1:]]
    max_length = get_max_sequence_length(config)
    encoded = config.tokenizer(*columns, truncation=True, max_length=max_length, **options)
    _require_tokens(encoded[INPUT_IDS], columns[0], config.tokenizer)
    if full_count := sum(len(sequence) == max_length for sequence in encoded[INPUT_IDS]):
        log_info(f"{full_count:,} samples fill all {max_length} tokens; any text beyond that is truncated.")
    return encoded


def _require_tokens(sequences: RaggedTokens, texts: Sequence[str], tokenizer: Any) -> None:
    """Raise if a sequence is empty, or if all have only the unknown token and the tokens of an empty text."""
    filler_ids = {*tokenizer("")[INPUT_IDS], tokenizer.unk_token_id}
    has_content = not all(map(filler_ids.issuperset, sequences))
    for sequence, text in zip(sequences, texts, strict=True):
        if not sequence or not has_content:
            raise NnslimError(
                f'The tokenizer finds no known tokens in the text "{" ".join(text[:40].split())}". '
                "Remove that text, or use the tokenizer that the model was trained with."
            )


def read_text_file(path: Path, config: ReaderConfig, will_split: bool) -> SampleSet:
    """Read consecutive token windows for a language model, or one sample per line for any other model.

    With `will_split`, a model with a dynamic sequence length gets shorter windows if the text is short.
    """
    try:
        text = open_text(path).read()
    except UnicodeDecodeError:
        raise NnslimError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if not text.strip():
        raise NnslimError(f"{path} is empty. Pass a file that contains text.")
    tokenizer = config.tokenizer
    takes_sentences = config.handler and (config.handler.classes or config.handler.text_preprocessing)
    if tokenizer.cls_token or tokenizer.sep_token or config.has_decoder or takes_sentences:
        lines = [line.strip() for line in text.splitlines() if line.strip()]
        return build_padded_samples(encode_texts([lines], config), config).sort_by_length()
    token_ids = tokenizer(text, add_special_tokens=False, verbose=False)[INPUT_IDS]
    _require_tokens([token_ids], [text], tokenizer)
    tokens = np.array(token_ids, np.int32)
    prefix = _get_prefix_tokens(tokenizer, tokenizer.decode(token_ids[:8]))
    window_length = get_max_sequence_length(config) - len(prefix)
    if not get_fixed_length(config.specs):
        use_single_window = len(tokens) <= window_length and not will_split
        window_length = max(2, len(tokens) if use_single_window else min(window_length, len(tokens) // 4))
    if len(tokens) < window_length:
        raise NnslimError(f"{path} has {len(tokens)} tokens, fewer than one sample of {window_length}. Pass more text.")
    window_count, remainder = divmod(len(tokens), window_length)
    log_info(
        f"{path.name}: {window_count:,} windows of {window_length + len(prefix)} tokens; "
        f"the last {remainder} tokens are not used."
    )
    windows = tokens[: window_count * window_length].reshape(window_count, window_length)
    input_ids = np.hstack([np.tile(prefix, (window_count, 1)), windows])
    return build_token_samples({INPUT_IDS: input_ids}, config.specs)


def _get_prefix_tokens(tokenizer: Any, text: str) -> np.ndarray:
    """Return the special tokens that `tokenizer` prepends to every text, found by encoding `text`."""
    encoded = tokenizer(text, return_special_tokens_mask=True)
    return np.array(encoded[INPUT_IDS][: np.argmin([*encoded["special_tokens_mask"], 0])], np.int32)
