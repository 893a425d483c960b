"""Each GPU code path against the CPU result; also prints the speed-ups. `make test-gpu` runs it offline.

NNSLIM_TEST_DEVICE selects a device other than cuda; "cpu" runs these tests without a GPU, to check the tests.
"""

import functools
import os
import time
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import yaml
from torch import nn

import nnslim
from nnslim.config.recipe import RecipeStage

DEVICE = os.environ.get("NNSLIM_TEST_DEVICE", "cuda")
ON_GPU = DEVICE != "cpu"
SAMPLE_COUNT = 1024
FORMATS = ["torch", "onnx"]
SIZES = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(ON_GPU and not torch.cuda.is_available(), reason="needs a GPU and a CUDA build of torch"),
]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(8, 32, 2, dropout=0.1, batch_first=True), nn.Linear(32, 4)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


class Residual(nn.Module):
    """Contains subgraphs and constants that an export tends to leave on the CPU."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)) for _ in range(4))
        self.head = nn.Linear(16, 4)

    def forward(self, x):
        with torch.no_grad():
            x = x + torch.arange(6, device=x.device)[:, None] / 6
        with torch.autocast(x.device.type, enabled=False):
            x = x * torch.ones(16, device=x.device)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x.mean(1))


class ResNet(nn.Module):
    """Large enough that a timed run uses the feature loss and bfloat16."""

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 32, 3, padding=1), nn.Linear(32, 4)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1)
            )
            for _ in range(4)
        )

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = (x + block(x)).relu()
        return self.head(x.amax((2, 3)))


def build_dense():
    return nn.Sequential(nn.Linear(16, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 4))


def build_convolutional():
    stages = [(nn.Conv2d(a, b, 3), nn.BatchNorm2d(b), nn.ReLU()) for a, b in [(3, 32), (32, 32)]]
    return nn.Sequential(*(part for stage in stages for part in stage), nn.Flatten(), nn.Linear(32 * 16, 4))


NETWORKS = {
    "dense": (build_dense, (16,)),
    "conv": (build_convolutional, (3, 8, 8)),
    "lstm": (Recurrent, (5, 8)),
    "residual": (Residual, (6, 16)),
    "resnet": (ResNet, (3, 16, 16)),
}
PRUNING_CASES = [
    ("dense", {"pct": 0.5}),
    ("dense", {"pct": 0.5, "method": "l2"}),
    ("dense", {"pct": 0.5, "data": None, "val": None, "task": None, "input_shape": "1,16"}),
    ("dense", {"pct": 0.5, "epochs": 2}),
    ("dense", {"pct": 0.5, "epochs": 2, "method": "trimmed"}),
    ("dense", {"pct": 0.5, "epochs": 2, "method": "trimmed-bayes"}),
    ("dense", {"max_loss": 5, "kind": "fc", "inputs": True}),
    ("conv", {"kind": "conv", "pct": 0.25}),
    ("conv", {"kind": "conv", "pct": 0.25, "epochs": 1}),
    ("lstm", {"kind": "recurrent", "pct": 0.25, "epochs": 1}),
    ("residual", {"pct": 0.5, "epochs": 1}),
    ("dense", {"pct": 0.5, "epochs": 2, "retrain": True}),
    ("dense", {"layer": "2.rank=32", "output": "slim.onnx"}),
    ("residual", {"pct": 0.25, "kind": "blocks", "output": "slim.onnx"}),
    ("conv", {"kind": "conv", "pct": 0.25, "data": None, "val": None, "task": None, "input_shape": "1,3,8,8"}),
]


@pytest.fixture
def on_both(request, capsys):
    """Return a function that runs a job on each device. The GPU runs twice: its first call is a warm-up."""

    def run(job, in_torch=True):
        results, seconds = {}, {}
        for device in (DEVICE, "cpu", DEVICE) if ON_GPU else ["cpu"]:
            before, start = count_allocations(), time.perf_counter()
            results[device] = job(device=device)
            seconds[device] = time.perf_counter() - start
            assert device == "cpu" or not in_torch or count_allocations() > before, "nothing ran on the GPU"
        with capsys.disabled():
            ratio = seconds["cpu"] / seconds[DEVICE]
            print(f"\n{request.node.name:70} cpu {seconds['cpu']:6.2f} s, {DEVICE} {ratio:6.2f}x", end=" ")
        return results["cpu"], results[DEVICE]

    return run


def count_allocations():
    return torch.cuda.memory_stats(DEVICE).get("allocation.all.allocated", 0) if ON_GPU else 0


def require_cuda_provider(model_format):
    if model_format == "onnx" and ON_GPU and "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("ONNX Runtime has no CUDA provider; replace it with onnxruntime-gpu")


def build_model_and_data(name, model_format):
    """Return the model `name` and the options that hold its calibration and validation samples."""
    torch.manual_seed(0)
    make, shape = NETWORKS[name]
    model, x = make().eval(), torch.randn(2 * SAMPLE_COUNT, *shape)
    if model_format == "onnx":
        torch.onnx.export(model, (x[:2],), "model.onnx", input_names=["x"], dynamic_axes={"x": {0: "n"}}, dynamo=False)
    return "model.onnx" if model_format == "onnx" else model, {
        "data": x[:SAMPLE_COUNT].numpy(),
        "val": x[SAMPLE_COUNT:].numpy(),
        "task": "values",
    }


@pytest.mark.parametrize("model_format", FORMATS)
@pytest.mark.parametrize(("name", "options"), PRUNING_CASES, ids=lambda value: str(value).replace("'", ""))
def test_prune_matches_cpu(on_both, name, options, model_format):
    model, data_options = build_model_and_data(name, model_format)
    cpu, gpu = on_both(functools.partial(nnslim.prune, model, **data_options | options))
    # Rounding can change which of two similar units is kept, and dropout masks differ between devices.
    assert gpu.params.after == pytest.approx(cpu.params.after, rel=0.25 * ("max_loss" in options))
    expected, actual = (
        nnslim.evaluate(model, result.output or result.module, **data_options).results[1].loss for result in (cpu, gpu)
    )
    assert actual == pytest.approx(expected, rel=0.5, abs=0.2)


@pytest.mark.parametrize("model_format", FORMATS)
@pytest.mark.parametrize(
    ("name", "widths"),
    [
        ("dense", {"0": 64}),
        ("resnet", {"blocks.1.0": 16}),
        ("lstm", {"rnn": 24, "rnn#2": 24}),
        ("residual", {"blocks.1.0": 16}),
    ],
)
def test_step_based_distillation_matches_cpu(on_both, name, widths, model_format):
    """The stage has a fixed step count, so both devices do the same work."""
    model, data_options = build_model_and_data(name, model_format)
    stage = str(RecipeStage(widths, [(30, 0.5), (10, 0.1)], 2))
    cpu, gpu = on_both(functools.partial(nnslim.prune, model, layer=widths, stages=[stage], **data_options))
    assert gpu.steps == 40
    assert gpu.score.loss == pytest.approx(cpu.score.loss, rel=0.5, abs=0.5)


@pytest.mark.parametrize("model_format", FORMATS)
def test_timed_run_meets_max_loss(model_format):
    model, data_options = build_model_and_data("dense", model_format)
    result = nnslim.prune(model, max_loss=5, time="10s", inputs=True, device=DEVICE, **data_options)
    assert result.steps > 0
    assert nnslim.evaluate(model, result.output or result.module, **data_options).results[1].loss <= 5


@pytest.mark.parametrize("model_format", FORMATS)
def test_speedup_is_measured_on_device(model_format):
    require_cuda_provider(model_format)
    model, data_options = build_model_and_data("resnet", model_format)
    speedup = 1.05 if ON_GPU else 1.3  # on an H200, the network's fixed costs limit it to 1.12
    result = nnslim.prune(model, speedup=speedup, batch=256 if ON_GPU else 1, device=DEVICE, **data_options)
    assert ("cuda" in result.latency[1].provider.lower()) == ON_GPU
    assert result.latency[1].speedup.value >= speedup


def test_int8_search_matches_cpu(on_both):
    model, data_options = build_model_and_data("dense", "onnx")
    cpu, gpu = on_both(functools.partial(nnslim.prune, model, max_loss=5, int8=True, goal="bytes", **data_options))
    assert gpu.file_bytes.after == pytest.approx(cpu.file_bytes.after, rel=0.25)
    assert nnslim.evaluate(model, gpu.output, **data_options).results[1].loss <= 5


@pytest.mark.parametrize("model_format", FORMATS)
def test_sweep_score_decreases_with_ratio(model_format):
    require_cuda_provider(model_format)
    model, data_options = build_model_and_data("dense", model_format)
    points = nnslim.sweep(model, cuts="50%,90%", output="sweep", device=DEVICE, **data_options).points
    assert points[-1].score < points[-2].score


@pytest.mark.skipif(not ON_GPU, reason="ONNX Runtime has no bfloat16 kernels for a CPU")
def test_bfloat16_onnx_benchmarks_only_on_cuda():
    require_cuda_provider("onnx")
    torch.onnx.export(build_dense().bfloat16(), (torch.ones(1, 16).bfloat16(),), "model.onnx", dynamo=False)
    with pytest.raises(nnslim.NnslimError, match="--device cuda"):
        nnslim.bench("model.onnx", repeat=1)
    assert "CUDA" in nnslim.bench("model.onnx", repeat=1, device=DEVICE).results[0].provider


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_training_matches_cpu(on_both, dtype):
    model, data_options = build_model_and_data("dense", "torch")
    cpu, gpu = on_both(functools.partial(nnslim.prune, model.to(dtype), pct=0.5, epochs=1, **data_options))
    assert {(weight.dtype, weight.device.type) for weight in gpu.module.parameters()} == {(dtype, "cpu")}
    assert gpu.score.loss == pytest.approx(cpu.score.loss, rel=0.5, abs=0.2)


@pytest.mark.parametrize("options", [{}, {"epochs": 1}, {"output": "slim.onnx"}, {"time": "10s"}], ids=str)
@pytest.mark.parametrize("name", ["BertForSequenceClassification", "LlamaForCausalLM"])
def test_padded_text_pruning_matches_cpu(on_both, name, options):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    kind(kind.config_class(vocab_size=64, pad_token_id=0, **SIZES)).save_pretrained("model")
    mask = torch.arange(12) < torch.randint(4, 13, (256, 1))
    data_options = [{"input_ids": torch.randint(1, 64, mask.shape) * mask, "attention_mask": mask.long()}]
    cpu, gpu = on_both(
        functools.partial(nnslim.prune, "model", pct=0.25, data=data_options, val=data_options, **options)
    )
    assert gpu.params.after == cpu.params.after
    if "time" in options:  # the devices take different numbers of steps, so the CPU repeats those of the GPU
        assert gpu.steps > 0
        recipe = yaml.safe_load(Path(gpu.recipe).read_text())
        replay_options = {key: recipe[key] for key in recipe if key in ("layer", "stages", "compute_budget")}
        cpu = nnslim.prune("model", data=data_options, val=data_options, **replay_options)
        assert cpu.steps == gpu.steps
    assert gpu.score.loss == pytest.approx(cpu.score.loss, rel=0.5, abs=2)


@pytest.mark.parametrize("model_format", FORMATS)
@pytest.mark.parametrize("name", NETWORKS)
def test_evaluation_disables_tf32(on_both, name, model_format):
    require_cuda_provider(model_format)
    model, data_options = build_model_and_data(name, model_format)
    pruned = nnslim.prune(model, kind="fc,conv,recurrent", pct=0.25, **data_options)
    job = functools.partial(nnslim.evaluate, model, pruned.output or pruned.module, **data_options)
    cpu, gpu = (evaluation.results[1] for evaluation in on_both(job, model_format == "torch"))
    assert gpu.max_error == pytest.approx(cpu.max_error, abs=2e-5)


@pytest.mark.parametrize("model_format", FORMATS)
def test_bench_reports_device_provider(on_both, model_format):
    require_cuda_provider(model_format)
    model, data_options = build_model_and_data("conv", model_format)
    job = functools.partial(nnslim.bench, model, data=data_options["data"], batch=64, repeat=2)
    assert ("cuda" in on_both(job, model_format == "torch")[1].results[0].provider.lower()) == ON_GPU


@pytest.mark.parametrize("model_format", FORMATS)
def test_analyze_matches_cpu(on_both, model_format):
    model, data_options = build_model_and_data("dense", model_format)
    cpu, gpu = on_both(functools.partial(nnslim.analyze, model, **data_options))
    assert gpu.layers[0].loss == pytest.approx(cpu.layers[0].loss, rel=0.5, abs=0.2)


def test_quantize_matches_cpu(on_both):
    require_cuda_provider("onnx")
    model, data_options = build_model_and_data("dense", "onnx")
    cpu, gpu = on_both(functools.partial(nnslim.quantize, model, **data_options), in_torch=False)
    assert gpu.score.loss == pytest.approx(cpu.score.loss, abs=0.2)


def test_data_free_language_model_pruning_matches_cpu(on_both):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **SIZES)).eval()
    cpu, gpu = on_both(functools.partial(nnslim.prune, model, pct=0.25))
    assert gpu.params.after == cpu.params.after
    assert gpu.estimated_loss == pytest.approx(cpu.estimated_loss, rel=0.5)


def test_module_and_pt2_on_gpu_prune_like_cpu():
    model, data_options = build_model_and_data("residual", "torch")
    expected = nnslim.prune(model, pct=0.5, **data_options).score.loss
    x = torch.from_numpy(data_options["data"][:2]).to(DEVICE)
    exported = torch.export.export(model.to(DEVICE), (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    torch.export.save(exported, "model.pt2")
    np.testing.assert_allclose(
        [nnslim.prune(m, pct=0.5, **data_options).score.loss for m in (model, "model.pt2")], expected, 0.1
    )
    assert next(model.parameters()).device == x.device


@pytest.mark.skipif(not ON_GPU, reason="only a GPU's memory can be capped")
@pytest.mark.parametrize("options", [{}, {"epochs": 1, "batch_size": SAMPLE_COUNT}], ids=["pruning", "training"])
def test_out_of_memory_raises_nnslim_error(options):
    model, data_options = build_model_and_data("resnet", "torch")
    torch.cuda.empty_cache()
    memory_limit = torch.cuda.memory_reserved(DEVICE) + ((320 if options else 8) << 20)
    torch.cuda.set_per_process_memory_fraction(memory_limit / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(nnslim.NnslimError, match="ran out of memory"):
            nnslim.prune(model, kind="conv", pct=0.25, device=DEVICE, **data_options, **options)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
