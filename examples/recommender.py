"""Prune a DLRM-style recommender: embedding tables, a bottom network, pairwise interactions and a top network.

python examples/recommender.py
"""

import torch
from torch import nn

import nnslim

EMBEDDING_SIZES = (200, 50, 20, 8)
NUMERIC_FEATURE_COUNT = 13
WIDTH = 16
SAMPLE_COUNT = 40_000
BATCH_SIZE = 256


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(size, WIDTH) for size in EMBEDDING_SIZES)
        self.bottom = build_mlp(NUMERIC_FEATURE_COUNT, 256, 128, WIDTH)
        self.register_buffer("pairs", torch.triu_indices(len(EMBEDDING_SIZES) + 1, len(EMBEDDING_SIZES) + 1, 1))
        self.top = build_mlp(WIDTH + self.pairs.shape[1], 256, 128, 1)[:-1]
        for table in self.tables:
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, numbers, ids):
        dense = self.bottom(numbers)
        vectors = torch.stack([dense, *(table(ids[:, column]) for column, table in enumerate(self.tables))], dim=1)
        products = (vectors @ vectors.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([dense, products], dim=1)).sigmoid()


def build_mlp(*widths):
    return nn.Sequential(*(part for i in range(len(widths) - 1) for part in (nn.Linear(*widths[i : i + 2]), nn.ReLU())))


def generate_clicks():
    """Generate samples whose label depends on the numeric features and an interaction of the first two ids."""
    numbers = torch.randn(SAMPLE_COUNT, NUMERIC_FEATURE_COUNT)
    ids = torch.stack([torch.randint(size, (SAMPLE_COUNT,)) for size in EMBEDDING_SIZES], dim=1)
    user, item = (torch.randn(EMBEDDING_SIZES[column], 2)[ids[:, column]] for column in (0, 1))
    logits = 2 * (user * item).sum(1) + numbers[:, 0] * numbers[:, 1] + numbers[:, 2] + ids[:, 3] % 2 - 1
    return numbers, ids, logits.sigmoid().bernoulli()


def train_model(numbers, ids, labels):
    model = Recommender()
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(3):
        for indices in torch.randperm(len(labels)).split(BATCH_SIZE):
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy(model(numbers[indices], ids[indices])[:, 0], labels[indices]).backward()
            optimizer.step()
    return model.eval()


def main():
    torch.manual_seed(0)
    training, validation = zip(*(column.split(SAMPLE_COUNT * 4 // 5) for column in generate_clicks()), strict=True)
    result = nnslim.prune(train_model(*training), data=[training], val=[validation], metric="auc", max_loss=0.5)
    for layer in result.layers:
        print(f"{layer.name}: {layer.before} -> {layer.after}")
    print(f"parameters: {result.params.before:,} -> {result.params.after:,}")
    print(f"AUC: {result.score.before:.4f} -> {result.score.after:.4f}")
    return result


if __name__ == "__main__":
    main()
