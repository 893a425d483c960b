"""Each error is triggered, and each remedy that its message suggests is applied and must succeed."""

import ast
import json
import re
import runpy
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, version_converter
from PIL import Image
from scipy.io import wavfile
from torch import nn

import nnslim
from tests.helpers.builders import (
    make_labelled_samples,
    make_random_layers,
    run_model,
    save_csv,
    save_mlp,
    save_random_mlp,
)
from tests.helpers.huggingface import save_transformer as save_folder
from tests.helpers.wirings import export_onnx

HALF, ROWS = "prune model.onnx --pct 0.5", "--data rows.csv --target label"
QUICK, EVAL, SEARCH = f"{HALF} --method l2 --no-repair", f"eval model.onnx {ROWS}", f"prune model.onnx {ROWS}"
X = np.random.default_rng(0).normal(size=(300, 4)).astype("f")
CODE = """
import numpy as np
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, width=20):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(4, width), nn.Linear(width, 3)
    def forward(self, x):
        return self.fc2(self.fc1(x).relu())

class Sized(Net):
    def __init__(self, hidden):
        super().__init__(hidden)

def narrow(): return Net(5)
def built(): return Sized(20)
def text(): return "no module"
def flat(image): return np.asarray(image, "f").ravel()[:4] / 255
def whole(image): return np.asarray(image, "f")
def planes(image): return whole(image).T
def resized(image): return whole(image.resize((4, 4)))
def first(image): return {"x": flat(image), "other": flat(image)}
def both(image): return {"x": flat(image), "extra": flat(image)}
def clip(samples, rate): return samples[:4]
def score(predict): return float(np.mean(predict(np.ones((2, 4), "f"))))
def loss(output, labels): return nn.functional.cross_entropy(output, labels)
def constant(output, labels): return torch.ones(())
"""


class Two(nn.Module):
    """Accepts an optional second input, and has a second output if `second` is given."""

    def __init__(self, second=None):
        super().__init__()
        self.fc1, self.fc2, self.fc3, self.second = nn.Linear(4, 20), nn.Linear(20, 3), nn.Linear(20, 5), second

    def forward(self, x, extra=None):
        hidden = self.fc1(x if extra is None else x + extra).relu()
        return (self.fc2(hidden), self.second(self.fc3(hidden))) if self.second else self.fc2(hidden)


class Joined(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.out = nn.Linear(4, 20), nn.Linear(4, 20), nn.Linear(20, 3)

    def forward(self, x):
        return self.out(self.a(x).relu() * self.b(x))


def export_module(model, *shapes, path="model.onnx", dynamic_axes=None):
    torch.manual_seed(0)
    export_onnx(model.eval(), tuple(torch.randn(2, *shape) for shape in shapes), path, dynamo=False)
    saved = onnx.load(path)
    for value in saved.graph.input:
        for axis in dynamic_axes or ():
            value.type.tensor_type.shape.dim[axis].dim_param = f"{value.name}{axis}"
    onnx.save(saved, path)


def save_two_output_model(second=torch.tanh):
    export_module(Two(second), (4,), path="two.onnx")
    model = onnx.load("two.onnx")
    for value, name in zip(model.graph.output, ("y", "z"), strict=True):
        model.graph.node.append(helper.make_node("Identity", [value.name], [name]))
        value.name = name
    onnx.save(model, "two.onnx")
    predictions = run_model("two.onnx", X)
    save_csv("two.csv", X, (predictions - predictions.mean(0)).argmax(1))


def make_onnx_edit(change, path="model.onnx"):
    def apply_edit():
        change(model := onnx.load(path))
        onnx.save(model, path)

    return apply_edit


def make_node_appender(operator, domain="", **attributes):
    def append(model):
        model.graph.node[-1].output[0] = "last"
        model.graph.node.append(helper.make_node(operator, ["last"], ["y"], domain=domain, **attributes))
        model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))

    return make_onnx_edit(append)


def make_writer(path, text):
    return lambda: Path(path).write_text(text)


def make_replacer(path, old, new):
    return lambda: Path(path).write_text(Path(path).read_text().replace(old, new, 1))


def save_images(*names, side=4):
    for number, name in enumerate(names):
        Path("photos", name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.default_rng(number).integers(255, size=(side, side, 3), dtype="B")).save(
            f"photos/{name}"
        )


def save_three_images():
    save_images("a.png", "b.png", "c.png")


