"""Resolve the default model of a command from the last model used in the working directory."""

import os
from pathlib import Path
from typing import Any

from nnslim.cli.output import print_notice
from nnslim.errors import UsageError, format_names
from nnslim.formats.export_format import is_model_file
from nnslim.utils import state_directory
from nnslim.utils.files import compute_fingerprint
from nnslim.utils.hooks import is_hook

STATE_KEY = "folders"  # stored in the state directory; do not rename
SAVED_OPTION_TYPES = {"arch": str, "input_shape": list}
RECORD_FIELD_TYPES = SAVED_OPTION_TYPES | {"model": str, "fingerprint": str, "pruned": str}


def _load_record() -> dict[str, Any]:
    """Return the valid fields of the working directory's record, or {} if its model no longer exists."""
    record = state_directory.load_record(STATE_KEY, Path.cwd())
    record = {key: value for key, value in record.items() if isinstance(value, RECORD_FIELD_TYPES.get(key, ()))}
    is_stale = "model" not in record or (os.path.isabs(record["model"]) and not os.path.exists(record["model"]))
    return {} if is_stale else record


def _canonicalize_model(model: str) -> str:
    return os.path.realpath(model) if os.path.exists(model) else model


def _to_relative_path(model: str) -> str:
    path = Path(model)
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else model


def _compute_model_fingerprint(model: str) -> str:
    return compute_fingerprint(Path(model)) if os.path.exists(model) else ""


def resolve_models(
    options: dict[str, Any], configured_model: str | None, accepts_multiple_models: bool, mentions_pruned_model: bool
) -> dict[str, Any]:
    """Return `options` with `model` or `models` filled in, and with the options saved for that model.

    `configured_model` comes from the settings file. The two flags are those of `Command`.
    """
    record = _load_record()
    options = dict(options)
    model = options.pop("model", None)
    models = options.get("models") or ([model] if model and model is not configured_model else [])
    if not models:
        models = [_find_default_model(record, configured_model)]
        if (
            (accepts_multiple_models or mentions_pruned_model)
            and _canonicalize_model(models[0]) == record.get("model")
            and os.path.exists(record.get("pruned", ""))
        ):
            pruned_path = _to_relative_path(record["pruned"])
            if not accepts_multiple_models:
                print_notice(f"Using the original model. For its pruned copy, name {pruned_path}.")
            elif record.get("fingerprint") == _compute_model_fingerprint(models[0]):
                models.append(pruned_path)
            else:
                print_notice(f"Skipping {pruned_path}: {models[0]} has changed since it was pruned.")
    print_notice(f"Model: {' and '.join(models)}")
    if _canonicalize_model(models[0]) in (record.get("model"), record.get("pruned")):
        for key in sorted(SAVED_OPTION_TYPES.keys() & (record.keys() - options.keys())):
            options[key] = record[key]
            value = record[key] if key == "arch" else format_names(record[key])
            print_notice(f"Reusing from the last run: --{key.replace('_', '-')} {value}")
    return options | ({"models": models} if accepts_multiple_models else {"model": models[0]})


def _find_default_model(record: dict[str, Any], configured_model: str | None) -> str:
    """Return the configured model, else the last one used, else the only model file in the working directory."""
    last_model = record.get("model")
    if last_model and configured_model and _canonicalize_model(configured_model) != last_model:
        raise UsageError(
            f"The last model here was {_to_relative_path(last_model)}, but the settings say {configured_model}. "
            "Name the one you mean."
        )
    if configured_model or last_model:
        return configured_model or _to_relative_path(str(last_model))
    files = sorted(path.name for path in Path().iterdir() if is_model_file(path))
    if len(files) != 1:
        contents = f"several models ({format_names(files)})" if files else "no model"
        raise UsageError(f"This directory has {contents}. Name one, as in `nnslim analyze model.onnx`.")
    return files[0]


def save_recent_model(model: str, options: dict[str, Any], pruned_path: str | None = None) -> None:
    """Record `model` and its loading `options` as the defaults in the working directory.

    Without `pruned_path`, the previous pruned copy stays on record if the model is unchanged.
    """
    record = {"model": _canonicalize_model(model), "fingerprint": _compute_model_fingerprint(model)}
    previous_record = _load_record()
    if pruned_path is None and all(previous_record.get(key) == value for key, value in record.items()):
        pruned_path = previous_record.get("pruned")
    record |= {key: options[key] for key in SAVED_OPTION_TYPES if key in options}
    arch = record.get("arch", "")
    if is_hook(arch) and os.path.exists(arch.rpartition(":")[0]):
        record["arch"] = os.path.abspath(arch)
    if pruned_path:
        record["pruned"] = _canonicalize_model(pruned_path)
    state_directory.save_record(STATE_KEY, Path.cwd(), record)
