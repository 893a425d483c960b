"""The time of a training epoch with the trimmed group penalty, over that of one without, on LeNet-300-100."""

import time
from collections.abc import Callable

import numpy as np
import torch
from common import is_quick, print_table
from torch import nn

from nnslim import TrimmedPenalty
from nnslim.config.options import CommonOptions
from nnslim.data.samples import SampleSet
from nnslim.evaluation.targets import DistillationTarget
from nnslim.graph.masks import PruningMask
from nnslim.model import TracedModel, load_model, trace_model
from nnslim.tasks.classification import ClassificationTask
from nnslim.training.dataset import DistillationDataset, Teacher
from nnslim.training.regularization import ProximalTrimming
from nnslim.training.student import Student
from nnslim.training.trainer import Regularizer, TrainingSchedule, train_student
from nnslim.training.variational_dropout import VariationalTrimming

BATCH_SIZE = 128
KEEP = (392, 150, 50)
Epoch = Callable[[], object]


def build_lenet() -> nn.Sequential:
    return nn.Sequential(nn.Linear(784, 300), nn.ReLU(), nn.Linear(300, 100), nn.ReLU(), nn.Linear(100, 10))


def create_manual_epoch(x: torch.Tensor, y: torch.Tensor, use_penalty: bool) -> Epoch:
    model = build_lenet()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    penalties = [TrimmedPenalty(layer.weight, keep, 1.0) for layer, keep in zip(model[::2], KEEP, strict=True)]

    def run_epoch() -> None:
        for indices in torch.randperm(len(x)).split(BATCH_SIZE):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[indices]), y[indices]).backward()
            optimizer.step()
            for penalty in penalties if use_penalty else ():
                penalty.step(1e-3)

    return run_epoch


def create_nnslim_epoch(
    model: TracedModel, samples: SampleSet, epochs: int, regularizer_class: type[ProximalTrimming] | None
) -> Epoch:
    structure = model.network.structure
    (port,) = model.original.output_specs.values()
    groups = [group for group in structure.groups if group.name == "inputs" or group.kind == "fc"]
    widths = {g: g.size // 2 for g in groups}
    importances = {g: np.linspace(2, 1, g.size) for g in groups}
    dataset = DistillationDataset(
        samples,
        Teacher.from_model(
            model, [DistillationTarget(port, ClassificationTask(classes=[*"0123456789"]), labelled=True)], samples
        ),
    )
    student = Student(model.network, model.batching, [port], "cpu", reinitialize=False)
    regularizer = (
        regularizer_class(PruningMask(structure, {}), widths, importances, None) if regularizer_class else Regularizer()
    )
    return train_student(
        student, [dataset], TrainingSchedule.from_epochs(dataset, epochs, BATCH_SIZE, None, 0), regularizer
    ).__next__


def time_epoch(run_epoch: Epoch) -> float:
    torch.set_flush_denormal(True)
    start = time.process_time()
    run_epoch()
    return time.process_time() - start


def main(quick: bool) -> dict[str, np.ndarray]:
    batches, epochs = (2, 2) if quick else (50, 16)
    torch.manual_seed(0)
    x = torch.randn(batches * BATCH_SIZE, 784)
    y = torch.randint(10, [batches * BATCH_SIZE])
    samples = SampleSet({"input": x.numpy()}, y.numpy()[:, None])
    model = trace_model(load_model(build_lenet().eval(), CommonOptions()), samples)
    pairs = {
        "--method trimmed": [
            create_nnslim_epoch(model, samples, epochs, regularizer_class)
            for regularizer_class in (None, ProximalTrimming)
        ],
        "--method trimmed-bayes": [
            create_nnslim_epoch(model, samples, epochs, regularizer_class)
            for regularizer_class in (None, VariationalTrimming)
        ],
        "TrimmedPenalty.step": [create_manual_epoch(x, y, use_penalty) for use_penalty in (False, True)],
    }
    times = {name: np.array([[*map(time_epoch, pair)] for _ in range(epochs)])[1:] for name, pair in pairs.items()}
    torch.set_flush_denormal(False)
    ratios = {name: values[:, 1] / values[:, 0] for name, values in times.items()}
    rows = [[name, *np.percentile(values, [50, 25, 75])] for name, values in ratios.items()]
    print_table(["with / without", "median", "lower quartile", "upper quartile"], rows)
    return ratios


if __name__ == "__main__":
    main(is_quick(__doc__))
