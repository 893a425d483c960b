"""The accelerator path without a GPU: "meta" is a separate device with no values, and "cpu:0" has values."""

import gc
import math
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from nnslim.formats import tensor_executor
from nnslim.formats.onnx.handler import OnnxHandler
from nnslim.formats.tensor_executor import TensorExecutor
from nnslim.graph.masks import PruningMask
from nnslim.pruning.reconstruction import LayerReconstructor, PendingReconstruction
from tests.helpers.devices import CopyCounter, create_activation_cache, create_image_feeds, trace_residual_network
from tests.helpers.onnx_graphs import FIRST, LAST, make_node, make_weights, sample_normal, save_graph

FEEDS = create_image_feeds()


@pytest.fixture(scope="module", params=["torch", "onnx"])
def traced_model(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(tmp_path_factory.mktemp("model"))
        return trace_residual_network(request.param, "cpu")


@pytest.fixture
def network(traced_model):
    """A copy of the network with nothing uploaded."""
    return traced_model.network.replace_tensors({})


def count_weights(network):
    structure = network.structure
    names = {*structure.parameters, *(name for _, *pair in structure.batch_norm_statistics for name in pair)}
    return sum(math.prod(structure.shapes[name]) for name in names)


def count_copies(executor, feeds):
    with CopyCounter() as counter:
        executor.run(feeds, executor.network.flow.outputs)
    return sum(counter.uploaded_sizes), sum(counter.downloaded_sizes)


def test_calibration_pass_copies_no_weights_or_activations(traced_model, network):
    cache = create_activation_cache(replace(traced_model, network=network, device="meta"), FEEDS)

    def run_calibration_pass():
        runner = cache.create_runner(network)
        with CopyCounter() as counter:
            for layer in cache.input_views:
                batches = cache.collect_activations(runner, layer, None)
                assert all(batch.x.is_meta for batch in batches) and cache.get_weight_matrix(layer).is_meta
        return counter

    first_pass = run_calibration_pass()
    assert first_pass.uploaded_sizes and not first_pass.downloaded_sizes
    assert sum(first_pass.uploaded_sizes) <= 2 * count_weights(network)  # as stored, and as matrices
    second_pass = run_calibration_pass()
    assert second_pass.uploaded_sizes == second_pass.downloaded_sizes == []


def test_only_written_weight_is_uploaded_again(network):
    feeds = TensorExecutor(network, "meta").upload_feeds(FEEDS)
    assert count_copies(TensorExecutor(network, "meta"), feeds) == (count_weights(network), 0)
    assert count_copies(TensorExecutor(network, "meta"), feeds) == (0, 0)
    name = network.structure.layers[-1].weight.tensor
    network.write_tensor(name, 2 * network.read_tensor(name))
    assert count_copies(TensorExecutor(network, "meta"), feeds) == (network.read_tensor(name).size, 0)


def test_results_beyond_budget_move_to_host(network, monkeypatch):
    name = network.structure.layers[0].output
    expected = [values[name] for values in network.run(FEEDS, [name])]
    monkeypatch.setattr(tensor_executor, "MAX_RESIDENT_BYTES", 2 * expected[0].nbytes)
    actual = [values[name] for values in TensorExecutor(network, "cpu:0").run(FEEDS, [name])]
    assert [type(value) for value in actual] == [torch.Tensor, torch.Tensor, np.ndarray]
    np.testing.assert_allclose(np.stack(actual), expected, atol=1e-5)


def test_least_recently_used_network_is_evicted(network, monkeypatch):
    weight_count = count_weights(network)
    monkeypatch.setattr(tensor_executor, "MAX_WEIGHT_BYTES", 2 * 4 * weight_count)
    executors = [TensorExecutor(network.replace_tensors({}), "meta") for _ in range(3)]
    feeds = executors[0].upload_feeds(FEEDS[:1])
    uploaded_counts = [count_copies(executors[index], feeds)[0] for index in (0, 1, 0, 2, 0, 1)]
    assert uploaded_counts == [weight_count, weight_count, 0, weight_count, 0, weight_count]


def test_weights_beyond_budget_are_not_uploaded(network, monkeypatch):
    monkeypatch.setattr(tensor_executor, "MAX_WEIGHT_BYTES", 4 * count_weights(network) - 1)
    (name,) = network.flow.outputs
    with CopyCounter() as counter:
        actual = TensorExecutor(network, "meta").run_to_host(FEEDS[:1], [name])[0][name]
    assert counter.uploaded_sizes == []
    np.testing.assert_array_equal(actual, network.run(FEEDS[:1], [name])[0][name])


def test_cache_does_not_keep_network_alive(traced_model):
    network = traced_model.network.replace_tensors({})
    TensorExecutor(network, "meta").run(FEEDS[:1], network.flow.outputs)
    reference = weakref.ref(network)
    del network
    gc.collect(1)
    assert reference() is None


def test_reconstruction_matches_host(traced_model, monkeypatch):
    network = traced_model.network
    groups = [group for group in network.structure.groups if group.size == 12]
    mask = PruningMask(network.structure, {group: np.arange(7) for group in groups})
    assert len(groups) == 2

    def reconstruct_and_predict(device):
        model = replace(traced_model, device=device)
        reconstructor = LayerReconstructor(create_activation_cache(model, FEEDS), {}, None, validate_damping=False)
        pruned = reconstructor.reconstruct_layers(PendingReconstruction(mask, network.prune_units(mask)))
        return model.create_predictor(pruned).predict_first_output(model.example)

    expected = reconstruct_and_predict("cpu")
    monkeypatch.delattr(type(network), "run")
    np.testing.assert_allclose(reconstruct_and_predict("cpu:0"), expected, atol=1e-4)


@pytest.mark.parametrize(
    "nodes",
    [
        [FIRST, make_node("Relu", "h", "a"), make_node("Mul", "a a", "r"), LAST],
        [FIRST, make_node("RandomNormalLike", "h", "noise"), make_node("Add", "h noise", "r"), LAST],
        [FIRST, make_node("TopK", "h k", "r indices"), LAST],
    ],
    ids=["torch form", "random operator", "no torch form"],
)
def test_onnx_operators_match_host(nodes):
    save_graph(nodes, make_weights(k=np.array([16])))
    feeds = [{"x": x} for x in sample_normal(2, 5, 6)]
    network = OnnxHandler(Path("model.onnx")).trace_graph(feeds[0])
    executor = TensorExecutor(network, "cpu:0")
    actual = executor.run(executor.upload_feeds(feeds), ["y"])
    for actual_values, expected_values in zip(actual, network.run(feeds, ["y"]), strict=True):
        np.testing.assert_allclose(actual_values["y"].numpy(), expected_values["y"], atol=1e-5)
