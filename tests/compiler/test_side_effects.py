"""Whatever a step does in Python, and whatever changes between calls, compile=True gives what the plain loop gives."""

import warnings

import oracle
import pytest
import torch
from compiler import habits
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from torch import nn

import throughtime as tt

pytestmark = pytest.mark.filterwarnings("ignore:A Cell with compile=True", "ignore:An input of this Stateful")

SEEDED = settings(max_examples=settings().max_examples // 2, phases=[Phase.generate])
SEEDS, CHANGES = st.integers(0, 2**16), st.lists(st.sampled_from(habits.CHANGES), min_size=2, max_size=2)
WINDOWS = [tt.Sliding(3), tt.Overlap(4), tt.RealTime()]


@pytest.fixture(autouse=True)
def rows_may_mix(monkeypatch):
    """Many habits look at the whole batch. Padding refuses those, which would leave their programs untested."""
    monkeypatch.setattr("throughtime._eager.row_rules.RowRules._why_rows_mix", lambda *_: None)


def twins(chosen, batch, seed=0):
    found = []
    for _ in range(2):
        torch.manual_seed(seed)
        found.append(habits.Cell(chosen, batch))
    return found


def loop(cell, x, h=None):
    outputs = []
    for x_t in x:
        y_t, h = cell(x_t, h)
        outputs.append(y_t)
    return torch.stack(outputs), h


def outcome(cell, x, y, *more):
    """The results, what the cell is left with, and the gradients of all that."""
    results = [y, *more]
    total = sum((each * torch.arange(each.numel()).view_as(each).cos()).sum() for each in oracle.tensors(results))
    inputs = [each for each in (x, *cell.parameters()) if each.requires_grad]
    return results, cell.left(), oracle.gradients(total, inputs)


def same(ours, expected, tolerance=2e-4):
    if isinstance(expected, list | tuple):
        assert len(ours) == len(expected)
        for a, b in zip(ours, expected, strict=True):
            same(a, b, tolerance)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(ours, expected, rtol=0, atol=tolerance * (1 + expected.detach().abs().max().item()))
    else:
        assert ours == expected


def habit_lists(pool):
    return st.lists(st.sampled_from(pool), min_size=1, max_size=3, unique=True)


@SEEDED
@given(habit_lists(habits.ALL), CHANGES, SEEDS)
def test_results_attributes_and_buffers_are_the_plain_loops(chosen, changes, seed):
    ours, plain = twins(chosen, batch := 1 + seed % 3, seed)
    layer = tt.Cell(ours, compile=True)
    for change in [lambda cell: None, *changes]:
        x = torch.randn(int(torch.randint(12, 30, ())), batch, habits.SIZE, requires_grad=seed % 2 == 0)
        found = []
        for cell, run in (ours, lambda x: tt.unroll(layer, x)), (plain, lambda x: loop(plain, x)):
            change(cell)
            cell.clear()
            cell.log.clear()
            results = run(x)
            found.append(outcome(cell, x, *results, cell.left()[0][:5]))
        same(*found)


@SEEDED
@given(habit_lists(habits.ALL), CHANGES, SEEDS)
def test_with_starts_and_padding_they_are_the_uncompiled_cells(chosen, changes, seed):
    cells = twins(chosen, 3, seed)
    layers = [
        tt.Cell(cell, init=torch.zeros_like if seed % 3 == 0 else None, compile=cell is cells[0]) for cell in cells
    ]
    for cell in cells:
        cell.mask = torch.ones(3, habits.SIZE)
    for change in [lambda cell: None, *changes]:
        x, starts = torch.randn(20, 3, habits.SIZE, requires_grad=True), torch.rand(20, 3) < 0.02 + seed % 5 / 10
        masks = {"starts": starts, "lengths": torch.randint(21, (3,)) if seed % 2 else None}
        found = []
        for cell, layer in zip(cells, layers, strict=True):
            change(cell)
            cell.clear()
            found.append(outcome(cell, x, *tt.unroll(layer, x, **masks)))
        same(*found)


NOT_RECOMPUTED = habits.iterates, habits.draws_in_python, habits.remembers_outliers  # errors, compiled or not


@SEEDED
@given(habit_lists([each for each in habits.ALL if each not in NOT_RECOMPUTED]), SEEDS)
def test_under_a_memory_limit(chosen, seed):
    x = torch.randn(40, 2, habits.SIZE, generator=torch.Generator().manual_seed(seed)).requires_grad_()
    limit = oracle.least_memory(lambda memory: tt.unroll(tt.Cell(twins(chosen, 2)[0], compile=True), x, memory=memory))
    ours, plain = twins(chosen, 2, seed)
    results = tt.unroll(tt.Cell(ours, compile=True), x, memory=limit * (1 + seed % 3))
    same(outcome(ours, x, *results, ours.total), outcome(plain, x, *loop(plain, x), plain.total))


IN_WINDOWS = [*habits.COMPILING, habits.keeps_a_mask, *habits.BRANCHING[:3], *habits.AS_WRITTEN]


@SEEDED
@given(habit_lists(IN_WINDOWS), st.sampled_from(WINDOWS[:2]), CHANGES, SEEDS)
def test_under_a_window_they_are_the_uncompiled_cells(chosen, window, changes, seed):
    cells = twins(chosen, 2, seed)
    streams = [tt.Stateful(tt.Cell(cell, compile=cell is cells[0]), window=window) for cell in cells]
    changes = [each for each in changes if each in (habits.halve_the_gain, habits.write_to_a_buffer)]
    for change in [lambda cell: None, *changes] * 2:
        steps = [1, 2, 5, 14][int(torch.randint(4, ()))]
        x, starts = torch.randn(steps, 2, habits.SIZE, requires_grad=True), torch.rand(steps, 2) < seed % 2 / 8
        found = []
        for cell, rnn in zip(cells, streams, strict=True):
            change(cell)
            found.append(outcome(cell, x, rnn(x, starts)))
        same(*found)


class Explicit(nn.Module):
    """The cell with the tensors that it carries in attributes as a part of its state."""

    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x_t, state):
        h, self.cell.trace, *line = state or (None, self.cell.trace, *self.cell.line)
        self.cell.line.extend(line)
        y_t, h = self.cell(x_t, h)
        state = h, self.cell.trace, *self.cell.line
        self.cell.clear()
        return y_t, state


