"""The ModelHandler protocol for a transformers model."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnslim.errors import format_names
from nnslim.formats.base import ModelGraph, ModelHandler, NextLogitsFunction
from nnslim.formats.huggingface import contents, sentence_head
from nnslim.formats.huggingface.config import ConfigProber
from nnslim.formats.huggingface.experts import densify_experts
from nnslim.formats.huggingface.exporter import HuggingFaceExporter, disable_kv_cache
from nnslim.formats.huggingface.files import PER_LAYER_WEIGHTS_FILE, load_pretrained, read_tensor_names
from nnslim.formats.huggingface.inputs import get_decoder_start_token_id, infer_input_specs
from nnslim.formats.huggingface.timm_arguments import add_timm_size_arguments
from nnslim.formats.inputs import DECODER_PREFIX, Feed
from nnslim.formats.torch.capture import CapturedProgram, capture_program
from nnslim.formats.torch.handler import TorchModuleHandler
from nnslim.formats.torch.log_suppression import suppress_library_output
from nnslim.formats.torch.model_graph import EXPORT_SUFFIXES
from nnslim.formats.torch.modules import copy_module
from nnslim.formats.torch.parametrizations import split_stacked_parameters
from nnslim.formats.torch.precision import upcast_emulated_matmuls
from nnslim.formats.torch.program import CallArguments, NamedValues
from nnslim.utils.tensors import run_in_float32, to_numpy, to_torch

MAX_NEW_TOKENS = 128
MAX_LISTED_FILES = 40
# Outputs that are not scored if the model also returns logits.
AUXILIARY_OUTPUT_PREFIXES = (
    "encoder_",
    "decoder_",
    "last_hidden_state",
    "hidden_states",
    "attentions",
    "router_logits",
)


class HuggingFaceHandler(TorchModuleHandler):
    """Runs and traces a transformers model.

    `name` is the path or hub name that the user gave, and `directory` its local copy; both are None for an in-memory
    model. `per_layer` allows widths that the config cannot describe.
    """

    def __init__(self, model: Any, name: str | None, directory: Path | None, per_layer: bool) -> None:
        super().__init__(model, directory)
        config = model.config
        self.suffixes = ("", *EXPORT_SUFFIXES)
        self.name = name or self.name
        self._auxiliary_files = contents.list_auxiliary_files(directory, model) if directory else []
        self._omitted_names: list[str] = []  # the files of its source that this directory did not receive
        self.files = [*contents.list_weight_files(directory), *self._auxiliary_files] if directory else []
        if name is not None:
            self.output_anchor = directory.resolve() if directory and Path(name).is_dir() else Path(Path(name).name)
        # The classes of a zero-shot detector are its text inputs.
        is_detector = "ObjectDetection" in type(model).__name__ and not hasattr(config, "text_config")
        if ("Classification" in type(model).__name__ or is_detector) and config.id2label:
            self.classes = [config.id2label[key] for key in sorted(config.id2label, key=int)]
        self.inputs = infer_input_specs(disable_kv_cache(self.module), directory)
        self.decoder_start_id = get_decoder_start_token_id(model)
        self.pad_id = getattr(config, "pad_token_id", None)
        limits = (getattr(config, key, None) or 0 for key in ("max_target_positions", "max_position_embeddings"))
        self.max_tokens = next((limit for limit in limits if limit > 0), None)
        if directory and (head := sentence_head.load_sentence_head(directory)):
            sentence_head.attach_sentence_head(self.module, head)
            self.text_preprocessing = sentence_head.read_text_preprocessing(directory)
            self.max_tokens = sentence_head.read_max_sequence_length(directory) or self.max_tokens
        self._directory = directory
        self._prober = ConfigProber(model, config)
        add_timm_size_arguments(self._prober, model)
        self._per_layer = per_layer or (directory is not None and (directory / PER_LAYER_WEIGHTS_FILE).is_file())

    def _get_positional_names(self) -> list[str]:
        return []  # every input is passed by keyword

    def get_output_names(self, example: Feed) -> list[str]:
        names = super().get_output_names(example)
        return [name for name in names if "logits" not in names or not name.startswith(AUXILIARY_OUTPUT_PREFIXES)]

    def trace_static_graph(self, example: Feed, device: str = "cpu") -> ModelGraph:
        """Trace with the shapes of `example` as constants. Symbolic shapes take two thirds of the export time."""
        static_handler = copy.copy(self)
        static_handler.inputs = [
            replace(spec, shape=example[spec.name].shape) for spec in self.inputs if spec.name in example
        ]
        graph = static_handler.trace_graph(example, device)
        self._exporter = static_handler._exporter
        self._input_dtypes = static_handler._input_dtypes
        return graph

    def _capture_program(self, arguments: CallArguments, tensors: NamedValues) -> CapturedProgram:
        """Capture with every named axis dynamic, except image height and width."""
        shapes = {spec.name: spec.shape or ("batch",) for spec in self.inputs}
        dynamic_axes = []
        for name, tensor in tensors.items():
            axes = [
                axis for axis, size in enumerate(shapes[name]) if type(size) is str and size not in ("height", "width")
            ]
            dynamic_axes.append((tensor, axes))
        module, token_fractions = densify_experts(self.module)
        capture = capture_program(
            module, arguments, input_names=list(tensors), dynamic_axes=dynamic_axes, explore_modes=False
        )
        if not token_fractions:
            return capture
        program = replace(split_stacked_parameters(capture.program), expert_token_fractions=token_fractions)
        return replace(capture, program=program)

    def _create_exporter(self, capture: CapturedProgram) -> HuggingFaceExporter:
        return HuggingFaceExporter(
            module=self.module,
            constructor_kwargs={},
            capture=capture,
            prober=self._prober,
            source_directory=self._directory,
            auxiliary_files=self._auxiliary_files,
            per_layer=self._per_layer,
        )

    def generate_decoder_inputs(self, feed: Feed) -> Feed:
        model: Any = self.module
        encoder_inputs = {
            name: to_torch(array, dtype=model.dtype if array.dtype.kind == "f" else None)
            for name, array in feed.items()
        }
        if not model.can_generate():  # it has no language modeling head
            token_ids = np.full((len(feed[model.main_input_name]), 2), self.decoder_start_id)
            return _build_decoder_feed(token_ids, np.ones_like(token_ids))
        max_new_tokens = min(MAX_NEW_TOKENS, (self.max_tokens or 2 * MAX_NEW_TOKENS) // 2)
        if "input_ids" in feed:
            max_new_tokens = min(max_new_tokens, 3 * feed["input_ids"].shape[1])
        with run_in_float32(), suppress_library_output(), upcast_emulated_matmuls(model):
            sequences = model.generate(
                **encoder_inputs,
                max_new_tokens=max_new_tokens,
                do_sample=False,
                num_beams=1,
                use_cache=True,
                return_dict_in_generate=True,
                decoder_start_token_id=self.decoder_start_id,
            )["sequences"]
        eos_ids = model.generation_config.eos_token_id
        is_eos = torch.isin(sequences, torch.tensor([] if eos_ids is None else eos_ids))
        is_eos[:, 0] = False  # some decoders start with the end-of-sequence token
        attention_mask = is_eos.cumsum(1) - is_eos.long() == 0  # up to and including the first one
        return _build_decoder_feed(to_numpy(sequences), to_numpy(attention_mask.long()))

    def create_next_logits_function(self, device: str) -> NextLogitsFunction:
        module = self.create_runtime(device).module
        kv_cache = None

        def compute_next_logits(token_ids: np.ndarray) -> np.ndarray:
            nonlocal kv_cache
            uncached_ids = to_torch(token_ids if kv_cache is None else token_ids[:, -1:], device)
            with run_in_float32(), suppress_library_output(), upcast_emulated_matmuls(module):
                output = module(input_ids=uncached_ids, past_key_values=kv_cache, use_cache=True)
            kv_cache = output.get("past_key_values")
            return to_numpy(output.logits[:, -1])

        return compute_next_logits

    def get_usage_notes(self, path: Path | None = None) -> list[str]:
        notes = []
        if self._per_layer:
            location = str(path or self.name)
            notes.append(f"Load it with nnslim.load({location!r}). To serve it without nnslim, add -o model.onnx.")
        if self._omitted_names:
            notes.append(f"Left out, as not part of the model: {format_names(self._omitted_names, MAX_LISTED_FILES)}.")
        return notes

    def open_exported(self, path: Path) -> ModelHandler:
        if not path.is_dir():
            return super().open_exported(path)
        has_original_keys = self._per_layer and read_tensor_names(path) == self.original.state_dict().keys()
        model = load_pretrained(path, into=copy_module(self.original) if has_original_keys else None)
        handler = HuggingFaceHandler(model, name=str(path), directory=path, per_layer=False)
        if self._directory:
            handler._omitted_names = contents.list_omitted_names(self._directory, path)
        return handler


def _build_decoder_feed(token_ids: np.ndarray, attention_mask: np.ndarray) -> Feed:
    return {f"{DECODER_PREFIX}input_ids": token_ids, f"{DECODER_PREFIX}attention_mask": attention_mask}
