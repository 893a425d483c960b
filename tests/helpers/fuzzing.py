"""Seeded mutations of small files, each run through the CLI in a forked worker with limited memory and time.

    python -m tests.helpers.fuzzing [COUNT [FIRST_SEED]]

A run must either fail with a one-line error and leave no file, or print JSON and write a valid model.
"""

import gc
import io
import json
import os
import random
import re
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
import zipfile
from collections import Counter
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "2"}

import numpy as np
import onnx
import onnxruntime
import torch
from torch import nn

import nnslim
from nnslim.cli.app import main as cli
from nnslim.utils.hooks import load_hook
from tests.helpers import builders
from tests.helpers.wirings import WIRINGS, export_onnx

MAX_MEMORY_BYTES, TIMEOUT_SECONDS = 4 << 30, 30
NUMBERS = [0, 1, -1, 2, 3, 7, 16, 255, 10**4, 10**6, 2**31 - 1, -(2**31), 2**40, 2**63 - 1]
WORDS = ["", "nan", "-inf", "1e999", "1e38", "0", "-1", "0.5", "9" * 30, "x", "../x", "[", "{a: b}", "*a", "&a", '"']
WORDS += [",", ";", "\n", "\t", "\0", "\x1b[2J", "[/bold]", "é", "٣", "²", "null", "true", "- ", ": ", "!!set", "%"]
NET = """
from torch import nn

def Net(width=12):
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, 3))
"""
SETTINGS = """version: 1
model: model.onnx
data: data.csv
target: [label]
classes: 0,1,2
input-shape: 1,4
seed: 3
metric: accuracy
prune:
  layer: {fc1: 8, fc2: 50%}
  method: l2
  round-to: 2
  require:
    - loss<=90
bench:
  repeat: 1
  batch: 2
"""
ON_MODELS = ["analyze {}", "prune {} --pct 0.5 --kind fc,conv,heads", "prune {} --pct 0.5 --method l2 --no-repair"]
ON_MLPS = [*ON_MODELS, "eval {} --data data.csv --target label", "bench {} --repeat 1"]
ON_DATA = ["eval model.onnx --data {} --target label", "prune model.onnx --keep 6 --data {} --target label"]
ON_DATA += ["analyze model.onnx --data data.csv --val {} --target label"]
COMMANDS = {
    "model.onnx": ON_MLPS,
    "external.onnx": ON_MLPS,
    **{f"{name}.onnx": ON_MODELS for name in ("group_norm", "heads_split", "into_lstm", "embedding", "resizing")},
    **{name: [f"{command} --arch net.py:Net" for command in ON_MLPS] for name in ("lightning.ckpt", "old.pth")},
    **dict.fromkeys(("module.pt", "pruned.pt", "pruned.safetensors", "program.pt2"), ON_MLPS),
    "settings.yaml": [f"{command} --config {{}}" for command in ("prune", "prune", "eval", "analyze", "bench")],
    **dict.fromkeys(("data.csv", "semicolons.csv"), ON_DATA),
    "data.npz": [command.replace("data.csv", "{}") for command in ON_DATA],
}
KINDS = {"ONNX": r"onnx$", "checkpoint": r"(pt|pth|pt2|ckpt|safetensors)$", "YAML": r"yaml$", "data": r"(csv|npz)$"}


def write_originals():
    torch.manual_seed(0)
    x, labels = builders.make_labelled_samples(builders.save_random_mlp(seed=7), 60)
    text = builders.save_csv("data.csv", x, labels).read_text()
    Path("semicolons.csv").write_text("Title\n\n" + text.replace(",", ";").replace(".", ","))
    np.savez("data.npz", x=x, label=labels)
    onnx.save(onnx.load("model.onnx"), "external.onnx", save_as_external_data=True, location="w.data", size_threshold=0)
    for name, wiring in WIRINGS.items():
        if f"{name}.onnx" in COMMANDS:
            export_onnx(wiring.build(), wiring.make_inputs(2), f"{name}.onnx", dynamo=False)
    Path("net.py").write_text(NET)
    Path("settings.yaml").write_text(SETTINGS)
    module = load_hook("net.py:Net")().eval()
    optimizer = torch.optim.Adam(module.parameters(), 0.05)
    for _ in range(30):
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(torch.Tensor(x)), torch.tensor(labels)).backward()
        optimizer.step()
    torch.save(module, "module.pt")
    torch.save(module.state_dict(), "old.pth", _use_new_zipfile_serialization=False)
    state = {f"net.{key}": value for key, value in module.state_dict().items()}
    torch.save({"state_dict": state, "hyper_parameters": {"width": 12}, "epoch": 3}, "lightning.ckpt")
    for name in ("pruned.pt", "pruned.safetensors", "program.pt2"):  # also imports all that the workers need
        nnslim.prune(module, layer=["0=10", "inputs=3"], data=(x, labels), output=name)
    nnslim.prune("model.onnx", pct=0.5, data="data.csv", target="label", output="warm.onnx")


