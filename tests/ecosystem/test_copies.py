"""Copies of a model in mid-stream, and the loader in other processes."""

import copy
import io
import pickle

import oracle
import pytest
import torch
import zoo
from ecosystem.modes import (
    MODES,
    SEGMENTS,
    Model,
    check,
    every_mode_with,
    inputs,
    learning,
    some_starts,
    stateful,
)
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader

import throughtime as tt


def through_a_file(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIES = [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_a_file, lambda m: AveragedModel(m).module]


@every_mode_with("name", "lstm", "mixed")
def test_a_copy_goes_on_from_a_cut_and_leaves_the_original_open(name, window, bounded):
    x, starts, (first, second) = inputs(torch.float32), some_starts(), SEGMENTS
    rnn = stateful(zoo.make(name, torch.float32), window, bounded, x, starts)
    y, dy = rnn(x[first], starts=starts[first]), inputs(torch.float32, frame=(4,))
    expected = oracle.gradients(oracle.loss(rnn.layers, x, dy, second, window, starts)[0], learning(rnn))
    for duplicate in COPIES:
        twin = duplicate(rnn)
        assert (twin.window, twin.memory) == (window, rnn.memory)
        loss = (twin(x[second], starts=starts[second]) * dy[second]).sum()
        oracle.close(oracle.gradients(loss, learning(twin)), expected)
    check(rnn, x, starts, call=lambda x, starts: torch.cat([y, rnn(x[7:], starts=starts[7:])]), segments=[slice(0, 14)])


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*multi-threaded:DeprecationWarning")
def test_workers_feed_a_stream_in_order():
    sequences = [(torch.randn(n, zoo.INPUTS), torch.randn(n, 2)) for n in (17, 5, 9, 3)]
    loader = tt.StreamLoader(sequences, 2, 7)
    x, target, starts, real = (torch.cat(p) for p in zip(*((*i.data, i.starts, i.mask) for i in loader), strict=True))
    workers = DataLoader(loader, None, num_workers=2, persistent_workers=True, multiprocessing_context="fork")
    for window, bounded in MODES.values():
        model = Model(stateful(zoo.make("lstm", torch.float32), window, bounded, x, starts))
        for at, item in zip([*SEGMENTS, slice(14, 21)], workers, strict=True):
            found = oracle.gradients(model(*item.data, item.starts, item.lengths, item.mask), learning(model))
            oracle.close(found, model.expected(x, target, at, starts, real))
