"""PyTorch input and output file formats, and the checks made when loading them."""

import argparse
import copy
import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import nnslim
from nnslim.utils.hooks import load_hook
from tests.helpers.marks import mark_slow
from tests.helpers.wirings import WIRINGS, run_module, run_onnx

SOURCE = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.fc1, self.norm, self.out = nn.Linear(8, width), nn.BatchNorm1d(width), nn.Linear(width, 3)
        self.register_buffer("gain", torch.linspace(1, 2, width), persistent=False)
        self.register_buffer("offset", torch.ones(3), persistent=False)

    def forward(self, x):
        return self.out(self.norm(self.fc1(x)).relu() * self.gain) + self.offset
"""
ARCH = "net.py:Model"
X = torch.randn(200, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def Model():
    Path("net.py").write_text(SOURCE)
    torch.manual_seed(0)
    return load_hook(ARCH)


def build_sequential():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 3)).eval()


def prefix_state_dict(model, prefix):
    return {prefix + key: value for key, value in model.state_dict().items()}


def save_pt2(model, path="model.pt2", inputs=(X[:2],), dynamic=True):
    shapes = [{0: torch.export.Dim("batch")}] * len(inputs) if dynamic else None
    torch.export.save(torch.export.export(model, inputs, dynamic_shapes=shapes), path)
    return path


def make_training_checkpoint(model):
    optimizer = torch.optim.Adam(model.parameters())
    model(X).sum().backward()
    optimizer.step()
    return {
        "model": prefix_state_dict(model, "module."),
        "optimizer": optimizer.state_dict(),
        "scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [3]).state_dict(),
        "best": np.float64(0.5),
        "args": argparse.Namespace(width=24, rate=0.1, directory=Path("runs")),
    }


SAVED = {
    "module": lambda model: model,
    "training": make_training_checkpoint,
    "lightning": lambda model: {
        "state_dict": prefix_state_dict(model, "net._orig_mod.") | {"loss.weight": torch.ones(3)},
        "hyper_parameters": {"width": 24, "rate": 0.1},
        "callbacks": {"ModelCheckpoint": {"best_model_score": torch.tensor(0.5)}},
        "epoch": 3,
    },
    "module in a dict": lambda model: {"model": model, "epoch": 3},
}


@pytest.mark.parametrize("form", SAVED)
def test_checkpoint_supplies_weights_and_constructor_arguments(Model, form):
    model = Model(24).eval()
    torch.save(SAVED[form](model), "model.ckpt")
    assert nnslim.evaluate(model, "model.ckpt", arch=ARCH, data=X, force=True).results[1].max_error == 0
    result = nnslim.prune("model.ckpt", arch=ARCH, pct=0.5)
    assert result.output == "model.slim.ckpt"
    assert nnslim.load(result.output, into=Model(24)).fc1.out_features == 12
    assert nnslim.prune(result.output, arch=ARCH, keep=5).module.norm.num_features == 5


@pytest.mark.parametrize("name", ["model.pt", "model.safetensors", "model.pt2"])
def test_every_command_accepts_each_file_format(cli, Model, name):
    model = Model().eval()
    writers = {".pt": torch.save, ".safetensors": safetensors.torch.save_file, ".pt2": lambda *_: save_pt2(model)}
    writers[Path(name).suffix](model.state_dict(), name)
    np.savez("rows.npz", x=X.numpy())
    assert cli("analyze --json", name, "" if name.endswith("pt2") else f"--arch {ARCH}").json["params"] == 227
    output = cli("prune --pct 0.25 --data rows.npz --force --json").json["output"]
    assert output == name.replace(".", ".slim.")
    assert len(cli("bench --repeat 2 --json").json["results"]) == 2
    error = cli("eval --data rows.npz --force --json").json["results"][1]["max_error"]
    loaded = nnslim.load(output, into=None if name.endswith("pt2") else Model()).eval()
    assert loaded.fc1.weight.shape == (12, 8)
    assert (loaded(X) - model(X)).abs().max().item() == pytest.approx(error, abs=1e-4)


def test_state_dict_requires_arch(cli, Model):
    torch.save(Model().state_dict(), "model.pt")
    assert "--arch model.py:" in cli("analyze model.pt").error


def test_pickled_user_module_requires_arch_or_trust_code(cli, Model):
    torch.save(Model(), "model.pt")
    assert "--arch file.py:Model" in cli("analyze model.pt").error
    assert cli("analyze model.pt --trust-code").code == 0


def test_mismatched_weight_shapes_are_rejected(cli, Model):
    torch.save(Model(24).state_dict(), "model.pt")
    assert "another shape for fc1.weight" in cli("analyze model.pt --arch", ARCH).error


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_is_rejected_with_remedy(cli):
    torch.jit.trace(build_sequential(), X).save("model.pt")
    assert "TorchScript" in (error := cli("analyze model.pt").error) and "--arch" in error


def test_output_loads_with_weights_only_in_new_process():
    torch.save(build_sequential(), "model.pt")
    result = nnslim.prune("model.pt", layer=["0=8", "inputs=5"])
    torch.save((X, result.module.eval()(X).detach()), "expected.pt")
    script = (
        "import torch; torch.load('model.slim.pt', weights_only=True); import nnslim;"
        "x, y = torch.load('expected.pt'); torch.testing.assert_close(nnslim.load('model.slim.pt')(x), y)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("suffix", [".pt", ".safetensors", ".pt2"])
def test_output_is_trainable_and_prunable(suffix):
    slim = nnslim.load(nnslim.prune(build_sequential(), keep=10, output=f"slim{suffix}").output).train()
    optimizer, losses = torch.optim.SGD(slim.parameters(), 0.05), []
    for _ in range(20):
        optimizer.zero_grad()
        (loss := (slim(X) - X[:, :3]).square().mean()).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.8 * losses[0]
    for source in (slim, f"slim{suffix}"):
        assert nnslim.prune(source, keep=4, input_shape="1,8", output=f"again{suffix}").layers[0].before == 10


@pytest.mark.parametrize("suffix", [".pt", ".pt2", ".onnx"])
def test_input_columns_can_be_selected_twice(suffix):
    model = build_sequential()
    with torch.no_grad():
        model[0].weight[:, [0, 3, 4, 6]] = 0
    first = nnslim.prune(model, layer="inputs=6", data=X, force=True, output=f"six{suffix}")
    second = nnslim.prune(first.output, layer="inputs=4", data=X, force=True, output=f"four{suffix}")
    assert second.params.after == second.params.before - 2 * 16
    actual = run_onnx(second.output, [X]) if suffix == ".onnx" else run_module(nnslim.load(second.output), [X])
    np.testing.assert_allclose(actual, run_module(model, [X]), atol=1e-3)


def get_data_pointers(module):
    plain = [value for part in module.modules() for value in vars(part).values() if isinstance(value, torch.Tensor)]
    return {tensor.data_ptr() for tensor in (*module.parameters(), *module.buffers(), *plain)}


@pytest.mark.parametrize("name", ["batch_norm", "weight_norm", "old_weight_norm", "into_lstm", "frozen", "own"])
def test_input_module_is_not_modified(Model, name):
    model, (samples,) = (
        (Model(), [X]) if name == "own" else (WIRINGS[name].build().train(), WIRINGS[name].make_inputs(50))
    )
    state, text = copy.deepcopy(model.state_dict()), repr(model)
    slim = nnslim.prune(model, kind="fc,conv", pct=0.5, data=samples, force=True).module
    assert model.training and repr(model) == text != repr(slim)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert not get_data_pointers(model) & get_data_pointers(slim)
    assert [p.requires_grad for p in slim.parameters()] == [p.requires_grad for p in model.parameters()]
    slim(samples).sum().backward()
    model(samples).sum().backward()


def test_tied_weights_stay_tied():
    wiring = WIRINGS["tied_embedding"]
    nnslim.prune(wiring.build(), layer="a=8", data=wiring.make_inputs(50), force=True, output="slim.safetensors")
    slim = nnslim.load("slim.safetensors", into=wiring.build())
    assert slim.a.weight is slim.out.weight and slim.a.embedding_dim == 8


def test_pickled_torch_transformer_needs_no_arch():
    torch.save(nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 32, batch_first=True), 2), "model.pt")
    result = nnslim.prune("model.pt", pct=0.5, input_shape="1,5,8")
    assert [layer.linear1.out_features for layer in nnslim.load(result.output).layers] == [16, 16]


@pytest.mark.parametrize("dynamic", [True, False], ids=["free batch", "fixed batch"])
@pytest.mark.parametrize(
    "name", ["plain_tensor", "heads_bmm", "two_in_two_out", *map(mark_slow, ["tied", "resizing", "embedding"])]
)
def test_ordinary_pt2_files_are_accepted(name, dynamic):
    wiring = WIRINGS[name]
    model, samples = wiring.build_zeroed()[0], wiring.make_inputs(2)
    result = nnslim.prune(save_pt2(model, inputs=samples, dynamic=dynamic), layer=wiring.layer, pct=0.25, repair=False)
    assert result.output == "model.slim.pt2"
    assert len(run_module(torch.export.load(result.output).module(), samples)) == len(run_module(model, samples))
    assert nnslim.analyze(result.output).params == result.params.after


class Touch:
    """Unpickling this creates a file."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def serialize_item(item, **options):
    torch.save(item, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def rewrite_archive(path, edit):
    with zipfile.ZipFile(path) as archive:
        members = {name: edit(name, archive.read(name)) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "old layout"])
