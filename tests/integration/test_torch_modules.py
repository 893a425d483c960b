"""Common patterns in user modules. The even units of `a` are zero, so pruning half of it preserves the outputs."""

import copy
import dataclasses
import io
import logging
import sys
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils import prune as masks

import nnslim

X = torch.randn(96, 6, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    def __init__(self, **attributes):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.out = nn.Linear(6, 16), nn.Linear(16, 3)
        with torch.no_grad():
            self.a.weight[::2] = self.a.bias[::2] = 0
        for name, part in attributes.items():
            setattr(self, name, part)
        self.eval()

    def compute_hidden(self, x):
        return self.a(x).relu()

    def forward(self, x):
        return self.out(self.compute_hidden(x))


def prune_half(model, data=X, **options):
    options = {"layer": "a", "pct": 0.5, "method": "l2", "repair": False} | options
    return nnslim.prune(model, data=data, force=True, **options)


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


class TrainingHead(Net):
    def forward(self, x):
        hidden = self.compute_hidden(x)
        if self.training:
            hidden = hidden + 0 * torch.randn_like(hidden)
        return (self.out(hidden), self.aux(hidden)) if self.training else self.out(hidden)


class Flagged(Net):
    def forward(self, x, value=False):
        return (self.aux if value else self.out)(self.compute_hidden(x))


class Branching(Net):
    def forward(self, x):
        return (self.aux if x.abs().max() > 100 else self.out)(self.compute_hidden(x))


class Stashing(Net):
    def forward(self, x):
        self.latest = self.aux(hidden := self.compute_hidden(x))
        return self.out(hidden)


@pytest.mark.parametrize(
    ("kind", "call"),
    [
        (TrainingHead, lambda m: m.train()(X)[1]),
        (Flagged, lambda m: m(X, value=True)),
        (Branching, lambda m: m(X * 1000)),
        (Stashing, lambda m: (m(X), m.latest)),
    ],
)
def test_head_on_untraced_path_is_pruned_and_counted(kind, call):
    model = kind(aux=nn.Sequential(nn.Linear(16, 10), nn.ReLU(), nn.Linear(10, 2)))
    result = prune_half(model, layer=None)
    assert [layer.name for layer in result.layers] == ["a"]  # no metric covers the head's own units
    assert (result.params.before, result.params.after) == (count_parameters(model), count_parameters(result.module))
    assert result.multiply_adds.before == 6 * 16 + 16 * 3
    torch.testing.assert_close(call(result.module), call(model))


def test_head_on_untraced_path_is_reconstructed():
    model = Flagged(a=nn.Linear(6, 16), aux=nn.Linear(16, 2))
    results = [prune_half(model, repair=repair).module for repair in (False, True)]
    sliced, repaired = ((module(X, True) - model(X, True)).norm() for module in results)
    assert repaired < 0.8 * sliced


@pytest.mark.parametrize("columns", [16, 20], ids=["alone", "joined to other values"])
def test_unexecuted_layer_raises_and_suggested_fixes_work(columns):
    model = Net(critic=nn.Linear(columns, 1))
    with pytest.raises(nnslim.NnslimError, match=r"critic did not run.*remove it.*-o model\.pt2"):
        prune_half(model)
    result = prune_half(model, output="model.pt2")
    assert result.params.before == count_parameters(model)
    assert result.params.after == count_parameters(torch.export.load("model.pt2").module())
    del model.critic
    assert prune_half(model).module.a.out_features == 8


def test_unexecuted_layer_narrower_than_pruned_width_is_kept():
    result = prune_half(Net(spare=nn.Linear(3, 2)))
    assert result.params.after == count_parameters(result.module) and result.module.spare.in_features == 3


def test_width_hardcoded_in_training_mode_raises():
    class Model(Net):
        def forward(self, x):
            return self.out(self.compute_hidden(x).view(-1, 16) if self.training else self.compute_hidden(x))

    with pytest.raises(nnslim.NnslimError, match="in training"):
        prune_half(Model())


@pytest.mark.parametrize(
    "test",
    [lambda x: x.max() > 100, lambda x: x.max().item() > 100, lambda x: not torch.equal(x, x.clamp(max=100))],
    ids=["tensor", "item", "equal"],
)
def test_data_dependent_branch_is_preserved_and_not_exported(test):
    class Model(Net):
        def forward(self, x):
            return super().forward(x / 255 if test(x) else x)

    model = Model()
    with pytest.raises(nnslim.NnslimError, match=r"one side only; write a \.pt file"):
        prune_half(model, output="model.onnx")
    small = nnslim.load(prune_half(model, output="model.pt").output, into=Model())
    torch.testing.assert_close([small(X), small(255 * X)], [model(X), model(255 * X)])


@dataclasses.dataclass
class Prediction:
    probabilities: torch.Tensor
    note: str = "fine"


class Checked(Net):
    def forward(self, x):
        assert not x.isnan().any()
        return Prediction(torch.distributions.Categorical(logits=super().forward(x)).probs)


def test_assertions_distributions_and_dataclasses_are_traced():
    model = Checked()
    torch.testing.assert_close(prune_half(model).module(X).probabilities, model(X).probabilities)
    session = onnxruntime.InferenceSession(prune_half(model, output="model.onnx").output)
    actual = session.run(["probabilities"], {"x": X.numpy()})[0]
    np.testing.assert_allclose(actual, model(X).probabilities.detach(), atol=1e-6)


def test_distribution_output_is_supported():
    class Model(Net):
        def forward(self, x):
            return torch.distributions.Normal(super().forward(x), 1.0)

    torch.testing.assert_close(prune_half(Model()).module(X).mean, Model()(X).mean)


@pytest.mark.parametrize("output", [None, "model.pt2"])
def test_dict_input_is_passed_as_one_argument(output):
    class Model(Net):
        def forward(self, batch):
            return super().forward(torch.cat([batch[key] for key in ("left", "right")], 1))

    batch = {"right": X[:, 4:], "left": X[:, :4]}
    result = prune_half(Model(), batch, output=output)
    small = torch.export.load(output).module() if output else result.module
    torch.testing.assert_close(small(batch), Model()(batch))


def test_width_attribute_is_updated_and_unrelated_attribute_is_not():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net, self.width, self.steps = Net(), 16, 16

        def forward(self, x):
            return self.net.out(self.net.compute_hidden(x).view(-1, self.width)) / self.steps

    small = prune_half(Model(), layer="net.a").module
    assert (small.width, small.steps) == (8, 16)


def test_literal_width_raises_and_pt2_output_is_trainable():
    class Model(Net):
        def forward(self, x):
            return self.out(self.compute_hidden(x).contiguous().view(-1, 16))

    with pytest.raises(nnslim.NnslimError, match=r"-o model\.pt2"):
        prune_half(Model())
    small = torch.export.load(prune_half(Model(), output="model.pt2").output).module()
    small(X).sum().backward()
    assert small.a.weight.grad.shape == (8, 6)


@pytest.mark.parametrize("normalize", [nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_spectral_norm_is_preserved(normalize):
    def build():
        return Net(out=normalize(nn.Linear(16, 3)))

    model = build()
    small = nnslim.load(prune_half(model, output="model.pt").output, into=build())
    assert small.out.in_features == 8
    torch.testing.assert_close(small(X), model(X))


@pytest.mark.parametrize("save_module", [False, True], ids=["state dict", "module"])
def test_torch_prune_masks_in_checkpoint_are_applied(save_module):
    model = Net()
    masks.l1_unstructured(model.out, "weight", 0.5)
    torch.save(model if save_module else model.state_dict(), "masked.pt")
    torch.testing.assert_close(prune_half("masked.pt", arch=Net).module(X), model(X))


def test_checkpoint_inside_zip_is_loaded(cli):
    model = Net()
    with zipfile.ZipFile("agent.zip", "w") as archive:
        archive.writestr("data", "{}")
        for name, content in {"policy": model.state_dict(), "policy.optimizer": {"state": {}}, "more": {}}.items():
            torch.save(content, buffer := io.BytesIO())
            archive.writestr(f"{name}.pth", buffer.getvalue())
    assert "--arch" in cli("analyze agent.zip").error
    torch.testing.assert_close(prune_half("agent.zip", arch=Net).module(X), model(X))


class Adapting(Net):
    def forward(self, x):
        self.calls += 1
        self.mean.lerp_(x.mean(0), 0.5)
        with torch.no_grad():
            self.out.bias.mul_(0.9)
        return super().forward(self.observer(x) - self.mean)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("job", ["analyze", "bench", "evaluate", "prune"])
def test_stateful_module_is_not_mutated(job):
    model = Adapting(calls=0, mean=nn.Buffer(torch.ones(6)), observer=nn.BatchNorm1d(6)).train()
    state, seed = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    if job == "evaluate":
        assert nnslim.evaluate(model, model, data=X, force=True).results[1].max_error == 0
    elif job == "prune":
        small = prune_half(model).module
        assert small.calls == 0 and small.mean.equal(state["mean"]) and small.out.bias.equal(state["out.bias"])
    else:
        getattr(nnslim, job)(model, input_shape="1,6", **({"repeat": 2} if job == "bench" else {}))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert model.training and model.calls == 0 and torch.get_rng_state().equal(seed)


@pytest.mark.parametrize("name", ["model.pt2", "model.onnx"])
def test_export_contains_no_local_path_or_sample(name):
    class Model(Net):
        def forward(self, x):
            with torch.no_grad():
                x = x * 2
            return super().forward(x)

    content = Path(prune_half(Model(), output=name).output).read_bytes()
    for directory in (Path(__file__).parent, Path(torch.__file__).parent, Path(nnslim.__file__).parent, Path.cwd()):
        assert str(directory).encode() not in content
    assert not any(row.numpy().tobytes() in content for row in X)


def test_concurrent_pruning_preserves_global_state():
    def get_global_state():
        backend = torch.backends.cudnn.conv.fp32_precision
        streams = sys.stdout, sys.stderr
        return streams, logging.root.manager.disable, list(warnings.filters), torch.get_num_threads(), backend

    def prune_checkpoint(number):
        torch.save(Net().state_dict(), name := f"model{number}.pt")
        return prune_half(name, arch=Net).params.after

    prune_checkpoint(0)  # importing a library may add warning filters
    before = get_global_state()
    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(prune_checkpoint, range(1, 5))) == {83}
    nnslim.bench(Net(), repeat=2, threads=2)
    assert get_global_state() == before
