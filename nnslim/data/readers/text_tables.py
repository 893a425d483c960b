"""Read tables for a model with token inputs: sentences, pairs, tagged words, chats and token ids."""

from dataclasses import replace
from typing import Any

import numpy as np

from nnslim.data.input_mapping import attach_target
from nnslim.data.padding import ATTENTION_MASK, INPUT_IDS, build_attention_mask, build_padded_samples
from nnslim.data.reader_config import ReaderConfig
from nnslim.data.readers import decoder_inputs
from nnslim.data.readers.text import encode_texts, get_max_sequence_length
from nnslim.data.samples import IGNORE_INDEX, SampleSet
from nnslim.data.tabular.tables import Table
from nnslim.errors import NnslimError, UsageError, format_names, summarize_error
from nnslim.utils.progress import log_info

MIN_EMBEDDING_SIZE = 16


def read_text_table(table: Table, config: ReaderConfig) -> SampleSet | None:
    """Tokenize the text columns of `table`; return None if it has none."""
    input_columns = config.selection.select_input_columns(table)
    for name in filter(table.is_nested, input_columns):
        if name.casefold() == "messages":
            return _attach_labels(_read_chats(table, name, config), table, columns=[name], config=config)
        if name == INPUT_IDS:
            columns = [spec.name for spec in config.encoder_specs if spec.name in input_columns]
            return _attach_labels(_read_token_ids(table, columns, config), table, columns=columns, config=config)
    targets = [table.require_column(name) for name in config.selection.target]
    word_columns = [name for name in input_columns if table.is_nested(name) and _has_word_lists(table.read_cells(name))]
    text_columns = [name for name in input_columns if table.is_text(name) and not table.is_index(name)]
    if len(targets) == 1 and not config.has_decoder:
        for name in word_columns + text_columns:
            if _has_tags(table, name, targets[0]):
                return _read_tagged_words(table, word_column=name, tag_column=targets[0], config=config)
    if len(text_columns) > 2:
        raise UsageError(
            f"{table.name} has several text columns ({format_names(text_columns)}). Choose one or two with --features."
        )
    columns = text_columns or word_columns[:1]
    if not columns:
        return None
    log_info(f"The tokenizer takes {' and '.join(columns)} of {table.short_name}.")
    texts = [[" ".join(cell) if name in word_columns else cell for cell in table.read_cells(name)] for name in columns]
    if len(columns) == 2 and _is_embedding_model(texts[0][0], config):
        return _build_pair_samples(texts, table, columns=columns, config=config)
    samples = build_padded_samples(encode_texts(texts, config), config)
    return _attach_labels(samples, table, columns=columns, config=config)


def _attach_labels(samples: SampleSet, table: Table, columns: list[str], config: ReaderConfig) -> SampleSet:
    """Record the input `columns`, attach the target or the decoder references, and sort by length."""
    samples = replace(samples, columns=columns)
    if config.has_decoder and config.selection.target:
        references = table.read_strings(table.require_column(config.selection.target[0]))
        return decoder_inputs.add_reference_decoder_inputs(samples, references, config).sort_by_length()
    return attach_target(samples, table, config.selection).sort_by_length()


def _has_word_lists(cells: list[Any]) -> bool:
    return all(isinstance(cell, list) and all(isinstance(word, str) for word in cell) for cell in cells)


def _read_chats(table: Table, column: str, config: ReaderConfig) -> SampleSet:
    if not config.tokenizer.chat_template:
        raise UsageError(
            f"{table.name} contains chats, but the tokenizer has no chat template. "
            "Name one that has with --tokenizer, or pass plain text."
        )
    texts = []
    locate_cell = table.create_cell_locator(column)
    for row, messages in enumerate(table.read_cells(column)):
        if not isinstance(messages, list) or not all(isinstance(turn, dict) and "role" in turn for turn in messages):
            raise NnslimError(f'{locate_cell(row)} is not a chat. Write a list of objects with "role" and "content".')
        try:
            texts.append(config.tokenizer.apply_chat_template(messages, tokenize=False))
        except Exception as error:  # a template can raise any exception
            raise NnslimError(
                f"{locate_cell(row)}: the chat template rejects it: {summarize_error(error)}. Fix the row."
            ) from error
    log_info(f"The chat template takes {column} of {table.short_name}.")
    return build_padded_samples(encode_texts([texts], config, add_special_tokens=False), config)


def _read_token_ids(table: Table, columns: list[str], config: ReaderConfig) -> SampleSet:
    encoded = {name: table.read_cells(name) for name in columns}
    for name, cells in encoded.items():
        is_invalid = [not _is_token_list(cell) for cell in cells]
        if not any(is_invalid):
            is_invalid = [len(cell) != len(first) for cell, first in zip(cells, encoded[columns[0]], strict=True)]
        if any(is_invalid):
            raise table.create_cell_error(name, is_invalid, "is not a list with an integer for each token. Fix it")
    max_length = get_max_sequence_length(config)
    truncated = {name: [cell[:max_length] for cell in cells] for name, cells in encoded.items()}
    return build_padded_samples(truncated, config)


