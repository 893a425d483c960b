"""Find the input axes, such as image height and width, that a module accepts at other sizes, to export as dynamic."""

from dataclasses import dataclass

import torch
from torch import nn

from nnslim.errors import RunError
from nnslim.formats.base import is_close
from nnslim.formats.torch.exporting import build_call_arguments
from nnslim.formats.torch.outputs import get_named_outputs
from nnslim.formats.torch.program import AtenProgram, CallArguments, NamedValues
from nnslim.formats.torch.state_guard import StatePreservingModule
from nnslim.utils.tensors import to_numpy

OUTPUT_TOLERANCE = 0.01  # relative error


@dataclass(frozen=True)
class ResizableAxes:
    """Input axes of equal size that can be resized together."""

    axes: dict[str, list[int]]  # by input name
    test_arguments: list[CallArguments]  # the example with those axes resized


def find_resizable_axes(
    module: nn.Module,
    program: AtenProgram,
    example: NamedValues,
    *,
    original: nn.Module,
    traced_original: nn.Module | None,
) -> list[ResizableAxes]:
    """Return the static axes of `example` that both `original` and the pruned `module` accept at other sizes.

    If `module` runs a traced program, `traced_original` is the unpruned trace; it must match `original` at those sizes.
    """
    axes_by_size: dict[int, dict[str, list[int]]] = {}
    for name, tensor in example.items():
        for axis, size in enumerate(tensor.shape[1:], start=1):
            if size > 1 and axis not in program.dynamic_axes[name]:
                axes_by_size.setdefault(size, {}).setdefault(name, []).append(axis)

    def is_supported(arguments: CallArguments) -> bool:
        if not _compute_outputs(module, arguments):
            return False
        return not traced_original or has_same_outputs(original, traced_original, arguments)

    resizable = []
    for size, axes in axes_by_size.items():
        resized_examples = [_resize_inputs(example, axes, new_size) for new_size in (2 * size, size + 1)]
        test_arguments = [build_call_arguments(program, inputs) for inputs in resized_examples]
        test_arguments = [arguments for arguments in test_arguments if _compute_outputs(original, arguments)]
        if test_arguments and all(map(is_supported, test_arguments)):
            resizable.append(ResizableAxes(axes, test_arguments))
    return resizable


def has_same_outputs(
    reference: nn.Module, module: nn.Module, arguments: CallArguments, *, tolerance: float = OUTPUT_TOLERANCE
) -> bool:
    """Return whether `module` matches `reference` on `arguments` within the relative `tolerance`."""
    expected_outputs = _compute_outputs(reference, arguments)
    actual_outputs = _compute_outputs(module, arguments)
    return len(expected_outputs) == len(actual_outputs) and all(
        is_close(to_numpy(expected), to_numpy(actual), tolerance)
        for expected, actual in zip(expected_outputs, actual_outputs, strict=True)
    )


def _compute_outputs(module: nn.Module, arguments: CallArguments) -> list[torch.Tensor]:
    """Return the output tensors, or an empty list if the call fails."""
    args, kwargs = arguments
    try:
        return list(get_named_outputs(StatePreservingModule(module)(*args, **kwargs)).values())
    except RunError:
        return []


def _resize_inputs(example: NamedValues, axes: dict[str, list[int]], size: int) -> NamedValues:
    """Extend `axes` to `size` by repeating their elements cyclically."""
    inputs = dict(example)
    for name, input_axes in axes.items():
        for axis in input_axes:
            indices = torch.arange(size) % inputs[name].shape[axis]
            inputs[name] = inputs[name].index_select(axis, indices)
    return inputs
