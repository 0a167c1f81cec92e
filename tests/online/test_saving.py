"""Saving, loading and copying a learner in mid-stream."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import throughtime as tt

from .by_hand import assert_near, assert_same, data, model, weights
from .test_updates import MODELS

SAMPLE = Path(__file__).parents[1] / "saved" / "online_learner_v1.pt"


def first_half(learner, x, y):
    """Leaves three steps waiting, one of them skipped, and a row that is yet to start."""
    x, starts = x.clone(), torch.zeros(3, 2, dtype=torch.bool)
    x[7], x[8, 1], starts[2, 1] = torch.nan, torch.nan, True
    learner.learn(x[:6], y[:6])
    learner.predict(x[6:9], starts)
    return learner


def second_half(learner, x, y):
    learner.update(y[6:9])
    return torch.cat([learner.learn(x[9:], y[9:]).flatten(), weights(learner.head)])


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("name", ["cells", "rnn", "mixed", "wrapped", "framed"])
def test_a_resumed_stream_goes_on_identically(name):
    (x, y), build = data(), lambda: tt.OnlineLearner(MODELS[name][0](), nn.Linear(6, 2), window=4, lr=0.02)
    learner, resumed = first_half(build(), x, y), build()
    state, copies = learner.state_dict(), [copy.deepcopy(learner), pickle.loads(pickle.dumps(learner))]
    expected = second_half(learner, x, y)
    resumed.predict(x[:2, :1])
    resumed.load_state_dict(through_a_file(state))
    assert (resumed.steps, resumed.pending, resumed.skipped, resumed.updates) == (9, 3, 3, 6)
    for other in (resumed, *copies):
        torch.testing.assert_close(second_half(other, x, y), expected, rtol=0, atol=0)


@pytest.mark.parametrize("backends", [("auto", "torch"), ("torch", "auto")])
def test_either_loop_goes_on_from_the_other(backends):
    x, y = data()
    one, other = (tt.OnlineLearner(*model(layers=2, seed=i), window=4, lr=0.02, backend=backends[i]) for i in range(2))
    other.load_state_dict(first_half(one, x, y).state_dict())
    assert_near(second_half(other, x, y), second_half(one, x, y))
    assert one.compiled != other.compiled


def sample_run():
    """The learner whose state, saved by the first release, is `SAMPLE`."""
    x, y = torch.arange(128.0).view(2, 16, 2, 2).sin()
    rnn, head = nn.LSTM(2, 3), nn.Linear(3, 2)
    nn.utils.vector_to_parameters(torch.arange(92.0).cos(), [*rnn.parameters(), *head.parameters()])
    return first_half(tt.OnlineLearner(rnn, head, window=4, lr=0.02), x, y), x, y


def test_the_first_format_still_loads(learner_of):
    unbroken, x, y = sample_run()
    learner = learner_of(*model(hidden=3))
    learner.load_state_dict(torch.load(SAMPLE, weights_only=True))
    assert_near(second_half(learner, x, y), second_half(unbroken, x, y))


def test_what_does_not_fit_is_refused_and_changes_nothing():
    x, y = data()
    good = first_half(tt.OnlineLearner(*model(seed=1), window=4), x, y).state_dict()
    learner = first_half(tt.OnlineLearner(*model(), window=4), x, y)
    before = learner.state_dict()
    tape = next(key for key in good if key.endswith("activations/0"))
    for state, message in [
        ({**good, "format_version": torch.tensor(4)}, "version 4"),
        ({**good, tape: good[tape] + 1}, "damaged"),
        ({**good, tape: good[tape][:1]}, "damaged"),
        ({key: value for key, value in good.items() if key != tape}, "damaged"),
        (learner.head.state_dict(), "not a saved OnlineLearner"),
        (tt.snapshot(tt.Stateful(nn.LSTM(2, 6))), "tt.restore"),
        (tt.OnlineLearner(*model(), window=5).state_dict(), "5 for window"),
        (tt.OnlineLearner(*model(), window=4, optimizer="sgd").state_dict(), "SGD for optimizer"),
        (tt.OnlineLearner(*model(outputs=3), window=4).state_dict(), r"\[3, 6\] for head.weight"),
        (tt.OnlineLearner(*model(layers=2), window=4).state_dict(), "the learner has"),
    ]:
        with pytest.raises(ValueError, match=message):
            learner.load_state_dict(state)
        assert_same(learner.state_dict(), before)
