"""One nnslim command on a published model, beside the best file that ONNX Runtime's own quantizer gives.

python examples/benchmarks/ort_int8.py DIRECTORY minilm|distilbert|resnet50 [--time 10m] [--confidence 0.9]

DIRECTORY holds the public data of the chosen model:

    text/stsb_{train,dev,test}.csv            the STS benchmark; columns sentence1, sentence2 and score
    text/sst2_{train,val,test}.csv            binary SST; columns sentence and label
    published/imagenet/{train,test}/          ImageNet validation images, with file_name and label in metadata.csv

The test split is seen only by this script, which scores and times every file with plain ONNX Runtime on one thread.
Files go to results/MODEL/. Needs transformers. Set OMP_NUM_THREADS=1 to run nnslim on one core too.
"""

import argparse
import csv
import logging
import statistics
import time
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
import transformers
from onnxruntime import quantization
from onnxruntime.transformers import optimizer
from PIL import Image
from scipy import stats

import nnslim

MAX_TEST_DROP = 1.5  # points; a file of ONNX Runtime's that loses more does not compete
TIMING_SECONDS = 10
CALIBRATION_IMAGE_COUNT = 64
# Without VNNI, 8-bit weights overflow in the x86 kernels.
QUANTIZER_OPTIONS = {"per_channel": True, "reduce_range": True}


def read_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


class Workload:
    """A hub model, nnslim's data options, and `test_feeds` whose first outputs `compute_score` turns into points."""

    def export_float_model(self, path):
        feed = self.get_timing_feed()
        module = self.model_class.from_pretrained(self.name, **dict(self.load_options)).eval()
        keywords = {name: torch.from_numpy(array) for name, array in feed.items()}
        axes = {name: list(self.dynamic_axes) for name in feed}
        wrapper = KeywordModule(module, list(feed))
        settings = {"input_names": list(feed), "dynamic_axes": axes, "opset_version": 17, "dynamo": False}
        torch.onnx.export(wrapper.eval(), tuple(keywords.values()), path, **settings)

    def get_timing_feed(self):
        """Return the test sample of median size."""
        ordered = sorted(self.test_feeds, key=lambda feed: next(iter(feed.values())).size)
        return ordered[len(ordered) // 2]

    def compute_score(self, outputs):
        return 100 * np.mean(np.array([output.argmax() for output in outputs]) == self.labels)


class KeywordModule(torch.nn.Module):
    def __init__(self, module, input_names):
        super().__init__()
        self.module, self.input_names = module, input_names

    def forward(self, *tensors):
        return self.module(**dict(zip(self.input_names, tensors, strict=True)))[0]


class TextWorkload(Workload):
    dynamic_axes = (0, 1)
    load_options = (("attn_implementation", "eager"),)

    def encode_texts(self, texts):
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.name)
        return [dict(tokenizer(text, return_tensors="np")) for text in texts]

    def write_baselines(self, float_path):
        fused_path = float_path.with_name("fused.tmp")
        optimizer.optimize_model(str(float_path), opt_level=0).save_model_to_file(str(fused_path))
        for name, source in (("dynamic", float_path), ("fused", fused_path)):
            hints = {"DefaultTensorType": onnx.TensorProto.FLOAT}  # shape inference does not cover fused operators
            output = float_path.with_name(f"ort-{name}.onnx")
            quantization.quantize_dynamic(source, output, extra_options=hints, **QUANTIZER_OPTIONS)
        fused_path.unlink()


class MiniLm(TextWorkload):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model_class = transformers.AutoModel

    def __init__(self, directory):
        train, dev, test = (directory / f"text/stsb_{split}.csv" for split in ("train", "dev", "test"))
        self.options = {"data": train, "val": dev, "target": "score"}
        rows = read_rows(test)
        self.test_feeds = self.encode_texts(row[column] for row in rows for column in ("sentence1", "sentence2"))
        self.labels = [float(row["score"]) for row in rows]

    def compute_score(self, outputs):
        embeddings = torch.tensor(np.array([token_states[0].mean(axis=0) for token_states in outputs]))
        return 100 * stats.spearmanr(torch.cosine_similarity(embeddings[::2], embeddings[1::2]), self.labels).statistic


class DistilBert(TextWorkload):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model_class = transformers.AutoModelForSequenceClassification

    def __init__(self, directory):
        train, val, test = (directory / f"text/sst2_{split}.csv" for split in ("train", "val", "test"))
        self.options = {"data": train, "val": val, "target": "label", "metric": "accuracy"}
        rows = read_rows(test)
        self.test_feeds = self.encode_texts(row["sentence"] for row in rows)
        self.labels = [int(row["label"]) for row in rows]


