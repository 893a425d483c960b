"""The three benchmark tasks, read, scored and trained without nnslim."""

import runpy
import warnings
from functools import cached_property

import numpy as np
import onnxruntime
import pyarrow.csv
import torch
from torch.nn import functional

BATCH_SIZE = 128
TARGETS = {"mnist": "y", "letter": "lettr", "california": "median_house_value"}
ORIGINAL_EPOCHS = {"mnist": 12, "letter": 25, "california": 30}


class Task:
    def __init__(self, directory, name):
        self.directory = directory
        self.name = name
        self.target = TARGETS[name]
        self.onnx = directory / f"{name}.onnx"
        (self.train_file,) = directory.glob(f"{name}_train.*")
        (self.test_file,) = directory.glob(f"{name}_test.*")
        self.data = {"data": self.train_file, "val": self.test_file, "target": self.target}
        # As the peers do, a search uses its full tolerance on the test set and constrains only that metric.
        self.budget = {"max_loss": 1, "confidence": 0.5, "metric": "r2" if name == "california" else "accuracy"}

    @cached_property
    def train(self):
        return self._read(self.train_file)

    @cached_property
    def test(self):
        return self._read(self.test_file)

    def _read(self, path):
        if path.suffix == ".npz":
            with np.load(path) as arrays:
                x = arrays["x"]
                y = arrays["y"].astype(np.int64)
        else:
            table = pyarrow.csv.read_csv(path)
            x = np.column_stack([column.to_numpy() for column in table.drop_columns(self.target).columns])
            y = table[self.target].to_numpy()
            y = y.astype(np.float32) if y.dtype.kind == "f" else np.unique(y, return_inverse=True)[1]
        return torch.tensor(x.reshape(len(x), -1), dtype=torch.float32), torch.tensor(y)

    def module(self):
        """The original, with dropout off."""
        model = runpy.run_path(self.directory / "networks.py")[self.name]()
        model.load_state_dict(torch.load(self.directory / f"{self.name}.state.pt"))
        return model.eval()

    def score(self, model):
        """Test accuracy or R², times 100, of a module or of an ONNX model's path or bytes."""
        x, y = self.test
        if isinstance(model, torch.nn.Module):
            output = model(x).detach()
        else:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = torch.get_num_threads()
            session = onnxruntime.InferenceSession(model, options)
            output = torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0])
        if y.is_floating_point():
            return 100 * float(1 - (output[:, 0] - y).square().mean() / y.var(correction=0))
        return 100 * int((output.argmax(1) == y).sum()) / len(y)

    def compute_loss(self, output, y):
        if y.is_floating_point():
            return functional.mse_loss(output[:, 0], y) / self._variance
        return functional.cross_entropy(output, y)

    @cached_property
    def _variance(self):
        return self.train[1].var()

    def fit(self, model, lr, epochs=1):
        x, y = self.train
        generator = torch.Generator().manual_seed(0)
        batches = [
            indices for _ in range(epochs) for indices in torch.randperm(len(x), generator=generator).split(BATCH_SIZE)
        ]
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, total_steps=len(batches))
        torch.set_flush_denormal(True)
        for indices in batches:
            optimizer.zero_grad()
            self.compute_loss(model(x[indices]), y[indices]).backward()
            optimizer.step()
            schedule.step()
        torch.set_flush_denormal(False)
        return model

    def export(self, model, path):
        with warnings.catch_warnings(action="ignore"):
            names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "batch"}}}
            torch.onnx.export(model, (self.test[0][:2],), path, dynamo=False, **names)


def iterate_tasks(directory):
    return (Task(directory, name) for name in TARGETS)
