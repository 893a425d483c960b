"""Defaults for fine-tuning."""

from nnslim.pipeline.finetune import compute_penalty_epochs


def test_default_epochs_decrease_with_sample_count():
    assert [compute_penalty_epochs(sample_count) for sample_count in (100, 50_000, 10**7)] == [30, 10, 3]
