"""Cells that others wrote, as they ship."""

import copy
from operator import itemgetter

import pytest
import snntorch
import torch
from ecosystem.modes import check, every_mode, every_mode_with, inputs, some_starts, stateful
from ncps.torch import LTC, CfC, CfCCell
from ncps.wirings import AutoNCP
from torch import nn

import throughtime as tt


class ConvLSTM(nn.Module):
    def __init__(self, channels, hidden):
        super().__init__()
        self.hidden, self.gates = hidden, nn.Conv2d(channels + hidden, 4 * hidden, 3, padding=1)

    def forward(self, x_t, state):
        h, c = state or [x_t.new_zeros(len(x_t), self.hidden, *x_t.shape[2:])] * 2
        i, f, o, g = self.gates(torch.cat([x_t, h], 1)).chunk(4, 1)
        c = (f + 2).sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c


class Timed(nn.Module):
    """`CfCCell` takes the elapsed time as a third argument."""

    def __init__(self):
        super().__init__()
        self.cell = CfCCell(2, 4, backbone_units=5)

    def forward(self, x_t, h):
        return self.cell(x_t[:, 1:], h, x_t[:, :1].abs())


class Synaptic(nn.Module):
    """`Synaptic` takes and returns its two states as separate values."""

    def __init__(self):
        super().__init__()
        self.neuron = snntorch.Synaptic(alpha=0.8, beta=0.9, learn_alpha=True, learn_beta=True)

    def forward(self, x_t, state):
        spikes, *state = self.neuron(x_t, *state)
        return spikes, state


def leaky(**options):
    return snntorch.Leaky(beta=0.9, threshold=0.5, learn_beta=True, learn_threshold=True, **options)


def synapses():
    return tt.Framewise(nn.Linear(3, 6))


CELLS = {
    "snnTorch Leaky": lambda: [synapses(), tt.Cell(leaky(), init=torch.zeros_like)],
    "snnTorch Synaptic": lambda: [synapses(), tt.Cell(Synaptic(), init=lambda x_t: [0 * x_t.detach()] * 2)],
    "ncps CfC": lambda: [tt.Multistep(CfC(3, 4, batch_first=False, backbone_units=5))],
    "ncps CfC, wired": lambda: [tt.Multistep(CfC(3, AutoNCP(6, 2), batch_first=False, mixed_memory=True))],
    "ncps CfCCell": lambda: [tt.Cell(Timed(), init=lambda x_t: x_t.new_zeros(len(x_t), 4))],
    "ncps LTC": lambda: [tt.Multistep(LTC(3, 4, batch_first=False, ode_unfolds=1))],
    "ConvLSTM": lambda: [tt.Cell(ConvLSTM(2, 3), output=itemgetter(0))],
}


@every_mode_with("name", "snnTorch Leaky", "snnTorch Synaptic")
def test_snntorch(name, window, bounded):
    compare(name, window, bounded)


@every_mode_with("name", *(name for name in CELLS if name.startswith("ncps")))
def test_ncps(name, window, bounded):
    compare(name, window, bounded)


@every_mode
def test_conv_lstm(window, bounded):
    compare("ConvLSTM", window, bounded)


def compare(name, window, bounded):
    layers = nn.ModuleList(CELLS[name]())
    plain = copy.deepcopy(layers)  # a neuron keeps its last potential, so the reference must not share it
    x, starts = inputs(torch.float32, frame=(2, 4, 4) if name == "ConvLSTM" else (3,)), some_starts()
    check(stateful(layers, window, bounded, x, starts), x, starts, plain=plain)


@pytest.mark.parametrize("window", [None, tt.Overlap(3), tt.Sliding(3)], ids=str)
def test_a_neuron_that_reads_none_as_its_last_state_needs_init(window):
    rnn = tt.Stateful(tt.Cell(leaky()), window=window)
    with pytest.raises(ValueError, match=r"Leaky keeps its state.*init="):
        rnn(inputs(torch.float32))


def test_a_cell_that_clears_its_neuron_needs_no_init():
    class Cleared(nn.Module):
        def __init__(self):
            super().__init__()
            self.dropout, self.neuron = nn.Dropout(0.3), leaky()

        def forward(self, x_t, potential):
            return self.neuron(self.dropout(x_t), self.neuron.reset_mem() if potential is None else potential)

    cell, x = Cleared(), inputs(torch.float32)
    torch.manual_seed(1)
    found = tt.unroll(tt.Cell(cell), x)[1]
    torch.manual_seed(1)
    potential = None
    for x_t in x:
        potential = cell(x_t, potential)[1]
    assert torch.equal(found, potential)


def test_a_batch_first_cfc_is_refused():
    with pytest.raises(ValueError, match="batch_first"):
        tt.Multistep(CfC(3, 4))
