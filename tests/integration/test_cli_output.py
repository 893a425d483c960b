"""What analyze and prune print for deep models and for pipelines."""

import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper

import nnslim
from nnslim.reports.wording import format_drop
from tests.helpers.builders import make_random_layers, save_mlp, save_random_mlp


@pytest.mark.slow
def test_deep_model_output_is_grouped_unless_verbose(cli):
    save_random_mlp(widths=(4, *[8] * 40, 3))
    for command in ("analyze", "prune --layer fc* --keep 4 --method l2 --no-repair"):
        short, full = cli(command).out, cli(command, "--verbose").out
        assert len(short.splitlines()) < 20 and "fc*" in short and "fc17" not in short
        assert all(f"fc{number} " in full for number in range(1, 41))
    assert len(cli("analyze --json").json["layers"]) == 41


@pytest.fixture
def bert():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_attention_heads": 4, "num_hidden_layers": 3}

    def save(width, dtype=torch.float32):
        config = transformers.BertConfig(intermediate_size=width, **sizes)
        transformers.BertForSequenceClassification(config).to(dtype).save_pretrained("bert")

    return save


def test_transformer_blocks_are_grouped_and_reasons_deduplicated(cli, bert):
    bert(64, torch.bfloat16)
    out = cli("analyze bert").out
    assert len(out.splitlines()) <= 40 and " ".join(out.split()).count("cannot describe fewer heads") == 1
    assert "Inputs: input_ids 1x16" in out and "Outputs: logits 1x2" in out
    glob = next(line.split()[0] for line in out.splitlines() if "intermediate" in line)
    pruned = cli("prune bert --json --pct 0.5 --method l2 --no-repair --layer", glob).json
    assert [layer["after"] for layer in pruned["layers"]] == [32] * 3
    analysis = cli("analyze bert --json").json
    assert pruned["multiply_adds"]["before"] == analysis["multiply_adds"]
    assert pruned["input_shapes"] == analysis["inputs"]


def test_export_is_suggested_when_native_format_limits_pruning(bert):
    bert(2)
    result = nnslim.analyze("bert")
    assert result.needs_export and result.reach[0].kind == "heads"
    assert shlex.split(result.with_data)[-2:] == ["-o", "bert.slim.onnx"]


def test_unused_pipeline_inputs_are_reported_by_column_name(cli):
    """The features are one-hot Job, Size and Age; only Job=b and Age have nonzero weights."""
    layers = make_random_layers((5, 12, 3))
    layers[0][0][:, [0, 2, 3]] = 0
    model = onnx.load(save_mlp("model.onnx", layers))
    encoding = [
        helper.make_node("OneHotEncoder", ["Job"], ["hot"], domain="ai.onnx.ml", cats_strings=["a", "b", "c"]),
        helper.make_node("Flatten", ["hot"], ["jobs"]),
        helper.make_node("Concat", ["jobs", "Size", "Age"], ["x"], axis=1),
    ]
    kinds = {"Age": TensorProto.FLOAT, "Job": TensorProto.STRING, "Size": TensorProto.FLOAT}
    inputs = [helper.make_tensor_value_info(name, kind, ["n", 1]) for name, kind in kinds.items()]
    graph = helper.make_graph([*encoding, *model.graph.node], "p", inputs, model.graph.output, model.graph.initializer)
    model.graph.CopyFrom(graph)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    onnx.save(model, "model.onnx")
    rng = np.random.default_rng(0)
    with open("rows.csv", "w") as file:
        rows = (f"{rng.normal():.3f},{rng.choice([*'abc'])},{rng.normal():.3f}" for _ in range(300))
        file.write("\n".join(["Age,Job,Size", *rows]))
    run = cli("prune model.onnx --data rows.csv --layer inputs=2 --json")
    assert run.json["removed_inputs"] == ["Size"]
    assert "takes column" not in run.err


def test_report_is_printed_before_drop_estimate(cli, capsys, monkeypatch):
    save_random_mlp()
    printed = []
    monkeypatch.setattr(
        "nnslim.search.recommendations.find_safe_ratio", lambda *_: printed.append(capsys.readouterr().out)
    )
    assert "--data FILE" in cli("analyze").out and 'layer "fc1" also shrinks layer "fc2"' in printed[0]


@pytest.mark.parametrize(
    ("command", "exit_code", "fragment"),
    [
        ("prune damaged.onnx --pct 0.5 --json", 1, "damaged.onnx"),
        ("prune model.onnx --pct 150% --json", 2, "--pct"),
        ("prune model.onnx --json --keep many", 2, "--keep"),
        ("prune model.onnx --json --unknown", 2, "--unknown"),
        ("shrink model.onnx --json", 2, "shrink"),
        ("prune model.onnx --config json.yaml", 2, "--pct"),
    ],
)
def test_error_under_json_prints_one_object(cli, command, exit_code, fragment):
    save_random_mlp()
    Path("damaged.onnx").write_text("not a model")
    Path("json.yaml").write_text("json: true")
    run = cli(command)
    assert run.code == run.json["exit_code"] == exit_code
    assert fragment in run.json["error"] and run.json["error"] in run.err
    assert not cli("prune model.onnx").out


@pytest.mark.parametrize(
    ("drop", "expected"), [(0.344, "0.34 points worse"), (-0.344, "0.34 points better"), (-0.001, "0.00 points")]
)
def test_drop_is_worded_without_sign(drop, expected):
    assert format_drop(drop) == expected
