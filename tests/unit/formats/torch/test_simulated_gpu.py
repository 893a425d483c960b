"""GPU-only failure modes, simulated with the meta device and with kernels that mimic cuDNN."""

import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import nnslim
from nnslim.formats.loader import open_model_handler

aten = torch.ops.aten
X = np.random.default_rng(0).normal(size=(64, 5, 6)).astype("f")


class Kernels(TorchDispatchMode):
    def __init__(self, operator, kernel):
        super().__init__()
        self.operator, self.kernel, self.calls = operator, kernel, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls += func is self.operator
        return (self.kernel if func is self.operator else func)(*args, **kwargs or {})


def build_convolutions():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv1d(5, 16, 3), nn.ReLU(), nn.Conv1d(16, 2, 3)).eval()


def test_graph_runs_without_tf32():
    def simulate_tf32(*args):
        result = aten.convolution.default(*args)
        return result.bfloat16().float() if torch.backends.cudnn.conv.fp32_precision == "tf32" else result

    model = build_convolutions()
    graph, expected = open_model_handler(model).trace_graph({"input": X[:2]}), model(torch.from_numpy(X)).detach()
    with Kernels(aten.convolution.default, simulate_tf32) as kernels:
        assert not torch.allclose(model(torch.from_numpy(X)), expected, atol=1e-5)
        actual = graph.run([{"input": X}], ["output"])[0]["output"]
    assert kernels.calls == 4
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_out_of_memory_is_not_a_run_error():
    def raise_out_of_memory(*args):
        raise torch.OutOfMemoryError("CUDA out of memory")

    graph = open_model_handler(build_convolutions()).trace_graph({"input": X[:2]})
    with (
        Kernels(aten.convolution.default, raise_out_of_memory),
        pytest.raises(nnslim.NnslimError, match="--device cpu") as error,
    ):
        graph.run([{"input": X}], ["output"])
    assert not isinstance(error.value, nnslim.errors.RunError)


def test_recurrent_backward_uses_training_mode_without_dropout():
    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func is aten.gru.input and not args[6]:
                raise RuntimeError("cudnn RNN backward can only be called in training mode")
            return func(*args, **kwargs or {})

    model = nn.GRU(6, 8, 2, dropout=0.5, batch_first=True).eval()
    function = open_model_handler(model).trace_graph({"input": X[:2]}).to_differentiable(["output_0"], "cpu", False)
    with Spy():
        actual = function({"input": torch.from_numpy(X).requires_grad_()})[0]
    torch.testing.assert_close(actual, model(torch.from_numpy(X))[0])


class Positional(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.out = nn.Linear(6, 8), nn.Linear(8, 2)

    def forward(self, x):
        with torch.no_grad():
            x = x + torch.arange(6, device=x.device)
        return self.out(self.a(x).relu() + torch.ones(5, 1, device=x.device))


def test_no_grad_block_moves_to_device():
    function = open_model_handler(Positional()).trace_graph({"x": X[:2]}).to_differentiable(["output"], "meta", False)
    assert function({"x": torch.empty(3, 5, 6, device="meta")})[0].is_meta


def test_pt2_saved_on_gpu_loads_on_cpu():
    model, x = Positional().eval(), torch.from_numpy(X)
    torch.export.save(torch.export.export(model, (x,)), "cpu.pt2")
    with zipfile.ZipFile("cpu.pt2") as source, zipfile.ZipFile("gpu.pt2", "w") as target:
        for name in source.namelist():
            content = source.read(name).replace(b'"type": "cpu", "index": null', b'"type": "cuda", "index": 0')
            assert name.endswith(".json") or content == source.read(name)
            target.writestr(name, content)
    assert b"cuda" in b"".join(map(zipfile.ZipFile("gpu.pt2").read, source.namelist()))
    torch.testing.assert_close(nnslim.load("gpu.pt2")(x), model(x))
