"""Pruning of tiny Hugging Face models of each family."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import nnslim
from nnslim.evaluation.tolerance import TRAINING_DATA_TOLERANCE_FACTOR, AccuracyTolerance
from nnslim.formats.loader import open_model_handler
from tests.helpers.huggingface import WORDS, save_transformer, transformers
from tests.helpers.marks import mark_slow

TOKENS = torch.arange(3, 27).reshape(2, 12)


@pytest.mark.parametrize(
    ("family", "data", "key", "metric"),
    [
        ("bert", "text.csv", "intermediate_size", "balanced-agreement"),
        ("llama", "text.txt", "intermediate_size", "perplexity"),
        mark_slow("gpt2", "text.txt", "n_inner", "perplexity"),
        mark_slow("vit", None, "intermediate_size", None),
    ],
)
def test_from_pretrained_loads_output(cli, family, data, key, metric):
    model = save_transformer(family)
    result = cli(f"prune {family} --keep 24 --force --json", f"--data {data}" if data else "").json
    loaded, report = type(model).from_pretrained(result["output"], output_loading_info=True)
    assert not any(report.values())
    assert getattr(loaded.config, key) == 24
    assert loaded.num_parameters() == result["params"]["after"] < model.num_parameters()
    assert (result["score"] or {}).get("metric") == metric
    assert Path(result["output"], "tokenizer.json").is_file()
    if metric == "perplexity":
        assert loaded.generate(TOKENS[:1], max_new_tokens=4, min_new_tokens=4).shape == (1, 16)


def test_perplexity_matches_model_loss():
    model = save_transformer("llama")
    tokens = torch.tensor([WORDS.index(word) for word in Path("text.txt").read_text().split()])
    windows = tokens[: len(tokens) // 32 * 32].reshape(-1, 32)
    expected = model(windows, labels=windows).loss.exp().item()
    assert nnslim.evaluate("llama", data="text.txt", force=True).results[0].score == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
def test_language_model_calibrates_on_generated_text(cli):
    model = save_transformer("llama")
    assert "the model generated" in cli("prune llama --pct 0.5").err
    nnslim.prune("llama", pct=0.5, method="l2", repair=False, output="sliced")
    errors = [(nnslim.load(name)(TOKENS).logits - model(TOKENS).logits).norm() for name in ("llama.slim", "sliced")]
    assert errors[0] < 0.9 * errors[1]


def test_grouped_heads_are_written_with_head_dim():
    save_transformer("llama")
    result = nnslim.prune("llama", kind="heads", pct=0.5, data="text.txt", force=True)
    config = json.loads(Path(result.output, "config.json").read_text())
    assert (config["num_attention_heads"], config["num_key_value_heads"], config["head_dim"]) == (2, 1, 8)


@pytest.mark.slow
def test_uneven_widths_require_per_layer_or_onnx(cli):
    save_transformer("bert")
    assert "--per-layer" in cli("prune bert --kind heads --pct 0.5").error
    command = "prune bert --layer *layer.0.intermediate.dense=8 --layer *layer.1.attention.self.query=2"
    assert "--per-layer" in cli(command).error
    assert cli(command, "--per-layer -o uneven").code == cli(command, "-o uneven.onnx").code == 0
    with pytest.raises(OSError):
        transformers.AutoModel.from_pretrained("uneven")
    loaded = nnslim.load("uneven")
    assert [block.intermediate.dense.out_features for block in loaded.bert.encoder.layer] == [8, 64]
    session = onnxruntime.InferenceSession("uneven.onnx")
    feed = {"input_ids": TOKENS, "attention_mask": torch.ones_like(TOKENS), "token_type_ids": 0 * TOKENS}
    exported = session.run(None, {spec.name: feed[spec.name].numpy() for spec in session.get_inputs()})[0]
    np.testing.assert_allclose(exported, loaded(TOKENS).logits.detach(), atol=1e-4)


def test_search_keeps_widths_equal_across_blocks():
    save_transformer("llama")
    result = nnslim.prune("llama", max_params="75%", data="text.txt", force=True)
    assert len({layer.after for layer in result.layers if layer.kind == "fc"}) == 1
    assert transformers.AutoModelForCausalLM.from_pretrained(result.output).num_parameters() == result.params.after


@pytest.mark.slow
def test_padding_tokens_do_not_affect_weights():
    save_transformer("encoder")
    rng = np.random.default_rng(0)
    mask = np.arange(16) < rng.integers(4, 17, (300, 1))
    tokens, results = rng.integers(3, 64, mask.shape), []
    for filler in (0, 63):
        np.savez("rows.npz", input_ids=np.where(mask, tokens, filler), attention_mask=mask.astype(int))
        results.append(nnslim.prune("encoder", pct=0.5, data="rows.npz", output=f"slim{filler}").module.state_dict())
    torch.testing.assert_close(*results, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_onnx_encoder_finds_tokenizer_and_reports_neighbours(cli):
    save_transformer("encoder")
    nnslim.prune("encoder", keep=60, output="encoder/model.onnx")
    run = cli("prune encoder/model.onnx --pct 0.5 --data text.csv --epochs 1")
    output = " ".join(run.out.split())
    assert "cosine" in output and "nearest neighbours" in output and "Stored vectors came from" in output
    assert "on your validation text" in output and "built-in English sentences" in output


class WithCache(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, *past):
        cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        output = self.model(input_ids=input_ids, attention_mask=attention_mask, past_key_values=cache)
        return output.logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


@pytest.mark.slow
def test_onnx_decoder_with_cache_is_pruned_with_and_without_text():
    model = save_transformer("llama")
    names = [f"{layer}.{part}" for layer in range(2) for part in ("key", "value")]
    inputs = ["input_ids", "attention_mask", *(f"past_key_values.{name}" for name in names)]
    past = [torch.zeros(2, 2, 3, 8) for _ in names]
    torch.onnx.export(
        WithCache(model).eval(),
        (TOKENS, torch.ones(2, 15, dtype=torch.long), *past),
        "llama/model.onnx",
        input_names=inputs,
        output_names=["logits", *(f"present.{name}" for name in names)],
        dynamic_shapes=(
            {0: "batch", 1: "sequence"},
            {0: "batch", 1: "past_sequence + sequence"},
            tuple({0: "batch", 2: "past_sequence"} for _ in names),
        ),
        verbose=False,
    )
    arrays = [tensor.numpy() for tensor in (TOKENS, torch.ones(2, 15).long(), *past)]

    def compute_logits(path):
        return onnxruntime.InferenceSession(path).run(["logits"], dict(zip(inputs, arrays, strict=True)))[0]

    for data in (None, "text.txt"):
        result = nnslim.prune("llama/model.onnx", pct=0.25, data=data, force=True)
        assert {layer.after for layer in result.layers} == {48}
        before = compute_logits("llama/model.onnx")
        assert np.linalg.norm(compute_logits(result.output) - before) < 0.6 * np.linalg.norm(before)


def test_remote_code_in_model_directory_is_never_run(cli):
    save_transformer("bert")
    Path("bert/custom.py").write_text("open('ran', 'w')")
    custom = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}}
    Path("bert/config.json").write_text(json.dumps(custom))
    assert "bert" in cli("analyze bert").error
    assert not Path("ran").exists()


def test_language_model_trains_on_next_token_labels_without_distillation():
    """The original has random weights, so only next-token labels can teach that the tokens count upward."""
    original = save_transformer("llama")
    tokens = (torch.arange(256)[:, None] + torch.arange(12)) % 60 + 3
    mask = (torch.arange(12) < torch.arange(256)[:, None] % 8 + 5).long()
    samples = [{"input_ids": tokens * mask, "attention_mask": mask}]
    result = nnslim.prune("llama", data=samples, val=samples, pct=0.25, epochs=8, distill=False, force=True)
    slim = transformers.AutoModelForCausalLM.from_pretrained(result.output)
    assert slim(tokens, labels=tokens).loss < 0.7 * original(tokens, labels=tokens).loss


def test_vocabulary_head_is_not_reconstructed_or_weighted(monkeypatch):
    save_transformer("llama")
    monkeypatch.setattr("nnslim.transforms.depth.MAX_RECONSTRUCTED_WIDTH", len(WORDS) - 1)
    squares, zeros = [], torch.zeros
    monkeypatch.setattr(torch, "zeros", lambda *shape, **options: (squares.append(shape), zeros(*shape, **options))[1])
    result = nnslim.prune("llama", data="text.txt", layer={"blocks": 1, "*.up_proj": 32}, force=True)
    heads = (
        transformers.AutoModelForCausalLM.from_pretrained(directory).lm_head.weight
        for directory in ("llama", result.output)
    )
    assert torch.equal(*heads)
    assert (32, 32) in squares and (len(WORDS), len(WORDS)) not in squares


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_evaluated_with_float32_products(dtype, monkeypatch):
    monkeypatch.setattr("nnslim.formats.torch.precision.has_bfloat16", lambda device: False)
    model, types = save_transformer("llama").to(dtype), set()

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, _, args=(), kwargs=None):
            if func is torch.ops.aten.mm.default:
                types.add(args[0].dtype)
            return func(*args, **kwargs or {})

    runtime = open_model_handler(model).create_runtime()
    with Spy():
        (actual,) = runtime({"input_ids": TOKENS.numpy()}, ["logits"])
    assert types == {torch.float32}
    np.testing.assert_allclose(actual, model(TOKENS).logits.detach().float(), atol=0.1)


@pytest.mark.slow
def test_large_model_is_scored_on_fewer_samples_unless_required(monkeypatch):
    save_transformer("bert")
    monkeypatch.setattr("nnslim.api.prune.MAX_EVALUATION_MACS", 1)
    sample_counts = [
        nnslim.prune("bert", data="text.csv", pct=0.25, force=True, **options).score.rows
        for options in ({}, {"val": "text.csv"}, {"require": "loss<=100"})
    ]
    assert sample_counts == [8, 200, 40]


@pytest.mark.parametrize(("val", "fraction"), [(None, TRAINING_DATA_TOLERANCE_FACTOR), ("other.txt", 1)])
def test_text_split_from_data_gets_reduced_tolerance(val, fraction, monkeypatch):
    save_transformer("llama")
    Path("other.txt").write_text(" ".join(np.random.default_rng(1).choice(WORDS[3:], 900)))
    ratios, compute_bound = [], AccuracyTolerance.compute_drop_upper_bound

    def record_ratio(tolerance, drop):
        if (bound := compute_bound(tolerance, drop)) > 0 and drop.worst_column_points <= 3 * tolerance.max_drop:
            ratios.append(drop.compute_upper_bound(tolerance.confidence) / bound)
        return bound

    monkeypatch.setattr(AccuracyTolerance, "compute_drop_upper_bound", record_ratio)
    nnslim.prune("llama", data="text.txt", val=val, max_loss=20, kind="fc", round_to=16, force=True)
    assert ratios and np.allclose(ratios, fraction)
