"""Timed training of a model that counts as expensive: its batches, its replay, and its host-device copies."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import nnslim
from nnslim.config.recipe import RecipeStage
from nnslim.data.samples import SampleSet
from nnslim.pipeline.step import PruneDistillStep, StepSchedule
from nnslim.training import streams
from nnslim.training.losses import DistillationObjective
from nnslim.training.soap import Soap
from nnslim.training.student import Student


@pytest.fixture(autouse=True)
def expensive_teacher(monkeypatch):
    monkeypatch.setattr("nnslim.training.config.COMPUTE_BOUND_MACS", 0)


class ResidualNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 8, 3, padding=1), nn.Linear(8 * 12 * 12, 4)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(8, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 8, 1)) for _ in range(2)
        )

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x.view(x.size(0), -1))  # a view that a channels-last tensor does not have


def build_image_case(model_format):
    torch.manual_seed(0)
    model = ResidualNetwork().eval()
    images = nn.functional.interpolate(torch.randn(128, 3, 3, 3), 12, mode="bilinear")
    if model_format == "onnx":
        torch.onnx.export(
            model, (images[:2],), "model.onnx", input_names=["x"], dynamic_axes={"x": {0: "n"}}, dynamo=False
        )
    options = {"data": images[:64].numpy(), "val": images[64:].numpy(), "task": "values", "layer": {"blocks.0.0": 4}}
    return ("model.onnx" if model_format == "onnx" else model), options


@pytest.mark.parametrize("model_format", ["torch", "onnx"])
def test_training_step_copies_no_weights_or_activations_between_host_and_device(monkeypatch, model_format):
    """NumPy stands for the host and torch for the device: on a GPU, each conversion between them is a copy."""
    copied_bytes = [0]
    from_numpy, to_numpy, take_step = torch.from_numpy, torch.Tensor.numpy, Soap.step

    def count_copy(value):
        copied_bytes[-1] += value.nbytes
        return value

    monkeypatch.setattr(torch, "from_numpy", lambda array: from_numpy(count_copy(array)))
    monkeypatch.setattr(torch.Tensor, "numpy", lambda tensor, **options: to_numpy(count_copy(tensor), **options))
    monkeypatch.setattr(Soap, "step", lambda *arguments: (take_step(*arguments), copied_bytes.append(0)))
    model, options = build_image_case(model_format)
    nnslim.prune(model, stages=["blocks.0.0=4 30@1"], batch_size=16, **options)
    assert len(copied_bytes) == 31 and copied_bytes[0] > 16 * 3 * 12 * 12 * 4
    assert max(copied_bytes[10:30]) == 16 * (8 + 7 * 4)  # each image's index and its augmentation parameters


def test_stage_replays_to_identical_weights_after_a_discarded_trial(monkeypatch):
    replay_stages = PruneDistillStep.replay_stages
    results = []

    def train_twice_and_replay(step, stages):
        start = replay_stages(step, stages)
        for _ in range(2):
            schedule = StepSchedule(lr_fractions=[1], step_counts=[12])
            (trained,) = step.iterate_training(step.start_stage(start, {}), schedule)
        new_step = PruneDistillStep(step.tuner, step._dimensions_by_name)
        results.extend([start, trained, replay_stages(new_step, trained.stages)])
        return trained

    monkeypatch.setattr(PruneDistillStep, "replay_stages", train_twice_and_replay)
    monkeypatch.setattr("nnslim.training.config.STEP_OVERHEAD_MACS", 0)
    model, options = build_image_case("onnx")
    nnslim.prune(model, stages=["blocks.0.0=4"], batch_size=8, **options)
    start, trained, replayed = (result.network.read_tensor("head.weight") for result in results)
    assert 0 < results[1].stages[-1].augmented_batch_count < 12
    np.testing.assert_array_equal(replayed, trained)
    assert not np.array_equal(start, trained)


def test_batches_have_one_length_and_equal_token_counts():
    lengths = np.sort(np.random.default_rng(0).poisson(15, 5000) + 2)
    batches = np.split(lengths, streams._plan_batch_ends(lengths, batch_size=20, reference_length=16)[:-1])
    padded_counts = np.array([len(batch) * batch.max() for batch in batches])
    assert sum(map(len, batches)) == 5000
    assert padded_counts.sum() < 1.002 * lengths.sum()
    assert padded_counts.max() <= 1.6 * 320 and np.median(padded_counts) == pytest.approx(320, rel=0.05)


def test_both_texts_of_a_pair_are_trained_on_once():
    first, second = np.array([[[1, 2], [3, 4], [9, 9]], [[5, 6], [1, 2], [7, 8]]])
    pairs = SampleSet({"input_ids": first}, np.zeros(3), paired_inputs={"input_ids": second}, lengths=np.full(3, 2))
    texts = streams._unpair_samples(replace(pairs, indices=np.array([0, 1])))
    assert texts.get_arrays()["input_ids"].tolist() == [[1, 2], [3, 4], [5, 6]] and texts.labels is None


@pytest.mark.parametrize(
    ("training", "uses_labels"),
    [
        ({"stages": ["model.layers.0.mlp.gate_proj=8 6@1"]}, False),
        ({"epochs": 1}, False),
        ({"stages": ["model.layers.0.mlp.gate_proj=8 6@1"], "distill": False}, True),
    ],
)
def test_language_model_learns_text_as_labels_only_on_request(monkeypatch, training, uses_labels):
    from tests.helpers.huggingface import transformers

    calls = Counter()
    compute_loss, run_student = DistillationObjective.compute_loss, Student.__call__

    def record_labels(objective, outputs, targets):
        calls["labelled"] += targets.labels is not None
        return compute_loss(objective, outputs, targets)

    def record_inputs(student, inputs, *arguments):
        calls["user" if inputs["input_ids"].max() < 4 else "generated"] += 1
        return run_student(student, inputs, *arguments)

    monkeypatch.setattr(DistillationObjective, "compute_loss", record_labels)
    monkeypatch.setattr(Student, "__call__", record_inputs)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes)).eval()
    data = [{"input_ids": torch.randint(4, (24, 8)), "attention_mask": torch.ones(24, 8, dtype=torch.long)}]
    nnslim.prune(model, data=data, val=data, layer={"*.up_proj": 8}, batch_size=4, force=True, **training)
    expected = {"labelled": 6, "user": 6} if uses_labels else {"user": 3, "generated": 3}
    assert +calls == expected


def test_sentence_encoder_learns_its_token_states(monkeypatch):
    from tests.helpers.huggingface import save_sentence_encoder

    output_ranks, compute_loss = set(), DistillationObjective.compute_loss

    def record_outputs(objective, outputs, targets):
        output_ranks.add(tuple(target.ndim for target in targets.soft_targets[: len(outputs)]))
        return compute_loss(objective, outputs, targets)

    monkeypatch.setattr(DistillationObjective, "compute_loss", record_outputs)
    save_sentence_encoder({"pooling_mode_mean_tokens": True})
    widths = {f"encoder.layer.{index}.intermediate.dense": 8 for index in range(2)}
    nnslim.prune("encoder", data="text.csv", layer=widths, stages=[str(RecipeStage(widths, [(3, 1)]))], force=True)
    assert output_ranks == {(2, 3)}


def test_lightly_pruned_student_trains_at_a_lower_rate(monkeypatch):
    rates, take_step = [], Soap.step
    monkeypatch.setattr(Soap, "step", lambda soap, gradients, lr: (rates.append(lr), take_step(soap, gradients, lr)))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 40), nn.ReLU(), nn.Linear(40, 2))
    torch.onnx.export(
        model, (torch.ones(2, 8),), "model.onnx", dynamic_axes={"x": [0]}, input_names=["x"], dynamo=False
    )
    samples = torch.randn(200, 8).numpy()
    for width in (10, 20, 35):
        nnslim.prune("model.onnx", data=samples, task="values", layer={"0": width}, stages=[f"0={width} 1@1"])
    assert rates == pytest.approx([rates[0], rates[0], rates[0] / 8])
