"""Select the files of a Hugging Face directory that belong to the model. All others may be private."""

import fnmatch
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors
import torch

from nnslim.errors import NnslimError
from nnslim.formats.huggingface import pipeline_config
from nnslim.formats.huggingface.adapters import ADAPTER_FILE_NAMES
from nnslim.formats.huggingface.files import PER_LAYER_WEIGHTS_FILE, import_transformers
from nnslim.formats.huggingface.pipeline_config import read_settings
from nnslim.utils.files import TEMPORARY_PREFIX

WEIGHT_FILE_NAMES = (  # in the loaders' order of preference
    PER_LAYER_WEIGHTS_FILE,
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
CONFIG_FILE_NAMES = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "audio_tokenizer_config.json",
)
LOADER_FILE_PATTERNS = (
    *CONFIG_FILE_NAMES,
    "tokenizer.json",
    "tokenizer.[0-9]*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    # Vocabularies that converters and other releases read, whichever files the installed tokenizer class declares.
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "bpe.codes",
    "tokenizer.model",
    "spiece.model",
    "spm.model",
    "sentencepiece.bpe.model",
    "tiktoken.model",
    "tekken.json",
    "normalizer.json",
    # The beam search decoder of Wav2Vec2ProcessorWithLM.
    "alphabet.json",
    "language_model/attrs.json",
    "language_model/unigrams.txt",
    "language_model/*.arpa",
    "language_model/*gram*.bin",
    # sentence-transformers, SetFit and FlagEmbedding.
    pipeline_config.MODULES_FILE,
    pipeline_config.PIPELINE_SETTINGS_FILE,
    pipeline_config.TRANSFORMER_SETTINGS_PATTERN,
    "router_config.json",
    "config_setfit.json",
    "model_head.pkl",
    "sparse_linear.pt",
    "colbert_linear.pt",
)
SUBPROCESSOR_DIRECTORY_PATTERNS = ("*_tokenizer", "*_processor")  # a processor's secondary tokenizers and processors
DOCUMENT_PATTERN = re.compile(
    r"(readme|model_?card|use_policy|citation|(third_party_|model_)?(licen[cs]e|notices?|copying)(-[\w.-]+?)?)"
    r"(\.(md|txt|rst|pdf|cff))?",
    re.IGNORECASE,
)
DOCUMENT_SUFFIXES = ("", ".md", ".txt", ".rst", ".pdf", ".cff", ".0")  # the last as in LICENSE-APACHE-2.0
HEAD_SUFFIXES = (".pt", ".pth", ".bin", ".safetensors")


def list_weight_files(directory: Path) -> list[Path]:
    """Return the files that the model's weights are loaded from, those of an adapter included."""
    files = [directory / name for name in WEIGHT_FILE_NAMES if (directory / name).is_file()][:1]
    if files and files[0].suffix == ".json":
        files += [directory / name for name in sorted(set(read_settings(files[0])["weight_map"].values()))]
    return files + [directory / name for name in ADAPTER_FILE_NAMES if (directory / name).is_file()]


def list_auxiliary_files(directory: Path, model: Any) -> list[Path]:
    """Return the files, other than the weights of `model`, that a loader reads, with the license and model card."""
    modules = pipeline_config.read_pipeline_modules(directory)
    files = set(_iter_loader_files(directory, model.config))
    for module in modules:
        if module.directory != directory:
            for subdirectory in (module.directory, *filter(Path.is_dir, module.directory.rglob("*"))):
                files.update(_iter_loader_files(subdirectory), list_weight_files(subdirectory))
    for pattern in SUBPROCESSOR_DIRECTORY_PATTERNS:
        for subdirectory in directory.glob(f"{pattern}/"):
            files.update(_iter_loader_files(subdirectory))
    files.update(_iter_code_files(directory, [module.class_path for module in modules]))
    weight_files = set(list_weight_files(directory))
    for file in directory.iterdir():
        is_document = DOCUMENT_PATTERN.fullmatch(file.name) and file.suffix.lower() in DOCUMENT_SUFFIXES
        if is_document or (file not in weight_files and _is_auxiliary_head(file, model)):
            files.add(file)
    return sorted(filter(Path.is_file, files))


