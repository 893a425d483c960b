"""The setup that the commands share: load the data, trace the model, split the samples and build the evaluator."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from time import monotonic

from nnslim.benchmark.comparison import LatencyBenchmark
from nnslim.config.options import CommonOptions
from nnslim.data.dataset import Dataset
from nnslim.data.splits import limit_validation_samples, split_dataset
from nnslim.evaluation.setup import create_evaluator
from nnslim.export.writer import convert_to_export_format, export_original_if_needed
from nnslim.formats.base import ModelHandler
from nnslim.formats.export_format import ExportFormat
from nnslim.model import LoadedModel, TracedModel, load_model_dataset, trace_model
from nnslim.transforms.base import CompressionContext
from nnslim.utils.gc import defer_garbage_collection


@dataclass(frozen=True, kw_only=True)
class SessionConfig:
    export_format: ExportFormat | None = None  # by default, the model's own
    exports_first: bool = False  # convert the model to `export_format` once, and work on that file
    require_unseen: bool = False  # whether the validation samples must stand for unseen ones
    static_without_data: bool = False  # with no data, trace only the example's shapes, which is faster
    get_validation_limit: Callable[[TracedModel], int] | None = None
    goal: str = "params"


DEFAULT_CONFIG = SessionConfig()


@dataclass(frozen=True, kw_only=True)
class Session:
    original_handler: ModelHandler
    dataset: Dataset
    context: CompressionContext
    tracing_seconds: float
    evaluation_seconds: float  # of the original on the validation set
    temporary_files: ExitStack

    @cached_property
    def exported_original(self) -> ModelHandler:
        """The original in the runtime of the result."""
        return export_original_if_needed(self.context, self.temporary_files)

    def measure_export_seconds(self) -> float:
        """Export the original to the runtime of the result, if that is another one, and return how long it took."""
        start_time = monotonic()
        self.exported_original  # noqa: B018 (a cached property)
        return monotonic() - start_time

    def create_benchmark(
        self, batch_size: int | None, threads: int | None, *, allows_cpu: bool = False
    ) -> LatencyBenchmark:
        """Return a benchmark against the original, on the target device.

        With `allows_cpu`, it runs on the CPU if the runtime of the result does not support that device.
        """
        model = self.context.deployed_model
        if allows_cpu:
            model = replace(model, device=self.exported_original.get_runtime_device(model.device))
        return LatencyBenchmark(model, self.exported_original, batch_size, threads)


@contextmanager
def open_session(
    loaded: LoadedModel, options: CommonOptions, config: SessionConfig = DEFAULT_CONFIG
) -> Iterator[Session]:
    """Yield the session for `loaded`. Its temporary files are deleted when the block ends."""
    with ExitStack() as temporary_files:
        with defer_garbage_collection():
            loaded, dataset = load_model_dataset(loaded, options)
            start_time = monotonic()
            dynamic_shapes = bool(dataset.sample_sets) or not config.static_without_data
            model = trace_model(loaded, dataset.example_samples, dynamic_shapes=dynamic_shapes)
            tracing_seconds = monotonic() - start_time
        export_format = config.export_format or ExportFormat.from_output_path(model.handler)
        if config.exports_first and (export_format.changes_runtime or export_format.int8):
            start_time = monotonic()
            source_model = model
            model, export_format = convert_to_export_format(model, export_format, temporary_files)
            if model is not source_model:
                tracing_seconds = min(tracing_seconds, monotonic() - start_time)
        start_time = monotonic()
        split = split_dataset(dataset, options.seed, config.require_unseen)
        if config.get_validation_limit:
            split = limit_validation_samples(split, config.get_validation_limit(model), options.seed)
        context = CompressionContext(
            model=model,
            export_format=export_format,
            calibration_samples=split.calibration,
            evaluator=create_evaluator(model, dataset, split, options),
            seed=options.seed,
            goal=config.goal,
            target_device=target_device.lower() if (target_device := getattr(options, "target_device", None)) else None,
        )
        yield Session(
            original_handler=loaded.handler,
            dataset=dataset,
            context=context,
            tracing_seconds=tracing_seconds,
            evaluation_seconds=monotonic() - start_time,
            temporary_files=temporary_files,
        )
