"""Read the files in which sentence-transformers describes the modules that follow a transformer."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnslim.errors import NnslimError, summarize_error

MODULES_FILE = "modules.json"
PIPELINE_SETTINGS_FILE = "config_sentence_transformers.json"
TRANSFORMER_SETTINGS_PATTERN = "sentence_*_config.json"
SUPPORTED_MODULES = ("Pooling", "Dense", "Normalize", "LayerNorm", "Dropout")


@dataclass(frozen=True)
class PipelineModule:
    """One entry of modules.json."""

    class_path: str
    directory: Path

    @property
    def kind(self) -> str:
        """The class name if sentence-transformers defines the class, else the entire class path."""
        is_builtin = self.class_path.startswith("sentence_transformers.")
        return self.class_path.rpartition(".")[2] if is_builtin else self.class_path

    def read_settings(self) -> dict[str, Any]:
        return read_settings(self.directory / "config.json")


def read_json(path: Path, expected_type: type) -> Any:
    """Return the content of `path`, or an empty `expected_type` if the file does not exist."""
    if not path.is_file():
        return expected_type()
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise NnslimError(f"{path} is not valid JSON ({summarize_error(error)}). Copy it again.") from error
    if not isinstance(content, expected_type):
        raise NnslimError(f"{path} does not hold a JSON {'array' if expected_type is list else 'object'}. Fix it.")
    return content


def read_settings(path: Path) -> dict[str, Any]:
    """Return the JSON object in `path`, or an empty one if the file does not exist."""
    return read_json(path, dict)


def read_pipeline_modules(directory: Path) -> list[PipelineModule]:
    """Return the modules that modules.json lists, the transformer first; none if `directory` has no such file."""
    path = directory / MODULES_FILE
    modules = []
    for entry in read_json(path, list):
        if not isinstance(entry, dict) or not all(isinstance(entry.get(key), str) for key in ("type", "path")):
            raise NnslimError(f'An entry of {path} lacks "type" or "path". Save the model again.')
        relative_path = Path(entry["path"])
        if relative_path.anchor or ".." in relative_path.parts:
            raise NnslimError(f"{path} names {relative_path}, outside its directory. Save the model again.")
        modules.append(PipelineModule(entry["type"], directory / relative_path))
    return modules


def find_unsupported_module(modules: list[PipelineModule]) -> str | None:
    """Return the first of `modules` that does not fit: a transformer, one pooling, then layers on the pooled vector."""
    for index, module in enumerate(modules):
        if index == 0:
            is_supported = module.kind == "Transformer"
        else:
            settings = module.read_settings()
            value_names = {settings.get(key) for key in ("module_input_name", "module_output_name")}
            is_supported = module.kind in SUPPORTED_MODULES and (module.kind == "Pooling") == (index == 1)
            is_supported = is_supported and value_names <= {None, "sentence_embedding"}
        if not is_supported:
            return module.kind
    return None


def is_sentence_encoder(directory: Path) -> bool:
    """Return whether `directory` defines a sentence embedding from supported modules."""
    modules = read_pipeline_modules(directory)
    return len(modules) > 1 and find_unsupported_module(modules) is None
