"""The three architectures of the tabular study. The defaults are the full sizes."""

import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

DROPOUT = 0.1
# Per network: the pruned layers with their fixed ratio (None where the study varied it), and the ratio that it chose.
PRUNING_RATIOS = {
    "E1": ({"fc1": None}, 0.6),
    "E2": ({"recurrent.*.ff.fc1": "5%", "attending.*.ff.fc1": None}, 0.4),
    "E3": ({"attending.*.ff.fc1": None}, 0.2),
}


class E1(nn.Module):
    def __init__(self, features=206, labels=206, width=1024):
        super().__init__()
        self.norm1 = nn.BatchNorm1d(features)
        self.fc1 = weight_norm(nn.Linear(features, width))
        self.norm2 = nn.BatchNorm1d(width)
        self.fc2 = nn.Linear(width, width)
        self.norm3 = nn.BatchNorm1d(width)
        self.fc3 = weight_norm(nn.Linear(width, labels))
        self.drop = nn.Dropout(DROPOUT)

    def forward(self, x):
        x = self.fc1(self.norm1(x)).relu()
        x = self.fc2(self.drop(self.norm2(x))).relu()
        return self.fc3(self.drop(self.norm3(x)))


class FeedForward(nn.Module):
    def __init__(self, before, hidden, after):
        super().__init__()
        self.fc1 = nn.Linear(before, hidden)
        self.drop = nn.Dropout(DROPOUT)
        self.fc2 = nn.Linear(hidden, after)

    def forward(self, x):
        return self.fc2(self.drop(self.fc1(x).relu()))


class Recurrent(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.lstm = nn.LSTM(width, width, batch_first=True, bidirectional=True)
        self.ff = FeedForward(2 * width, 4 * width, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, x):
        return self.norm(x + self.ff(self.lstm(x)[0]))


class Attending(nn.Module):
    def __init__(self, width, hidden, heads):
        super().__init__()
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)
        self.norm1 = nn.LayerNorm(width)
        self.ff = FeedForward(width, hidden, width)
        self.norm2 = nn.LayerNorm(width)

    def forward(self, x):
        x = self.norm1(x + self.attention(x, x, x, need_weights=False)[0])
        return self.norm2(x + self.ff(x))


class E2(nn.Module):
    """One number for each step of a sequence."""

    def __init__(self, features=5, width=256, blocks=3, convolutions=4, heads=8):
        super().__init__()
        self.embed = nn.Linear(features, width)
        self.head = nn.Linear(width, 1)
        self.recurrent = nn.Sequential(*(Recurrent(width) for _ in range(blocks)))
        self.attending = nn.Sequential(*(Attending(width, 4 * width, heads) for _ in range(blocks)))
        self.convolutions = nn.ModuleList(nn.Conv1d(width, width, 5, padding=2) for _ in range(convolutions))

    def forward(self, x):
        x = self.attending(self.recurrent(self.embed(x))).transpose(1, 2)
        for convolution in self.convolutions:
            x = x + convolution(x).relu()
        return self.head(x.transpose(1, 2))


class E3(nn.Module):
    """One number for each member of a set."""

    def __init__(self, features=16, width=650, hidden=3800, blocks=14, heads=10):
        super().__init__()
        self.embed = nn.Linear(features, width)
        self.head = nn.Linear(width, 1)
        self.attending = nn.Sequential(*(Attending(width, hidden, heads) for _ in range(blocks)))

    def forward(self, x):
        return self.head(self.attending(self.embed(x)))


class OverColumns(nn.Module):
    """Lets E2 or E3 read a table: each column of a row is one step, and the steps' outputs are averaged."""

    def __init__(self, network, columns):
        super().__init__()
        self.network = network
        self.register_buffer("column_embedding", torch.eye(columns))

    def forward(self, x):
        return self.network((x[:, :, None] + 1) * self.column_embedding).mean(1)