def save_image_processor():
    save_three_images()
    export_module(nn.Sequential(nn.Flatten(), nn.Linear(48, 8), nn.ReLU(), nn.Linear(8, 2)), (3, 4, 4))
    Path("processor").mkdir()
    Path("processor/preprocessor_config.json").write_text('{"image_processor_type": "ViTImageProcessor", "size": 4}')


def save_state_dict():
    torch.save(runpy.run_path("code.py")["Net"]().state_dict(), "state.pt")


def save_whole_module():
    torch.save(Two(), "whole.pt")


def save_frozen_module():
    model = nn.Sequential(nn.Linear(4, 20).requires_grad_(False), nn.ReLU(), nn.Linear(20, 3))
    model[2].weight.requires_grad_(False)
    torch.save(model, "whole.pt")


class Branching(Two):
    def forward(self, x):
        y = self.fc2(self.fc1(x).relu())
        return y + x[9, 0] if len(x) > 9 else -y


def save_branching_model():
    export_module(torch.jit.script(Branching()), (4,))


def save_torchscript():
    save_state_dict()
    torch.jit.script(nn.Sequential(nn.Linear(4, 3))).save("script.pt")


def save_bert():
    save_folder("bert")


def save_bert_without_tokenizer():
    save_bert()
    shutil.copytree("bert", "hub/tokens")
    for file in Path("bert").glob("tokenizer*"):
        file.unlink()


def save_chats():
    save_folder("llama")
    shutil.copytree("llama", "chatty")
    Path("chatty/chat_template.jinja").write_text("{% for m in messages %}{{ m.content }} {% endfor %}")
    Path("chats.jsonl").write_text((json.dumps({"messages": [{"role": "user", "content": "w1 w2 w3"}]}) + "\n") * 9)


def save_text_labels(among=3):
    x, labels = make_labelled_samples("model.onnx", 600)
    save_csv("rows.csv", x[labels < among], np.array(["one", "two", "six"])[labels[labels < among]])


def write_staged_recipe():
    Path("plan.yaml").write_text("version: 2\nlayer: {fc1: 10}\nstages: [fc1=10 2@0.5]")


def make_case(fragment, command, *remedies, setup=None, id=None):
    """Return a case. A remedy is extra options, an "OLD => NEW" edit of `command`, or a function that fixes files."""
    return pytest.param(fragment, command, remedies, setup, id=id or fragment)


