"""Inference of the task from a model's outputs."""

import numpy as np
import pytest
import scipy.special

from nnslim.data.samples import SampleSet
from nnslim.tasks.task_inference import OutputEvidence, infer_tasks

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize("width", [1, 3])
def test_log_sigmoid_outputs_are_inferred_as_log_probabilities(width):
    logits = np.random.default_rng(0).normal(0, 4, (300, width))
    samples = SampleSet({"x": logits}, (logits > 0).astype(int))
    for output in (logits, scipy.special.log_expit(logits)):
        task = infer_tasks(OutputEvidence("y", output, labelled_sets=[samples]))[0]
        np.testing.assert_array_equal(task.to_predictions(output).reshape(300, -1), samples.target)
