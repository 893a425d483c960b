"""The pooling, dense layers and normalization of a sentence encoder, as an extra output of its transformer."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn
from torch.nn import functional

from nnslim.errors import NnslimError, summarize_error
from nnslim.formats.huggingface import pipeline_config
from nnslim.formats.huggingface.pipeline_config import PipelineModule, read_settings
from nnslim.formats.huggingface.tokenizer import load_pretrained_tokenizer
from nnslim.formats.sentence_encoders import SENTENCE_EMBEDDING, TextPreprocessing
from nnslim.utils.progress import log_info

HEAD_ATTRIBUTE = "sentence_head"
POOLING_FLAGS = {  # each mode's key in older configs, in the order in which the pooled vectors are concatenated
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


class SentenceHead(nn.Module):
    """Pools token states in each of `modes`, skipping `prompt_length` tokens, and applies `layers`.

    Its weights are non-persistent buffers, so the transformer's parameters and state dict stay as they are.
    """

    def __init__(
        self, modes: Sequence[str], layers: Sequence[nn.Module], *, prompt_length: int, max_width: int | None
    ) -> None:
        super().__init__()
        self.modes = list(modes)
        self.layers = nn.Sequential(*layers)
        self._prompt_length = prompt_length
        self._max_width = max_width
        for layer in self.modules():
            for name, parameter in list(layer.named_parameters(recurse=False)):
                delattr(layer, name)
                layer.register_buffer(name, parameter.detach(), persistent=False)

    def forward(self, token_states: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        token_states = token_states.float()
        mask = attention_mask.to(token_states.dtype).unsqueeze(-1)
        pooled = [self._pool_tokens(mode, token_states, mask) for mode in self.modes]
        embedding = self.layers(torch.cat(pooled, -1) if len(pooled) > 1 else pooled[0])
        return embedding[:, : self._max_width] if self._max_width else embedding

    def _pool_tokens(self, mode: str, token_states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        positions = mask.cumsum(1)  # starts at 1 on the first token, whichever side is padded
        weights = mask * (positions > self._prompt_length) if self._prompt_length else mask
        if mode == "max":
            return token_states.masked_fill(weights == 0, torch.finfo(torch.float32).min).amax(1)
        if mode in ("cls", "lasttoken"):
            position = self._prompt_length + 1 if mode == "cls" else mask.sum(1, keepdim=True)
            return (token_states * (weights * (positions == position))).sum(1)
        if mode == "weightedmean":
            weights = weights * positions
        total_weight = weights.sum(1).clamp(min=1e-9)
        divisor = total_weight.sqrt() if mode == "mean_sqrt_len_tokens" else total_weight
        return (token_states * weights).sum(1) / divisor


class _Dense(nn.Module):
    """The submodule names are the keys of the weights file."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__()
        widths = settings["in_features"], settings["out_features"]
        self.linear = nn.Linear(*widths, bias=settings.get("bias", True))
        self.activation_function = _create_activation(settings.get("activation_function", "torch.nn.Tanh"))
        self.residual: nn.Module | None = None
        if settings.get("use_residual"):
            self.residual = nn.Identity() if widths[0] == widths[1] else nn.Linear(*widths, bias=False)

    def forward(self, embedding: torch.Tensor) -> torch.Tensor:
        output = self.activation_function(self.linear(embedding))
        return output if self.residual is None else output + self.residual(embedding)


class _LayerNorm(nn.Module):
    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(settings["dimension"])

    def forward(self, embedding: torch.Tensor) -> torch.Tensor:
        return self.norm(embedding)


class _Normalize(nn.Module):
    def forward(self, embedding: torch.Tensor) -> torch.Tensor:
        return functional.normalize(embedding, dim=-1)


def _create_activation(class_path: str) -> nn.Module:
    """Look the class up in torch.nn, since importing a path from a config file could run any code."""
    activation_class = getattr(nn, class_path.rpartition(".")[2], None) if class_path.startswith("torch.") else None
    if not (isinstance(activation_class, type) and issubclass(activation_class, nn.Module)):
        raise ValueError(f"the activation {class_path} is not a class of torch.nn")
    return activation_class()