def _is_token_list(cell: Any) -> bool:
    if not isinstance(cell, list) or not cell:
        return False
    return all(isinstance(token, int) and 0 <= token < 2**31 for token in cell)


def _is_embedding_model(sentence: str, config: ReaderConfig) -> bool:
    if config.handler is None or config.handler.classes or config.has_decoder:
        return False
    encoded = config.tokenizer([sentence], truncation=True, max_length=min(8, get_max_sequence_length(config)))
    output_name, output = config.run_sample(build_padded_samples(encoded, config))
    return "logit" not in output_name.lower() and output.ndim > 1 and output.shape[-1] >= MIN_EMBEDDING_SIZE


def _build_pair_samples(texts: list[list[str]], table: Table, columns: list[str], config: ReaderConfig) -> SampleSet:
    """Encode the two texts of each row separately. Without a target, they become independent samples."""
    combined = build_padded_samples(encode_texts([texts[0] + texts[1]], config), config)
    pair_count = len(texts[0])
    if not config.selection.target:
        return replace(combined, columns=columns).sort_by_length()
    first_inputs = combined.select_indices(np.arange(pair_count)).get_arrays()
    second_inputs = combined.select_indices(np.arange(pair_count) + pair_count).get_arrays()
    lengths = np.maximum(*np.reshape(combined.lengths, (2, pair_count)))  # type: ignore[arg-type]
    samples = SampleSet(first_inputs, lengths=lengths, label_kind="pairs", paired_inputs=second_inputs)
    return _attach_labels(samples, table, columns=columns, config=config)


def _read_as_lists(table: Table, column: str) -> list[list[Any]]:
    return [cell if isinstance(cell, list) else str(cell).split() for cell in table.read_cells(column)]


def _has_tags(table: Table, word_column: str, tag_column: str) -> bool:
    """Return whether most rows of `tag_column` have one entry for each word of `word_column`."""
    if not table.is_nested(tag_column) and not table.is_text(tag_column):
        return False
    min_length = 1 if table.is_nested(tag_column) else 2
    rows = zip(_read_as_lists(table, word_column), _read_as_lists(table, tag_column), strict=True)
    return bool(np.mean([len(words) == len(tags) >= min_length for words, tags in rows]) > 0.5)


def _read_tagged_words(table: Table, word_column: str, tag_column: str, config: ReaderConfig) -> SampleSet:
    """Read token classification data. Each word's tag is assigned to its first token."""
    word_lists = _read_as_lists(table, word_column)
    tag_lists = _read_as_lists(table, tag_column)
    has_wrong_length = [len(words) != len(tags) for words, tags in zip(word_lists, tag_lists, strict=True)]
    if any(has_wrong_length):
        problem = f'does not have one tag for each word of "{word_column}". Fix or remove the row'
        raise table.create_cell_error(tag_column, has_wrong_length, problem)
    has_wrong_type = [not all(isinstance(tag, int | str) for tag in tags) for tags in tag_lists]
    if any(has_wrong_type):
        problem = "has a tag that is neither a string nor an integer. Fix it"
        raise table.create_cell_error(tag_column, has_wrong_type, problem)
    if not config.tokenizer.is_fast:
        raise UsageError("Tags need a tokenizer that reports token offsets. Name one with a tokenizer.json.")
    log_info(f"The tokenizer takes {word_column} of {table.short_name}, with a tag from {tag_column} for each word.")
    encoded = encode_texts([[" ".join(words) for words in word_lists]], config, return_offsets_mapping=True)
    token_tags = []
    for row, offsets in enumerate(encoded.pop("offset_mapping")):
        token_tags += _align_tags(word_lists[row], tag_lists[row], offsets)
    samples = build_padded_samples(encoded, config)
    flat_tags = np.array(token_tags)
    default_mask = build_attention_mask(encoded[INPUT_IDS], samples.inputs[INPUT_IDS].shape[1])
    mask = samples.inputs.get(ATTENTION_MASK, default_mask).astype(bool)
    target = np.full(mask.shape, "", flat_tags.dtype)
    target[mask] = flat_tags
    if all(tag in ("", str(IGNORE_INDEX)) or tag.isdecimal() for tag in np.unique(flat_tags)):
        target = np.where(target == "", str(IGNORE_INDEX), target).astype(np.int64)
    locate_cell = table.create_cell_locator(tag_column)
    samples = replace(samples, target=target, columns=[word_column], label_kind="tags", describe_location=locate_cell)
    return samples.sort_by_length()


def _align_tags(words: list[str], tags: list[Any], offsets: list[tuple[int, int]]) -> list[str]:
    """Return the word's tag for the first token of each word, and "" for every other token."""
    text = " ".join(words)
    word_ends = np.cumsum([len(word) + 1 for word in words])
    word_indices = [int(np.searchsorted(word_ends, end)) if text[start:end].strip() else -1 for start, end in offsets]
    first_positions = {word_index: position for position, word_index in reversed(list(enumerate(word_indices)))}
    return [
        str(tags[word_index]) if word_index >= 0 and first_positions[word_index] == position else ""
        for position, word_index in enumerate(word_indices)
    ]