@pytest.mark.parametrize("steps", [1, 7])
@pytest.mark.parametrize("window", WINDOWS, ids=str)
@pytest.mark.parametrize("habit", habits.CARRYING)
def test_a_tensor_in_an_attribute_is_state_under_every_window(habit, window, steps):
    ours, plain = twins([habit], 2)
    rnn, expected = (
        tt.Stateful(tt.Cell(ours, compile=True), window=window, backend="fused"),
        tt.Stateful(tt.Cell(Explicit(plain)), window=window),
    )
    for index, x in enumerate(torch.randn(14, 2, habits.SIZE).split(steps)):
        same(outcome(ours, x, rnn(x))[::2], outcome(plain, x, expected(x))[::2])
        if index % 3 == 1:
            tt.restore(rnn, tt.snapshot(rnn))


@pytest.mark.parametrize("window", [3, tt.RealTime()], ids=str)
@pytest.mark.parametrize("habit", habits.CARRYING)
def test_a_tensor_in_an_attribute_is_state_in_an_online_learner(habit, window):
    ours, plain = twins([habit], 2)
    x, found = torch.randn(12, 2, habits.SIZE), []
    for cell, layer in (ours, tt.Cell(ours, compile=True)), (plain, tt.Cell(Explicit(plain))):
        torch.manual_seed(0)
        learner = tt.OnlineLearner(layer, nn.Linear(habits.SIZE, habits.SIZE), window=window, optimizer="sgd", lr=0.1)
        predictions = [learner.learn(x[:5], x[:5]), learner.predict(x[5:7])]
        learner.load_state_dict(learner.state_dict())
        learner.update(x[5:7])
        predictions += [learner.generate(x[7], 3), learner.learn(x[7:], x[7:])]
        found.append([predictions, list(cell.parameters())])
    same(*found)


@pytest.mark.parametrize("window", WINDOWS[:2], ids=str)
def test_a_total_that_the_user_clears_between_calls_takes_no_gradient_from_the_calls_before(window):
    ours, plain = twins([habits.totals], 2)
    plain.habits = []
    rnn, expected = tt.Stateful(tt.Cell(ours, compile=True), window=window), tt.Stateful(tt.Cell(plain), window=window)
    for x in torch.randn(6, 2, habits.SIZE).split(1):
        ours.total = 0
        rnn(x)
        found = [ours.total, expected(x).square().sum()]
        same(
            *(
                [total, oracle.gradients(total, list(cell.parameters()))]
                for total, cell in zip(found, (ours, plain), strict=True)
            )
        )
        tt.restore(rnn, tt.snapshot(rnn))


