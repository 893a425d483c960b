"""Small LSTM, GRU and RNN forecasters."""

import torch
from torch import nn

from tests.helpers.wirings import Net

STEPS, FEATURES, UNITS = 5, 3, 8


def get_last_state(result):
    return result[1][0] if isinstance(result[1], tuple) else result[1]


def run_with_zero_state(m, x):
    h = torch.zeros(m.rnn.num_layers * (1 + m.rnn.bidirectional), x.shape[0], m.rnn.hidden_size).to(x.device)
    return m.rnn(x, (h, h.detach()) if isinstance(m.rnn, nn.LSTM) else h)


READOUTS = {
    "last_step": lambda m, x: m.out(m.rnn(x)[0][:, -1]),
    "own_zeros": lambda m, x: m.out(run_with_zero_state(m, x)[0].mean(1)),
    "last_state": lambda m, x: m.out(torch.cat(get_last_state(m.rnn(x)).unbind()[-1 - m.rnn.bidirectional :], 1)),
}


def build_forecaster(cell, readout="last_step", units=UNITS, **options):
    torch.manual_seed(0)
    rnn = cell(FEATURES, units, batch_first=True, **options)
    width = (rnn.proj_size or units) * (1 + rnn.bidirectional)
    return Net(READOUTS[readout], {"rnn": rnn, "out": nn.Linear(width, 2)}).eval()
