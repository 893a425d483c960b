"""A user-defined metric: `fn(predict) -> float`, where higher is better."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nnslim.data.input_mapping import ColumnSelection, map_arrays_to_inputs
from nnslim.data.iterables import as_array
from nnslim.data.predictor import Predictor
from nnslim.errors import NnslimError
from nnslim.evaluation.output import Score
from nnslim.utils.hooks import wrap_user_errors


class CustomMetric:
    """Calls `function` with a `predict` callback that returns the output `output_name` of the evaluated model."""

    def __init__(
        self, function: Callable[[Callable[..., np.ndarray]], float], original: Predictor, output_name: str
    ) -> None:
        self.function = function
        self.output_name = output_name
        self.name = getattr(function, "__name__", "custom")
        self.before = self._compute_value(original)

    def evaluate_model(self, model: Predictor) -> Score:
        """Score `model`. The drop is relative if the magnitude of the original's value exceeds 1, else absolute."""
        after = self._compute_value(model)
        drop = 100 * (self.before - after) / max(abs(self.before), 1)
        return Score(metric=self.name, before=self.before, after=after, loss=drop)

    def _compute_value(self, model: Predictor) -> float:
        specs = model.batching.specs

        def predict(*args: Any, **kwargs: Any) -> np.ndarray:
            if args and isinstance(args[0], Mapping):
                inputs = dict(args[0])
            else:
                inputs = dict(zip((spec.name for spec in specs), args, strict=False)) | kwargs
            arrays = {name: as_array(value) for name, value in inputs.items()}
            samples = map_arrays_to_inputs(arrays, specs, ColumnSelection(), "predict()")
            return model.select_outputs(self.output_name).predict_first_output(samples)

        with wrap_user_errors(f"The metric {self.name}"):
            value = float(self.function(predict))
        if not np.isfinite(value):
            raise NnslimError(f"The metric {self.name} returned {value}. Make it return a finite number.")
        return value
