"""Make a trained network smaller and faster."""

import importlib
from typing import TYPE_CHECKING, Any

from nnslim.errors import NnslimError, UsageError

if TYPE_CHECKING:
    from nnslim.api.analyze import analyze as analyze
    from nnslim.api.bench import bench as bench
    from nnslim.api.evaluate import evaluate as evaluate
    from nnslim.api.prune import prune as prune
    from nnslim.api.quantize import quantize as quantize
    from nnslim.api.sweep import sweep as sweep
    from nnslim.formats.result_loader import load as load
    from nnslim.trimmed.graphical import TrimmedGraphicalLasso as TrimmedGraphicalLasso
    from nnslim.trimmed.lasso import TrimmedLasso as TrimmedLasso
    from nnslim.trimmed.lasso import TrimmedLassoCV as TrimmedLassoCV
    from nnslim.trimmed.network_penalty import TrimmedPenalty as TrimmedPenalty

# Imported on first use, so that a command pays only for what it needs.
_MODULE_BY_NAME = {
    "analyze": "api.analyze",
    "bench": "api.bench",
    "evaluate": "api.evaluate",
    "load": "formats.result_loader",
    "prune": "api.prune",
    "quantize": "api.quantize",
    "sweep": "api.sweep",
    "TrimmedGraphicalLasso": "trimmed.graphical",
    "TrimmedLasso": "trimmed.lasso",
    "TrimmedLassoCV": "trimmed.lasso",
    "TrimmedPenalty": "trimmed.network_penalty",
}
__all__ = ["NnslimError", "UsageError"]
__all__ += _MODULE_BY_NAME


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'nnslim' has no attribute {name!r}")
    return getattr(importlib.import_module(f"nnslim.{_MODULE_BY_NAME[name]}"), name)
