"""Pruned Hugging Face directories: config keys are detected, and everything else is preserved."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
from torch import nn

import nnslim
from nnslim.config.options import DataOptions
from nnslim.export.destination import resolve_destination
from nnslim.formats.huggingface.alignment_heads import remap_alignment_heads
from nnslim.formats.huggingface.tokenizer import load_pretrained_tokenizer
from nnslim.formats.loader import open_model_handler
from nnslim.graph.blocks import find_residual_blocks
from nnslim.graph.masks import PruningMask
from tests.helpers.marks import mark_slow

transformers = pytest.importorskip("transformers")

TEXT = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4, "initializer_range": 0.3}
WIDE = TEXT | {"intermediate_size": 24}
IMAGE = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4, "image_size": 8, "patch_size": 4}
T5 = {"vocab_size": 32, "d_model": 16, "d_ff": 24, "num_layers": 2, "num_heads": 4, "d_kv": 4}
XLNET = {"vocab_size": 32, "d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 24}
TOKENS = np.random.default_rng(0).integers(3, 32, (24, 6))
IDS = {"input_ids": TOKENS, "attention_mask": np.ones_like(TOKENS)}
PIXELS = {"pixel_values": np.random.default_rng(0).normal(size=(24, 3, 8, 8)).astype("f")}


def save_pretrained_model(name, settings, **options):
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings), **options).eval()
    model.save_pretrained("model")
    return model


def read_config(directory):
    return json.loads(Path(directory, "config.json").read_text())


def get_config_changes(directory):
    before, after = read_config("model"), read_config(directory)
    return {key: after.get(key) for key in before | after if before.get(key) != after.get(key)}


def load_with_transformers(model, directory, **options):
    loaded, report = type(model).from_pretrained(directory, output_loading_info=True, **options)
    assert not any(report.values())
    return loaded


def to_tensors(feed):
    return {name: torch.from_numpy(array) for name, array in feed.items()}


def prune_saved_model(data=IDS, **options):
    return nnslim.prune("model", data=data, force=True, **{"pct": 0.5, "method": "l2", "repair": False} | options)


@pytest.mark.parametrize(
    ("name", "settings", "data", "changed"),
    [
        ("FalconForCausalLM", TEXT, IDS, {"ffn_hidden_size": 32}),
        ("Dinov2ForImageClassification", IMAGE, PIXELS, {"mlp_ratio": 2}),
        mark_slow("XLNetForSequenceClassification", XLNET, IDS, {"d_inner": 12}),
        mark_slow("T5ForConditionalGeneration", T5 | {"decoder_start_token_id": 0}, IDS, {"d_ff": 12}),
    ],
)
def test_width_config_key_is_detected(name, settings, data, changed):
    model = save_pretrained_model(name, settings)
    result = prune_saved_model(data)
    assert get_config_changes(result.output) == changed
    assert load_with_transformers(model, result.output).num_parameters() == result.params.after < model.num_parameters()


@pytest.mark.slow
def test_experts_are_pruned_independently():
    model = save_pretrained_model("MixtralForCausalLM", WIDE | {"num_key_value_heads": 2, "num_local_experts": 4})
    with torch.no_grad():
        for number, weight in enumerate(model.model.layers[0].mlp.experts.gate_up_proj):
            weight[number % 2 :: 2] = 0
    model.save_pretrained("model")
    result = prune_saved_model()
    assert get_config_changes(result.output) == {"intermediate_size": 12}
    assert result.multiply_adds.before - result.multiply_adds.after == 6 * 2 * 3 * 12 * 16  # two experts for each token
    torch.testing.assert_close(
        load_with_transformers(model, result.output)(**to_tensors(IDS)).logits, model(**to_tensors(IDS)).logits
    )


def test_unrelated_files_and_config_keys_are_preserved():
    save_pretrained_model("LlamaForCausalLM", WIDE)
    old = {key: value for key, value in read_config("model").items() if key not in ("rope_parameters", "head_dim")}
    Path("model/config.json").write_text(json.dumps(old | {"rope_theta": 500.0}))
    for name in ("LICENSE", "bpe.codes", "tf_model.h5", "onnx/model.onnx", "onnx/vocab.txt"):
        Path("model", name).parent.mkdir(exist_ok=True)
        Path("model", name).write_text("{}")
    directory = Path(prune_saved_model(kind="fc,heads").output)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 4}  # head_dim must be explicit now
    assert get_config_changes(directory) == {"intermediate_size": 12} | heads
    expected = {"LICENSE", "bpe.codes", "config.json", "generation_config.json", "model.safetensors"}
    assert {file.name for file in directory.iterdir()} == expected


def test_allowed_head_counts_follow_config():
    save_pretrained_model("LlamaForCausalLM", WIDE)
    source = open_model_handler("model")
    widths = source.get_allowed_widths(source.trace_graph(IDS).structure, "")
    assert {group.kind: allowed for group, allowed in widths.items()} == {"heads": [1, 2, 4]}


@pytest.mark.parametrize("per_layer", [False, True])
def test_bert_without_pooler_loads(per_layer):
    model = save_pretrained_model("BertModel", WIDE, add_pooling_layer=False)
    small = nnslim.load(prune_saved_model(per_layer=per_layer).output)
    assert small.pooler is None and small.num_parameters() == model.num_parameters() - 12 * 33


def test_unused_head_weights_are_preserved():
    model = save_pretrained_model("BertForPreTraining", WIDE)
    Path("model/config.json").write_text(json.dumps(read_config("model") | {"architectures": ["BertForMaskedLM"]}))
    written = safetensors.torch.load_file(Path(prune_saved_model().output, "model.safetensors"))
    assert written["bert.pooler.dense.weight"].equal(model.bert.pooler.dense.weight)


def test_token_type_ids_are_omitted_for_gpt2():
    save_pretrained_model(
        "GPT2ForSequenceClassification", {"vocab_size": 32, "n_embd": 8, "n_layer": 1, "n_head": 2, "pad_token_id": 31}
    )
    source = open_model_handler("model")
    assert [spec.name for spec in source.inputs] == list(IDS) and source.pad_id == 31


def test_class_names_are_ordered_by_id():
    save_pretrained_model("BertForSequenceClassification", WIDE | {"id2label": {n: f"c{n}" for n in range(12)}})
    Path("model/config.json").write_text(json.dumps(read_config("model"), sort_keys=True))
    assert open_model_handler("model").classes == [f"c{n}" for n in range(12)]


def test_decoder_inputs_match_generate():
    model = save_pretrained_model(
        "T5ForConditionalGeneration", T5 | {"decoder_start_token_id": 0, "initializer_factor": 8.0}
    )
    expected = model.generate(**to_tensors(IDS), max_new_tokens=18)
    model.generation_config.eos_token_id = end = int(expected[0, 1])
    decoder_inputs = open_model_handler(model).generate_decoder_inputs(IDS)
    lengths = [row.index(end, 1) + 1 if end in row[1:] else len(row) for row in expected.tolist()]
    assert decoder_inputs["decoder_attention_mask"].sum(1).tolist() == lengths and min(lengths) < max(lengths)
    real = decoder_inputs["decoder_attention_mask"] == 1
    assert (decoder_inputs["decoder_input_ids"][real] == expected.numpy()[real]).all()


@pytest.mark.slow
def test_image_size_comes_from_processor_and_stays_dynamic():
    save_pretrained_model("ResNetForImageClassification", {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]})
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 40, "width": 40}}
    Path("model/preprocessor_config.json").write_text(json.dumps(processor))
    assert open_model_handler("model").inputs[0].shape_hint == (3, 40, 40)
    session = onnxruntime.InferenceSession(prune_saved_model(None, kind="conv", output="small.onnx").output)
    assert session.run(None, {"pixel_values": np.ones((3, 3, 65, 50), "f")})[0].shape == (3, 2)


@pytest.mark.parametrize("dynamic", [True, False])
def test_exported_axis_is_dynamic_only_if_outputs_match(dynamic):
    class Model(nn.Sequential):
        def forward(self, x):  # the literal width forces export from the traced graph
            return self[1](self[0](x).relu().sum((2, 3)).view(-1, 8) / (1 if dynamic else int(x.shape[-1])))

    model = Model(nn.Conv2d(3, 8, 3), nn.Linear(8, 2))
    result = nnslim.prune(model, kind="conv", pct=0.5, data=PIXELS["pixel_values"], force=True, output="small.onnx")
    assert (onnxruntime.InferenceSession(result.output).get_inputs()[0].shape[2:] != [8, 8]) == dynamic


def bypass_layers(feed, layers):
    source = open_model_handler("model")
    graph = source.trace_graph(feed)
    blocks = find_residual_blocks(graph.flow, graph.structure)
    removable = source.get_removable_blocks(blocks, "")
    mask = PruningMask(graph.structure, {g: np.arange(12) for g in graph.structure.groups if g.size == 24})
    return graph.prune_units(mask).bypass_blocks([block for n in layers for block in removable[n]]), blocks, removable


def test_model_without_removed_layers_reloads_and_generates():
    kinds = ["full_attention", "sliding_attention", "full_attention"]
    settings = {"num_hidden_layers": 3, "layer_types": kinds, "use_sliding_window": True, "sliding_window": 2}
    model = save_pretrained_model("Qwen2ForCausalLM", WIDE | settings | {"num_key_value_heads": 2})
    short, blocks, _ = bypass_layers(IDS, [0])
    assert "whole layers" in short.bypass_blocks(blocks[2:3]).get_unsupported_reason("", IDS)
    assert (
        short.bypass_blocks(blocks[2:3]).get_unsupported_reason(".onnx", IDS)
        is short.get_unsupported_reason("", IDS)
        is None
    )
    short.save(Path("short"))
    assert get_config_changes("short") == {"num_hidden_layers": 2, "layer_types": kinds[1:], "intermediate_size": 12}
    loaded = load_with_transformers(model, "short")
    logits = loaded(**to_tensors(IDS)).logits.detach()
    np.testing.assert_allclose(logits, short.run([IDS], ["logits"])[0]["logits"], atol=1e-4)
    texts = (loaded.generate(**to_tensors(IDS), max_new_tokens=4, use_cache=cache) for cache in (True, False))
    assert torch.equal(*texts)


def test_layer_with_shared_position_bias_is_not_removable():
    save_pretrained_model("T5EncoderModel", T5)  # its first layer holds the position bias
    _, _, removable = bypass_layers(IDS, [])
    assert [{name.split(".")[2] for block in layer_blocks for name in block.tensors} for layer_blocks in removable] == [
        {"1"}
    ]


def test_only_model_files_are_copied_and_edits_are_kept():
    model = save_pretrained_model("BertModel", WIDE)
    kept_names = ["LICENSE-APACHE-2.0", "README.md", "additional_chat_templates/tool.jinja", "custom.py", "helper.py"]
    private_names = [".env", "data/train.csv", "license_plates.txt", "train.py", "vocab_of_patients.txt"]
    for name in kept_names + private_names:
        Path("model", name).parent.mkdir(exist_ok=True)
        Path("model", name).write_text("from .helper import split" if name == "custom.py" else "")
    Path("model/tokenizer_config.json").write_text('{"auto_map": {"AutoTokenizer": ["custom.Tokenizer", null]}}')
    torch.save(nn.Linear(16, 3).state_dict(), "model/topic_head.pt")
    torch.save({"features": torch.ones(5, 16)}, "model/cache.pt")
    torch.save(model.state_dict(), "model/ema.pt")
    result = prune_saved_model()
    directory = Path(result.output)
    copied_names = {file.relative_to(directory).as_posix() for file in directory.rglob("*") if file.is_file()}
    assert copied_names == {*kept_names, "config.json", "model.safetensors", "tokenizer_config.json", "topic_head.pt"}
    omitted_names = ".env, cache.pt, data/, ema.pt, license_plates.txt, train.py, vocab_of_patients.txt"
    assert result.usage == [f"Left out, as not part of the model: {omitted_names}."]
    assert result.file_bytes.before < 1.5 * Path("model/model.safetensors").stat().st_size

    (directory / "additional_chat_templates/tool.jinja").write_text("edited")
    assert resolve_destination(open_model_handler("model"), None, DataOptions())[0] != directory


def test_per_layer_directory_keeps_generation_config():
    model = save_pretrained_model("LlamaForCausalLM", WIDE)
    model.generation_config.eos_token_id = [2, 9]
    nnslim.prune(model, data=IDS, force=True, pct=0.5, method="l2", repair=False, per_layer=True, output="small")
    assert nnslim.load("small").generation_config.eos_token_id == [2, 9]


def test_alignment_heads_follow_removed_layers_and_heads():
    sizes = {"d_model": 8, "encoder_layers": 1, "decoder_layers": 3, "decoder_attention_heads": 4}
    with torch.device("meta"):
        model = transformers.WhisperForConditionalGeneration(
            transformers.WhisperConfig(encoder_attention_heads=2, **sizes)
        )
    model.generation_config.alignment_heads = [[0, 1], [1, 0], [2, 1], [2, 3]]
    row_masks = {"model.decoder.layers.2.encoder_attn.q_proj.weight": {0: np.repeat([True, False, False, True], 2)}}
    mask = SimpleNamespace(get_axis_masks=lambda name: row_masks.get(name, {}))
    assert remap_alignment_heads(model, {"model.decoder.layers": {1}}, mask) == [[0, 1], [1, 1]]
    model.generation_config.alignment_heads = [[1, 0]]
    assert remap_alignment_heads(model, {"model.decoder.layers": {1}}, mask) == [[1, 0], [1, 1]]


def test_adapter_is_never_dropped(monkeypatch):
    save_pretrained_model("LlamaForCausalLM", WIDE)
    Path("model/adapter_config.json").write_text('{"peft_type": "LORA", "base_model_name_or_path": "owner/base"}')
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(nnslim.NnslimError, match="adapter, and merging it needs peft"):
        open_model_handler("model")
    Path("model/model.safetensors").unlink()
    with pytest.raises(nnslim.NnslimError, match="only an adapter, without the weights of owner/base"):
        open_model_handler("model")


def test_cached_hub_model_opens_offline_beside_directory_of_its_owner(monkeypatch):
    model = save_pretrained_model("BertModel", WIDE)
    repository = Path("cache/models--owner--tiny").absolute()
    model.save_pretrained(repository / "snapshots" / ("a" * 40), max_shard_size="4KB")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    Path("owner").mkdir()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    torch.testing.assert_close(open_model_handler("owner/tiny").original.state_dict(), model.state_dict())


def test_only_byte_tokenizer_loads_without_vocabulary():
    transformers.ByT5Tokenizer().save_pretrained("bytes")
    assert load_pretrained_tokenizer("bytes")("a", add_special_tokens=False)["input_ids"] == [ord("a") + 3]
    Path("bytes/tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    with pytest.raises(nnslim.NnslimError, match="no tokenizer files"):
        load_pretrained_tokenizer("bytes")
