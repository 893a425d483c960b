"""Selection of calibration samples."""

import numpy as np
import pytest

from nnslim.api.session import open_session
from nnslim.config.options import PruneOptions
from nnslim.model import load_model
from nnslim.pruning.calibration_samples import create_calibration_set
from tests.helpers.huggingface import WORDS, save_transformer


@pytest.mark.parametrize(
    ("family", "sample_count", "expected_counts"),
    [("gpt2", 6, {256: 2, 64: 8, 16: 32}), ("gpt2", 32, {256: 32}), ("bert", 8, {256: 8})],
)
def test_only_few_language_model_windows_are_mixed_with_prefixes(family, sample_count, expected_counts):
    save_transformer(family)
    tokens = np.random.default_rng(0).integers(3, len(WORDS), (60, 256))
    np.savez("tokens.npz", input_ids=tokens, attention_mask=np.ones_like(tokens))
    options = PruneOptions(data="tokens.npz", pct=0.5, force=True)
    with open_session(load_model(family, options), options) as session:
        context = session.context
        feeds = create_calibration_set(context.model, context.calibration_samples, [], sample_count, seed=0).feeds

    rows = [row for feed in feeds for row in feed["input_ids"]]
    lengths = [len(row) for row in rows]
    assert {length: lengths.count(length) for length in lengths} == expected_counts
    prefixes = {tuple(row[:16]) for row in rows}
    assert len(prefixes) == len(rows)
    calibration_tokens = context.model.batching.build_feed(context.calibration_samples)["input_ids"]
    assert len(calibration_tokens) < len(tokens)
    assert prefixes <= {tuple(row[:16]) for row in calibration_tokens}
