"""Pretrained transformers, which are downloaded. Results are scored without nnslim, and go to results/.

pip install --no-deps torch-pruning==1.6.1
python examples/benchmarks/pretrained.py analyze MODEL
python examples/benchmarks/pretrained.py quarter|speed|timed TRAIN.csv VAL.csv
python examples/benchmarks/pretrained.py language MODEL CALIBRATION.txt TEST.txt [original magnitude Taylor nnslim]
python examples/benchmarks/pretrained.py perplexities TEXT.txt MODEL ...

The tables are SST-2, with the columns `sentence` and `label`.
"""

import copy
import subprocess
import sys
import time
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime
import pyarrow.csv
import torch
from scaling import get_cpu_seconds
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from transformers.pytorch_utils import Conv1D

import nnslim

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RESULTS = Path("results")
TOKENS = 64
INPUTS = ["input_ids", "attention_mask"]
PRUNING_RATIO = 0.2
WINDOW_LENGTH = 512
LOAD_AND_RUN = """import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
with torch.no_grad():
    model(**transformers.AutoTokenizer.from_pretrained(sys.argv[1])("The capital of France is", return_tensors="pt"))"""


def benchmark_analyze(name):
    """`nnslim analyze` of a language model, beside loading it and running it once."""
    for label, call in {"transformers": ["-c", LOAD_AND_RUN], "analyze": ["-m", "nnslim", "analyze"]}.items():
        start = get_cpu_seconds()
        printed = subprocess.run([sys.executable, *call, name], capture_output=True, text=True, check=True).stdout
        print(f"{label}: {get_cpu_seconds() - start:.1f} CPU s, {len(printed.splitlines())} lines")


def compute_accuracy(model, file):
    tokenizer = AutoTokenizer.from_pretrained(SENTIMENT)
    rows = pyarrow.csv.read_csv(file).to_pydict()
    feeds = [{name: tokenizer(text, return_tensors="np")[name] for name in INPUTS} for text in rows["sentence"]]
    if str(model).endswith(".onnx"):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(model, options)
        logits = [session.run(None, feed)[0] for feed in feeds]
    else:
        module = AutoModelForSequenceClassification.from_pretrained(model)
        with torch.no_grad():
            logits = [module(*map(torch.from_numpy, feed.values())).logits for feed in feeds]
    return 100 * np.mean(np.concatenate(logits).argmax(1) == rows["label"])


def prepare_data_options(train, val):
    RESULTS.mkdir(exist_ok=True)
    return {"data": train, "val": val, "target": "label"}


def benchmark_quarter_width(train, val):
    """DistilBERT with a quarter of its feed-forward units, and what that takes beside one pass over the sentences."""
    data = prepare_data_options(train, val)
    start = time.process_time()
    print(f"original: {compute_accuracy(SENTIMENT, val):.2f}, one pass in {time.process_time() - start:.0f} CPU s")
    start = time.process_time()
    result = nnslim.prune(SENTIMENT, pct=0.75, layer="*.ffn.lin1", output=RESULTS / "quarter", **data)
    seconds = time.process_time() - start
    print(
        f"a quarter of the feed-forward units: {compute_accuracy(result.output, data['val']):.2f}, {seconds:.0f} CPU s"
    )


def benchmark_speedup(train, val):
    """DistilBERT at twice the speed, with heads, and then in int8."""
    data = prepare_data_options(train, val)
    tokens = torch.ones(2, TOKENS, dtype=torch.long)
    torch.onnx.export(
        AutoModelForSequenceClassification.from_pretrained(SENTIMENT),
        (tokens, tokens.clone()),
        original := RESULTS / "original.onnx",
        input_names=INPUTS,
        output_names=["logits"],
        dynamic_shapes=[{0: "batch", 1: "tokens"}] * 2,
        external_data=False,
        verbose=False,
    )
    start = time.process_time()
    data = data | {"tokenizer": SENTIMENT}
    pruned = nnslim.prune(SENTIMENT, speedup=2, kind="fc,heads", threads=1, output=RESULTS / "fast.onnx", **data)
    print(f"{time.process_time() - start:.0f} CPU s:", *(f"{layer.name}={layer.after}" for layer in pruned.layers))
    models = [original, pruned.output, nnslim.quantize(pruned.output, threads=1, **data).output]
    timing = nnslim.bench(*models, input_shape=[f"{name}=1,{TOKENS}" for name in INPUTS], threads=1)
    for model, latency in zip(models, timing.results, strict=True):
        speedup = f"{latency.speedup.value:.2f}x ({latency.speedup.low:.2f} to {latency.speedup.high:.2f})"
        print(f"{model}: {compute_accuracy(model, data['val']):.2f}, {latency.mean_ms:.1f} ms, {speedup}", flush=True)