BERT, TWO, IMAGE_DATA = (
    "prune bert --method l2 --no-repair",
    "eval two.onnx --data two.csv --force",
    "--data photos --force",
)
APPEND_BINARIZER = make_node_appender("Binarizer", "ai.onnx.ml")
CASES = [
    # Amounts and options
    make_case("neither a count nor a fraction", f"{SEARCH} --max-params few", "few => 200", "few => 50%"),
    make_case("greater than 1", QUICK.replace("0.5", "60"), "60 => 60%", "60 => 0.6"),
    make_case("Give a ratio between", QUICK.replace("0.5", "0"), "pct 0 => pct 0.6"),
    make_case("is not a ratio", QUICK.replace("0.5", "half"), "half => 60%"),
    make_case("Pass an integer", "prune model.onnx --no-repair --layer fc1=0", "=0 => =1"),
    make_case("not a duration", f"{HALF} {ROWS} --time soon", "soon => 0.1s"),
    make_case("out of range. Give", f"{QUICK} --round-to 0", "to 0 => to 1"),
    make_case("out of range. Give more than", f"{HALF} {ROWS} --epochs 1 --lr 0", "lr 0 => lr 0.001"),
    make_case("Give at least 0.5", f"{SEARCH} --max-loss 9 --confidence 2", "ence 2 => ence 0.5"),
    make_case("Choose from recon", f"{HALF} --no-repair --method best", "best => l2"),
    make_case("There is no device", f"{QUICK} --device gpu", "gpu => cpu"),
    make_case("PyTorch sees no GPU", f"{QUICK} --device cuda:99", "cuda:99 => cpu"),
    make_case("but there is none. Pass --data", f"{QUICK} --target label", "--data rows.csv"),
    make_case("Further limits go in", f"{QUICK} {ROWS} --max-loss 99", "--max-loss 99 => --require loss<=99"),
    make_case("Specify how much", f"{SEARCH} --no-repair", "--pct 0.5", "--keep 8", "--layer fc1=8", "--max-loss 9"),
    make_case("decides how long", f"{HALF} {ROWS} --time 0.1s --epochs 1", "--epochs 1 => ", "--time 0.1s => "),
    make_case("reinitializes the weights", f"{HALF} {ROWS} --retrain", "--epochs 1"),
    make_case("strength of a penalty", f"{HALF} --lam 1 --no-repair", "--method trimmed"),
    make_case("is for training", f"{HALF} {ROWS} --lr 0.001", "--epochs 1", "--time 0.1s"),
    make_case("is not a limit", f"{EVAL} --require small", "small => loss<=1"),
    make_case("This command cannot require", f"{EVAL} --require speedup>=1", "speedup>=1 => score>=0"),
    make_case("this run does not measure", f"{EVAL} --require perplexity>=0", "perplexity => accuracy"),
    make_case("needs data to measure it on", f"{QUICK} --require loss<=99", ROWS),
    make_case(
        "needs data to measure the metric drop", "prune model.onnx --max-loss 9", ROWS, "--max-loss 9 => --pct 0.5"
    ),
    make_case("ranks by the weights alone", "analyze model.onnx --method recon", "recon => l2"),
    make_case("There is nothing to score on", "eval model.onnx", ROWS),
    make_case("A sweep needs data", "sweep model.onnx --cuts 50%", ROWS),
    make_case("There is no arm", f"sweep model.onnx --cuts 50% {ROWS} --arms B", "arms B => arms repair"),
    make_case("not a list of sizes", "bench model.onnx --repeat 1 --batch big", "big => 1,64"),
    make_case("Use a smaller --batch", "bench model.onnx --repeat 1 --batch 999999999", "999999999 => 9"),
    make_case(
        "has a fixed batch of",
        "bench model.onnx --repeat 1 --batch 4",
        "batch 4 => batch 2",
        save_random_mlp,
        setup=lambda: save_random_mlp(batch=2),
    ),
    # Settings
    make_case("Name one, as in", "analyze", "model.onnx", setup=lambda: save_random_mlp("other.onnx")),
    make_case(
        "If you trust the file, pass --config",
        "analyze state.pt",
        "--config nnslim.yaml",
        setup=lambda: (save_state_dict(), make_writer("nnslim.yaml", "arch: code.py:Net")()),
    ),
    make_case("Check --config", f"{QUICK} --config lost.yaml", make_writer("lost.yaml", "seed: 1")),
    make_case(
        "Did you mean", QUICK, make_replacer("nnslim.yaml", "sead", "seed"), setup=make_writer("nnslim.yaml", "sead: 1")
    ),
    make_case(
        "must hold lines like", QUICK, make_writer("nnslim.yaml", "seed: 1"), setup=make_writer("nnslim.yaml", "- 1")
    ),
    make_case(
        "Keep one", QUICK, make_writer("nnslim.yaml", "seed: 1"), setup=make_writer("nnslim.yaml", "seed: 1\nseed: 2")
    ),
    make_case(
        "is not a stage",
        f"{SEARCH} --config plan.yaml",
        write_staged_recipe,
        setup=lambda: (write_staged_recipe(), make_replacer("plan.yaml", "@", "!")()),
    ),
    make_case(
        "Use its own recipe",
        f"{SEARCH} --config plan.yaml",
        write_staged_recipe,
        setup=lambda: (write_staged_recipe(), make_replacer("plan.yaml", "fc1=", "fc9=")()),
    ),
    make_case(
        "The stages leave",
        f"{SEARCH} --config plan.yaml --layer fc1=8",
        "--time 0.1s",
        "--epochs 1",
        setup=write_staged_recipe,
    ),
    # Layer selection
    make_case("There is no layer", f"{QUICK} --layer fc7", "fc7 => fc1"),
    make_case("Prunable layers: fc1", f"{QUICK} --layer fc3", "fc3 => fc1"),
    make_case("There is no kind", f"{QUICK} --kind dense", "dense => fc"),
    make_case("Try --kind", f"{QUICK} --kind conv", "conv => fc,rank"),
    make_case(
        "only when --layer names it",
        QUICK,
        "--layer 0",
        "--kind rank",
        setup=lambda: export_module(nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 1)), (4,)),
    ),
    make_case(
        "nothing to choose",
        f"{SEARCH} --layer fc1=10 --layer fc2=8 --layer fc1 --max-loss 99",
        "--layer fc1 --max-loss 99 => --require loss<=99",
    ),
    make_case("Prune more", "prune model.onnx --no-repair --keep 99", "99 => 9"),
    make_case("Prune less", QUICK.replace("0.5", "0.99"), "0.99 => 0.8"),
    make_case(
        "share their units",
        "prune model.onnx --no-repair --layer a=5 --layer b=15",
        "b=15 => b=5",
        setup=lambda: export_module(Joined(), (4,)),
    ),
    make_case(
        "reads the features directly",
        f"{QUICK} --kind conv --inputs",
        "--inputs => ",
        setup=lambda: export_module(nn.Sequential(nn.Conv1d(2, 8, 3), nn.ReLU(), nn.Conv1d(8, 2, 3)), (2, 9)),
    ),
    make_case(
        "to have one width",
        f"{BERT} --layer *.0.intermediate.dense=32",
        "*.0. => *.",
        "--per-layer",
        "-o slim.onnx",
        setup=save_bert,
    ),
    make_case(
        "add -o model.onnx",
        "prune state.pt --arch code.py:Net --layer fc1.rank=2",
        "-o slim.onnx",
        setup=save_state_dict,
    ),
    make_case(
        "Name a layer with --layer",
        "prune whole.pt --trust-code --pct 0.5 --no-repair",
        "--layer 0",
        setup=lambda: torch.save(nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Linear(8, 1)), "whole.pt"),
    ),
    # Budgets
    make_case("Ask for fewer", f"{SEARCH} --max-params 9999", "9999 => 200"),
    make_case("widen the choice", f"{SEARCH} --max-params 120 --layer fc2", "120 => 200", "--layer fc1"),
    make_case("at this --round-to", f"{SEARCH} --max-loss 9 --kind fc --round-to 64", "to 64 => to 2"),
    make_case("would allow a useless model", f"{SEARCH} --max-loss 99 --metric accuracy", "99 => 9"),
    make_case(
        "too few distinct cases",
        "prune model.onnx --data few.csv --target label --max-loss 2 --metric accuracy",
        "--val rows.csv",
        "loss 2 => loss 25",
        "--confidence 0.5",
        setup=lambda: save_csv("few.csv", *make_labelled_samples("model.onnx", 40, 1)),
    ),
    make_case("Allow more, or", f"{SEARCH} --max-loss 0.1 --confidence 0.5 --kind fc --round-to 16", "0.1 => 30"),
    make_case(
        "but the validation samples bound the drop in",
        f"{SEARCH} --max-loss 3 --metric accuracy --layer fc1 --round-to 16 --confidence 0.9999",
        "loss 3 => loss 20",
        "0.9999 => 0.5",
        "--val many.csv",
        setup=lambda: save_csv("many.csv", *make_labelled_samples("model.onnx", 20_000, 1)),
    ),
    make_case(
        "cannot bound the drop on the others",
        "prune model.onnx --data alike.csv --max-loss 9 --task classes",
        "--force",
        "alike.csv => wide.csv",
        setup=lambda: (
            save_random_mlp(widths=(4, 40, 12)),
            save_csv("wide.csv", 3 * X),
            save_csv(
                "alike.csv", 3 * X[np.isin(predictions := run_model("model.onnx", 3 * X).argmax(1), predictions[:2])]
            ),
        ),
    ),
    # Training
    make_case("a directory of its own", f"{QUICK} {ROWS} --pareto .", "--pareto . => --pareto front"),
    make_case(
        "or trained models", f"{QUICK} {ROWS} --pareto notes", "notes => front", setup=lambda: Path("notes").touch()
    ),
    make_case("is missing or read-only. Change", f"{QUICK} {ROWS} --pareto no/front", "no/front => front"),
    make_case("compares models by their metric", f"{QUICK} --pareto front", ROWS),
    make_case("Training needs samples", f"{HALF} --epochs 1", "--data bare.csv"),
    make_case("need labels", f"{HALF} --data rows.csv --drop label --epochs 1 --no-distill", "--drop => --target"),
    make_case(
        "nothing would teach",
        "prune two.onnx --pct 0.5 --data two.csv --target label --force --epochs 1 --no-distill",
        "--no-distill => ",
        setup=save_two_output_model,
    ),
    make_case(
        "No scored output has a gradient",
        f"{HALF} --data bare.csv --epochs 1",
        "--epochs 1 => ",
        setup=make_node_appender("Hardmax"),
    ),
    make_case(
        "has no gradient for",
        f"{HALF} --data bare.csv --epochs 1",
        "--epochs 1 => ",
        setup=APPEND_BINARIZER,
    ),
    make_case("Try a lower --lr", f"{HALF} {ROWS} --epochs 1 --lr 1e38", "1e38 => 0.001"),
    make_case("no gradient. Compute it", f"{HALF} {ROWS} --epochs 1 --loss code.py:constant", "constant => loss"),
    make_case(
        "Use --method recon",
        "prune whole.pt --trust-code --pct 0.5 --data bare.csv --method trimmed --epochs 2",
        "trimmed => recon",
        setup=save_frozen_module,
    ),
    make_case(
        "take a branch of an If",
        f"{HALF} --data bare.csv --task values --epochs 2",
        "--epochs 2 => ",
        setup=save_branching_model,
    ),
    # Scores
    make_case("There is no metric", f"{EVAL} --metric best", "best => accuracy", "best => code.py:score"),
    make_case("leave --metric out", f"{EVAL} --metric spearman --task classes", "--metric spearman => "),
    make_case("There is no task", f"{EVAL} --task sorting", "sorting => classes"),
    make_case("names no scored output", f"{EVAL} --task q=classes", "q= => y="),
    make_case("Its outputs", f"{EVAL} --output-name q", "name q => name y"),
    make_case("Ignore fewer", f"{EVAL} --ignore-output y", "--ignore-output y => "),
    make_case(
        "choose another output",
        "eval two.onnx --data xy.npz --force --output-name z",
        "name z => name y",
        setup=lambda: (save_two_output_model(), np.savez("xy.npz", x=X, y=X[:, :3])),
    ),
    make_case(
        "so nothing would check",
        "prune two.onnx --max-loss 9 --metric code.py:score",
        "--ignore-output z",
        "--data bare.csv --task values",
        setup=save_two_output_model,
    ),
    make_case(
        "Use --ignore-output",
        "eval two.onnx model.onnx --data bare.csv",
        "--ignore-output z",
        setup=save_two_output_model,
    ),
    make_case(
        "or use --ignore-output",
        f"{TWO} --target label",
        "--ignore-output z",
        setup=lambda: save_two_output_model(torch.log),
    ),
    make_case(
        "List one for each output", f"{EVAL} --classes one,two", "one,two => one,two,six", setup=save_text_labels
    ),
    make_case("Fix it, or list the classes", f"{EVAL} --classes one,two,ten", "ten => six", setup=save_text_labels),
    make_case("different labels", EVAL, "--classes one,two,six", setup=lambda: save_text_labels(among=2)),
    make_case(
        "or continue with --force",
        EVAL,
        "--force",
        lambda: save_csv("rows.csv", *make_labelled_samples("model.onnx")),
        setup=lambda: save_csv("rows.csv", X, (run_model("model.onnx", X).argmax(1) + 1) % 3),
    ),
    # Tables and arrays
    make_case("Check the data's path", "eval model.onnx --data lost.csv", "lost => bare"),
    make_case(
        "Name the label with --target",
        "eval model.onnx --data rows.csv",
        "--target label",
        "--drop label",
        "--features f0,f1,f2,f3",
    ),
    make_case("Its columns", EVAL.replace("label", "class"), "class => label"),
    make_case(
        "Fix or remove the row",
        EVAL,
        make_replacer("rows.csv", "\n1,2\n", "\n"),
        setup=make_replacer("rows.csv", "l\n", "l\n0,0,0,0,0\n1,2\n"),
    ),
    make_case(
        "Fill it in",
        EVAL,
        make_replacer("rows.csv", "\n,", "\n0,"),
        setup=make_replacer("rows.csv", "l\n", "l\n,0,0,0,0\n"),
    ),
    make_case(
        "Rename one", EVAL, make_replacer("rows.csv", "f0,f0", "f0,f1"), setup=make_replacer("rows.csv", "f1", "f0")
    ),
    make_case(
        "Save it as UTF-8",
        EVAL,
        lambda: Path("rows.csv").write_text(Path("rows.csv").read_text("latin-1"), "utf-8"),
        setup=lambda: Path("rows.csv").write_text(Path("rows.csv").read_text().replace("f0", "é"), "latin-1"),
    ),
    make_case(
        "Save plain arrays",
        "eval model.onnx --data x.npz",
        lambda: np.savez("x.npz", x=X),
        setup=lambda: np.savez("x.npz", x=X.astype(object)),
    ),
    make_case(
        "Reshape the data",
        "eval model.onnx --data x.npz",
        lambda: np.savez("x.npz", x=X),
        setup=lambda: np.savez("x.npz", x=X.T),
    ),
    make_case(
        "Name each array after",
        "eval model.onnx --data x.npz",
        lambda: np.savez("x.npz", x=X),
        setup=lambda: np.savez("x.npz", a=X, b=X),
    ),
    make_case(
        "how many columns each input takes",
        "eval model.onnx --data eight.csv",
        "eight.csv => x.npz",
        "--input-shape x=1,4 --input-shape extra=1,4",
        setup=lambda: (
            export_module(Two(), (4,), (4,), dynamic_axes=[1]),
            save_csv("eight.csv", np.hstack([X, X])),
            np.savez("x.npz", x=X, extra=X),
        ),
    ),
    # Shapes
    make_case("names no input", "analyze model.onnx --input-shape q=1,4", "q= => x="),
    make_case("is not a shape", "analyze model.onnx --input-shape wide", "wide => 1,4"),
    make_case("cannot fit it", "analyze model.onnx --input-shape 1,5", "1,5 => 1,4"),
    make_case(
        "is unknown. Pass --input-shape",
        QUICK,
        "--input-shape 1,4",
        "--data bare.csv",
        setup=make_onnx_edit(lambda model: model.graph.input[0].type.tensor_type.ClearField("shape")),
    ),
    make_case(
        "Pass --input-shape or --data.",
        QUICK,
        "--input-shape 1,4",
        "--data bare.csv",
        setup=lambda: export_module(Two(), (4,), dynamic_axes=[1]),
    ),
    make_case(
        "Pass a smaller --input-shape",
        f"{QUICK} --input-shape 1,999999999",
        "999999999 => 4",
        setup=lambda: export_module(Two(), (4,), dynamic_axes=[1]),
    ),
    # Images, audio and text
    make_case("but the data has neither", f"{EVAL} --preprocess code.py:flat", "--preprocess code.py:flat => "),
    make_case(
        "Pass the directory",
        "eval model.onnx --force --preprocess code.py:flat --data photos/a.png",
        "/a.png => ",
        setup=save_three_images,
    ),
    make_case(
        "Name its directory with --preprocess",
        f"eval model.onnx {IMAGE_DATA}",
        "--preprocess processor",
        "--preprocess code.py:planes",
        setup=save_image_processor,
    ),
    make_case(
        "Name a processor's directory",
        f"eval model.onnx {IMAGE_DATA} --preprocess photos",
        "ess photos => ess processor",
        setup=save_image_processor,
    ),
    make_case(
        "or leave out --target",
        f"eval model.onnx {IMAGE_DATA} --preprocess code.py:flat --target label",
        "--target label => ",
        make_writer("photos/metadata.csv", "file_name,label\na.png,0\nb.png,1"),
        setup=save_three_images,
    ),
    make_case(
        "pass --drop label",
        f"eval model.onnx {IMAGE_DATA} --preprocess code.py:flat",
        "--drop label",
        lambda: Path("photos/c.png").rename("photos/1/c.png"),
        setup=lambda: save_images("0/a.png", "1/b.png", "c.png"),
    ),
    make_case(
        "resizes them to one shape",
        f"eval model.onnx {IMAGE_DATA} --preprocess code.py:whole",
        "whole => resized",
        setup=lambda: (
            save_three_images(),
            save_images("d.png", side=5),
            export_module(nn.Sequential(nn.Linear(3, 8), nn.Linear(8, 2)), (4, 4, 3), dynamic_axes=[1, 2]),
        ),
    ),
    make_case(
        "returns a dict of all inputs",
        f"eval model.onnx {IMAGE_DATA} --preprocess code.py:first",
        "first => both",
        setup=lambda: (save_three_images(), export_module(Two(), (4,), (4,))),
    ),
    make_case(
        "has both images and WAV",
        f"eval model.onnx {IMAGE_DATA} --preprocess code.py:flat",
        Path("photos/a.wav").unlink,
        setup=lambda: (save_three_images(), wavfile.write("photos/a.wav", 8000, X[:, 0])),
    ),
    make_case(
        "tokenizer with --tokenizer",
        "eval bert --data text.csv --tokenizer hub",
        "r hub => r hub/tokens",
        setup=save_bert_without_tokenizer,
    ),
    make_case(
        "Name one with --tokenizer",
        "eval bert --data text.csv",
        "--tokenizer hub/tokens",
        setup=save_bert_without_tokenizer,
    ),
    make_case(
        "Choose one or two with --features",
        "eval bert --data three.csv",
        "--features a",
        setup=lambda: (
            save_bert(),
            make_writer("three.csv", "a,b,c\n" + "w1 w2,w3 w4,w5 w6\nw2 w4,w1 w1,w7 w8\n" * 4)(),
        ),
    ),
    make_case(
        "has no chat template",
        "eval llama --data chats.jsonl --force",
        "--tokenizer chatty",
        "chats.jsonl => text.txt",
        setup=save_chats,
    ),
    # Model files and hooks
    make_case("Check the model's path", "analyze lost.onnx", "lost => model"),
    make_case(
        "Export or copy it again", "analyze model.onnx", save_random_mlp, setup=make_writer("model.onnx", "half a file")
    ),
    make_case(
        "onnx.version_converter",
        "analyze model.onnx",
        make_onnx_edit(lambda model: model.CopyFrom(version_converter.convert_version(model, 17))),
        setup=lambda: (
            save_random_mlp(batch=1),
            make_onnx_edit(lambda model: setattr(model.opset_import[0], "version", 6))(),
        ),
    ),
    make_case(
        "Copy that file there",
        "analyze model.onnx",
        lambda: Path("moved").rename("weights"),
        setup=lambda: (
            onnx.save(
                onnx.load(save_random_mlp()),
                "model.onnx",
                save_as_external_data=True,
                location="weights",
                size_threshold=0,
            ),
            Path("weights").rename("moved"),
        ),
    ),
    make_case("Name its class", "analyze state.pt", "--arch code.py:Net", setup=save_state_dict),
    make_case(
        "not a torch.nn.Module. Check --arch",
        "analyze state.pt --arch code.py:text",
        "text => Net",
        setup=save_state_dict,
    ),
    make_case(
        "with the right sizes",
        "analyze other.pt --arch code.py:Net",
        f"code.py:Net => {__name__}:Two",
        setup=lambda: torch.save(Two().state_dict(), "other.pt"),
    ),
    make_case(
        "a function with no arguments", "analyze state.pt --arch code.py:Sized", "Sized => built", setup=save_state_dict
    ),
    make_case(
        "If that is your model's class",
        "analyze whole.pt",
        "--trust-code",
        f"--arch {__name__}:Two",
        setup=save_whole_module,
    ),
    make_case(
        "is TorchScript",
        "analyze script.pt",
        "script.pt => state.pt --arch code.py:Net",
        "script.pt => model.onnx",
        setup=save_torchscript,
    ),
    make_case(
        "Write it as file.py:name", "analyze state.pt --arch Net", "arch Net => arch code.py:Net", setup=save_state_dict
    ),
    make_case("Check the path in", f"{EVAL} --metric lost.py:score", "lost => code"),
    make_case("after the colon", f"{EVAL} --metric code.py:lost", "lost => score"),
    # Output
    make_case("never overwritten", f"{QUICK} -o model.onnx", "-o model => -o slim"),
    make_case("missing or read-only", f"{QUICK} -o lost/slim.onnx", "lost/ => "),
    make_case("a file name that ends in", f"{QUICK} -o slim.pt", ".pt => .onnx"),
    make_case("is a directory. Give -o", f"{QUICK} -o slim.onnx", "slim. => other.", setup=Path("slim.onnx").mkdir),
    make_case(
        "already holds other files",
        f"{BERT} --pct 0.5 -o photos",
        "photos => slim",
        setup=lambda: (save_bert(), save_three_images()),
    ),
    make_case(
        "a sweep with other settings",
        f"sweep model.onnx --cuts 50% {ROWS} -o photos",
        "photos => new",
        setup=save_three_images,
    ),
    make_case("Cannot create", f"sweep model.onnx --cuts 50% {ROWS} -o rows.csv/new", "rows.csv/ => "),
    make_case(
        "Pass --data to quantize",
        "quantize model.onnx",
        "--data maps.npy --max-loss 20 --confidence 0.5",
        setup=lambda: (export_module(nn.Conv2d(32, 64, 3), (32, 4, 4)), np.save("maps.npy", torch.randn(99, 32, 4, 4))),
    ),
    make_case(
        "No layer can be int8",
        "quantize model.onnx --data bare.csv --task values --max-loss 1e-9 --confidence 0.5",
        "1e-9 => 5",
        setup=lambda: save_random_mlp(widths=(4, 200, 200, 3)),
    ),
]

