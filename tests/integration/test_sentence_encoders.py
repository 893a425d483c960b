"""A sentence encoder is the whole pipeline in modules.json, in a directory and in an export."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch.nn import functional

import nnslim
from nnslim.config.options import DataOptions
from nnslim.data.dataset import load_dataset
from nnslim.evaluation.varied_sentences import VARIED_SENTENCES
from nnslim.formats.huggingface.sentence_head import SentenceHead
from nnslim.formats.loader import open_model_handler
from tests.helpers.huggingface import WORDS, save_sentence_encoder, transformers

TOKENS = np.random.default_rng(0).integers(3, 60, (4, 7))
MASK = (np.arange(7) < np.array([[7], [2], [5], [3]])).astype(np.int64)
FEED = {"input_ids": TOKENS, "attention_mask": MASK, "token_type_ids": np.zeros_like(TOKENS)}


def compute_cls_embeddings(model, dense):
    token_states = model(**{name: torch.from_numpy(array) for name, array in FEED.items()}).last_hidden_state
    return functional.normalize(dense(token_states[:, 0]).tanh()).detach().numpy()


@pytest.mark.parametrize("prompt_length", [0, 1])
@pytest.mark.parametrize("pads_left", [False, True])
def test_pooling_ignores_padding_and_prompt(pads_left, prompt_length):
    states = torch.randn(4, 7, 5, generator=torch.Generator().manual_seed(0))
    mask = torch.from_numpy(MASK).flip(1) if pads_left else torch.from_numpy(MASK)
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    actual = SentenceHead(modes, [], prompt_length=prompt_length, max_width=None)(states, mask)
    for embedding, row_states, row_mask in zip(actual, states, mask, strict=True):
        tokens = row_states[row_mask == 1][prompt_length:]
        weights = torch.arange(len(tokens)) + prompt_length + 1.0
        sums = [tokens.sum(0) / len(tokens) ** 0.5, weights @ tokens / weights.sum()]
        torch.testing.assert_close(embedding, torch.cat([tokens[0], tokens.amax(0), tokens.mean(0), *sums, tokens[-1]]))


def test_export_adds_sentence_embedding_and_scores_only_that():
    model, dense = save_sentence_encoder({"pooling_mode_cls_token": True}, dense_width=20)
    result = nnslim.quantize("encoder", data="text.txt", max_loss=2)
    session = onnxruntime.InferenceSession(result.output)
    assert [output.name for output in session.get_outputs()] == [
        "last_hidden_state",
        "pooler_output",
        "sentence_embedding",
    ]
    assert [output.name for output in result.outputs] == ["sentence_embedding"]
    token_states, _, embeddings = session.run(None, FEED)
    assert (embeddings * compute_cls_embeddings(model, dense)).sum(axis=1).min() > 0.98
    pooled = functional.normalize(dense(torch.from_numpy(token_states[:, 0])).tanh()).detach().numpy()
    np.testing.assert_allclose(embeddings, pooled, atol=0.02)
    exported = onnx.load(result.output)
    assert exported.ir_version == onnx.helper.find_min_ir_version_for(exported.opset_import, ignore_unknown=True)


def test_directory_without_a_layer_keeps_its_pipeline():
    _, dense = save_sentence_encoder({"pooling_mode": "cls"}, dense_width=20)
    result = nnslim.prune("encoder", data="text.txt", kind="blocks", pct=0.5)
    assert result.module.config.num_hidden_layers == 1
    (actual,) = open_model_handler(result.output).create_runtime()(FEED, ["sentence_embedding"])
    np.testing.assert_allclose(actual, compute_cls_embeddings(nnslim.load(result.output), dense), atol=1e-5)


def test_text_gets_default_prompt_and_length_limit():
    save_sentence_encoder({}, settings={"prompts": {"query": "w7 ", "other": "w8 "}, "default_prompt_name": "query"})
    Path("encoder/sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 3, "do_lower_case": True}))
    Path("text.txt").write_text("W1 w2 w3")
    handler = open_model_handler("encoder")
    samples = load_dataset(handler, handler.inputs, DataOptions(data="text.txt"), will_split=False).data
    assert [WORDS[token] for token in samples.get_arrays()["input_ids"][0]] == ["w7", "w1", "w2"]


@pytest.mark.parametrize(
    ("file_name", "content", "message"),
    [
        ("modules.json", "[{", "not valid JSON"),
        ("modules.json", '[{"type": "Pooling", "path": "../other"}]', "outside its directory"),
        ("1_Pooling/config.json", '{"pooling_mode": "median"}', "unknown pooling mode"),
        ("projection/config.json", '{"in_features": 32, "out_features": 9}', "Cannot load the Dense module"),
    ],
)
def test_invalid_pipeline_is_reported(file_name, content, message):
    save_sentence_encoder({}, dense_width=20)
    Path("encoder", file_name).write_text(content)
    with pytest.raises(nnslim.NnslimError, match=message):
        open_model_handler("encoder")


def test_agreement_is_reported_on_other_text():
    save_sentence_encoder({})
    result = nnslim.prune("encoder", data="text.txt", pct=0.75)
    agreement = result.text_agreement
    tokenizer = transformers.AutoTokenizer.from_pretrained("encoder")
    batch = tokenizer(list(VARIED_SENTENCES), padding=True, truncation=True, return_tensors="pt")
    before, after = (
        (nnslim.load(path)(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)
        for path in ("encoder", result.output)
    )
    assert agreement.other_text.cosine == pytest.approx(torch.cosine_similarity(before, after).mean().item(), abs=1e-4)
    assert agreement.validation.cosine == pytest.approx(result.score.after, abs=1e-4)
    assert agreement.validation.cosine != pytest.approx(agreement.other_text.cosine, abs=1e-3)
