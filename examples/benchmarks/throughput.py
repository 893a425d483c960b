"""Training samples per second of a timed run, beside a plain PyTorch distillation loop on the same student.

python examples/benchmarks/throughput.py [--device cuda] [--steps 300] [--batch-size 256] [--format onnx]

The teacher is a ResNet-56 with random weights, and the student has half the channels inside each block. On a GPU the
plain loop uses bfloat16, channels last, fused AdamW and one CUDA graph for the whole step. Its teacher runs at every
step, so nnslim's is made to do the same here.
"""

import argparse
import copy
import itertools
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch.nn import functional

import nnslim
from nnslim.config.compute_budget import ComputeBudget
from nnslim.config.recipe import RecipeStage
from nnslim.training import teacher_cache
from nnslim.training.trainer import Trainer

IMAGE_COUNT = 2048
WARMUP_STEPS = 100  # on a GPU: graph capture, the first copy of each image, and SOAP's early eigendecompositions


class Block(nn.Module):
    def __init__(self, input_width: int, width: int, inner_width: int) -> None:
        super().__init__()
        stride = width // input_width
        self.body = nn.Sequential(
            nn.Conv2d(input_width, inner_width, 3, stride, 1, bias=False),
            nn.BatchNorm2d(inner_width),
            nn.ReLU(),
            nn.Conv2d(inner_width, width, 3, 1, 1, bias=False),
            nn.BatchNorm2d(width),
        )
        self.shortcut = nn.Identity() if stride == 1 else nn.Conv2d(input_width, width, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.body(x) + self.shortcut(x)).relu()


def build_resnet(inner_divisor: int) -> nn.Sequential:
    widths = [16] * 10 + [32] * 9 + [64] * 9
    blocks = [Block(before, after, after // inner_divisor) for before, after in itertools.pairwise(widths)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)]
    return nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), *blocks, *head).eval()


def read_clock(device: str) -> float:
    """Return the CPU time of this process or, for a GPU, the wall time once its queue is empty."""
    if device == "cpu":
        return time.process_time() / torch.get_num_threads()
    torch.cuda.synchronize()
    return time.perf_counter()


def record_cuda_graph(take_step: Callable[[], None]) -> Callable[[], None]:
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            take_step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        take_step()
    return graph.replay


def time_plain_loop(original: nn.Module, images: torch.Tensor, options: argparse.Namespace) -> float:
    device, on_gpu = options.device, options.device != "cpu"
    teacher = copy.deepcopy(original).to(device, memory_format=torch.channels_last)
    student = build_resnet(inner_divisor=2).train().to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(student.parameters(), 1e-3, fused=True, capturable=on_gpu)
    images = images.to(device)

    def take_step() -> None:
        batch = images[torch.randint(len(images), [options.batch_size], device=device)]
        batch = batch.lerp(batch.flip(0, 3), 0.4 * torch.rand(len(batch), 1, 1, 1, device=device))
        batch = batch.contiguous(memory_format=torch.channels_last)
        with torch.autocast(batch.device.type, torch.bfloat16, enabled=on_gpu, cache_enabled=False):
            with torch.no_grad():
                targets = teacher(batch).softmax(1)
            loss = functional.cross_entropy(student(batch), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    run_step = record_cuda_graph(take_step) if on_gpu else take_step
    run_step()
    start_time = read_clock(device)
    for _ in range(options.steps):
        run_step()
    return read_clock(device) - start_time


def time_nnslim(original: nn.Sequential, images: torch.Tensor, options: argparse.Namespace, directory: Path) -> float:
    """Replay one stage of two segments, and return the duration of the second."""
    durations = []
    run_steps = Trainer.run_steps

    def time_segment(trainer: Trainer, learning_rates: list[float]) -> int:
        start_time = read_clock(options.device)
        step_count = run_steps(trainer, learning_rates)
        durations.append(read_clock(options.device) - start_time)
        return step_count

    model: nn.Module | Path = original
    if options.format == "onnx":
        model = directory / "resnet.onnx"
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(original, (images[:2],), model, input_names=["x"], dynamic_axes={"x": [0]}, dynamo=False)
    widths = {f"{index}.body.0": block.body[0].out_channels // 2 for index, block in enumerate(original[1:-3], 1)}
    warmup_steps = 2 if options.device == "cpu" else WARMUP_STEPS
    with (
        mock.patch.object(Trainer, "run_steps", time_segment),
        mock.patch.multiple(teacher_cache, TEACHER_WORK_FRACTION=0.99, AUGMENTED_WORK_FRACTION=0.99),
    ):
        nnslim.prune(
            model,
            data=images.numpy(),
            val=images[:16].flip(2).numpy(),
            task="classes",
            layer=widths,
            stages=[str(RecipeStage(widths, [(warmup_steps, 0.1), (options.steps, 0.1)]))],
            method="l2",
            repair=False,
            batch_size=options.batch_size,
            device=options.device,
            compute_budget=str(ComputeBudget.from_device(options.device, 120)),
            force=True,
        )
    return durations[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--format", choices=["torch", "onnx"], default="torch")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=32)
    options = parser.parse_args()
    torch.manual_seed(0)
    original = build_resnet(inner_divisor=1)
    images = functional.interpolate(torch.randn(IMAGE_COUNT, 3, 8, 8), 32, mode="bilinear")
    with tempfile.TemporaryDirectory() as directory:
        nnslim_seconds = time_nnslim(original, images, options, Path(directory))
    plain_seconds = time_plain_loop(original, images, options)
    sample_count = options.steps * options.batch_size
    print(f"plain loop  {sample_count / plain_seconds:9,.0f} samples/s")
    print(f"nnslim      {sample_count / nnslim_seconds:9,.0f} samples/s, {plain_seconds / nnslim_seconds:.2f} of it")


if __name__ == "__main__":
    main()
