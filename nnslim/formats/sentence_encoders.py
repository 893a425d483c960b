"""What every format shares about sentence encoders: their output names, and the text that they expect."""

from collections.abc import Sequence
from dataclasses import dataclass

SENTENCE_EMBEDDING = "sentence_embedding"
TOKEN_STATE_OUTPUTS = ("last_hidden_state", "token_embeddings")  # the input of the pooling
UNUSED_POOLER_OUTPUT = "pooler_output"


@dataclass(frozen=True)
class TextPreprocessing:
    """The changes that a sentence encoder makes to each text before tokenization."""

    prompt: str = ""
    lowercase: bool = False

    def prepare_text(self, text: str) -> str:
        text = self.prompt + text
        return text.lower() if self.lowercase else text


def exclude_pooling_outputs(output_names: Sequence[str]) -> list[str]:
    """Return the outputs to score: with a sentence embedding, neither the token states nor the unused pooler."""
    excluded = (*TOKEN_STATE_OUTPUTS, UNUSED_POOLER_OUTPUT) if SENTENCE_EMBEDDING in output_names else ()
    return [name for name in output_names if name not in excluded]


def find_token_state_output(output_names: Sequence[str]) -> str | None:
    """Return the output that the sentence embedding is pooled from, or None if there is no such pair."""
    if SENTENCE_EMBEDDING not in output_names:
        return None
    return next((name for name in output_names if name in TOKEN_STATE_OUTPUTS), None)
