"""Checkpoints as training libraries write them, and results that those libraries can open."""

import copy
import os

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import nnslim

X = torch.randn(64, 8, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    def __init__(self, hidden=16, depth=1):
        super().__init__()
        self.fc1, self.norm, self.out = nn.Linear(8, hidden), nn.BatchNorm1d(hidden), nn.Linear(hidden, 3)

    def forward(self, x):
        return self.out(self.norm(self.fc1(x)).relu())


def build_net(seed=0, **options):
    torch.manual_seed(seed)
    return Net(**options).eval()


def prune_half(model, data=X, **options):
    return nnslim.prune(model, data=data, force=True, **{"pct": 0.5, "method": "l2", "repair": False} | options)


def load_content(content, into=None, **options):
    torch.save(content, "model.pt")
    return nnslim.load("model.pt", into=Net() if into is None else into, **options).eval()


def get_state(module, prefix=""):
    return dict(module.state_dict(prefix=prefix))


def build_averaged_state(module, update_count=5):
    return AveragedModel(module).state_dict() | {"n_averaged": torch.tensor(update_count)}


AVERAGED_CHECKPOINTS = {
    "timm": lambda raw, ema: {"state_dict": get_state(raw), "state_dict_ema": get_state(ema, "module.")},
    "AveragedModel": lambda raw, ema: {"model": get_state(raw), "model_ema": build_averaged_state(ema)},
    "basicsr": lambda raw, ema: {"params": get_state(raw), "params_ema": get_state(ema)},
    "nested": lambda raw, ema: {"model": get_state(raw), "ema": {"module": get_state(ema), "updates": 9}},
    "callback": lambda raw, ema: {"state_dict": get_state(raw), "callbacks": {"EMACallback": {"w": get_state(ema)}}},
    "list": lambda raw, ema: {"model": get_state(raw), "ema": {"decay": 0.9, "shadow_params": list(ema.parameters())}},
    "ema-pytorch": lambda raw, ema: {"ema": get_state(raw, "online_model.") | get_state(ema, "ema_model.")},
    "prefixes": lambda raw, ema: {"state_dict": get_state(raw, "model.") | get_state(ema, "model_ema.module.")},
    "beside the weights": lambda raw, ema: get_state(raw) | get_state(ema, "ema."),
    "buffers without dots": lambda raw, ema: (
        get_state(raw, "model.")
        | {"model_ema." + name.replace(".", ""): value for name, value in ema.named_parameters()}
    ),
    "gan": lambda raw, ema: {"g": get_state(raw), "d": get_state(Net(4)), "g_ema": get_state(ema)},
    "modules": lambda raw, ema: {"model": raw, "ema": ema},
    "mmengine swaps them": lambda raw, ema: {
        "state_dict": get_state(ema),
        "ema_state_dict": get_state(raw, "module.") | {"steps": torch.tensor(9)},
    },
    "never updated": lambda initial, trained: {"model": get_state(trained), "swa": build_averaged_state(initial, 0)},
}


@pytest.mark.parametrize("layout", AVERAGED_CHECKPOINTS)
def test_weights_for_deployment_are_selected(layout):
    other, expected = build_net(0), build_net(1)
    assert load_content(AVERAGED_CHECKPOINTS[layout](other, expected))(X).equal(expected(X))


def test_average_of_trainable_parameters_is_completed_with_the_others():
    raw, expected = build_net(0), build_net(0)
    raw.norm.running_mean += 1
    expected.norm, expected.out = raw.norm, build_net(1).out
    assert load_content({"model": get_state(raw), "ema": get_state(expected.out, "out.")})(X).equal(expected(X))


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"ema_fast": get_state(Net()), "ema_slow": get_state(Net())}, "model, ema_fast.*ema_slow"),
        ({"ema": [torch.zeros(3, 16), torch.zeros(3)]}, "averaged weights in ema .* in model"),
        ({"adapter": {"fc1.lora_A.weight": torch.zeros(2, 8)}}, "LoRA adapter .adapter.fc1.lora_A"),
        ({"model": get_state(Net(), "net.") | {"lora.0.down": torch.zeros(2, 8)}}, "LoRA adapter"),
        ({"model": get_state(Net()) | {"fc2.weight": torch.zeros(3, 3)}}, "also has fc2.weight"),
        ({"model": get_state(Net()) | {"temperature": torch.tensor(2.0)}}, "also has temperature"),
    ],
)
def test_weights_that_cannot_be_applied_are_named(entries, message):
    with pytest.raises(nnslim.NnslimError, match=message):
        load_content({"model": get_state(Net())} | entries)