@pytest.mark.parametrize("arch", ["", f"--arch {ARCH}"], ids=["alone", "with arch"])
def test_checkpoint_with_unsafe_pickle_is_rejected(cli, Model, tmp_path, arch, zipped):
    content = {"state_dict": Model().state_dict(), "note": Touch(tmp_path / "created")}
    Path("model.pt").write_bytes(serialize_item(content, _use_new_zipfile_serialization=zipped))
    assert "refused" in cli("prune model.pt --pct 0.5", arch).error
    with pytest.raises(nnslim.NnslimError, match="--trust-code"):
        nnslim.load("model.pt", into=Model())
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize("member_directory", ["sample_inputs", "weights"])
def test_pt2_with_unsafe_pickle_is_rejected(cli, tmp_path, member_directory):
    def inject_pickle(name, content):
        if f"/{member_directory}/" not in name:
            return content
        if name.endswith(".json"):
            return content.replace(b'"use_pickle": false', b'"use_pickle": true')
        return serialize_item(Touch(tmp_path / "created"))

    rewrite_archive(save_pt2(build_sequential()), inject_pickle)
    assert "--trust-code" in cli("analyze model.pt2").error
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize("suffix", [".pt", ".safetensors", ".pt2"])
@pytest.mark.parametrize(
    "corrupt",
    [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b"version https://git-lfs\n", lambda b: b[:40] + b[90:]],
    ids=["empty", "truncated", "text", "gap"],
)
def test_corrupted_file_prints_one_line(cli, suffix, corrupt):
    path = Path(nnslim.prune(build_sequential(), keep=8, method="l2", repair=False, output=f"model{suffix}").output)
    path.write_bytes(corrupt(path.read_bytes()))
    assert path.name in cli("analyze", path).error


@pytest.mark.parametrize(
    "change",
    [{"version": 2}, {"sizes": [1]}, {"sizes": {"0": {"in_features": None}}}, {"blueprint": {"class": "Other"}}],
    ids=["version", "sizes", "one size", "blueprint"],
)
def test_corrupted_header_prints_one_line(cli, change):
    content = torch.load(nnslim.prune(build_sequential(), keep=8, output="model.pt").output)
    torch.save(content | {"nnslim": json.dumps(json.loads(content["nnslim"]) | change)}, "model.pt")
    assert "model.pt" in cli("analyze model.pt").error


@pytest.mark.parametrize("content", [[1, 2], {"epoch": 3}, torch.ones(3)], ids=["list", "dict", "tensor"])
def test_file_without_weights_is_rejected(cli, content):
    torch.save(content, "model.pt")
    assert "no module and no state dict" in cli("analyze model.pt").error
