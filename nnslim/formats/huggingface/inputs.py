"""Infer a transformers model's input specs from its signature, config and processor."""

import inspect
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnslim.errors import NnslimError, RunError
from nnslim.formats.huggingface.files import import_transformers
from nnslim.formats.inputs import DECODER_PREFIX, Dimension, InputSpec
from nnslim.formats.torch.state_guard import StatePreservingModule

FLOAT32 = np.dtype(np.float32)
INT64 = np.dtype(np.int64)


def infer_input_specs(model: Any, directory: Path | None) -> list[InputSpec]:
    """Return the text, image or audio inputs of `model`. Its tokenizer or processor is loaded from `directory`."""
    parameters = inspect.signature(model.forward).parameters
    main_name = model.main_input_name
    if main_name == "input_ids":
        specs = [InputSpec(name, INT64, ("batch", "sequence")) for name in (main_name, "attention_mask")]
        if "token_type_ids" in parameters and _uses_token_types(model.config, directory):
            specs.append(InputSpec("token_type_ids", INT64, ("batch", "sequence"), optional=True))
    elif main_name == "pixel_values":
        specs = [_infer_image_spec(model, directory)]
    else:
        specs = _infer_audio_specs(main_name, directory)
    if get_decoder_start_token_id(model) is not None:
        for name in ("input_ids", "attention_mask"):
            specs.append(InputSpec(DECODER_PREFIX + name, INT64, ("batch", "decoder_sequence")))
    return specs


def _uses_token_types(config: Any, directory: Path | None) -> bool:
    """Return whether to pass token_type_ids. GPT-2 accepts them, but zeros and None give different outputs."""
    if hasattr(config, "type_vocab_size") or directory is None:
        return getattr(config, "type_vocab_size", 0) > 1
    with suppress(NnslimError), import_transformers("Loading the tokenizer") as transformers:
        tokenizer = transformers.AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
        return "token_type_ids" in tokenizer.model_input_names
    return False


def get_decoder_start_token_id(model: Any) -> int | None:
    """Return the first decoder token of an encoder-decoder, or None if `model` needs no decoder inputs."""
    if not model.config.is_encoder_decoder or "decoder_input_ids" not in inspect.signature(model.forward).parameters:
        return None
    if not model.can_generate() and model.base_model is not model:  # a task head that derives its decoder inputs
        return None
    configs = getattr(model, "generation_config", None), model.config
    keys = ("decoder_start_token_id", "bos_token_id", "pad_token_id")
    token_ids = (getattr(config, key, None) for key in keys for config in configs)
    return next((token_id for token_id in token_ids if isinstance(token_id, int)), 0)


def _infer_image_spec(model: Any, directory: Path | None) -> InputSpec:
    """Return a spec with the config's image size if the model rejects another size, else with a dynamic size."""
    config = getattr(model.config, "encoder", None) or getattr(model.config, "vision_config", model.config)
    image_size = getattr(config, "image_size", None)
    channel_count = getattr(config, "num_channels", 3)
    declared_shape = None
    if image_size is not None:
        declared_shape = (channel_count, *(image_size if isinstance(image_size, list | tuple) else (image_size,) * 2))
    shape_hint = declared_shape
    with suppress(NnslimError), import_transformers("Loading the image processor") as transformers:
        processor = None
        if directory:
            processor = transformers.AutoImageProcessor.from_pretrained(directory, trust_remote_code=False)
        if processor:
            from PIL import Image

            image = Image.new("RGB" if channel_count == 3 else "L", (512, 512))
            shape_hint = tuple(processor(image)["pixel_values"][0].shape)
    if declared_shape:
        other_shape = (channel_count, *(size // 2 if size >= 128 else 2 * size for size in declared_shape[1:]))
        if not _accepts_image_shape(model, other_shape):
            return InputSpec("pixel_values", FLOAT32, ("batch", *declared_shape))
    return InputSpec("pixel_values", FLOAT32, ("batch", channel_count, "height", "width"), shape_hint=shape_hint)


def _accepts_image_shape(model: Any, shape: tuple[int, ...]) -> bool:
    encoder = model.get_encoder() if get_decoder_start_token_id(model) is not None else model
    try:
        StatePreservingModule(encoder)(pixel_values=torch.zeros(1, *shape, dtype=model.dtype))
    except RunError:
        return False
    return True


def _infer_audio_specs(main_name: str, directory: Path | None) -> list[InputSpec]:
    """Return specs in which an axis is dynamic if its size differs between one and two seconds of audio."""
    with suppress(NnslimError), import_transformers("Loading the audio processor") as transformers:
        if directory:
            extractor = transformers.AutoFeatureExtractor.from_pretrained(directory, trust_remote_code=False)
            sampling_rate = extractor.sampling_rate
            short_features, long_features = (
                extractor(np.ones(seconds * sampling_rate, FLOAT32), sampling_rate=sampling_rate, return_tensors="np")
                for seconds in (1, 2)
            )
            specs = []
            for name, dtype in ((main_name, FLOAT32), ("attention_mask", INT64)):
                if name not in short_features:
                    continue
                short_shape = short_features[name].shape[1:]
                long_shape = long_features[name].shape[1:]
                dimensions: list[Dimension] = [
                    short_size if short_size == long_size else "samples"
                    for short_size, long_size in zip(short_shape, long_shape, strict=True)
                ]
                specs.append(InputSpec(name, dtype, ("batch", *dimensions), shape_hint=short_shape))
            return specs
    return [InputSpec(main_name, FLOAT32, ("batch", "samples") if main_name == "input_values" else None)]
