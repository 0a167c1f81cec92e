"""The kernels take bare addresses: nothing that a caller passes may make them touch the wrong memory."""

import ctypes
import mmap
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from throughtime._engines import cpu
from throughtime._engines.engine import Shape

from .cases import flat, make

kinds = pytest.mark.parametrize("kind", ["LSTM", "GRU"])
forks = pytest.mark.skipif(sys.platform != "linux", reason="needs fork")


def results(case, window=None, place=lambda tensor: tensor):
    """Everything that comes out of both passes, with all that goes in moved by `place`."""

    def moved(value):
        return type(value)(map(place, value)) if type(value) in (list, tuple) else value is None or place(value)

    shape, *rest = vars(case).values()
    weights, *rest = (None if each is None else moved(each) for each in rest)
    tape = cpu.new_tape(shape, *case.x.shape[1::-1])
    y, state = cpu.forward(shape, weights, *rest, tape)
    pulled = cpu.backward(shape, weights, place(tape), case.x.shape[1], place(y), moved(state), window)
    return [y, *state, *flat(pulled)]


def in_a_child(work):
    child = multiprocessing.get_context("fork").Process(target=work)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@kinds
@pytest.mark.parametrize(
    "place",
    [
        lambda tensor: torch.stack([tensor, tensor], -1)[..., 1],
        lambda tensor: tensor.transpose(0, -1).contiguous().transpose(0, -1),
        lambda tensor: torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view(tensor.shape),
        lambda tensor: torch.complex(tensor, -tensor).conj().imag if tensor.is_floating_point() else tensor,
    ],
    ids=["gaps", "transposed", "unaligned", "negated view"],
)
def test_strides_do_not_matter(kind, place):
    case = make(kind, 2, 3, 10, 4, 5, extras=True, seed=1)
    assert all(map(torch.equal, results(case), results(case, place=place)))


def test_expanded_tensors():
    case = make("LSTM", 2, 3, 10, 4, 5)
    case.x, case.state = torch.tensor(0.5).expand(5, 4, 3), tuple(part[:, :1].expand(2, 4, 10) for part in case.state)
    assert all(map(torch.equal, results(case), results(case, place=torch.Tensor.contiguous)))
    tape, ones = case.run()[2], torch.ones(()).expand(5, 4, 10)
    pulled = [flat(cpu.backward(case.shape, case.weights, tape, 4, dy, None)) for dy in (ones, ones.contiguous())]
    assert all(map(torch.equal, *pulled))


@kinds
@pytest.mark.parametrize(("steps", "batch"), [(0, 3), (4, 0), (0, 0)])
def test_empty_work_passes_the_state_through(kind, steps, batch):
    case = make(kind, 2, 3, 10, batch, steps)
    y, state, tape = case.run()
    assert y.shape == (steps, batch, 10) and all(map(torch.equal, state, case.state))
    pulled = cpu.backward(case.shape, case.weights, tape, batch, y, state)
    assert all(map(torch.equal, pulled.dstate, state)) and not any(each.any() for each in pulled.dweights)


def without_memory(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    "spoil",
    [
        lambda tensor: tensor[..., 1:],
        lambda tensor: tensor[None],
        lambda tensor: tensor.half(),
        lambda tensor: tensor.to("meta"),
        without_memory,
    ],
    ids=["short", "rank", "dtype", "device", "freed"],
)
def test_every_operand_is_checked(spoil):
    case = make("LSTM", 2, 3, 10, 4, 5, extras=True, seed=1)
    calls = []
    results(case, place=lambda tensor: calls.append(0) or tensor)
    for victim in range(len(calls)):
        turns = iter(range(len(calls)))
        with pytest.raises(ValueError, match="fused kernels"):
            results(case, place=lambda each, turns=turns, victim=victim: spoil(each) if next(turns) == victim else each)


def test_counts_and_tapes_are_checked():
    case = make("LSTM", 2, 3, 10, 4, 5)
    y, state, tape = case.run()
    shape, weights, *rest = vars(case).values()
    for bad, message in [
        (lambda: cpu.forward(shape, weights[1:], *rest, None), "8 weights"),
        (lambda: cpu.forward(shape, weights, case.x, state[:1], *rest[2:], None), "2 tensor"),
        (lambda: cpu.forward(shape, weights, *rest, tape[1:]), "the tape"),
        (lambda: cpu.forward(shape, weights, *rest, tape[:1].expand_as(tape)), "contiguous tape"),
        (lambda: cpu.backward(shape, weights, tape[1:], 4, y, None), "5 outputs"),
        (lambda: cpu.backward(shape, weights, tape, 4, y, None, 0), "window 0"),
        (lambda: cpu.backward(shape, weights, tape, 5, None, None), "the tape"),
        (lambda: cpu.new_tape(Shape("LSTM", 1, 3, 10, True, 4), 1, 1), "without projections"),
    ]:
        with pytest.raises(ValueError, match=message):
            bad()


def beside_a_wall(tensor, after):
    """A copy that ends, or starts, at a page that may not be touched."""
    page = mmap.PAGESIZE
    room = -(-tensor.nbytes // page) * page
    memory = torch.frombuffer(mmap.mmap(-1, room + 2 * page), dtype=torch.uint8)
    for wall in (0, page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + wall), ctypes.c_size_t(page), 0) == 0
    start = page + room - tensor.nbytes if after else page
    return memory[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)


@forks
@pytest.mark.filterwarnings("ignore:.*fork")
def test_nothing_is_touched_beyond_a_tensor():
    assert cpu.available() is None

    def work():
        torch.set_num_threads(1)
        new_tape, new_empty = cpu.new_tape, torch.Tensor.new_empty
        for after in (False, True):
            cpu.new_tape = lambda *args, after=after: beside_a_wall(new_tape(*args), after)
            torch.Tensor.new_empty = lambda *args, after=after: beside_a_wall(new_empty(*args), after)
            for hidden in (1, 2, 3, 7, 8, 9, 17, 33, 41):
                for kind, batch, steps, window in [("LSTM", 1, 1, None), ("GRU", 5, 4, 2), ("LSTM", 3, 3, None)]:
                    case = make(kind, 2, hidden % 11 + 1, hidden, batch, steps, extras=batch > 1, seed=1)
                    results(case, window, lambda tensor, after=after: beside_a_wall(tensor, after))

    in_a_child(work)


def test_two_python_threads_at_once(threads):
    threads(2)
    cases = [make("LSTM", 2, 3, 24, 6, 40, extras=True, seed=1), make("GRU", 1, 5, 33, 7, 50)]
    expected = [results(case) for case in cases]

    def work(case, wanted):
        torch.set_num_threads(2)
        return all(all(map(torch.equal, results(case), wanted)) for _ in range(15))

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(work, cases, expected))


@forks
@pytest.mark.filterwarnings("ignore:.*fork")
def test_threads_work_after_a_fork(threads):
    threads(2)
    case = make("LSTM", 2, 3, 12, 6, 10)
    expected = results(case)

    def work():
        assert all(map(torch.equal, results(case), expected))

    in_a_child(work)
