"""Find the paths through forward() that the example does not take: training mode, boolean flags and branches."""

import dis
import inspect
import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from nnslim.errors import RunError
from nnslim.formats.torch.modules import copy_module, is_user_defined
from nnslim.formats.torch.outputs import convert_to_containers
from nnslim.formats.torch.program import CallArguments
from nnslim.formats.torch.state_guard import StatePreservingModule

MAX_INVERTED_BRANCHES = 32  # each costs one forward pass
BRANCH_METHOD = "__bool__"
VALUE_METHODS = {BRANCH_METHOD, "item", "equal", "allclose", "is_nonzero", "__float__", "__int__", "__index__"}

RecordedValues = dict[str, list[Any]]  # tensor method -> the Python values that it returned, in call order


class _ValueRecorder(TorchFunctionMode):
    """Records each Python value that is read from a tensor.

    Returns `replayed_values` first, if given, and negates the branch condition at index `inverted_branch`.
    """

    def __init__(self, inverted_branch: int | None = None, replayed_values: RecordedValues | None = None) -> None:
        super().__init__()
        self.values: RecordedValues = defaultdict(list)
        self._inverted_branch = inverted_branch
        self._replayed_values = replayed_values or {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        method_name = getattr(func, "__name__", "")
        if method_name not in VALUE_METHODS:
            return func(*args, **kwargs)
        index = len(self.values[method_name])
        replayed = self._replayed_values.get(method_name, [])
        if index < len(replayed):
            value = replayed[index]
        else:
            value = func(*args, **kwargs)
            if method_name == BRANCH_METHOD and index == self._inverted_branch:
                value = not value
        self.values[method_name].append(value)
        return value


@dataclass(frozen=True)
class ForwardPath:
    """One control-flow path through forward(). The default is the path that the example takes in eval mode."""

    description: str = ""  # for messages
    training: bool = False
    flag: tuple[str, bool] | None = None  # a keyword argument to pass
    inverted_branch: int | None = None  # the index of the branch condition to negate
    recorded_values: RecordedValues | None = None  # replayed during tracing, where tensors have no values

    def wrap_module(self, module: nn.Module, recorder: _ValueRecorder | None = None) -> nn.Module:
        """Return a copy of `module` that takes this path and returns built-in containers."""
        module = copy_module(module)
        if self.training:
            for submodule in module.modules():
                submodule.training = is_user_defined(submodule)  # dropout and norms stay in eval mode, as traced
        original_forward = module.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            if self.flag:
                kwargs.update([self.flag])
            mode = recorder
            if mode is None and self.recorded_values:
                mode = _ValueRecorder(replayed_values=self.recorded_values)
            with mode or nullcontext():
                return convert_to_containers(original_forward(*args, **kwargs))

        forward.__signature__ = inspect.signature(original_forward)  # type: ignore[attr-defined]
        module.forward = forward
        return module

    def record_values(self, module: nn.Module, arguments: CallArguments) -> "ForwardPath":
        """Run `module` on this path, and return the path with the values that it read from tensors."""
        args, kwargs = arguments
        recorder = _ValueRecorder(inverted_branch=self.inverted_branch)
        StatePreservingModule(self.wrap_module(module, recorder))(*args, **kwargs)
        return replace(self, recorded_values=dict(recorder.values))

    def find_run_error(self, module: nn.Module, arguments: CallArguments) -> RunError | None:
        """Run `module` on this path, and return the error that it raises, or None."""
        try:
            self.record_values(module, arguments)
        except RunError as error:
            return error
        return None


def find_mode_paths(module: nn.Module, arguments: CallArguments) -> Iterator[ForwardPath]:
    """Return the paths for training mode and for each negated boolean default, where `module` runs without error."""
    args, kwargs = arguments
    paths = [ForwardPath("in training", training=True)] if any(map(is_user_defined, module.modules())) else []
    for parameter in list(inspect.signature(module.forward).parameters.values())[len(args) :]:
        if isinstance(parameter.default, bool) and parameter.name not in kwargs:
            value = not parameter.default
            paths.append(ForwardPath(f"with {parameter.name}={value}", flag=(parameter.name, value)))
    return (path for path in paths if not path.find_run_error(module, arguments))


def find_branch_paths(
    module: nn.Module, arguments: CallArguments, recorded_values: RecordedValues
) -> tuple[list[ForwardPath], bool]:
    """Invert each data-dependent branch in `recorded_values`.

    Returns the paths that run without error, and whether every recorded value only guards a `raise` or an `assert`.
    """
    branch_count = len(recorded_values.get(BRANCH_METHOD, []))
    paths = [
        ForwardPath("on the other side of a branch", inverted_branch=index)
        for index in range(min(branch_count, MAX_INVERTED_BRANCHES))
    ]
    errors = [path.find_run_error(module, arguments) for path in paths]
    has_only_guards = (
        recorded_values.keys() <= {BRANCH_METHOD}
        and branch_count <= MAX_INVERTED_BRANCHES
        and all(map(_is_explicit_raise, errors))
    )
    return [path for path, error in zip(paths, errors, strict=True) if not error], has_only_guards


def _is_explicit_raise(error: RunError | None) -> bool:
    """Return whether `error` came from a `raise` or an `assert`, rather than from a failing operator."""
    if error is None or error.__cause__ is None:
        return False
    *_, (frame, _) = traceback.walk_tb(error.__cause__.__traceback__)
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "RAISE_VARARGS"
