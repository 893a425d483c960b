"""`bench`: measures the latency of models, with confidence intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nnslim.api.keywords import public_api
from nnslim.benchmark.comparison import Latency, compare_latencies, create_timing_feed, resolve_batch_sizes
from nnslim.config.options import BenchOptions
from nnslim.config.requirements import Check
from nnslim.model import load_models_for_comparison, make_runnable


@dataclass
class Benchmark:
    """The result of `bench`."""

    results: list[Latency]
    made_up_inputs: bool
    requirements: list[Check]
    passed: bool


@public_api(BenchOptions)
def bench(models: Sequence[Any], options: BenchOptions) -> Benchmark:
    """Time each model at each batch size. The first model is the baseline; `require` applies to the others."""
    requirements = options.requirements
    loaded, other_models, dataset = load_models_for_comparison(models, options)
    baseline = make_runnable(loaded, dataset.example_samples)
    all_models = [baseline, *other_models]
    handlers = [model.handler for model in all_models]
    results: list[Latency] = []
    for batch_size in resolve_batch_sizes(options.batch, all_models):
        feeds = [create_timing_feed(model, baseline, batch_size) for model in all_models]
        results += compare_latencies(handlers, feeds, batch_size, baseline.device, options.threads, options.repeat)

    checked_results = [result for result in results if result.verdict != "baseline"] or results
    checks: list[Check] = []
    for result in checked_results:
        measurements = {"speedup": result.speedup.value if other_models else None, "latency": result.mean_ms}
        checks += [requirement.check_measurements(measurements) for requirement in requirements]
    return Benchmark(
        results=results,
        made_up_inputs=not dataset.sample_sets,
        requirements=checks,
        passed=all(check.passed for check in checks),
    )
