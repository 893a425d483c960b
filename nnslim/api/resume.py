"""Finds the interrupted run that `--resume` continues, and checks that it had the same inputs."""

import glob
import hashlib
import json
from pathlib import Path

import numpy as np

from nnslim.api.session import Session
from nnslim.config.options import PruneOptions
from nnslim.errors import UsageError
from nnslim.formats.base import ModelHandler
from nnslim.formats.export_format import get_output_anchor
from nnslim.search.checkpoint import DIRECTORY_SUFFIX, STATE_FILE_NAME

# Options that may differ between the two runs. The data is compared by content instead of by path.
IGNORED_OPTIONS = {"time", "resume", "output", "pareto", "compute_budget", "data", "val"}
HASHED_LAZY_SAMPLE_COUNT = 16  # decoding every image would take as long as an epoch


def find_interrupted_output(handler: ModelHandler) -> Path:
    """Return the default output path of the model's most recent interrupted run."""
    anchor, stem = get_output_anchor(handler)
    state_files = list(anchor.parent.glob(f"{glob.escape(stem)}.slim*{DIRECTORY_SUFFIX}/{STATE_FILE_NAME}"))
    if not state_files:
        raise UsageError(
            f"There is no interrupted run of {handler.name}. Pass the -o of that run, or leave out --resume."
        )
    directory = max(state_files, key=lambda file: file.stat().st_mtime).parent
    return directory.with_name(directory.name.removesuffix(DIRECTORY_SUFFIX))


def compute_run_identity(session: Session, options: PruneOptions) -> str:
    """Return a digest of the weights, the data and the options that a search state depends on."""
    settings = {name: value for name, value in options.get_non_default_values().items() if name not in IGNORED_OPTIONS}
    text = json.dumps(
        settings, sort_keys=True, default=lambda value: getattr(value, "__qualname__", type(value).__name__)
    )
    digest = hashlib.sha256(text.encode())
    network = session.context.model.network
    arrays = [network.read_tensor(name) for name in network.structure.parameters]
    for samples in session.dataset.sample_sets:
        hashed_samples = samples.draw_subset(HASHED_LAZY_SAMPLE_COUNT) if samples.is_lazy else samples
        arrays += [np.array(len(samples)), *hashed_samples.get_arrays().values()]
        arrays += [] if samples.labels is None else [samples.labels]
    for array in arrays:
        digest.update(repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes())
    return digest.hexdigest()