def _iter_loader_files(directory: Path, config: Any = None) -> Iterator[Path]:
    for pattern in LOADER_FILE_PATTERNS:
        yield from directory.glob(pattern)
    yield from (directory / name for name in _list_vocabulary_names(directory, config))


def _list_vocabulary_names(directory: Path, config: Any) -> list[str]:
    """Return the file names that the tokenizer's class declares; none if that class cannot be imported."""
    class_name = read_settings(directory / "tokenizer_config.json").get("tokenizer_class")
    with suppress(NnslimError), import_transformers("Finding the tokenizer's files") as transformers:
        if class_name:
            tokenizer_class = getattr(transformers, class_name, None)
        else:
            tokenizer_class = transformers.TOKENIZER_MAPPING.get(type(config), None) if config else None
        return list(getattr(tokenizer_class, "vocab_files_names", {}).values())
    return []


def _iter_code_files(directory: Path, class_paths: Sequence[str]) -> Iterator[Path]:
    """Yield the Python files that `class_paths` and the configs' auto_map name, and those that they import."""
    references = str([*class_paths, *(read_settings(directory / name).get("auto_map") for name in CONFIG_FILE_NAMES)])
    pending_names = re.findall(r"'(\w+)\.\w+'", references)
    visited_names = set()
    while pending_names:
        name = pending_names.pop()
        if name not in visited_names and (file := directory / f"{name}.py").is_file():
            visited_names.add(name)
            yield file
            pending_names += re.findall(r"^\s*from\s+\.(\w+)\s+import", file.read_text("utf-8", "replace"), re.M)


def _is_auxiliary_head(file: Path, model: Any) -> bool:
    """Return whether `file` holds only layers that read the hidden states, and no copy of the weights of `model`."""
    if file.suffix not in HEAD_SUFFIXES or fnmatch.fnmatch(file.name, "adapter_model.*"):
        return False
    shapes = _read_tensor_shapes(file)
    own_suffixes = tuple(f".{name}" for name, _ in model.base_model.named_parameters())
    if any(not name.endswith(("weight", "bias")) or f".{name}".endswith(own_suffixes) for name in shapes):
        return False
    hidden_size = getattr(model.config.get_text_config(), "hidden_size", None)
    is_other_format = re.match(r"(pytorch_)?model\b|consolidated\b", file.name)  # the same weights under other names
    return not is_other_format and any(len(shape) == 2 and shape[1] == hidden_size for shape in shapes.values())


def _read_tensor_shapes(file: Path) -> dict[str, Sequence[int]]:
    """Return the shapes in a flat state dict without reading its values, or nothing for any other file."""
    with suppress(Exception):  # the readers' errors share no base class
        if file.suffix == ".safetensors":
            with safetensors.safe_open(file, "pt") as reader:
                return {name: reader.get_slice(name).get_shape() for name in reader.keys()}  # noqa: SIM118 (not a dict)
        content = torch.load(file, map_location="meta", weights_only=True)
        return {str(name): tensor.shape for name, tensor in content.items()}
    return {}


def list_omitted_names(source_directory: Path, output_directory: Path) -> list[str]:
    """Return what `output_directory` lacks of `source_directory`, except the weights that it replaces.

    A directory that is missing entirely is one name, which ends with a slash.
    """
    weight_files = set(list_weight_files(source_directory))
    names = []
    for parent, directory_names, file_names in os.walk(source_directory):
        relative_parent = Path(parent).relative_to(source_directory)
        for name in [*directory_names, *file_names]:
            if (output_directory / relative_parent / name).exists() or Path(parent, name) in weight_files:
                continue
            is_directory = name in directory_names
            if is_directory:
                directory_names.remove(name)
            if not name.startswith(TEMPORARY_PREFIX):
                names.append((relative_parent / name).as_posix() + "/" * is_directory)
    return sorted(names)
