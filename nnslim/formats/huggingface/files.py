"""Download and load Hugging Face model directories. Code in a directory is never executed."""

import contextlib
import glob
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors
from torch import nn

from nnslim.errors import NnslimError, UsageError, summarize_error
from nnslim.formats.huggingface import adapters
from nnslim.formats.huggingface.config import find_disabling_kwargs
from nnslim.formats.huggingface.pipeline_config import is_sentence_encoder, read_pipeline_modules
from nnslim.formats.torch.checkpoint import load_checkpoint
from nnslim.formats.torch.log_suppression import suppress_library_output
from nnslim.utils.progress import log_info

CONFIG_FILE = "config.json"
GENERATION_CONFIG_FILE = "generation_config.json"
PER_LAYER_WEIGHTS_FILE = "nnslim.safetensors"  # with this name, from_pretrained fails instead of loading wrong shapes
WEIGHT_FILE_PATTERNS = [  # the original weights in any format
    f"*.{suffix}"
    for suffix in "safetensors bin pt pt2 pth ckpt* h5 keras msgpack ot onnx* gguf tflite mlmodel pb index.json".split()  # noqa: SIM905
]
HEAD_FILE_PATTERNS = [  # downloaded as possible auxiliary heads
    f"*{word}*.{suffix}"
    for word in ("linear", "head", "projection", "classifier", "pooler")
    for suffix in ("pt", "pth", "bin", "safetensors")
]
_unused_tensor_names: dict[Path, set[str]] = {}  # loaded directory -> the stored tensors that its class does not use


@contextlib.contextmanager
def import_transformers(action: str) -> Iterator[Any]:
    """Yield the transformers module with its output suppressed. Errors become NnslimErrors that start with `action`."""
    try:
        import transformers
    except ImportError:
        raise NnslimError(
            f'{action} needs transformers. Run `pip install ".[transformers]"` in nnslim\'s directory.'
        ) from None
    try:
        with suppress_library_output():
            yield transformers
    except NnslimError:
        raise
    except Exception as error:  # transformers propagates the exceptions of its dependencies
        if isinstance(error, OSError) and error.errno:
            raise
        raise NnslimError(
            f"{action} failed: {summarize_error(error)}. Check the name, or the directory's files."
        ) from error


def resolve_model_directory(name: str, include_weights: bool = True) -> Path:
    """Return `name` if it is a directory; otherwise download that hub model and return its cache directory."""
    if Path(name).is_dir():
        return Path(name)
    with import_transformers(f"{name} is not a local file or directory, and fetching it from the Hugging Face hub"):
        from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

        try:
            return _download_model(name, include_weights)
        except GatedRepoError as error:
            raise NnslimError(
                f"{name} is a gated model. Request access on its Hugging Face page, "
                "then log in with `hf auth login` or set HF_TOKEN."
            ) from error
        except RepositoryNotFoundError as error:
            raise NnslimError(
                f"{name} is not a local file or directory, nor a public model on the Hugging Face hub. "
                "Check the name; for a private model, log in with `hf auth login` or set HF_TOKEN."
            ) from error


