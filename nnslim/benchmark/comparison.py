"""Compare the latencies of models."""

import functools
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnslim.benchmark.protocol import RUN_SECONDS, InferenceCall, measure_timings
from nnslim.benchmark.speedup import Speedup, compute_speedup
from nnslim.config.parsing import parse_list
from nnslim.errors import UsageError
from nnslim.formats.base import ModelHandler
from nnslim.formats.inputs import Feed, get_fixed_batch_size
from nnslim.model import LoadedModel, RunnableModel

MAX_FEED_BYTES = 8 << 30
TRIAL_RUNS = 3


@dataclass(frozen=True)
class Latency:
    """The latency of one model at one batch size, and its speed-up over the baseline."""

    model: str
    provider: str
    threads: int
    batch: int
    input_shapes: dict[str, tuple[int, ...]]
    runs_ms: list[float]
    mean_ms: float
    median_ms: float
    min_ms: float
    max_ms: float
    p95_ms: float  # of single calls
    speedup: Speedup
    verdict: str  # baseline, faster, slower, no measurable change, or one run only


class LatencyBenchmark:
    """Times variants of `model` against `original`, which is the unmodified model in the same runtime."""

    def __init__(self, model: RunnableModel, original: ModelHandler, batch: int | None, threads: int | None) -> None:
        self.model = model
        self.original = original
        self.threads = threads
        (self.batch_size,) = resolve_batch_sizes(batch, [model])

    def compare_with_original(self, other: ModelHandler, repeat: int = 10) -> list[Latency]:
        """Return the latencies of the original and of `other`, from `repeat` runs each."""
        return self.measure_latencies([self.original, other], repeat)

    def estimate_speedup(self, other: ModelHandler) -> float:
        """Return the speed-up of `other` from a short measurement, for use during a search."""
        _, latency = self.measure_latencies([self.original, other], TRIAL_RUNS, cache_slow_loads=True)
        return latency.speedup.value

    def measure_original_ms(self) -> float:
        """Return the original's mean latency in milliseconds."""
        return self.measure_latencies([self.original], repeat=3)[0].mean_ms

    def measure_latencies(
        self, handlers: Sequence[ModelHandler], repeat: int, cache_slow_loads: bool = False
    ) -> list[Latency]:
        """Time `handlers` on the model's example inputs, cast to the input types of each."""
        model = self.model
        feed = create_timing_feed(model, model, self.batch_size)
        feeds = []
        for handler in handlers:
            specs = model.specs if handler is model.handler else model.wrap_exported(handler).specs
            feeds.append({spec.name: np.asarray(feed[spec.name], spec.dtype) for spec in specs if spec.name in feed})
        return compare_latencies(handlers, feeds, self.batch_size, model.device, self.threads, repeat, cache_slow_loads)


def resolve_batch_sizes(batch: int | str | Sequence[int] | None, models: Sequence[LoadedModel]) -> list[int]:
    """Parse `--batch`, which defaults to the models' fixed batch size or 1. Raises if a model cannot run a size."""
    fixed_sizes = {model.handler.name: size for model in models if (size := get_fixed_batch_size(model.specs))}
    entries = parse_list(batch)
    if not all(entry.isdecimal() and int(entry) for entry in entries):
        raise UsageError(f"--batch {batch} is not a list of sizes. Write it like 1,64.")
    sizes = [int(entry) for entry in entries] or [max(fixed_sizes.values(), default=1)]
    for name, size in fixed_sizes.items():
        if set(sizes) != {size}:
            raise UsageError(
                f"{name} has a fixed batch of {size}. Use --batch {size}, or export it with a dynamic batch."
            )
    return sizes


def create_timing_feed(model: LoadedModel, example_model: RunnableModel, batch_size: int) -> Feed:
    """Return a feed for `model` with `batch_size` of the example inputs of `example_model`."""
    bytes_per_sample = sum(array.nbytes for array in example_model.example.take_first(1).get_arrays().values())
    if batch_size * bytes_per_sample > MAX_FEED_BYTES:
        raise UsageError(f"A batch of {batch_size:,} takes over {MAX_FEED_BYTES >> 30} GiB. Use a smaller --batch.")
    samples = example_model.example.take_first(batch_size)
    if model is not example_model:
        samples = model.remap_samples(samples, example_model)
    return samples.build_feed(model.specs)


def compare_latencies(
    handlers: Sequence[ModelHandler],
    feeds: Sequence[Feed],
    batch_size: int,
    device: str,
    threads: int | None,
    repeat: int,
    cache_slow_loads: bool = False,
) -> list[Latency]:
    """Time each of `handlers` on its entry of `feeds`, for `repeat` runs. The first is the baseline.

    If `cache_slow_loads` is true, a model that is slow to load is loaded once instead of for each turn.
    """
    runtime_settings: dict[int, tuple[str, int]] = {}
    cached_calls: dict[int, InferenceCall] = {}

    def load_model(index: int) -> InferenceCall:
        if index in cached_calls:
            return cached_calls[index]
        start_time = time.perf_counter()
        runtime = handlers[index].create_runtime(device, threads)
        runtime_settings[index] = (runtime.provider, runtime.threads)
        call = runtime.bind_feed(feeds[index])
        if cache_slow_loads and time.perf_counter() - start_time > RUN_SECONDS:
            cached_calls[index] = call
        return call

    timings = measure_timings([functools.partial(load_model, index) for index in range(len(handlers))], repeat)
    latencies = []
    for index, timing in enumerate(timings):
        is_baseline = index == 0
        speedup = Speedup(1.0, 1.0, 1.0) if is_baseline else compute_speedup(timings[0].runs, timing.runs)
        provider, thread_count = runtime_settings[index]
        latencies.append(
            Latency(
                model=handlers[index].name,
                provider=provider,
                threads=thread_count,
                batch=batch_size,
                input_shapes={name: array.shape for name, array in feeds[index].items()},
                runs_ms=timing.runs,
                mean_ms=statistics.fmean(timing.runs),
                median_ms=statistics.median(timing.runs),
                min_ms=min(timing.runs),
                max_ms=max(timing.runs),
                p95_ms=timing.p95,
                speedup=speedup,
                verdict="baseline" if is_baseline else speedup.verdict,
            )
        )
    return latencies
