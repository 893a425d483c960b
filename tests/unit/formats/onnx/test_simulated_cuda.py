"""ONNX Runtime's CUDA provider and its failure modes, simulated on the CPU."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper

from nnslim.errors import NnslimError, RunError
from nnslim.formats.onnx import runtime
from nnslim.formats.onnx.handler import OnnxHandler
from nnslim.formats.onnx.runtime import CPU_PROVIDER, CUDA_PROVIDER
from nnslim.graph.masks import PruningMask
from tests.helpers.builders import run_model, save_random_mlp

FEED = {"x": np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)}


@pytest.fixture
def gpu(monkeypatch):
    """Simulate a CUDA provider that needs its libraries preloaded, defaults to TF32, and can run out of memory."""
    state = SimpleNamespace(loaded=False, installed=True, fault=None, runs=[], uploads=0)
    to_value = ort.OrtValue.ortvalue_from_numpy

    class Session(ort.InferenceSession):
        def __init__(self, model, options=None, providers=(CPU_PROVIDER,), **rest):
            self.settings = providers[0][1] if providers[0][0] == CUDA_PROVIDER and state.loaded else None
            super().__init__(model, options, providers=[CPU_PROVIDER], **rest)

        def get_providers(self):
            return [CPU_PROVIDER] if self.settings is None else [CUDA_PROVIDER, CPU_PROVIDER]

        def run(self, names, feed):
            results = super().run(names, feed)
            if self.settings is None:
                return results
            if state.fault:
                raise ort.capi.onnxruntime_pybind11_state.RuntimeException(state.fault)
            state.runs.append(self.settings["device_id"])
            return [y * np.float32(1.002) if self.settings.get("use_tf32", 1) else y for y in results]

    def upload(array, device, number):
        assert device == "cuda" and state.loaded
        state.uploads += 1
        return to_value(array)

    monkeypatch.setattr(ort, "InferenceSession", Session)
    monkeypatch.setattr(ort, "get_available_providers", lambda: [CUDA_PROVIDER, CPU_PROVIDER])
    monkeypatch.setattr(ort, "preload_dlls", lambda: setattr(state, "loaded", state.installed))
    monkeypatch.setattr(ort.OrtValue, "ortvalue_from_numpy", upload)
    runtime._load_cuda.cache_clear()
    yield state
    runtime._load_cuda.cache_clear()


def test_graph_and_copies_run_on_gpu_without_tf32(gpu):
    source = OnnxHandler(save_random_mlp())
    graph = source.trace_graph(FEED, "cuda:1")
    for variant in (
        graph,
        graph.prune_units(PruningMask(graph.structure, {})),
        source.retrace_graph(graph, FEED, "cuda:1"),
    ):
        gpu.runs.clear()
        gpu.uploads = 0
        for actual in variant.run([FEED] * 3, ["y"]):
            np.testing.assert_allclose(actual["y"], run_model("model.onnx", FEED["x"]), rtol=1e-5)
        assert gpu.runs == [1] * 3 and gpu.uploads == 2  # the two larger weights, once for all feeds


def test_runtime_runs_on_gpu_without_tf32(gpu):
    (actual,) = OnnxHandler(save_random_mlp()).create_runtime("cuda")(FEED, ["y"])
    assert gpu.runs == [0]
    np.testing.assert_allclose(actual, run_model("model.onnx", FEED["x"]), rtol=1e-5)


def test_bfloat16_input_is_bound_as_bfloat16(gpu, monkeypatch):
    values = [helper.make_tensor_value_info(name, TensorProto.BFLOAT16, ["n", 4]) for name in "xy"]
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "graph", values[:1], values[1:])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), "model.onnx")
    bound_types, severities = [], []
    bind_output = ort.IOBinding.bind_output
    monkeypatch.setattr(ort.IOBinding, "bind_output", lambda binding, name, *_: bind_output(binding, name, "cpu"))
    monkeypatch.setattr(ort, "set_default_logger_severity", severities.append)
    monkeypatch.setattr(runtime, "_run_bound_session", lambda *args: bound_types.append(args[2]["x"].data_type()))
    runtime.OnnxRuntime(Path("model.onnx"), "cuda", threads=1).bind_feed(FEED)
    assert bound_types == ["tensor(bfloat16)"]
    assert severities == [runtime.ERROR_SEVERITY]  # the provider warns through the default logger


def test_missing_cuda_libraries_raise(gpu):
    gpu.installed = False
    with pytest.raises(NnslimError, match=r"^ONNX Runtime could not start.*--device cpu"):
        OnnxHandler(save_random_mlp()).create_runtime("cuda").bind_feed(FEED)
    assert OnnxHandler(Path("model.onnx")).create_runtime("cpu").bind_feed(FEED)()[0].shape == (5, 3)


@pytest.mark.parametrize(
    "fault",
    [
        "BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer of size 4096",
        "CUDA failure 2: out of memory ; GPU=0",
        "CUBLAS failure 3: CUBLAS_STATUS_ALLOC_FAILED",
    ],
)
def test_out_of_memory_is_not_a_run_error(gpu, fault):
    graph = OnnxHandler(save_random_mlp()).trace_graph(FEED, "cuda")
    gpu.fault = fault
    with pytest.raises(NnslimError, match="ran out of memory") as caught:
        graph.run([FEED], ["y"])
    assert not isinstance(caught.value, RunError)


@pytest.mark.skipif(CUDA_PROVIDER in ort.get_available_providers(), reason="has CUDA")
def test_missing_provider_blocks_only_benchmarking():
    source = OnnxHandler(save_random_mlp())
    actual = source.trace_graph(FEED, "cuda").run([FEED], ["y"])[0]["y"]
    np.testing.assert_allclose(source.create_runtime("cuda")(FEED, ["y"])[0], actual, rtol=1e-5)
    with pytest.raises(NnslimError, match="pip install onnxruntime-gpu"):
        source.create_runtime("cuda").bind_feed(FEED)
