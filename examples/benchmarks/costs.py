"""What nnslim costs on the suite, in CPU seconds on one thread.

pip install --no-deps onnxsim==0.8.1
python examples/benchmarks/costs.py DIRECTORY [one-cut] [bench]
"""

import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import onnx
from suite import Task, iterate_tasks

import nnslim

CALIBRATION_SAMPLE_COUNT = 16_000
REPEAT_COUNT = 3
BENCH_RUN_COUNT = 20


def prune_with_onnxsim(path, x, ratio, output):
    import onnxsim

    model = onnx.load(path)
    batches = [{model.graph.input[0].name: x}]
    pruned = onnxsim.apply_structured_wanda_pruning(model, batches, sparsity=ratio)
    onnx.save(onnxsim.apply_pruning_finetune(model, pruned, batches), output)


def prune_with_nnslim(path, x, ratio, output):
    """`prune` also validates the data and scores its result, here on the first 1,000 samples of `x`."""
    nnslim.prune(path, pct=ratio, data=x, val=x[:1000], output=output)


def compare_pruning_time(suite, temporary_directory):
    """Time onnxsim and nnslim alternately and report the minimum of each, which excludes import time."""
    print(
        "| task | ratio | onnxsim | nnslim | time ratio | onnxsim's score | nnslim's score |\n|---" + "|---:" * 6 + "|"
    )
    outputs = {
        prune_with_onnxsim: temporary_directory / "onnxsim.onnx",
        prune_with_nnslim: temporary_directory / "nnslim.onnx",
    }
    for task in iterate_tasks(suite):
        for ratio in (0.5, 0.8):
            seconds = {prune_model: [] for prune_model in outputs}
            for prune_model in [*outputs] * REPEAT_COUNT:
                start = time.process_time()
                prune_model(task.onnx, task.train[0][:CALIBRATION_SAMPLE_COUNT].numpy(), ratio, outputs[prune_model])
                seconds[prune_model].append(time.process_time() - start)
            onnxsim_seconds, nnslim_seconds = map(min, seconds.values())
            scores = " | ".join(f"{task.score(path):.2f}" for path in outputs.values())
            time_ratio = nnslim_seconds / onnxsim_seconds
            timings = f"{onnxsim_seconds:.2f} s | {nnslim_seconds:.2f} s | {time_ratio:.2f}"
            print(f"| {task.name} | {ratio:.0%} | {timings} | {scores} |")


def measure_bench_reliability(suite, temporary_directory):
    """Count how often `bench` reports a copy as unchanged, and a model with 20% more multiply-adds as slower."""
    wide_model = Task(suite, "mnist").onnx
    base = nnslim.prune(
        wide_model, layer="fc1", keep=250, method="l2", repair=False, output=temporary_directory / "base.onnx"
    )
    extra_macs = base.multiply_adds.before / base.multiply_adds.after - 1
    copy = shutil.copyfile(base.output, temporary_directory / "copy.onnx")
    for name, other, expected in (
        ("a copy", copy, "no measurable change"),
        (f"{extra_macs:.1%} more multiply-adds", wide_model, "slower"),
    ):
        results = [nnslim.bench(base.output, other).results[1] for _ in range(BENCH_RUN_COUNT)]
        correct_count = sum(result.verdict == expected for result in results)
        median_speedup = statistics.median(result.speedup.value for result in results)
        print(
            f'{name}: "{expected}" in {correct_count} of {BENCH_RUN_COUNT} runs; median speed-up {median_speedup:.3f}',
            flush=True,
        )


if __name__ == "__main__":
    parts = {"one-cut": compare_pruning_time, "bench": measure_bench_reliability}
    for part in sys.argv[2:] or parts:
        with tempfile.TemporaryDirectory() as directory:
            parts[part](Path(sys.argv[1], "suite"), Path(directory))
