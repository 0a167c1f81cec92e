import copy
import json
import pickle
import tracemalloc
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import throughtime as tt

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def numbered(lengths):
    """Step t of sequence i holds 1000 (i + 1) + t."""
    return [1000 * (index + 1) + torch.arange(length) for index, length in enumerate(lengths)]


def shuffled(**options):
    return tt.StreamLoader(numbered([9, 4, 7, 4, 12, 1, 4]), 2, 3, shuffle=True, seed=5, **options)


def contents(items):
    return [[field.tolist() for field in item] for item in items]


@given(
    lengths=st.lists(st.integers(0, 30), min_size=1, max_size=12).filter(any),
    batch=st.integers(1, 4),
    steps=st.integers(1, 9),
    world=st.integers(1, 3),
    shuffle=st.booleans(),
)
def test_every_step_comes_once_in_continuous_lanes(lengths, batch, steps, world, shuffle):
    sequences = numbered(lengths)
    seen, start_count = [], 0
    loaders = [
        tt.StreamLoader(sequences, batch, steps, shuffle=shuffle, rank=r, world_size=world) for r in range(world)
    ]
    for loader in loaders:
        loader.set_epoch(3)
        items = list(loader)
        assert len(items) == len(loader) == len(loaders[0])
        for item in items:
            assert torch.equal(item.mask, torch.arange(steps)[:, None] < item.lengths)
        data, starts, mask = (torch.cat([item[field] for item in items]) for field in (0, 1, 3))
        assert not (mask[1:] & ~mask[:-1]).any()
        assert not data[~mask].any()
        assert torch.equal(starts, mask & (data != torch.cat([data[:1] * 0, data[:-1] + 1])))
        seen += data[mask].tolist()
        start_count += int(starts.sum())
    assert sorted(seen) == torch.cat(sequences).tolist()
    # Nothing is cut unless a lane would be empty.
    assert start_count == max(np.count_nonzero(lengths), min(batch * world, sum(lengths)))


def test_one_sequence_is_cut_evenly():
    (item,) = tt.StreamLoader([torch.arange(1, 11)], 3, 4, batch_first=True)
    assert item.data.tolist() == [[1, 2, 3, 4], [5, 6, 7, 0], [8, 9, 10, 0]]
    assert item.starts.tolist() == [[True, False, False, False]] * 3
    assert item.lengths.tolist() == [4, 3, 3]
    assert item.data.is_contiguous()


def test_ranks_side_by_side_are_the_joined_batch():
    sequences = numbered([30, 2, 5, 9, 11])
    ranks = [tt.StreamLoader(sequences, 2, 4, shuffle=True, rank=rank, world_size=2) for rank in range(2)]
    for joined, left, right in zip(tt.StreamLoader(sequences, 4, 4, shuffle=True), *ranks, strict=True):
        assert torch.equal(joined.data, torch.cat([left.data, right.data], 1))


def test_rank_follows_torch_distributed(monkeypatch):
    early = shuffled()
    for name, value in {"is_initialized": True, "get_rank": 2, "get_world_size": 3}.items():
        monkeypatch.setattr(dist, name, lambda value=value: value)
    assert contents(shuffled()) == contents(shuffled(rank=2, world_size=3))
    assert sum(item.lengths.sum() for item in shuffled(world_size=1)) == 41
    with pytest.raises(RuntimeError, match="each of the 3 ranks would get all the data"):
        next(iter(early))


def test_order_depends_on_the_epoch_alone():
    loader = shuffled()
    rng = torch.get_rng_state()
    first = contents(loader)
    assert contents(loader) == first
    loader.sampler.set_epoch(1)
    assert contents(loader) != first
    assert torch.equal(torch.get_rng_state(), rng)


def test_nests_keep_their_form_and_types():
    sequences = [{"x": torch.ones(n, 2, 3).half(), "y": (np.arange(n, dtype=">i4")[::-1], None)} for n in (3, 2)]
    (item,) = pickle.loads(pickle.dumps(tt.StreamLoader(sequences, 2, 3)))
    assert (item.data["x"].shape, item.data["x"].dtype) == ((3, 2, 2, 3), torch.float16)
    assert item.data["y"][0].T.tolist() == [[2, 1, 0], [1, 0, 0]]
    assert item.data["y"][1] is None