def test_counters_and_loss_buffers_are_ignored():
    model = build_net()
    names = ("total_ops", "fc1.total_params", "global_step", "criterion.pos_weight", "train_acc.tp", "fc1.position_ids")
    assert load_content(get_state(model) | dict.fromkeys(names, torch.zeros(1)))(X).equal(model(X))


class MergingLinear(nn.Linear):
    """Adds an adapter to its weight in eval mode, as loralib does."""

    def train(self, mode=True):
        if self.training and not mode:
            self.weight.data += 1
        return super().train(mode)


def test_module_that_merges_in_eval_mode_is_not_modified():
    model = nn.Sequential(MergingLinear(8, 4), nn.ReLU(), nn.Linear(4, 2))
    weight = model[0].weight.clone()
    nnslim.evaluate(model, model, data=X, force=True)
    assert model[0].weight.equal(weight)


def test_half_precision_file_keeps_its_storage_and_the_class_keeps_its_dtype():
    def build_model():
        return nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 3))

    torch.save(build_model().half().state_dict(), "model.pt")
    output = prune_half("model.pt", arch=build_model).output
    assert {tensor.dtype for tensor in torch.load(output)["state_dict"].values()} == {torch.float16}
    assert nnslim.load(output)(X).dtype == nnslim.load(output, into=build_model())(X).dtype == torch.float32


class Wrapper(nn.Module):
    def __init__(self, hidden=16, depth=1):
        super().__init__()
        self.net, self.loss = Net(hidden), nn.CrossEntropyLoss(torch.ones(3))

    def forward(self, x):
        return self.net(x)


def save_lightning_checkpoint(model, **hyperparameters):
    optimizer = torch.optim.Adam(model.parameters())
    model(X).sum().backward()
    optimizer.step()
    weights = {"pytorch-lightning_version": "2.6.0", "state_dict": model.state_dict(), "epoch": 3, "classes": ["a"]}
    weights |= {"hyper_parameters": hyperparameters}
    torch.save(weights, "weights.ckpt")
    torch.save(weights | {"optimizer_states": [optimizer.state_dict()], "loops": {}}, "last.ckpt")


@pytest.mark.parametrize("arch", [Net, Wrapper])
def test_lightning_result_loads_from_its_hyperparameters(arch):
    save_lightning_checkpoint(Wrapper(256), hidden=256, depth=256)
    result = prune_half("last.ckpt", arch=arch)
    content = torch.load(result.output)
    assert content.keys() == torch.load("weights.ckpt").keys() | {"nnslim"}
    assert content["hyper_parameters"] == {"hidden": 128, "depth": 256}
    rebuilt = Wrapper(**content["hyper_parameters"]).eval()
    rebuilt.load_state_dict(content["state_dict"])
    for module in (result.module, nnslim.load(result.output, into=Wrapper()), nnslim.load(result.output, into=Net())):
        assert module.eval()(X).equal(rebuilt(X))
    assert result.file_bytes.before == pytest.approx(os.path.getsize("weights.ckpt"), rel=0.1)


class Scaled(Net):
    def __init__(self, hidden):
        super().__init__(hidden)
        self.scale = hidden**-0.5

    def forward(self, x):
        return super().forward(x) * self.scale


