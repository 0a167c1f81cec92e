"""The loop of examples/resume.py, killed again and again, ends bit for bit as an unbroken one."""

import io
import itertools
import multiprocessing
import os
import random
import signal
import sys

import pytest
import torch
import zoo
from ecosystem.modes import every_mode, example, inputs, some_starts, stateful
from torch import nn

import throughtime as tt

RESUME = example("resume")


def run(path, window=tt.Sliding(3), bounded=False, arm=None):  # noqa: B008
    torch.manual_seed(0)
    layers = [nn.LSTM(zoo.INPUTS, 4, 2, dropout=0.2), tt.Framewise(nn.Dropout(0.2)), tt.Cell(zoo.Gated(4))]
    rnn = stateful(layers, window, bounded, inputs(torch.float32), some_starts())
    rnn.memory = rnn.memory and rnn.memory * 5 // 4
    model = nn.ModuleDict({"rnn": rnn, "head": nn.Linear(4, 1)})
    sequences = [(torch.randn(n, zoo.INPUTS), torch.randn(n, 1)) for n in (13, 6, 8)]
    loader = tt.StreamLoader(sequences, 2, 5, shuffle=True)
    if arm is not None:
        arm()
    RESUME["train"](model, loader, 2, path, every=1)
    return list(model.parameters())


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def anywhere(calls):
    """Die at a function call, some way past the first save."""

    def replace(*paths, real=os.replace):
        real(*paths)
        count = itertools.count()
        sys.setprofile(lambda *_: next(count) == calls and die())
        os.replace = die

    return lambda: setattr(os, "replace", replace)


def while_writing():
    def save(checkpoint, file, real=torch.save, count=itertools.count()):  # noqa: B008
        real(checkpoint, whole := io.BytesIO())
        if next(count):
            file.write(whole.getvalue()[: whole.tell() // 2])
            file.flush()
            die()
        file.write(whole.getvalue())

    torch.save = save


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, autograd has threads that do not survive a fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
@every_mode
def test_a_killed_run_ends_as_an_unbroken_one(window, bounded, tmp_path):
    expected, path = run(tmp_path / "unbroken.pt", window, bounded), tmp_path / "killed.pt"
    moments = random.Random(f"{window}{bounded}")

    def child(arm):
        torch.set_num_threads(1)
        run(path, window, bounded, arm)

    for arm in (anywhere(moments.randrange(5000)), while_writing, anywhere(moments.randrange(50_000))):
        process = multiprocessing.get_context("fork").Process(target=child, args=[arm], daemon=True)
        process.start()
        process.join(60)
        assert process.exitcode == -signal.SIGKILL
    assert all(map(torch.equal, run(path, window, bounded), expected))


class Code:
    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return self.mark.touch, ()


def edited(change):
    def damage(path):
        checkpoint = torch.load(path, weights_only=True)
        change(checkpoint, path)
        torch.save(checkpoint, path)

    return damage


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[data.index(torch.load(path, weights_only=True)["weights"]["head.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "empty": (lambda path: path.write_bytes(b""), "damaged"),
    "cut short": (lambda path: path.write_bytes(path.read_bytes()[:-100]), "damaged"),
    "one bit of a weight": (flip_a_bit, "damaged"),
    "code": (edited(lambda saved, path: saved.update(random=Code(path.with_name("mark")))), "damaged"),
    "newer": (edited(lambda saved, _: saved.update(version=2)), "version 2"),
    "newer streams": (edited(lambda saved, _: saved["streams"]["format_version"].add_(8)), "snapshot has format"),
    "newer loader": (edited(lambda saved, _: saved["loader"].update(version=9)), "version 9"),
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    run(path := tmp_path_factory.mktemp("run") / "run.pt")
    return path.read_bytes()


@pytest.mark.parametrize(("damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_a_bad_checkpoint_is_refused_by_name(damage, message, checkpoint, tmp_path):
    (path := tmp_path / "run.pt").write_bytes(checkpoint)
    damage(path)
    before = path.read_bytes()
    with pytest.raises(SystemExit, match=rf"run\.pt.*{message}"):
        run(path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("damage", ["empty", "cut short", "code"])
def test_restore_refuses_a_bad_file_and_changes_nothing(damage, tmp_path):
    rnn, path = tt.Stateful(nn.GRU(zoo.INPUTS, 4), window=tt.Overlap(3)), tmp_path / "streams.pt"
    torch.save(tt.snapshot(rnn), path)
    DAMAGE[damage][0](path)
    rnn(inputs(torch.float32))
    before = tt.snapshot(rnn)["checksum"]
    with pytest.raises(ValueError, match=r"streams\.pt.*damaged"):
        tt.restore(rnn, path)
    assert tt.snapshot(rnn)["checksum"] == before
    assert list(tmp_path.iterdir()) == [path]


def test_the_example_goes_on_where_it_stopped(tmp_path, capsys):
    def last_line(folder, epochs):
        assert RESUME["main"](["--quick", "--epochs", epochs, "--out", str(tmp_path / folder)]) < 1
        return capsys.readouterr().out.splitlines()[-1]

    assert last_line("broken", "1") != last_line("broken", "2") == last_line("unbroken", "2")