def mutate_bytes(content, rng):
    start = rng.randrange(len(content) or 1)
    end = start + rng.choice([1, 1, 1, 2, 4, 8, 60])
    noise = rng.randbytes(end - start)
    flipped = bytes(byte ^ 1 << rng.randrange(8) for byte in content[start:end])
    middle = rng.choice([noise, flipped, flipped, b"", b"\xff" * len(noise), bytes(len(noise)), content[start:end] * 2])
    return content[:start] if rng.random() < 0.1 else content[:start] + middle + content[end:]


def mutate_text(content, rng):
    pieces = re.split(r"([\w.%-]+)", content.decode())
    for _ in range(rng.choice([1, 1, 2, 4])):
        index = rng.randrange(len(pieces) if rng.random() < 0.7 else min(len(pieces), 24))
        pieces[index] = str(rng.choice(rng.choice([WORDS, NUMBERS, pieces])))
    return "".join(pieces).encode()


def mutate_tree(tree, rng):
    """Replace or remove one entry of the nested dicts and lists in `tree`."""

    def iter_entries(container):
        for key in container if isinstance(container, dict) else range(len(container)):
            yield container, key
            if isinstance(container[key], dict | list):
                yield from iter_entries(container[key])

    container, key = rng.choice(entries := list(iter_entries(tree)))
    old, (other, other_key) = container[key], rng.choice(entries)
    if rng.random() < 0.15:
        del container[key]
    elif isinstance(old, torch.Tensor):
        corrupted = old.flatten().float().index_fill(0, torch.tensor(0), rng.choice([np.nan, np.inf, -1, 3e38]))
        huge = torch.ones(()).expand(10**6, 10**6)
        container[key] = rng.choice(
            [corrupted.view(old.shape), old.long(), old.double(), old[None], old * 0, huge, None]
        )
    elif isinstance(old, str) and old.startswith("{"):
        container[key] = json.dumps(mutate_tree(json.loads(old), rng))
    else:
        leaf = None if isinstance(other[other_key], dict | list) else other[other_key]
        container[key] = rng.choice(NUMBERS if type(old) is int and rng.random() < 0.7 else [*WORDS[:12], leaf, [], {}])
    return tree


def mutate_graph(content, rng):
    def iter_fields(message):
        for field, value in message.ListFields():
            for index, item in enumerate(value) if field.is_repeated else [(None, value)]:
                yield message, field.name, index, item
                if field.message_type:
                    yield from iter_fields(item)

    entries = list(iter_fields(model := onnx.load_from_string(content)))
    message, name, index, old = rng.choice(entries)
    if name == "raw_data":
        array = onnx.numpy_helper.to_array(message).flatten()
        array[rng.randrange(array.size)] = rng.choice([np.nan, np.inf, 3e38] if array.dtype.kind == "f" else NUMBERS)
        message.raw_data = array.tobytes()
    elif isinstance(old, int | float | str) and rng.random() < 0.8:
        similar_values = [item for _, other, _, item in entries if other == name and type(item) is type(old)]
        new = rng.choice(rng.choice([similar_values, WORDS if isinstance(old, str) else NUMBERS]))
        setattr(message, name, new) if index is None else getattr(message, name).__setitem__(index, new)
    else:
        message.ClearField(name) if index is None else getattr(message, name).__delitem__(index)
    return model.SerializeToString()


def mutate_archive_member(content, rng):
    """Mutate one member of a zip archive and keep its checksum valid."""
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(buffer := io.BytesIO(), "w") as new:
        selected = rng.choices(old.namelist(), [member.file_size**0.5 for member in old.infolist()])[0]
        for name in old.namelist():
            member = old.read(name)
            if name == selected and name.endswith(".json") and len(member) > 20:
                member = json.dumps(mutate_tree(json.loads(member), rng)).encode()
            elif name == selected:
                member = mutate_bytes(member, rng)
            new.writestr(name, member)
    return buffer.getvalue()


def mutate_checkpoint(content, rng):
    torch.save(mutate_tree(torch.load(io.BytesIO(content)), rng), buffer := io.BytesIO())
    return buffer.getvalue()


def mutate_safetensors(content, rng):
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    mutate_tree(rng.choice([header, header["__metadata__"], header["__metadata__"]]), rng)
    return len(text := json.dumps(header).encode()).to_bytes(8, "little") + text + content[end:]