class FeedReader(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.remaining_feeds = list(feeds)

    def get_next(self):
        return self.remaining_feeds.pop() if self.remaining_feeds else None


class ResNet50(Workload):
    name = "microsoft/resnet-50"
    model_class = transformers.AutoModelForImageClassification
    dynamic_axes = (0,)
    load_options = ()

    def __init__(self, directory):
        self.options = {"data": directory / "published/imagenet/train", "metric": "accuracy"}
        self.test_feeds, self.labels = self.read_images(directory / "published/imagenet/test")

    def read_images(self, directory, count=None):
        processor = transformers.AutoImageProcessor.from_pretrained(self.name)
        rows = read_rows(directory / "metadata.csv")[:count]
        images = (Image.open(directory / row["file_name"]).convert("RGB") for row in rows)
        return [dict(processor(image, return_tensors="np")) for image in images], [int(row["label"]) for row in rows]

    def write_baselines(self, float_path):
        feeds, _ = self.read_images(self.options["data"], CALIBRATION_IMAGE_COUNT)
        prepared_path = float_path.with_name("prepared.tmp")
        quantization.quant_pre_process(float_path, prepared_path, skip_symbolic_shape=True)
        settings = QUANTIZER_OPTIONS | {"activation_type": quantization.QuantType.QUInt8}
        output = float_path.with_name("ort-static.onnx")
        quantization.quantize_static(prepared_path, output, FeedReader(feeds), **settings)
        prepared_path.unlink()


WORKLOADS = {"minilm": MiniLm, "distilbert": DistilBert, "resnet50": ResNet50}


def load_runner(path):
    """Return a function from a feed to the first output of the ONNX file at `path`."""
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    names = [spec.name for spec in session.get_inputs()]
    return lambda feed: session.run(None, {name: feed[name] for name in names})[0]


def measure_milliseconds(runners, feed):
    """Return the median CPU time of each of `runners`. They alternate, and each timed call follows a warm-up call."""
    durations = {name: [] for name in runners}
    end_time = time.monotonic() + TIMING_SECONDS
    while time.monotonic() < end_time:
        for name, run in runners.items():
            run(feed)
            start_time = time.thread_time()
            run(feed)
            durations[name].append(time.thread_time() - start_time)
    return {name: 1000 * statistics.median(values) for name, values in durations.items()}


def print_comparison(workload, directory):
    paths = {path.stem: path for path in sorted(directory.glob("*.onnx"))}
    runners = {name: load_runner(path) for name, path in paths.items()}
    scores = {name: workload.compute_score(map(run, workload.test_feeds)) for name, run in runners.items()}
    milliseconds = measure_milliseconds(runners, workload.get_timing_feed())
    competitors = [name for name in paths if name.startswith("ort") and scores["float"] - scores[name] <= MAX_TEST_DROP]
    best = min(competitors, key=milliseconds.get, default="float")
    print(f"| file | test score | latency | speed-up | over {best} | size |\n|---|---:|---:|---:|---:|---:|")
    for name, path in paths.items():
        speedups = " | ".join(f"{milliseconds[baseline] / milliseconds[name]:.2f}" for baseline in ("float", best))
        megabytes = path.stat().st_size / 1e6
        print(f"| {name} | {scores[name]:.2f} | {milliseconds[name]:.2f} ms | {speedups} | {megabytes:.1f} MB |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("model", choices=WORKLOADS)
    parser.add_argument("--time", default="10m")
    parser.add_argument("--confidence", type=float, default=0.9)
    parser.add_argument("--goal", default="latency")
    arguments = parser.parse_args()
    workload = WORKLOADS[arguments.model](arguments.directory)
    directory = Path("results", arguments.model)
    directory.mkdir(parents=True, exist_ok=True)
    workload.export_float_model(directory / "float.onnx")
    workload.write_baselines(directory / "float.onnx")
    output = directory / f"nnslim-{arguments.goal}-{arguments.confidence:g}.onnx"
    settings = {"time": arguments.time, "confidence": arguments.confidence, "goal": arguments.goal}
    result = nnslim.prune(
        workload.name, max_loss=1, int8=True, threads=1, output=output, **settings, **workload.options
    )
    print(f"{result.score.loss:.2f} points lost on the validation samples; {result.steps} steps; {result.seconds}")
    print_comparison(workload, directory)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    with warnings.catch_warnings(action="ignore"):
        main()
