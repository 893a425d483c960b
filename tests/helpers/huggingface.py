"""Tiny Hugging Face models with random weights. Importing this module skips the test if transformers is missing."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

WORDS = ["[PAD]", "[UNK]", "[CLS]", *(f"w{number}" for number in range(61))]
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {"vocab_size": len(WORDS), "initializer_range": 0.2, "bos_token_id": 2, "eos_token_id": 2}
FAMILIES = {
    "bert": ("BertForSequenceClassification", SIZES | TEXT),
    "encoder": ("BertModel", SIZES | TEXT),
    "llama": ("LlamaForCausalLM", SIZES | TEXT | {"num_key_value_heads": 2}),
    "gpt2": ("GPT2LMHeadModel", TEXT | {"n_embd": 32, "n_layer": 2, "n_head": 4}),
    "vit": ("ViTForImageClassification", SIZES | {"image_size": 8, "patch_size": 4}),
}


def save_transformer(family):
    name, settings = FAMILIES[family]
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings)).eval()
    model.save_pretrained(family)
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "[PAD]", "cls_token": "[CLS]"} if name.startswith("Bert") else {}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, model_max_length=32, **special).save_pretrained(family)
    rng = np.random.default_rng(0)
    lines = [" ".join(rng.choice(WORDS[3:], rng.integers(3, 20))) for _ in range(200)]
    Path("text.txt").write_text("\n".join(lines))
    Path("text.csv").write_text("\n".join(["sentence", *lines]))
    return model


def save_sentence_encoder(pooling, *, dense_width=None, settings=None):
    """Write a sentence-transformers directory "encoder". Returns the transformer and the dense layer, if any."""
    model = save_transformer("encoder")
    modules = {"Transformer": "", "Pooling": "1_Pooling"}
    configs = {"1_Pooling": {"word_embedding_dimension": SIZES["hidden_size"], **pooling}}
    dense = None
    if dense_width:
        modules |= {"Dense": "projection", "Normalize": "3_Normalize"}
        dense = torch.nn.Linear(SIZES["hidden_size"], dense_width)
        configs["projection"] = {"in_features": dense.in_features, "out_features": dense_width, "bias": True}
    for name, config in configs.items():
        Path("encoder", name).mkdir()
        Path("encoder", name, "config.json").write_text(json.dumps(config))
    if dense:
        safetensors.torch.save_file(dense.state_dict(prefix="linear."), "encoder/projection/model.safetensors")
    entries = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(modules.items())
    ]
    Path("encoder/modules.json").write_text(json.dumps(entries))
    Path("encoder/config_sentence_transformers.json").write_text(json.dumps(settings or {}))
    return model, dense