STRUCTURED_MUTATORS = {
    r"onnx$": [mutate_graph],
    r"(csv|yaml)$": [mutate_text],
    r"(module.pt|pt2|npz)$": [mutate_archive_member],
    r"(ckpt|pruned.pt)$": [mutate_archive_member, mutate_checkpoint],
    r"pth$": [mutate_checkpoint],
    r"safetensors$": [mutate_safetensors],
}


def prepare_case(seed):
    """Mutate one file in the working directory; return its kind and the command to run on it."""
    rng, kind = random.Random(seed), list(KINDS)[seed % len(KINDS)]
    path = Path(rng.choice([name for name in COMMANDS if re.search(KINDS[kind], name)]))
    mutators, content = (
        next(mutator_list for ending, mutator_list in STRUCTURED_MUTATORS.items() if re.search(ending, path.name)),
        path.read_bytes(),
    )
    while path.read_bytes() == content:
        try:
            path.write_bytes((rng.choice(mutators) if rng.random() < 0.7 else mutate_bytes)(content, rng))
        except (ValueError, OverflowError, TypeError):  # the field cannot hold the new value
            continue
    return kind, rng.choice(COMMANDS[path.name]).replace("{}", path.name)


def assert_valid_output(output):
    if output.endswith(".onnx"):
        onnxruntime.InferenceSession(output)
        weights = [onnx.numpy_helper.to_array(t) for t in onnx.load(output).graph.initializer if np.prod(t.dims) > 1]
    else:
        needs_class = output.endswith((".ckpt", ".pth"))
        module = nnslim.load(output, into=load_hook("net.py:Net")() if needs_class else None)
        weights = [tensor.double().numpy() for tensor in module.state_dict().values()]
    assert all(np.isfinite(array).all() for array in weights if array.dtype.kind == "f"), "wrote NaN or infinity"


def run_worker(command, logs):
    """Run `command` with memory and time limits. Return 0 if it succeeded, or 1 if it failed with a clean error."""
    resource.setrlimit(
        resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES)
    )  # not RLIMIT_AS: CUDA libraries map more
    signal.alarm(TIMEOUT_SECONDS)
    for descriptor, name in enumerate(("out", "err"), 1):
        os.dup2(os.open(logs / name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    before, code = set(Path().iterdir()), None
    try:
        cli([*command.split(), "--json"])
    except SystemExit as stop:
        code = stop.code or 0
    sys.stdout.flush()
    out, err = ((logs / name).read_text() for name in ("out", "err"))
    assert not re.search(r"Traceback|Error: Unexpected|Out of memory|[\x00-\x09\x1b]", err), "noise on stderr"
    if code in (0, 3) and (output := json.loads(out).get("output")):
        assert_valid_output(output)
    else:
        assert set(Path().iterdir()) == before, "left files behind"
    if code not in (0, 3):
        assert code in (1, 2) and err.splitlines()[-1].startswith("Error: "), "no error line"
        assert json.loads(out)["error"], "no error object"
    return int(code not in (0, 3))


def run_in_subprocess(command, logs):
    sys.stdout.flush()
    if (worker := os.fork()) == 0:
        try:
            os._exit(run_worker(command, logs))
        except BaseException:
            traceback.print_exc(limit=None if os.environ.get("NNSLIM_DEBUG") else 0)
        os._exit(2)
    code = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    return {0: "ran", 1: "rejected", 2: "FAULT"}.get(code) or f"FAULT ({signal.Signals(-code).name})"


def main(temporary_directory, count=2000, first=0):
    originals, case, outcome_counts, slowest = (
        temporary_directory / "originals",
        temporary_directory / "case",
        Counter(),
        0.0,
    )
    originals.mkdir()
    os.chdir(originals)
    os.environ["XDG_STATE_HOME"] = str(case / ".state")
    write_originals()
    (originals / ".state").mkdir()
    gc.collect()
    gc.freeze()  # otherwise each worker's garbage collector copies the whole heap
    for seed in range(first, first + count):
        shutil.rmtree(case, ignore_errors=True)
        os.chdir(shutil.copytree(originals, case))
        kind, command = prepare_case(seed)
        start = time.monotonic()
        outcome_counts[kind, verdict := run_in_subprocess(command, temporary_directory)] += 1
        slowest = max(slowest, time.monotonic() - start)
        if "FAULT" in verdict:
            print(f"seed {seed}, nnslim {command}: {verdict}\n{(temporary_directory / 'err').read_text()[-2000:]}")
    print(", ".join(f"{kind} {verdict} {times}" for (kind, verdict), times in sorted(outcome_counts.items())))
    faults = sum(times for (_, verdict), times in outcome_counts.items() if "FAULT" in verdict)
    print(f"{faults} faults in {count} corruptions; the slowest took {slowest:.1f} s")
    return faults


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        sys.exit(main(Path(directory), *map(int, sys.argv[1:])) > 0)
