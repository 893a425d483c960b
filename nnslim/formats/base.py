"""The protocols that each model format implements, and helpers that the formats share."""

import math
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Protocol

import numpy as np

from nnslim.formats.inputs import Feed, InputSpec
from nnslim.formats.sentence_encoders import TextPreprocessing
from nnslim.graph.blocks import ResidualBlock
from nnslim.graph.dataflow import DataflowGraph
from nnslim.graph.dependency_graph import DependencyGraph, Layer, PruningGroup
from nnslim.graph.masks import PruningMask

if TYPE_CHECKING:
    import torch

DeferredTensor = Callable[[], np.ndarray]
NextLogitsFunction = Callable[[np.ndarray], np.ndarray]  # all tokens so far -> next-token logits
MAX_CACHED_BYTES = 256 << 20  # above this model size, modified tensors are recomputed at each use
MIN_SPILL_BYTES = 16 << 20


@dataclass(frozen=True)
class LowRankFactors:
    """A layer's weight matrix, or an embedding table as it is stored, factorized as `outer @ basis`."""

    name: str  # the name of the new tensor, which stores `basis`; transposed, except for an embedding table
    basis: np.ndarray  # (rank, columns)
    outer: np.ndarray  # (rows, rank)


def is_close(expected: np.ndarray, actual: np.ndarray, tolerance: float) -> bool:
    """Return whether the shapes match and the relative L2 error is within `tolerance`.

    Only floating-point values are compared, because rounding can flip a discrete prediction.
    """
    if not isinstance(expected, np.ndarray) or expected.dtype.kind != "f":
        return np.shape(expected) == np.shape(actual)
    expected, actual = (np.nan_to_num(array.astype(np.float64), posinf=0, neginf=0) for array in (expected, actual))
    if expected.shape != actual.shape:
        return False
    return bool(np.linalg.norm(expected - actual) <= tolerance * np.linalg.norm(expected) + 1e-6)


def offload_to_disk(array: np.ndarray) -> np.ndarray:
    """Memory-map a large `array` from an anonymous temporary file, so that new weights do not accumulate in RAM."""
    if array.nbytes < MIN_SPILL_BYTES:
        return array
    with tempfile.TemporaryFile() as file:
        file.write(array.reshape(-1).view(np.uint8).data)
        file.flush()
        return np.asarray(np.memmap(file, array.dtype, "c", shape=array.shape))


def find_non_finite_tensor(network: "ModelGraph") -> str | None:
    """Return the name of a stored tensor with invalid NaN or infinite values, if there is one.

    A constant may be infinite (a mask), and a scalar constant may be NaN (a missing-value marker).
    """
    flow = network.flow
    structure = network.structure
    learned_names = {*structure.parameters, *(name for _, *pair in structure.batch_norm_statistics for name in pair)}
    for name in flow.use_counts:
        is_constant = name not in flow.producer_index and name not in flow.input_dependent
        if name in learned_names or (is_constant and math.prod(structure.shapes.get(name, ())) > 1):
            values = network.read_tensor(name)
            extremes = [values.min(), values.max()] if values.size and values.dtype.kind == "f" else []
            if np.isnan(extremes).any() or (name in learned_names and np.isinf(extremes).any()):
                return name
    return None


class Runtime(Protocol):
    """A model loaded in its deployment runtime."""

    provider: str
    threads: int

    def __call__(self, feed: Feed, outputs: Sequence[str]) -> list[np.ndarray]:
        """Run the model on `feed` and return the named `outputs`, in order."""

    def bind_feed(self, feed: Feed) -> Callable[[], object]:
        """Copy `feed` to the device, and return a function that runs one inference and synchronizes the device."""


class DifferentiableFunction(Protocol):
    """A network as a differentiable function of float32 torch tensors."""

    inputs: list[str]  # the model's inputs, or the results of preprocessing that only `ModelGraph.run` supports

    def __call__(
        self,
        values: Mapping[str, "torch.Tensor"],
        captured: dict[str, "torch.Tensor"] | None = None,
    ) -> list["torch.Tensor"]:
        """Return the outputs in the order passed to `ModelGraph.to_differentiable`.

        `values` holds the inputs and any overrides of stored tensors. Each key of `captured` names an intermediate
        value, which is stored there when it is computed.
        """


