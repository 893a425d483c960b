"""Train a small network on scikit-learn's handwritten digits, and write it and its data to ./demo."""

from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

OUTPUT_DIRECTORY = Path("demo")
EPOCHS = 20


class Digits(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fc1 = nn.Linear(64, 512)
        self.fc2 = nn.Linear(512, 256)
        self.fc3 = nn.Linear(256, 10)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.fc3(self.fc2(self.fc1(pixels / 16).relu()).relu())


def train_model(pixels: torch.Tensor, digits: torch.Tensor) -> Digits:
    model = Digits()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(EPOCHS):
        for indices in torch.randperm(len(pixels)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(pixels[indices]), digits[indices]).backward()
            optimizer.step()
    return model.eval()


def main() -> None:
    torch.manual_seed(0)
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    data = load_digits()
    train, test = train_test_split(np.column_stack([data.data, data.target]), stratify=data.target, random_state=0)
    header = ",".join([*data.feature_names, "digit"])
    for name, rows in (("train", train), ("test", test)):
        np.savetxt(OUTPUT_DIRECTORY / f"{name}.csv", rows, "%d", ",", header=header, comments="")
    pixels = torch.tensor(train[:, :-1], dtype=torch.float32)
    torch.onnx.export(
        train_model(pixels, torch.tensor(train[:, -1], dtype=torch.long)),
        (pixels[:2],),
        OUTPUT_DIRECTORY / "digits.onnx",
        output_names=["logits"],
        dynamic_shapes=({0: "batch"},),
        external_data=False,
        verbose=False,
    )
    print(f"Wrote digits.onnx, train.csv and test.csv to {OUTPUT_DIRECTORY}/")


if __name__ == "__main__":
    main()