TESTED_ELSEWHERE = {  # errors that need a hardware fault or a crafted file, and the tests that cover them
    "ran out of memory": "test_simulated_gpu.py, test_simulated_cuda.py",
    "CUDA": "test_simulated_cuda.py, test_cli.py",
    "cannot run bfloat16": "test_device_parity.py",
    "Free some space": "test_fault_tolerance.py",
    "smaller but slower": "test_rank_and_depth.py",
    "which could run code": "test_torch_files.py",
    "In int8 the model gives NaN": "no model is known to do so",
    "the rest is fixed overhead": "below",
    "Consecutive samples are correlated": "test_accuracy_guarantees.py",
    "so the drop in that branch cannot be measured": "test_accuracy_guarantees.py",
    "has no state output to feed back": "test_accuracy_guarantees.py",
    "No output has a known detection layout": "test_detection.py",
    "to compare with it": "a note in the Pareto report, not an error of the command",
    "--resume": "test_interruption.py",
    "is too short to build": "test_interruption.py",
    "is not a budget": "test_compute_budget.py",
}


@pytest.fixture
def workspace():
    layers = make_random_layers((4, 20, 10, 3))
    centre = run_model(save_mlp("model.onnx", layers), X).mean(axis=0)
    save_mlp("model.onnx", [*layers[:-1], (5 * layers[-1][0], 5 * (layers[-1][1] - centre))])
    save_csv("rows.csv", *make_labelled_samples("model.onnx", 600))
    save_csv("bare.csv", X)
    Path("code.py").write_text(CODE)