def test_hyperparameter_that_also_sets_a_scale_is_not_changed():
    save_lightning_checkpoint(Scaled(16), hidden=16)
    assert torch.load(prune_half("last.ckpt", arch=Scaled).output)["hyper_parameters"] == {"hidden": 16}


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_heads, self.qkv, self.proj = 4, nn.Linear(2, 24), nn.Linear(8, 3)

    def forward(self, x):
        q, k, v = self.qkv(x.view(-1, 4, 2)).unflatten(2, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4).unbind(0)
        return self.proj(nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class Split(nn.Module):
    def __init__(self):
        super().__init__()
        self.half_width, self.fc1, self.out = 8, nn.Linear(8, 16), nn.Linear(8, 3)
        self.gain = nn.Buffer(torch.linspace(1, 2, 8), persistent=False)

    def forward(self, x):
        value, gate = self.fc1(x).split((self.half_width, self.half_width), 1)
        return self.out(value * gate.sigmoid() * self.gain)


@pytest.mark.parametrize(("model_class", "layer"), [(Net, "fc1"), (Attention, "qkv"), (Split, "fc1")])
def test_checkpoint_of_further_training_loads_by_its_shapes(model_class, layer):
    model = nnslim.load(prune_half(model_class().eval(), layer=layer, output="slim.pt").output, into=model_class())
    model(X).square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    expected = model.eval()(X)
    content = {"state_dict": nn.ModuleDict({"net": model}).state_dict(), "epoch": 1}
    reloaded = load_content(content, model_class())
    assert reloaded(X).equal(expected) and load_content(reloaded.state_dict(), model_class())(X).equal(expected)
    assert nnslim.evaluate(model, "model.pt", arch=model_class, data=X, force=True).results[1].max_error == 0
    if model_class is not Split:  # safetensors has no place for the width in an attribute
        safetensors.torch.save_file(model.state_dict(), "model.safetensors")
        assert nnslim.load("model.safetensors", into=model_class()).eval()(X).equal(expected)


def test_smaller_kernel_is_not_mistaken_for_pruning():
    with pytest.raises(nnslim.NnslimError, match="another shape for weight"):
        load_content(nn.Conv1d(2, 4, 3).state_dict(), nn.Conv1d(2, 4, 5, padding=2))


class Head(nn.Conv2d):
    export = False

    def forward(self, features):
        predictions = super().forward(features).flatten(2)
        return predictions if self.export else (predictions, features)


class Detector(nn.Module):
    """Has the attributes and outputs of an Ultralytics model."""

    def __init__(self):
        super().__init__()
        self.yaml, self.stride, self.names = {}, torch.tensor([4.0]), {0: "cat"}
        self.model = nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.SiLU(), Head(16, 5, 1))

    def forward(self, x):
        return self.model(x)


def test_ultralytics_result_is_a_pickled_half_precision_module():
    ema = Detector().half().requires_grad_(False)
    torch.save({"model": None, "ema": copy.deepcopy(ema), "train_args": {"imgsz": 8}, "git": {}}, "best.pt")
    result = prune_half("best.pt", data=None, kind="conv", trust_code=True)
    content = torch.load(result.output, weights_only=False)
    assert content["train_args"] == {"imgsz": 8} and content["ema"] is None and "git" not in content
    assert content["model"].model[0].weight.dtype == torch.float16
    assert result.input_shapes == {"x": [1, 3, 8, 8]} and result.module.model[0].weight.requires_grad
    predictions, features = content["model"].float()(torch.rand(1, 3, 8, 8))
    assert predictions.shape == (1, 5, 4) and features.shape == (1, 8, 2, 2)


def test_frozen_ultralytics_module_gives_a_trainable_result():
    model = Detector().requires_grad_(False)
    pruned = prune_half(model, data=torch.rand(8, 3, 8, 8), kind="conv", task="values").module
    assert pruned.model[0].out_channels == 8 and pruned.model[0].weight.requires_grad
    assert not model.model[0].weight.requires_grad and not model.model[-1].export
