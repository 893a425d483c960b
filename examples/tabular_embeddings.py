"""Prune a tabular model with categorical embeddings, from a Lightning-style checkpoint and a DataLoader.

python examples/tabular_embeddings.py

The same from a shell:

    nnslim prune tabular.ckpt --arch tabular_embeddings.py:Tabular --data tabular_embeddings.py:create_loader --pct 0.75
"""

import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import nnslim

SETTINGS = {"cardinalities": [12, 5], "numeric_columns": 4, "width": 128}


class Tabular(nn.Module):
    def __init__(self, cardinalities, numeric_columns, width):
        super().__init__()
        self.embeddings = nn.ModuleList(nn.Embedding(count, 4) for count in cardinalities)
        self.body = nn.Sequential(
            nn.Linear(4 * len(cardinalities) + numeric_columns, width),
            nn.BatchNorm1d(width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
        )
        self.head = nn.Linear(width, 2)

    def forward(self, categories, numbers):
        embedded = [table(categories[:, column]) for column, table in enumerate(self.embeddings)]
        return self.head(self.body(torch.cat([*embedded, numbers], dim=1)))


def create_loader(count=4000):
    """Return synthetic samples. A batch is forward()'s arguments in order, and then the label."""
    categories = torch.stack([torch.randint(size, (count,)) for size in SETTINGS["cardinalities"]], dim=1)
    numbers = torch.randn(count, SETTINGS["numeric_columns"])
    signal = numbers[:, 0] * (categories[:, 0] % 3 - 1) + numbers[:, 1] + (categories[:, 1] - 2) / 2
    return DataLoader(TensorDataset(categories, numbers, (signal > 0).long()), batch_size=128, shuffle=True)


def train_model(batches, path):
    model = Tabular(**SETTINGS)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(5):
        for *inputs, labels in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(*inputs), labels).backward()
            optimizer.step()
    # As Lightning saves a LightningModule that keeps the network in `self.model`.
    state = {f"model.{key}": value for key, value in model.state_dict().items()}
    settings = SETTINGS | {"learning_rate": 3e-3}
    torch.save({"state_dict": state, "hyper_parameters": settings, "optimizer_states": [optimizer.state_dict()]}, path)


def main(directory):
    torch.manual_seed(0)
    training = create_loader()
    validation = create_loader(2000)
    checkpoint = directory / "tabular.ckpt"
    train_model(training, checkpoint)

    result = nnslim.prune(checkpoint, arch=Tabular, data=training, val=validation, pct=0.75)
    slim = nnslim.load(result.output, into=Tabular(**SETTINGS)).eval()

    print(slim)
    print(f"parameters: {result.params.before:,} -> {result.params.after:,}")
    print(f"{result.score.metric}: {result.score.before:.4f} -> {result.score.after:.4f}")
    return result, slim


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
