"""Views of stored tensors: the permutes, reshapes, slices and scalings between a weight and its operator."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np


@dataclass(frozen=True)
class TensorView:
    """The name of a stored tensor and the (operation, argument) pairs that are applied to it in order."""

    tensor: str
    operations: tuple[tuple[str, Any], ...] = ()

    def append_operation(self, operation: str, argument: Any) -> "TensorView":
        """Return a new view that ends with `operation`: "permute", "reshape", "scale" or "slice"."""
        return replace(self, operations=(*self.operations, (operation, argument)))

    def apply_to(self, array: Any) -> Any:
        """Apply the operations to `array`, a NumPy array or a torch tensor in the stored layout."""
        for operation, argument in self.operations:
            array = _apply_operation(array, operation, argument)
        return array

    def write_back(self, stored: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return the array whose view equals `values`. Elements outside the view are copied from `stored`."""
        operands = [stored]
        for operation, argument in self.operations[:-1]:
            operands.append(_apply_operation(operands[-1], operation, argument))
        for (operation, argument), operand in reversed(list(zip(self.operations, operands, strict=False))):
            if operation == "permute":
                values = values.transpose(np.argsort(argument))
            elif operation == "reshape":
                values = values.reshape(operand.shape)
            elif operation == "scale":
                values = values / argument
            else:
                updated = operand.copy()
                updated[argument] = values
                values = updated
        return values


def _apply_operation(array: Any, operation: str, argument: Any) -> Any:
    if operation == "permute":
        return array.transpose(argument) if isinstance(array, np.ndarray) else array.permute(argument)
    if operation == "scale":
        return array * argument
    if operation == "reshape":
        return array.reshape(argument)
    return array[argument]