class ModelHandler(Protocol):
    """An opened model, which can be run or traced."""

    name: str
    files: list[Path]  # every file that the model was read from
    suffixes: Sequence[str]  # the supported output file types, the default first
    inputs: list[InputSpec]
    classes: list[str] | None  # the class labels, if the model stores them
    output_anchor: Path | None = None  # default outputs are written next to this path, or next to files[0] if None
    pad_id: int | None = None  # the padding token, if the model defines one
    max_tokens: int | None = None  # the maximum sequence length
    decoder_start_id: int | None = None  # the first decoder token of an encoder-decoder model
    metadata: Mapping[str, str] = MappingProxyType({})  # the key-value pairs that the exporter stored with the model
    text_preprocessing: TextPreprocessing | None = None  # set for a sentence encoder

    def get_output_names(self, example: Feed) -> list[str]:
        """Return the outputs that can be evaluated, the likeliest primary output first."""

    def count_model_bytes(self) -> int:
        """Return the size of the model's files, without any training state that they hold."""
        return sum(file.stat().st_size for file in self.files)

    def create_runtime(self, device: str = "cpu", threads: int | None = None) -> Runtime:
        """Load the model in its deployment runtime. `threads=None` uses the default thread count."""

    def get_runtime_device(self, device: str) -> str:
        """Return `device`, or "cpu" if the installed deployment runtime has no support for it."""
        return device

    def trace_graph(self, example: Feed, device: str = "cpu") -> "ModelGraph":
        """Trace the model on `example`."""

    def trace_static_graph(self, example: Feed, device: str = "cpu") -> "ModelGraph":
        """Trace the model, allowing the sizes in `example` to become constants."""
        return self.trace_graph(example, device)

    def retrace_graph(self, network: "ModelGraph", example: Feed, device: str = "cpu") -> "ModelGraph":
        """Rebuild the `structure` of a transformed `network` for further pruning. Values keep their names."""

    def open_exported(self, path: Path) -> "ModelHandler":
        """Open the file at `path`, to which this model's network has just been saved."""

    def get_tied_groups(self, structure: DependencyGraph, suffix: str) -> list[list[PruningGroup]]:
        """Return the sets of groups that must have equal widths for the model to be saved as `suffix`."""
        return []

    def get_allowed_widths(self, structure: DependencyGraph, suffix: str) -> dict[PruningGroup, list[int]]:
        """Return the valid widths of each group that `suffix` restricts, ascending and ending with the full width."""
        return {}

    def get_removable_blocks(self, blocks: Sequence[ResidualBlock], suffix: str) -> list[tuple[ResidualBlock, ...]]:
        """Return the sets of `blocks` that can be removed when saving as `suffix`. Each set is removed as a unit."""
        return [(block,) for block in blocks]

    def generate_decoder_inputs(self, feed: Feed) -> Feed:
        """Greedily decode the encoder inputs in `feed`, and return the result as decoder inputs."""
        return {}

    def get_usage_notes(self, path: Path) -> list[str]:
        """Return instructions for loading and serving the file at `path`, if it needs any."""
        return []

    def create_next_logits_function(self, device: str) -> NextLogitsFunction | None:
        """Return a language model's native incremental decoding function, if it has one."""
        return None


class ModelGraph(Protocol):
    """A traced model. Floating-point values are float32, whatever dtype the file stores.

    Values keep their names through `replace_tensors`, `prune_units` and `bypass_blocks`, and `structure` always
    describes the original.
    """

    flow: DataflowGraph
    structure: DependencyGraph
    tolerance: float  # the relative error between two runs that rounding can explain
    written_names: list[str]  # the tensors that `write_tensor` has changed, in order; invalidates copies on a device

    def read_tensor(self, name: str) -> np.ndarray:
        """Return a stored tensor. The caller must not modify it."""

    def write_tensor(self, name: str, array: np.ndarray) -> None:
        """Replace the stored tensor `name` with `array`, which has the same shape."""

    def run(self, feeds: Sequence[Feed], output_names: Sequence[str]) -> list[Feed]:
        """Compute `output_names` for each feed. Both may name any value in the graph, including intermediate ones."""

    def replace_tensors(self, tensors: Mapping[str, DeferredTensor]) -> "ModelGraph":
        """Return a copy in which `tensors` replace the stored tensors of the same names."""

    def prune_units(self, mask: PruningMask) -> "ModelGraph":
        """Return a copy with the units that `mask` removes sliced out."""

    def factorize_layers(self, factors: Mapping[Layer, LowRankFactors]) -> "ModelGraph":
        """Return a copy in which each layer in `factors` is preceded by a low-rank projection with no bias.

        An embedding is followed by one instead.
        """

    def bypass_blocks(self, blocks: Sequence[ResidualBlock]) -> "ModelGraph":
        """Return a copy in which each of `blocks` is the identity, without the nodes and tensors that become unused."""

    def to_differentiable(
        self, outputs: Sequence[str], device: str, training: bool, *, provided_names: Collection[str] = ()
    ) -> DifferentiableFunction:
        """Return a differentiable function that computes `outputs`, given any intermediate values in `provided_names`.

        With `training`, dropout is enabled, and batch norms use batch statistics and update their buffers in place.
        """

    def find_random_values(self) -> set[str]:
        """Return the outputs of random operators."""

    def is_frozen(self, name: str) -> bool:
        """Return whether the model excludes the parameter `name` from training."""

    def get_unsupported_reason(self, suffix: str, example: Feed) -> str | None:
        """Return why this network cannot be saved as `suffix`, or None if it can."""

    def save(self, path: Path) -> int:
        """Write the network to `path`, and return the number of parameters removed by lossless graph simplification."""
