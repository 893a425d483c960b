"""Load the tokenizer of a Hugging Face directory."""

from typing import Any

from nnslim.errors import UsageError
from nnslim.formats.huggingface.files import import_transformers, resolve_model_directory

VOCABULARY_PATTERNS = ("tokenizer.json", "vocab*", "*.model", "tekken.json")


def load_pretrained_tokenizer(location: str) -> Any:
    """Load the tokenizer of the directory or hub model `location`.

    A byte or character tokenizer has no vocabulary file. Any other would load without one, and map every word to the
    unknown token.
    """
    directory = resolve_model_directory(location, include_weights=False)
    has_vocabulary = any(any(directory.glob(pattern)) for pattern in VOCABULARY_PATTERNS)
    if has_vocabulary or (directory / "tokenizer_config.json").is_file():
        with import_transformers(f"Loading the tokenizer of {location}") as transformers:
            tokenizer = transformers.AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
        file_names = tokenizer.vocab_files_names.values()
        vocabulary_names = [name for name in file_names if name != "tokenizer_config.json"]
        if has_vocabulary or not vocabulary_names or any((directory / name).is_file() for name in vocabulary_names):
            return tokenizer
    raise UsageError(f"{location} has no tokenizer files. Name the model's tokenizer with --tokenizer.")
