"""Calibration, reconstruction, the proxy and scoring with tensors that stay on the GPU."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch

import nnslim
from nnslim.api.prune_export import PruneExporter
from nnslim.calibration import activation_cache
from nnslim.calibration.moments import InputMoments
from nnslim.formats import tensor_executor
from nnslim.formats.onnx.runtime import CPU_PROVIDER
from nnslim.formats.tensor_executor import TensorExecutor
from tests.gpu.test_device_parity import DEVICE, FORMATS, NETWORKS, ON_GPU, build_model_and_data
from tests.helpers.devices import CopyCounter, create_activation_cache, create_image_feeds, trace_residual_network

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (ON_GPU and torch.cuda.is_available()), reason="needs a GPU and a CUDA build of torch"),
]


@pytest.fixture
def host_fallbacks(monkeypatch):
    """Record the outputs that a `TensorExecutor` requests from `ModelGraph.run`."""
    fallbacks = []
    run_on_host = TensorExecutor._run_on_host

    def record_fallback(executor, feeds, output_names):
        fallbacks.append(output_names)
        return run_on_host(executor, feeds, output_names)

    monkeypatch.setattr(TensorExecutor, "_run_on_host", record_fallback)
    return fallbacks


def compute_covariances(cache):
    runner = cache.create_runner(cache.network)
    return [
        InputMoments(cache.collect_activations(runner, layer, None), True).covariance for layer in cache.input_views
    ]


@pytest.mark.parametrize("model_format", FORMATS)
def test_calibration_pass_copies_no_weights_or_activations(model_format):
    cache = create_activation_cache(trace_residual_network(model_format, DEVICE), create_image_feeds())
    compute_covariances(cache)
    with CopyCounter() as counter:
        assert all(covariance.is_cuda for covariance in compute_covariances(cache))
    assert counter.uploaded_sizes == []
    assert max(counter.downloaded_sizes, default=0) <= 2  # the sums of the row weights


@pytest.mark.parametrize("model_format", FORMATS)
@pytest.mark.parametrize("max_resident_bytes", [1 << 30, 0], ids=["resident", "on the host"])
def test_covariances_match_cpu(model_format, max_resident_bytes, monkeypatch, host_fallbacks):
    monkeypatch.setattr(tensor_executor, "MAX_RESIDENT_BYTES", max_resident_bytes)
    monkeypatch.setattr(activation_cache, "MAX_ROWS_PER_LAYER", 1000)  # both devices must sample the same rows
    model, feeds = trace_residual_network(model_format, "cpu"), create_image_feeds()
    expected = compute_covariances(create_activation_cache(model, feeds))
    actual = compute_covariances(create_activation_cache(replace(model, device=DEVICE), feeds))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5, check_device=False)
    assert host_fallbacks == []


@pytest.mark.parametrize("model_format", FORMATS)
@pytest.mark.parametrize("name", NETWORKS)
def test_search_stays_on_gpu_with_cpu_runtime(name, model_format, monkeypatch, host_fallbacks):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CPU_PROVIDER])
    model, data_options = build_model_and_data(name, model_format)
    result = nnslim.prune(model, max_params="70%", device=DEVICE, target_device="cpu", **data_options)
    assert host_fallbacks == []
    assert result.params.after <= 0.7 * result.params.before
    on_cpu = nnslim.evaluate(model, result.output or result.module, **data_options).results[1]
    assert result.score.loss == pytest.approx(on_cpu.loss, abs=0.01)


def test_slowdown_check_uses_cpu_runtime_without_target_device(monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CPU_PROVIDER])
    monkeypatch.setattr(PruneExporter, "_can_be_slower", lambda *_: True)
    model, data_options = build_model_and_data("resnet", "onnx")
    result = nnslim.prune(model, max_params="60%", device=DEVICE, **data_options)
    assert result.latency[1].provider == CPU_PROVIDER


@pytest.mark.parametrize("suffix", ["", ".onnx"])
@pytest.mark.parametrize("family", ["bert", "llama"])
def test_transformer_search_stays_on_gpu(family, suffix, host_fallbacks):
    from tests.helpers.huggingface import save_transformer

    save_transformer(family)
    rng = np.random.default_rng(0)
    mask = np.arange(12) < rng.integers(4, 13, (256, 1))
    data = {"input_ids": rng.integers(3, 64, mask.shape) * mask, "attention_mask": mask.astype(np.int64)}
    model = family
    if suffix:
        model = nnslim.prune(family, pct=0.1, data=[data], output="source.onnx").output
    result = nnslim.prune(model, max_params="80%", data=[data], val=[data], device=DEVICE, target_device="cpu")
    assert host_fallbacks == []
    assert result.params.after <= 0.8 * result.params.before