def _download_model(name: str, include_weights: bool) -> Path:
    """Download the files of the hub model `name`. Without a connection, use whichever of them are cached."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    def download_files(**patterns: Any) -> None:
        with contextlib.suppress(LocalEntryNotFoundError):  # a loader reports a missing file if it needs it
            snapshot_download(name, **patterns)

    directory = Path(snapshot_download(name, allow_patterns=[CONFIG_FILE]))
    download_files(ignore_patterns=["*/*", *WEIGHT_FILE_PATTERNS])
    patterns = ["*chat_templates/*", "*_tokenizer/*", "*_processor/*"]
    if include_weights:
        module_paths = [module.directory.relative_to(directory) for module in read_pipeline_modules(directory)]
        patterns += [f"{glob.escape(path.as_posix())}/*" for path in module_paths if path.parts]
        patterns += ["model*.safetensors*", PER_LAYER_WEIGHTS_FILE, "language_model/*"]
        patterns += [*adapters.ADAPTER_FILE_NAMES, *HEAD_FILE_PATTERNS]
    download_files(allow_patterns=patterns)
    has_weights = any(directory.glob("model*.safetensors")) or (directory / PER_LAYER_WEIGHTS_FILE).is_file()
    if include_weights and not has_weights:
        download_files(allow_patterns=["pytorch_model*.bin*"])
    return directory


def load_pretrained(directory: Path, into: nn.Module | None = None) -> Any:
    """Load the model in `directory`, with its adapter merged if it has one.

    `into`, if given, receives the weights of a directory saved with --per-layer.
    """
    has_adapter = adapters.has_adapter(directory)
    has_base_weights = any(any(directory.glob(pattern)) for pattern in ("model*.safetensors", "pytorch_model*.bin"))
    if has_adapter and not has_base_weights:
        raise adapters.create_missing_base_error(directory)
    if not (directory / CONFIG_FILE).is_file():
        raise UsageError(
            f"{directory} is a directory with no config.json. Name a model file or a Hugging Face directory."
        )
    with import_transformers(f"Loading {directory}") as transformers:
        config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
        model_class = _find_model_class(config, transformers, is_sentence_encoder(directory))
        if transformers.PreTrainedModel not in getattr(model_class, "__mro__", ()):
            raise NnslimError(
                f"{directory} needs code that transformers lacks. Load it yourself and call nnslim.prune(model)."
            )
        if (directory / PER_LAYER_WEIGHTS_FILE).is_file():
            if into is None:
                into = model_class(config)
                if absent_names := into.state_dict().keys() - read_tensor_names(directory):
                    into = model_class(config, **find_disabling_kwargs(model_class, config, absent_names))
            module, _ = load_checkpoint(directory / PER_LAYER_WEIGHTS_FILE, into=into)
            if hasattr(module, "generation_config") and (directory / GENERATION_CONFIG_FILE).is_file():
                module.generation_config = transformers.GenerationConfig.from_pretrained(directory)
            return module.eval()
        options = {"config": config, "dtype": "auto", "output_loading_info": True}
        if has_adapter:
            options |= adapters.BASE_MODEL_OPTIONS
        model, loading_info = model_class.from_pretrained(directory, **options)
        if disabling_kwargs := find_disabling_kwargs(model_class, config, loading_info["missing_keys"]):
            model, loading_info = model_class.from_pretrained(directory, **options, **disabling_kwargs)
    if missing_keys := loading_info["missing_keys"]:
        raise NnslimError(
            f"{directory} lacks weights that its config needs, such as {min(missing_keys)}. Save it again."
        )
    _unused_tensor_names[directory] = set(loading_info["unexpected_keys"])
    if has_adapter:
        with import_transformers(f"Merging the adapter in {directory}"):
            model = adapters.merge_stored_adapter(model, directory)
        log_info(f"The adapter in {directory} is merged into the weights.")
    return model


def _find_model_class(config: Any, transformers: Any, is_encoder: bool) -> Any:
    """A sentence encoder is the bare encoder, although its config may still name the class that was pretrained."""
    if is_encoder and type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
        return transformers.MODEL_FOR_TEXT_ENCODING_MAPPING[type(config)]
    if config.architectures and not is_encoder:
        return getattr(transformers, config.architectures[0], None)
    is_timm_classifier = getattr(config, "pretrained_cfg", None) and config.num_labels
    mapping = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING if is_timm_classifier else transformers.MODEL_MAPPING
    model_class = mapping[type(config)]
    return model_class[0] if isinstance(model_class, tuple) else model_class


def read_tensor_names(directory: Path) -> set[str]:
    """Return the tensor names in a directory saved with --per-layer."""
    with safetensors.safe_open(directory / PER_LAYER_WEIGHTS_FILE, "pt") as file:
        return set(file.keys())


def get_unused_tensor_names(directory: Path) -> set[str]:
    """Return the stored tensors that the class of the model last loaded from `directory` does not use."""
    return _unused_tensor_names.get(directory, set())