@settings(SEEDED, max_examples=settings().max_examples // 4)
@given(habit_lists([*IN_WINDOWS, habits.logs_if_asked]), st.sampled_from([3, tt.RealTime()]), CHANGES, SEEDS)
def test_an_online_learner_learns_what_it_does_with_the_uncompiled_cell(chosen, window, changes, seed):
    assume(window == 3 or {habits.reverses, habits.hooks}.isdisjoint(chosen))
    x, starts = torch.randn(24, 2, habits.SIZE), torch.rand(24, 2) < seed % 2 / 10
    changes = [
        each for each in changes if each in (habits.halve_the_gain, habits.write_to_a_buffer, habits.switch_logging)
    ]
    found = []
    for cell in (cells := twins(chosen, 2, seed)):
        torch.manual_seed(seed)
        layer, head = tt.Cell(cell, compile=cell is cells[0]), nn.Linear(habits.SIZE, habits.SIZE)
        learner, predictions = tt.OnlineLearner(layer, head, window=window, optimizer="sgd", lr=0.02), []
        for change, at in zip([*changes, None, None, None], [slice(0, 9), slice(9, 10), slice(10, 24)], strict=False):
            predictions.append(learner.learn(x[at], x[at], starts[at]))
            change and change(cell)
        found.append([predictions, list(cell.parameters()), cell.left()])
    same(*found)


NOT_SERVED = *habits.CARRYING, *habits.SETTING_UP, habits.remembers_outliers  # they keep rows in attributes


@SEEDED
@given(habit_lists([each for each in habits.ALL if each not in NOT_SERVED]), SEEDS)
def test_generating_and_serving(chosen, seed):
    ours, plain = twins(chosen, 2, seed)
    rnn, x = tt.Stateful(tt.Cell(ours, compile=True)), torch.randn(16, 2, habits.SIZE)
    with torch.no_grad():
        served, (expected, h) = rnn(x, rows=[0, 1]), loop(plain, x)
        outputs = [x[0]]
        for _ in range(20):
            y_t, h = plain(outputs[-1], h)
            outputs.append(y_t)
        same(
            [served, rnn.generate(x[0], 20, rows=[0, 1]), ours.left()],
            [expected, torch.stack(outputs[1:]), plain.left()],
        )


@pytest.mark.parametrize(
    "habit", [*habits.COMPILING, *habits.SETTING_UP, *habits.CARRYING, *habits.BRANCHING, *habits.MIXING]
)
def test_these_habits_run_on_the_kernel(habit):
    ours, plain = twins([habit], 2)
    x = torch.randn(40, 2, habits.SIZE, requires_grad=True)
    with warnings.catch_warnings(action="error"):
        results = tt.unroll(tt.Cell(ours, compile=True), x, backend="fused")
    same(outcome(ours, x, *results), outcome(plain, x, *loop(plain, x)))
    assert "_CompiledStepsBackward" in {parent.name() for parent, _ in results[0].grad_fn.next_functions}


CAUSES = {
    habits.counts: "changes 'calls'",
    habits.draws_in_python: "draws from Python's or NumPy's random generator",
    habits.iterates: "advances an iterator",
    habits.reads_its_data: "reads the values of its data into Python",
    habits.logs_if_asked: "keeps a tensor of each step in a list",
}


@pytest.mark.parametrize("habit", CAUSES)
def test_the_others_warn_once_with_their_line_and_cause(habit):
    cell, x = habits.Cell([habit], 2), torch.randn(20, 2, habits.SIZE)
    cell.logs, line = True, habit.__code__.co_firstlineno + 1 + (habit is habits.logs_if_asked)
    message = f"{CAUSES[habit]}.* at {habits.__file__}:{line}:"
    with pytest.raises(ValueError, match=message):
        tt.unroll(tt.Cell(cell, compile=True), x, backend="fused")
    assert (cell.calls, cell.log, cell.total) == (0, [], 0) and not cell.mean.any()
    with pytest.warns(UserWarning, match=message) as caught:
        for _ in range(3):
            tt.unroll(tt.Cell(cell, compile=True), x)
    assert len(caught) == 1 and caught[0].filename == __file__