@pytest.mark.parametrize("batch_first", [False, True])
def test_stateful_sees_each_sequence_as_if_alone(batch_first):
    lstm = torch.nn.LSTM(2, 3, batch_first=batch_first).double()
    sequences = [torch.randn(n, 2, dtype=torch.float64) for n in (9, 2, 5, 4, 1)]
    expected = sum(lstm(sequence)[0].square().sum() for sequence in sequences)
    rnn = tt.Stateful(lstm)
    loader = tt.StreamLoader(sequences, 2, 4, shuffle=True, batch_first=batch_first)
    for epoch in range(2):  # with no reset between
        loader.set_epoch(epoch)
        loss = sum(rnn(item.data, starts=item.starts, lengths=item.lengths).square().sum() for item in loader)
        torch.testing.assert_close(loss, expected)
        torch.testing.assert_close(
            torch.autograd.grad(loss, lstm.weight_hh_l0),
            torch.autograd.grad(expected, lstm.weight_hh_l0, retain_graph=True),
        )


def test_memory_maps_are_not_copied(tmp_path):
    np.save(tmp_path / "data.npy", np.arange(2_000_000, dtype=np.float32).reshape(-1, 2))
    data = np.load(tmp_path / "data.npy", mmap_mode="r")
    tracemalloc.start()
    loader = tt.StreamLoader([data[10:500_000, 1], data[:499_999:-1, 0]], 2, 3)
    copies = [loader, pickle.loads(pickle.dumps(loader)), copy.deepcopy(loader), copy.copy(loader)]
    firsts = [next(iter(each)).data.T.tolist() for each in copies]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert firsts == [[[21, 23, 25], [1_999_998, 1_999_996, 1_999_994]]] * 4
    assert peak < data.nbytes / 10


@pytest.mark.parametrize("done", [0, 1, 4, 7])
def test_resume(done):
    loader, resumed = shuffled(), shuffled()
    loader.set_epoch(2)
    whole = contents(loader)
    list(islice(loader, done))
    resumed.load_state_dict(loader.state_dict())
    assert resumed.state_dict() == loader.state_dict()
    resumed.set_epoch(resumed.epoch)
    assert contents(resumed) == whole[done:]
    assert contents(resumed) == whole


def test_copies_have_their_own_position():
    loader = shuffled()
    for other in (copy.copy(loader), copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        other.set_epoch(4)
        assert (loader.epoch, other.epoch) == (0, 4)


@pytest.mark.parametrize(("context", "persistent"), [("fork", False), ("fork", True), ("spawn", True)])
def test_workers_keep_order_epoch_and_position(context, persistent):
    loader, reference = shuffled(), shuffled()
    workers = 1 if context == "spawn" else 2  # each spawned worker imports torch anew
    served = DataLoader(
        loader, batch_size=None, num_workers=workers, persistent_workers=persistent, multiprocessing_context=context
    )
    loader.load_state_dict(reference.state_dict(consumed=3))
    assert contents(served) == contents(reference)[3:]
    assert contents(served) == contents(reference)
    loader.set_epoch(1)
    reference.set_epoch(1)
    assert contents(served) == contents(reference)
    with pytest.raises(RuntimeError, match="consumed=n"):
        loader.state_dict()
    assert loader.state_dict(consumed=2) == reference.state_dict(consumed=2)


def test_state_of_version_1():
    saved = json.loads((Path(__file__).parents[1] / "saved" / "stream_loader_v1.json").read_text())
    loader = shuffled()
    loader.load_state_dict(saved["state"])
    assert [item.data.tolist() for item in loader] == saved["remaining"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "format version 2"),
        ({"item": None}, "damaged: 'item'"),
        ({"item": 99}, "item 99 of 7"),
        ({"steps": 4}, "steps was 4 and is 3"),
        ({"lengths_checksum": 1}, "lengths_checksum was 1"),
    ],
)
def test_wrong_state_is_refused_and_changes_nothing(change, message):
    loader = shuffled()
    before = loader.state_dict()
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict({**before, "epoch": 3, "item": 2, **change})
    assert loader.state_dict() == before


@pytest.mark.parametrize(
    ("sequences", "options", "error", "message"),
    [
        (torch.ones(5, 2), {}, TypeError, r"Pass \[x\]"),
        ([], {}, ValueError, "no step"),
        ([(torch.ones(3), 7)], {}, TypeError, "of type int"),
        ([(torch.ones(3), torch.ones(4))], {}, ValueError, "same number of steps"),
        ([torch.ones(3, 2), torch.ones(3, 1)], {}, ValueError, "differ only in length"),
        ([torch.ones(3), torch.ones(3).long()], {}, ValueError, "torch.int64"),
        ([torch.ones(3)], {"world_size": 2}, ValueError, "Pass rank="),
        ([torch.ones(3)], {"rank": 1}, ValueError, "ranks 0 to 0"),
    ],
)
def test_bad_input(sequences, options, error, message):
    with pytest.raises(error, match=message):
        tt.StreamLoader(sequences, 2, 3, **options)
