"""The input batches for calibration."""

from dataclasses import dataclass

import numpy as np

from nnslim.formats.inputs import Feed


@dataclass(frozen=True)
class CalibrationSet:
    """Calibration feeds, and the minimum ridge damping for reconstructing from them."""

    feeds: list[Feed]
    damping: float
    masks: list[np.ndarray] | None = None  # one padding mask per feed; False at padding positions
    is_real_data: bool = True  # False for synthetic samples, except text sampled from the model
