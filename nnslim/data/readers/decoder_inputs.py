"""Decoder inputs of an encoder-decoder model: the reference text if there is one, else the model's generated text."""

import itertools
from dataclasses import replace

import numpy as np

from nnslim.data.padding import RaggedTokens, build_attention_mask, pad_sequences
from nnslim.data.reader_config import ReaderConfig
from nnslim.data.readers.text import get_max_sequence_length
from nnslim.data.samples import IGNORE_INDEX, SampleSet
from nnslim.utils.progress import log_info, track_progress

DECODER_INPUT_IDS = "decoder_input_ids"
DECODER_ATTENTION_MASK = "decoder_attention_mask"
MAX_GENERATED_SEQUENCES = 2048
CLIPS_PER_BATCH = 16
TOKENS_PER_BATCH = 8192


def add_generated_decoder_inputs(samples: SampleSet, config: ReaderConfig) -> SampleSet:
    """Return at most `MAX_GENERATED_SEQUENCES` samples, with the model's generated tokens as decoder inputs."""
    if len(samples) > MAX_GENERATED_SEQUENCES:
        log_info(
            f"Using {MAX_GENERATED_SEQUENCES:,} of the {len(samples):,} samples, "
            "since the model has to generate an output for each."
        )
    samples = replace(samples, target=None).draw_subset(MAX_GENERATED_SEQUENCES)
    assert samples.indices is not None
    sequence_by_index = dict(zip(samples.indices.tolist(), _generate_sequences(samples, config), strict=True))
    stored_count = len(replace(samples, indices=None))
    return _attach_decoder_tokens(samples, [sequence_by_index.get(index, [0]) for index in range(stored_count)])


def add_reference_decoder_inputs(samples: SampleSet, texts: np.ndarray, config: ReaderConfig) -> SampleSet:
    """Use `texts` as decoder inputs, between the special-token prefix that the model generates and the EOS token."""
    assert config.handler
    tokenizer = config.tokenizer
    special_ids = {*tokenizer.all_special_ids, config.handler.decoder_start_id}

    def extract_prefix(sequence: list[int]) -> list[int]:
        return sequence[:1] + list(itertools.takewhile(special_ids.__contains__, sequence[1:-1]))

    examples = _generate_sequences(samples.draw_subset(4), config)
    prefixes = [extract_prefix(sequence) for sequence in examples]
    if len(set(map(tuple, prefixes))) > 1:  # the prefix depends on the sample, for example through a language token
        prefixes = [extract_prefix(sequence) for sequence in _generate_sequences(samples, config)]
    has_leading_space = all(
        tokenizer.decode(sequence, skip_special_tokens=True).startswith(" ") for sequence in examples
    )
    references = [" " + text if has_leading_space else text for text in texts]
    bodies = tokenizer(text_target=references, add_special_tokens=False, verbose=False)["input_ids"]
    suffix = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    max_length = get_max_sequence_length(config)
    sequences = [(prefix + body + suffix)[:max_length] for prefix, body in zip(itertools.cycle(prefixes), bodies)]
    return replace(_attach_decoder_tokens(samples, sequences), label_kind="text")


def add_label_decoder_inputs(samples: SampleSet, config: ReaderConfig) -> SampleSet:
    """Build decoder inputs from transformers-style `labels`, which omit the start token and are padded with -100."""
    assert samples.target is not None and config.handler and config.handler.decoder_start_id is not None
    sequences = [[config.handler.decoder_start_id, *labels[labels != IGNORE_INDEX]] for labels in samples.target]
    return replace(_attach_decoder_tokens(samples, sequences), target=None, label_kind="text")


def _generate_sequences(samples: SampleSet, config: ReaderConfig) -> list[list[int]]:
    assert config.handler
    order = samples.get_length_order()  # the longest sequence determines the time for a batch
    if samples.lengths is None:
        batch_size = CLIPS_PER_BATCH
    else:
        batch_size = int(np.clip(TOKENS_PER_BATCH // samples.lengths.max(), 8, 64))
    batches = samples.select_indices(order).iter_batches(batch_size)
    batch_count = -(-len(samples) // batch_size)
    sequences = []
    for batch in track_progress(batches, "Generating decoder inputs", batch_count):
        feed = config.handler.generate_decoder_inputs(batch.build_feed(config.encoder_specs))
        for tokens, mask in zip(feed[DECODER_INPUT_IDS], feed[DECODER_ATTENTION_MASK], strict=True):
            sequences.append(tokens[mask != 0].tolist())
    return [sequences[index] for index in np.argsort(order)]


def _attach_decoder_tokens(samples: SampleSet, sequences: RaggedTokens) -> SampleSet:
    mask = build_attention_mask(sequences)
    tokens = pad_sequences(sequences, mask, pad_id=0)  # padding follows every scored position, so any valid id works
    return replace(samples, inputs=samples.inputs | {DECODER_INPUT_IDS: tokens, DECODER_ATTENTION_MASK: mask})
