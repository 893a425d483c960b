"""The output format of a result, and the transforms that it supports."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from nnslim.errors import UsageError, format_names
from nnslim.formats.base import ModelGraph, ModelHandler
from nnslim.formats.inputs import Feed
from nnslim.formats.loader import MODEL_SUFFIXES
from nnslim.graph.blocks import ResidualBlock
from nnslim.graph.dependency_graph import DependencyGraph, PruningGroup

if TYPE_CHECKING:
    from nnslim.formats.onnx.int8 import Int8Quantizer

ONNX_SUFFIX = ".onnx"
PROGRAM_SUFFIX = ".pt2"
DIRECTORY_SUFFIX = ""


@dataclass(frozen=True)
class ExportFormat:
    """The file type, given by `suffix`, that the model of `handler` is saved as."""

    handler: ModelHandler
    suffix: str
    int8: bool = False  # whether layers may be quantized to int8

    @classmethod
    def from_output_path(cls, handler: ModelHandler, path: Path | None = None, int8: bool = False) -> "ExportFormat":
        """Select the format from the suffix of `path`, or the handler's default if None. `int8` requires ONNX."""
        suffixes = [ONNX_SUFFIX] if int8 else handler.suffixes
        suffix = path.suffix.lower() if path else suffixes[0]
        if suffix not in suffixes and DIRECTORY_SUFFIX not in suffixes:
            assert path
            cause = "is a directory" if path.is_dir() else f"cannot hold {'int8 layers' if int8 else handler.name}"
            raise UsageError(f"{path} {cause}. Give -o a file name that ends in {format_names(suffixes)}.")
        return cls(handler, suffix if suffix in suffixes else DIRECTORY_SUFFIX, int8)

    @property
    def is_directory(self) -> bool:
        return self.suffix == DIRECTORY_SUFFIX

    @property
    def stores_graph(self) -> bool:
        """Whether the format stores the computation graph, which a transform may then change."""
        return self.suffix in (ONNX_SUFFIX, PROGRAM_SUFFIX)

    @property
    def changes_runtime(self) -> bool:
        """Whether the result runs in a different runtime than the original."""
        return self.suffix == ONNX_SUFFIX != self.handler.suffixes[0]

    def as_onnx(self) -> "ExportFormat":
        """Return the ONNX format for the same model."""
        return replace(self, suffix=ONNX_SUFFIX)

    def get_tied_groups(self, structure: DependencyGraph) -> list[list[PruningGroup]]:
        """Return the sets of groups that must have equal widths in this format."""
        return self.handler.get_tied_groups(structure, self.suffix)

    def get_allowed_widths(self, structure: DependencyGraph) -> dict[PruningGroup, list[int]]:
        """Return the valid widths, ascending, of each group that this format restricts."""
        return self.handler.get_allowed_widths(structure, self.suffix)

    def get_removable_blocks(self, blocks: Sequence[ResidualBlock]) -> list[tuple[ResidualBlock, ...]]:
        """Return the sets of `blocks` that this format can remove. Each set is removed as a unit."""
        if self.stores_graph:
            return [(block,) for block in blocks]
        return self.handler.get_removable_blocks(blocks, self.suffix)

    def get_unsupported_reason(self, network: ModelGraph, example: Feed) -> str | None:
        """Return why `network` cannot be saved in this format, or None. With an empty `example`, nothing is run."""
        return network.get_unsupported_reason(self.suffix, example)

    def get_output_path(self, directory: str | Path, stem: str = "model") -> Path:
        """Return the path in `directory` named `stem` plus this format's suffix."""
        return Path(directory, stem + self.suffix)

    def create_quantizer(self, network: ModelGraph, feeds: Sequence[Feed] | None, example: Feed) -> "Int8Quantizer":
        """Create an int8 quantizer for `network`, calibrated on `feeds` if there are any. `example` is an input."""
        from nnslim.formats.onnx.int8 import Int8Quantizer

        return Int8Quantizer(network, feeds, external_data=len(self.handler.files) > 1, example=example)

    def save_and_reload(self, network: ModelGraph, path: Path) -> tuple[ModelHandler, int]:
        """Save `network`. Return the reopened file, and the parameter count removed by lossless simplification."""
        removed_parameter_count = network.save(path)
        return self.handler.open_exported(path), removed_parameter_count


def get_model_stem(path: Path) -> str:
    """Return the name of `path` without a model suffix. Dots in a directory name are kept."""
    return path.stem if not path.is_dir() and path.suffix.lower() in (*MODEL_SUFFIXES, ".bin") else path.name


def get_output_anchor(handler: ModelHandler) -> tuple[Path, str]:
    """Return the path that default outputs are written next to, and the prefix of their names."""
    anchor = handler.output_anchor or (handler.files[0] if handler.files else Path(handler.name))
    return anchor, anchor.name if handler.suffixes[0] == DIRECTORY_SUFFIX else anchor.stem


def is_model_file(path: Path) -> bool:
    """Return whether `path` is an existing file with a model suffix."""
    return path.suffix.lower() in MODEL_SUFFIXES and path.is_file()
