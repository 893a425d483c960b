"""Read options from nnslim.yaml or `--config`, and merge them with flags."""

import difflib
import os
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pydantic

from nnslim.cli.flags import get_typed_flags
from nnslim.config.options import AmountOptions, Flag, OptionGroup
from nnslim.config.parsing import split_layer_setting
from nnslim.config.requirements import merge_requirements
from nnslim.errors import UsageError, summarize_error
from nnslim.utils.hooks import is_hook

DEFAULT_CONFIG_PATH = Path("nnslim.yaml")
SUPPORTED_VERSIONS = ("1", "2", "3")  # each version adds keys to the one before
MAX_FILE_BYTES = 256 << 10
MAX_NESTING_DEPTH = 8
MAX_ALIAS_COUNT = 8  # nested aliases expand exponentially
MODEL_FLAG = (str, Flag("", is_path=True))


def read_settings(
    config: Path | None, command: str, options_by_command: Mapping[str, type[OptionGroup]]
) -> dict[str, Any]:
    """Return the settings for `command`: the top-level keys that it accepts, overridden by its own section.

    Without `config`, nnslim.yaml is read if it exists, and may not set an option that runs Python.
    """
    path = config or DEFAULT_CONFIG_PATH
    if config is None and not path.is_file():
        return {}
    flags_by_command = {
        name: {"model": MODEL_FLAG, **get_typed_flags(options_class)}
        for name, options_class in options_by_command.items()
    }
    known_keys = {key for flags in flags_by_command.values() for key in flags} - {"config"}
    document = _normalize_section(_parse_yaml(path), path)
    version = document.pop("version", SUPPORTED_VERSIONS[0])
    if version not in SUPPORTED_VERSIONS:
        raise UsageError(f"{path} has version {version}, which this nnslim does not support. Upgrade nnslim.")
    sections = {name: _normalize_section(document.pop(name), path) for name in options_by_command if name in document}
    for name, section in {"": document, **sections}.items():
        allowed_keys = flags_by_command[name].keys() & known_keys if name else known_keys
        for key in section.keys() - allowed_keys:
            matches = difflib.get_close_matches(key, known_keys, 1)
            advice = f"Did you mean {matches[0]}?" if matches and matches[0] != key else "Remove it."
            raise UsageError(f'{path}: {name or "nnslim"} has no setting "{key}". {advice}')
    command_flags = flags_by_command[command]
    top_level_settings = {key: value for key, value in document.items() if key in command_flags}
    settings = {}
    for key, value in merge_settings(top_level_settings, sections.get(command, {})).items():
        value_type, flag = command_flags[key]
        if config is None and (flag.runs_python or (flag.is_path and is_hook(value))):
            raise UsageError(f"{path} sets {key}, which runs Python. If you trust the file, pass --config {path}.")
        value = _validate_value(key, _convert_list_syntax(value, value_type, flag), value_type=value_type, path=path)
        settings[key] = _resolve_path(path, value, is_output=key in ("output", "pareto")) if flag.is_path else value
    if config:
        from nnslim.export.destination import mark_as_permanent

        mark_as_permanent(config)
    return settings


def merge_settings(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` updated with `overrides`. Any pruning amount in `overrides` replaces all amounts in `base`."""
    base = dict(base)
    amount_flags = {name: flag for name, flag in AmountOptions.get_flags().items() if flag.is_amount}
    if amount_flags.keys() & overrides.keys():
        base = {key: value for key, value in base.items() if key not in amount_flags}
        if isinstance(base.get("layer"), list):
            base["layer"] = [split_layer_setting(item)[0] for item in base["layer"]]
    if "require" in base and overrides:
        limited_quantities = [
            flag.limited_quantity for name, flag in amount_flags.items() if flag.limited_quantity and name in overrides
        ]
        requirements = merge_requirements(base["require"], overrides.get("require", ()), limited_quantities)
        overrides = {**overrides, "require": requirements}
    return base | dict(overrides)


def _parse_yaml(path: Path) -> Any:
    """Parse `path` within the size, depth and alias limits, and reject duplicate keys."""
    import yaml

    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise UsageError(f"{path} is over {MAX_FILE_BYTES >> 10} KiB, too large for settings. Check --config.")
        depth = 0
        alias_count = 0
        for event in yaml.parse(content, yaml.BaseLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            alias_count += isinstance(event, yaml.AliasEvent)
            if depth > MAX_NESTING_DEPTH:
                raise UsageError(f"{path} nests deeper than {MAX_NESTING_DEPTH} levels. Flatten it.")
            if alias_count > MAX_ALIAS_COUNT:
                raise UsageError(f"{path} uses more than {MAX_ALIAS_COUNT} aliases. Write the values out.")

        class UniqueKeyLoader(yaml.BaseLoader):  # every scalar stays a string: a class named "no" is not False
            def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
                mapping = super().construct_mapping(node, deep)
                if len(mapping) < len(node.value):
                    raise UsageError(f"{path} repeats a key, from line {node.start_mark.line + 1} on. Keep one.")
                return mapping

        return yaml.load(content, UniqueKeyLoader)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check --config.") from error
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        detail = f"line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else summarize_error(error)
        raise UsageError(f"{path} is not valid YAML ({detail}). Fix it.") from error


def _normalize_section(section: Any, path: Path) -> dict[str, Any]:
    """Convert keys to option names, drop null values, and rewrite `no_repair` and mapping syntax."""
    section = section or {}
    if not isinstance(section, dict):
        raise UsageError(f"{path} must hold lines like `pct: 0.5`. Fix it.")
    normalized = {}
    for key, value in section.items():
        key = key.lower().lstrip("-").replace("-", "_")
        if key == "layers":
            key = "layer"
        if value in ("", "null", "~"):
            continue
        if key == "no_repair":
            value = not _validate_value(key, value, value_type=bool, path=path)
            key = "repair"
        is_string_mapping = isinstance(value, dict) and all(isinstance(item, str) for item in value.values())
        if key in ("layer", "task") and is_string_mapping:
            value = [f"{name}={amount}" if amount else name for name, amount in value.items()]
        if key in normalized:
            raise UsageError(f"{path} sets {key} twice. Keep one.")
        normalized[key] = value
    return normalized


def _convert_list_syntax(value: Any, value_type: Any, flag: Flag) -> Any:
    """Wrap a string for a list option, and join a list with commas for a string option that is not a path."""
    if isinstance(value, str) and typing.get_origin(value_type) is list:
        return [value]
    is_string_list = isinstance(value, list) and all(isinstance(item, str) for item in value)
    if is_string_list and value_type is str and not flag.is_path:
        return ",".join(value)
    return value


def _validate_value(key: str, value: Any, value_type: Any, path: Path) -> Any:
    try:
        return pydantic.TypeAdapter(value_type).validate_python(value)
    except pydantic.ValidationError as error:
        raise UsageError(f"{path}: {key} is invalid. {error.errors()[0]['msg']}.") from error


def _resolve_path(config: Path, value: str, is_output: bool) -> str:
    """Resolve `value` relative to `config` if it is an output or exists there; keep others, such as metric names."""
    value = os.path.expanduser(value)
    file = value.rpartition(":")[0] if is_hook(value) else value
    if is_output or os.path.exists(config.parent / file):
        return os.path.normpath(config.parent / value)
    return value
