"""Tokenization of text for each kind of model."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from nnslim import NnslimError
from nnslim.data.input_mapping import ColumnSelection
from nnslim.data.loading import load_samples
from nnslim.data.samples import has_tag
from nnslim.formats.inputs import InputSpec
from nnslim.formats.loader import open_model_handler

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

WORDS = ["[PAD]", "[UNK]", "[BOS]", "[EOS]", "[EN]", "##s", *"abcdefghij"]
SPECS = [InputSpec(name, np.dtype(np.int64), ("batch", "sequence")) for name in ("input_ids", "attention_mask")]
DECODER = [InputSpec(f"decoder_{spec.name}", spec.dtype, ("batch", "answer")) for spec in SPECS]
SIZES = {"vocab_size": len(WORDS), "initializer_range": 0.5}
BERT = SIZES | {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
GPT2 = SIZES | {"n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 2, "eos_token_id": 3}


def make_tokenizer(template="$A", **settings):
    core = tokenizers.Tokenizer(tokenizers.models.WordPiece({w: n for n, w in enumerate(WORDS)}, unk_token="[UNK]"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    core.post_processor = tokenizers.processors.TemplateProcessing(template, None, [("[BOS]", 2), ("[EOS]", 3)])
    special = {"bos_token": "[BOS]", "eos_token": "[EOS]", "extra_special_tokens": ["[EN]"]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special | settings)


def load_text(name, content, tokenizer=None, target=None, specs=SPECS, **options):
    lines = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
    Path(name).write_text(lines)
    return load_samples(
        name, specs, ColumnSelection([target] if target else []), lambda: tokenizer or make_tokenizer(), **options
    )


def decode_tokens(samples, name="input_ids"):
    arrays = samples.get_arrays()
    mask = arrays[name.replace("input_ids", "attention_mask")]
    return [" ".join(WORDS[n] for n in row[real != 0]) for row, real in zip(arrays[name], mask, strict=True)]


def make_stub_handler(**facts):
    return SimpleNamespace(
        **dict.fromkeys(["pad_id", "max_tokens", "decoder_start_id", "classes", "text_preprocessing"]) | facts
    )


def build_model(name, **settings):
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings)).eval()
    return model, open_model_handler(model, None, False, False)


def test_each_window_starts_with_bos_token():
    samples = load_text("text.txt", "a b c d e f " * 2, make_tokenizer("[BOS] $A [EOS]", model_max_length=4))
    assert decode_tokens(samples) == ["[BOS] a b c", "[BOS] d e f"] * 2


def test_short_text_is_one_sample_unless_split():
    assert decode_tokens(load_text("text.txt", "a b c d e f g h", will_split=False)) == ["a b c d e f g h"]
    assert len(load_text("text.txt", "a b c d e f g h")) == 4


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("GPT2ForSequenceClassification", GPT2 | {"pad_token_id": 0}),
        ("XLNetForSequenceClassification", SIZES | {"d_model": 8, "n_layer": 1, "n_head": 2, "d_inner": 8}),
    ],
)
def test_padding_side_preserves_logits(name, settings):
    model, source = build_model(name, **settings)
    tokenizer = make_tokenizer(padding_side="left", pad_token="[PAD]")
    samples = load_text("rows.csv", "text\na b\nc d e\nf g h i j a", tokenizer, handler=source)
    feed = samples.take_first(2).build_feed(SPECS)
    assert feed["input_ids"].shape == (2, 3)
    together = model(**{key: torch.tensor(array) for key, array in feed.items()}).logits
    alone = torch.cat([model(torch.tensor([tokenizer(text)["input_ids"]])).logits for text in ("a b", "c d e")])
    torch.testing.assert_close(together, alone)


def test_model_pad_id_overrides_tokenizer():
    samples = load_text(
        "rows.csv", "text\na\nb c", make_tokenizer(pad_token="[PAD]"), handler=make_stub_handler(pad_id=3)
    )
    assert samples.get_arrays()["input_ids"][0].tolist() == [WORDS.index("a"), 3]


def test_chat_template_is_applied_with_one_bos_token():
    template = "[BOS] {% for m in messages %}{{ m.content }} [EOS] {% endfor %}"
    chats = [{"id": "x", "messages": [{"role": "user", "content": "a b"}, {"role": "assistant", "content": "c"}]}]
    tokenizer = make_tokenizer("[BOS] $A", chat_template=template)
    assert decode_tokens(load_text("chat.jsonl", chats, tokenizer)) == ["[BOS] a b [EOS] c [EOS]"]
    with pytest.raises(NnslimError, match='row 2, column "messages" is not a chat'):
        load_text("chat.jsonl", [*chats, {"messages": ["a"]}], tokenizer)
    with pytest.raises(NnslimError, match="no chat template"):
        load_text("chat.jsonl", chats)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("t.jsonl", [{"tokens": ["as", "b"], "tags": ["X", "O"]}], ["", "X", "", "O", ""]),
        ("t.jsonl", [{"id": "7", "tokens": ["as", "b"], "tags": [4, 0]}], [-100, 4, -100, 0, -100]),
        ("t.csv", "text,tags\nas b,X O", ["", "X", "", "O", ""]),
    ],
)
def test_word_tag_is_assigned_to_first_token(name, content, expected):
    samples = load_text(name, content, make_tokenizer("[BOS] $A [EOS]"), "tags")
    assert decode_tokens(samples) == ["[BOS] a ##s b [EOS]"]
    assert (samples.label_kind, samples.labels.tolist()) == ("tags", [expected])
    assert has_tag(samples.labels).sum() == 2


def test_row_with_too_few_tags_raises():
    with pytest.raises(NnslimError, match=r'row 4, column "tags": "X" does not have one tag for each word'):
        load_text("t.csv", "text,tags\na b,X O\nc d,O O\ne f,X", target="tags")


def test_label_lists_are_not_tags():
    samples = load_text("t.jsonl", [{"text": "a b c", "y": [0, 1]}, {"text": "a b c d", "y": [1, 1]}], target="y")
    assert (samples.label_kind, samples.labels.tolist()) == ("", [[0, 1], [1, 1]])


def test_token_ids_of_different_lengths_are_padded():
    assert decode_tokens(load_text("t.jsonl", [{"input_ids": [6, 7, 8]}, {"input_ids": [9]}])) == ["d", "a b c"]


def test_text_pair_is_separate_for_embedder_and_joined_for_classifier():
    pairs = "one,two,score\na b c,d,0.5\ne,f g,4"
    embedder, classifier = (build_model(name, **BERT)[1] for name in ("BertModel", "BertForSequenceClassification"))
    samples = load_text("pairs.csv", pairs, target="score", handler=embedder)
    assert (samples.label_kind, decode_tokens(samples), decode_tokens(samples.swap_pair_inputs())) == (
        "pairs",
        ["e", "a b c"],
        ["f g", "d"],
    )
    assert samples.labels.ravel().tolist() == [4, 0.5]
    assert decode_tokens(load_text("pairs.csv", pairs, handler=embedder)) == ["e", "d", "f g", "a b c"]
    assert decode_tokens(load_text("pairs.csv", pairs, target="score", handler=classifier)) == ["e f g", "a b c d"]


def generate_echo(feed):
    """Return decoder inputs: a two-token prompt, the first input token, and the end token."""
    tokens = np.array([[2, 4, row[0], 3, 0] for row in feed["input_ids"]])
    return {"decoder_input_ids": tokens, "decoder_attention_mask": tokens != 0}


ANSWERING = {
    "specs": SPECS + DECODER,
    "handler": make_stub_handler(decoder_start_id=2, generate_decoder_inputs=generate_echo),
}


def test_decoder_input_is_prompt_then_reference():
    samples = load_text("t.csv", "text,reply\na b c,d\ne,f g h", target="reply", **ANSWERING)
    assert decode_tokens(samples, "decoder_input_ids") == ["[BOS] [EN] f g h [EOS]", "[BOS] [EN] d [EOS]"]
    assert (samples.label_kind, samples.target) == ("text", None)
    assert [
        array.shape[1] for array in samples.select_indices(np.array([1])).build_feed(ANSWERING["specs"]).values()
    ] == [
        3,
        3,
        4,
        4,
    ]


def test_decoder_input_is_generated_without_reference():
    samples = load_text("t.txt", "a b c\ne", **ANSWERING)
    assert decode_tokens(samples, "decoder_input_ids") == ["[BOS] [EN] e [EOS]", "[BOS] [EN] a [EOS]"]


def test_transformers_labels_become_decoder_inputs():
    batch = {"input_ids": [[6, 7]], "attention_mask": [[1, 1]], "labels": [[8, 3, -100]]}
    samples = load_samples(batch, selection=ColumnSelection(), **ANSWERING)
    assert decode_tokens(samples, "decoder_input_ids") == ["[BOS] c [EOS]"]


@pytest.mark.parametrize(
    ("name", "content"),
    [("data.txt", "xyz xyz"), ("data.csv", "text\nxyz\nzyx"), ("data.csv", "text\nab\nxyz")],
)
def test_text_without_tokens_raises(name, content):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1}, []))
    with pytest.raises(NnslimError, match='no known tokens in the text "xyz'):
        load_text(name, content, transformers.PreTrainedTokenizerFast(tokenizer_object=backend))


def test_text_of_only_unknown_tokens_raises():
    with pytest.raises(NnslimError, match="no known tokens"):
        load_text("data.csv", "text\nxyz\nzyx", make_tokenizer("[BOS] $A", unk_token="[UNK]"))