def benchmark_time_budget(train, val):
    """DistilBERT at 3.5 times the speed, in float, with a quarter of an hour."""
    result = nnslim.prune(
        SENTIMENT, speedup=3.5, time="15m", output=RESULTS / "timed.onnx", **prepare_data_options(train, val)
    )
    print(f"{compute_accuracy(result.output, val):.2f}, {result.latency[1].speedup.value:.2f}x, {result.steps} steps")


def load_token_windows(tokenizer, path, count):
    tokens = tokenizer(Path(path).read_text(), add_special_tokens=False, verbose=False)["input_ids"]
    return torch.tensor(tokens[: count * WINDOW_LENGTH]).reshape(count, WINDOW_LENGTH)


@torch.no_grad()
def compute_perplexity(model, test):
    return torch.stack([model(window, labels=window).loss for window in test.split(1)]).mean().exp().item()


def print_perplexities(path, *names):
    for name in names:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
        windows = load_token_windows(AutoTokenizer.from_pretrained(name), path, 32)
        print(f"{name}: {compute_perplexity(model, windows):.2f}")


def convert_to_linear_layers(model):
    """Replace GPT-2's transposed Conv1D layers, which Torch-Pruning does not support, with `nn.Linear`."""
    model = copy.deepcopy(model)
    for name, part in list(model.named_modules()):
        if isinstance(part, Conv1D):
            linear = nn.Linear(*part.weight.shape)
            linear.weight = nn.Parameter(part.weight.T.contiguous())
            linear.bias = part.bias
            model.set_submodule(name, linear)
    return model


def prune_with_torch_pruning(model, importance, calibration):
    import torch_pruning as tp

    model = convert_to_linear_layers(model)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".mlp." in name)
    if isinstance(importance, tp.importance.GroupTaylorImportance):
        for window in calibration.split(1):
            model(window, labels=window).loss.backward()
    # Its tracer fails on the whole model's cache, so it is given one feed-forward block at a time.
    for block in (part for name, part in model.named_modules() if name.endswith(".mlp")):
        layer = next(block.children())
        graph = tp.DependencyGraph().build_dependency(block, torch.ones(1, 2, layer.in_features), verbose=False)
        group = graph.get_pruning_group(layer, tp.prune_linear_out_channels, list(range(layer.out_features)))
        group.prune(importance(group).argsort()[: round(PRUNING_RATIO * layer.out_features)].tolist())
    return model


def prune_with_nnslim(model, calibration):
    batches = [{"input_ids": calibration, "attention_mask": torch.ones_like(calibration)}]
    validation_batches = [{name: tensor[:2] for name, tensor in batches[0].items()}]  # the test text stays unseen
    with TemporaryDirectory() as directory:
        nnslim.prune(model, pct=PRUNING_RATIO, data=batches, val=validation_batches, output=f"{directory}/slim")
        return AutoModelForCausalLM.from_pretrained(f"{directory}/slim")


def benchmark_language_model(name, calibration_path, test_path, *labels):
    """Perplexity with 20% of the feed-forward units removed, beside Torch-Pruning."""
    import torch_pruning as tp

    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    calibration = load_token_windows(tokenizer, calibration_path, 64)
    test = load_token_windows(tokenizer, test_path, 32)
    model_factories = {
        "original": lambda: model,
        "magnitude": lambda: prune_with_torch_pruning(model, tp.importance.GroupMagnitudeImportance(), calibration),
        "Taylor": lambda: prune_with_torch_pruning(model, tp.importance.GroupTaylorImportance(), calibration),
        "nnslim": lambda: prune_with_nnslim(model, calibration),
    }
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    for label in labels or model_factories:
        start = time.process_time()
        result = model_factories[label]()
        seconds = time.process_time() - start
        text = tokenizer.decode(result.generate(**prompt, max_new_tokens=12, do_sample=False)[0])
        size = f"{result.num_parameters():,} parameters"
        print(
            f"{label:10} perplexity {compute_perplexity(result, test):7.2f}  {size}  {seconds:.0f} CPU s  {text!r}",
            flush=True,
        )


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"):
        benchmarks = {
            "analyze": benchmark_analyze,
            "quarter": benchmark_quarter_width,
            "speed": benchmark_speedup,
            "timed": benchmark_time_budget,
            "language": benchmark_language_model,
            "perplexities": print_perplexities,
        }
        benchmarks[sys.argv[1]](*sys.argv[2:])