@pytest.mark.parametrize(("fragment", "command", "remedies", "setup"), CASES)
def test_each_remedy_works(cli, workspace, fragment, command, remedies, setup):
    if setup:
        setup()
    assert fragment in cli(command).error
    for remedy in remedies:
        fixed_command = command
        if callable(remedy):
            remedy()
        else:
            old, arrow, new = remedy.partition(" => ")
            fixed_command = command.replace(old, new) if arrow else f"{command} {remedy}"
        run = cli(fixed_command)
        assert run.code == 0, f"{fixed_command}: {run.err}"


def test_each_remedy_for_unreachable_speedup_works(cli, fake_latency):
    command = f"{SEARCH} --speedup 20 --kind fc --layer fc1"
    save_random_mlp(widths=(4, 64, 256, 256, 3))
    assert "the rest is fixed overhead" in cli(command, "--force").error
    assert not cli(command.replace("20", "1.1"), "--force").code
    assert not cli(command.replace(" --layer fc1", ""), "--force").code


def iter_error_messages():
    """Yield the string literals of each error that the package raises."""
    for path in Path(nnslim.__file__).parent.rglob("*.py"):
        for call in (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Call)):
            if getattr(call.func, "id", "") in (
                "NnslimError",
                "UsageError",
                "Rejection",
                "TimeLimitError",
                "TrainingDivergedError",
            ):
                parts = [node.value for node in ast.walk(call) if isinstance(node, ast.Constant)]
                yield " ".join(part for part in parts if isinstance(part, str))


def test_every_error_that_suggests_an_option_has_a_case():
    known = [case.values[0] for case in CASES] + [*TESTED_ELSEWHERE]
    with_options = [
        text for text in iter_error_messages() if re.search(r"[.;:] .*(--\w|\s-o\b)", text) and "Check --" not in text
    ]
    assert len(with_options) > 60
    assert [text for text in with_options if not any(fragment in text for fragment in known)] == []


@pytest.mark.parametrize(
    ("sample_count", "setup", "amount", "timed"),
    [(2000, None, "--max-loss 1", True), (60, None, "--pct 0.25", True), (60, APPEND_BINARIZER, "--pct 0.25", False)],
    ids=["many samples", "few samples", "no gradient"],
)
def test_analyze_suggestion_with_data_runs(cli, sample_count, setup, amount, timed):
    save_csv("rows.csv", make_labelled_samples(save_random_mlp(widths=(4, 256, 3)), sample_count)[0])
    if setup:
        setup()
    suggestion = cli("analyze model.onnx --data rows.csv --task values --json").json["suggestion"]
    assert amount in suggestion and ("--time 2m" in suggestion) == timed
    assert cli(suggestion.removeprefix("nnslim").replace("2m", "1s"), "--json").json["output"]
