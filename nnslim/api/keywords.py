"""The decorator of the public functions: validates keywords as options, and isolates the caller's torch state."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

from nnslim.config.compute_budget import ComputeBudget, use_compute_budget
from nnslim.config.options import BenchOptions, CommonOptions, OptionGroup
from nnslim.errors import UsageError
from nnslim.utils import state_directory

Options = TypeVar("Options", bound=OptionGroup)
Result = TypeVar("Result")


def public_api(options_class: type[Options]) -> Callable[[Callable[[Any, Options], Result]], Callable[..., Result]]:
    """Turn `function(model, options)` into `function(model, **keywords)`. A parameter `models` becomes `*models`."""

    def wrap_function(function: Callable[[Any, Options], Result]) -> Callable[..., Result]:
        is_variadic = "models" in inspect.signature(function).parameters

        def call_function(*models: Any, **keywords: Any) -> Result:
            if is_variadic:
                if len(models) == 1 and isinstance(models[0], list | tuple):
                    models = tuple(models[0])
                if not models:
                    raise UsageError("Name at least one model.")
            else:
                if "model" in keywords:
                    models += (keywords.pop("model"),)
                if len(models) != 1:
                    raise UsageError("Name one model, and the rest by keyword.")
            options = options_class.from_keywords(keywords)
            with _isolate_caller_state(), use_compute_budget(_get_device_budget(options)):
                return function(models if is_variadic else models[0], options)

        call_function.__signature__ = _build_signature(options_class, is_variadic)  # type: ignore[attr-defined]
        call_function.__name__ = call_function.__qualname__ = function.__name__
        call_function.__doc__ = function.__doc__
        call_function.__module__ = function.__module__
        return call_function

    return wrap_function


def _get_device_budget(options: OptionGroup) -> ComputeBudget:
    """Return the budget of an untimed run. `bench` needs none, and must not import torch for one."""
    if not isinstance(options, CommonOptions) or isinstance(options, BenchOptions):
        return ComputeBudget()
    return ComputeBudget.from_device(options.device.lower(), None)


def _build_signature(options_class: type[OptionGroup], is_variadic: bool) -> inspect.Signature:
    if is_variadic:
        model_parameter = inspect.Parameter("models", inspect.Parameter.VAR_POSITIONAL)
    else:
        model_parameter = inspect.Parameter("model", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    option_parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=field.default)
        for name, field in options_class.model_fields.items()
    ]
    return inspect.Signature([model_parameter, *option_parameters])


@contextmanager
def _isolate_caller_state() -> Iterator[None]:
    """Disable the caller's `inference_mode` and `autocast`, under which tracing and training cannot run."""
    with ExitStack() as stack:
        stack.callback(state_directory.release_all_paths)
        if torch := sys.modules.get("torch"):
            stack.enter_context(torch.inference_mode(False))
            for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
                stack.enter_context(torch.autocast(device, enabled=False))
        yield