def _load_layer(module: PipelineModule) -> nn.Module:
    if module.kind == "Normalize":
        return _Normalize()
    try:
        with torch.device("meta"):
            layer = (_Dense if module.kind == "Dense" else _LayerNorm)(module.read_settings())
        if (path := module.directory / "model.safetensors").is_file():
            weights = safetensors.torch.load(path.read_bytes())
        else:
            weights = torch.load(module.directory / "pytorch_model.bin", map_location="cpu", weights_only=True)
        layer.load_state_dict(weights, assign=True)
    except NnslimError:
        raise
    except Exception as error:  # the weight readers' errors share no base class
        raise NnslimError(
            f"Cannot load the {module.kind} module in {module.directory}: {summarize_error(error)}. "
            "Save the model again."
        ) from error
    return layer.float()


def _get_pooling_modes(pooling: PipelineModule) -> list[str]:
    settings = pooling.read_settings()
    if not settings:
        raise NnslimError(f"{pooling.directory} has no config.json, which defines the pooling. Copy it there.")
    modes = settings.get("pooling_mode") or [mode for mode, flag in POOLING_FLAGS.items() if settings.get(flag)]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    if unknown_modes := [mode for mode in modes if mode not in POOLING_FLAGS]:
        raise NnslimError(f'{pooling.directory} has the unknown pooling mode "{unknown_modes[0]}". Fix its config.')
    return modes


def _read_transformer_settings(directory: Path) -> dict[str, Any]:
    path = min(directory.glob(pipeline_config.TRANSFORMER_SETTINGS_PATTERN), default=None)
    return read_settings(path) if path else {}


def read_max_sequence_length(directory: Path) -> int | None:
    """Return the token count at which the sentence encoder in `directory` truncates a text, if it states one."""
    return _read_transformer_settings(directory).get("max_seq_length")


def read_text_preprocessing(directory: Path) -> TextPreprocessing:
    """Return the default prompt and the lowercasing of the sentence encoder in `directory`."""
    settings = read_settings(directory / pipeline_config.PIPELINE_SETTINGS_FILE)
    prompt = (settings.get("prompts") or {}).get(settings.get("default_prompt_name"))
    return TextPreprocessing(prompt or "", bool(_read_transformer_settings(directory).get("do_lower_case")))


def _count_prompt_tokens(directory: Path) -> int:
    """Count the tokens that precede the text itself, a leading special token included; 0 without a prompt."""
    prompt = read_text_preprocessing(directory).prepare_text("")
    if not prompt:
        return 0
    tokenizer = load_pretrained_tokenizer(str(directory))
    token_ids = tokenizer(prompt)["input_ids"]
    return len(token_ids) - (token_ids[-1] in tokenizer.all_special_ids)


def load_sentence_head(directory: Path) -> SentenceHead | None:
    """Return the modules that follow the transformer in `directory`, or None if it is not a sentence encoder."""
    modules = pipeline_config.read_pipeline_modules(directory)
    if len(modules) < 2:
        return None
    if kind := pipeline_config.find_unsupported_module(modules):
        log_info(f"The module {kind} in modules.json is not run, so the transformer's outputs are scored and exported.")
        return None
    pooling = modules[1]
    includes_prompt = pooling.read_settings().get("include_prompt", True)
    return SentenceHead(
        _get_pooling_modes(pooling),
        [_load_layer(module) for module in modules[2:] if module.kind != "Dropout"],
        prompt_length=0 if includes_prompt else _count_prompt_tokens(directory),
        max_width=read_settings(directory / pipeline_config.PIPELINE_SETTINGS_FILE).get("truncate_dim"),
    ).eval()


def attach_sentence_head(model: nn.Module, head: nn.Module) -> None:
    """Make `model` return the sentence embedding after its own outputs."""
    model.add_module(HEAD_ATTRIBUTE, head)
    model.register_forward_hook(_append_sentence_embedding, with_kwargs=True)


def _append_sentence_embedding(model: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> dict[str, Any]:
    token_states = output["last_hidden_state"]
    attention_mask = kwargs.get("attention_mask")
    if attention_mask is None:
        attention_mask = torch.ones_like(token_states[..., 0])
    return {**output, SENTENCE_EMBEDDING: model.get_submodule(HEAD_ATTRIBUTE)(token_states, attention_mask)}
