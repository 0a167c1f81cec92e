"""Functions that mix frames: `Framewise` gives the loop's result, `framewise_loss` the plain loss, or they refuse."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import throughtime as tt

TIME, BATCH, SIZE = 6, 4, 5


class Around(nn.Module):
    """A linear layer, and then `fn`."""

    def __init__(self, fn):
        super().__init__()
        self.linear, self.fn = nn.Linear(SIZE, SIZE), fn

    def forward(self, frames):
        return self.fn(self.linear(frames))


class RunningCentre(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(SIZE))

    def forward(self, frames):
        centred = frames - self.mean
        self.mean = 0.5 * self.mean + 0.5 * frames.detach().mean(0)
        return centred


def hooked(hook):
    def fn(frames):
        if frames.requires_grad:
            frames.register_hook(hook)
        return frames.tanh()

    return fn


FORWARD = {
    "centre": lambda: Around(lambda y: y - y.mean(0)),
    "total": lambda: Around(lambda y: y / y.square().sum()),
    "attention": lambda: Around(lambda y: (y @ y.T).softmax(1) @ y),
    "neighbour": lambda: Around(lambda y: y - y.roll(1, 0)),
    "count": lambda: Around(lambda y: y / len(y)),
    "position": lambda: Around(lambda y: y + torch.arange(len(y))[:, None]),
    "read": lambda: Around(lambda y: y / y.abs().max().item()),
    "rare clamp": lambda: Around(lambda y: y / max(1.0, y.norm().item() / 5)),
    "batch norm": lambda: Around(nn.BatchNorm1d(SIZE)),
    "softmax": lambda: Around(nn.Softmax(0)),
    "running mean": lambda: Around(RunningCentre()),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(SIZE, SIZE)),
}
BACKWARD = {
    "clip by norm": lambda: Around(hooked(lambda g: g / (10 * g.norm()).clamp(min=1))),
    "clip in Python": lambda: Around(hooked(lambda g: g / max(1.0, 10 * g.norm().item()))),
    "centred gradient": lambda: Around(hooked(lambda g: g - g.mean(0))),
}
MIXING = FORWARD | BACKWARD


@pytest.fixture(autouse=True)
def _float64():
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    yield
    torch.set_default_dtype(before)


def sequence(time=TIME):
    return torch.randn(time, BATCH, SIZE, requires_grad=True)


def loop(module, x):
    return torch.stack([module(x_t) for x_t in x])


def assert_same(run, plain, module, x):
    """Compare the results, the gradients and the buffers of ``run(module, x)`` and ``plain(module, x)``."""
    found = []
    for fn, own in (run, copy.deepcopy(module)), (plain, copy.deepcopy(module)):
        y = fn(own, x)
        dy = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
        found.append([y, *torch.autograd.grad(y, [x, *own.parameters()], dy), *own.buffers()])
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("name", MIXING)
@pytest.mark.parametrize("options", [{}, {"chunk_size": 2 * BATCH + 1}, {"memory": "1MiB"}], ids=str)
def test_framewise_runs_step_by_step(name, options):
    assert_same(lambda module, x: tt.Framewise(module, **options)(x), loop, MIXING[name](), sequence())


@pytest.mark.parametrize("as_layer", [False, True])
def test_steps_lie_on_the_second_axis_with_batch_first(as_layer):
    def run(module, x):
        wrapper, x = tt.Framewise(module, batch_first=True), x.transpose(0, 1)
        return (tt.unroll(wrapper, x)[0] if as_layer else wrapper(x)).transpose(0, 1)

    assert_same(run, loop, FORWARD["centre"](), sequence())


@pytest.mark.parametrize("name", ["centre", "batch norm", "clip by norm"])
@pytest.mark.parametrize("memory", [None, "150KiB"])
def test_layers_that_mix_around_a_recurrence(name, memory):
    def run(layers, x):
        return tt.unroll([tt.Framewise(layers[0]), layers[1], tt.Framewise(layers[2])], x, memory=memory)[0]

    def plain(layers, x):
        h, outputs = None, []
        for x_t in x:
            h = layers[1](layers[0](x_t), h)
            outputs.append(layers[2](h))
        return torch.stack(outputs)

    assert_same(run, plain, nn.ModuleList([MIXING[name](), nn.GRUCell(SIZE, SIZE), MIXING[name]()]), sequence(60))


@pytest.mark.parametrize("name", ["centre", "batch norm", "clip by norm"])
@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_layer_that_mixes_under_a_sliding_window(name, place):
    def run(layers, x):
        wrapped = [layer if isinstance(layer, nn.GRUCell) else tt.Framewise(layer) for layer in layers]
        return tt.Stateful(wrapped, window=tt.Sliding(3))(x)

    def step(layers, y, states):
        after = []
        for layer, h in zip(layers, states, strict=True):
            y = layer(y, h) if isinstance(layer, nn.GRUCell) else layer(y)
            after.append(y)
        return after

    def plain(layers, x):
        known, outputs = [[None] * 3], []
        with torch.no_grad():
            for x_t in x:
                known.append(step(layers, x_t, known[-1]))
        for module in layers.modules():
            module.track_running_stats = False  # the pass above has counted each step once
        for t in range(len(x)):
            states = known[first := max(0, t - 2)]
            for x_t in x[first : t + 1]:
                states = step(layers, x_t, states)
            outputs.append(states[-1])
        return torch.stack(outputs)

    layers = nn.ModuleList([nn.GRUCell(SIZE, SIZE), nn.GRUCell(SIZE, SIZE)])
    layers.insert(place, MIXING[name]())
    assert_same(run, plain, layers, sequence())


def test_a_gradient_is_clipped_over_the_real_rows_of_each_step():
    mask = torch.arange(TIME)[:, None] < torch.tensor([5, 2, 4, 1])

    def plain(module, x):
        return loop(module, x) * mask[..., None]

    assert_same(lambda module, x: tt.Framewise(module)(x, mask), plain, BACKWARD["clip by norm"](), sequence())


def refusals(module, x, name):
    yield lambda: tt.Framewise(module, chunk_size=BATCH - 1)(x)
    yield lambda: tt.framewise_loss(module, x, chunk_size=TIME * BATCH - 1)
    if name in FORWARD:
        mask = torch.arange(TIME)[:, None] < torch.tensor([5, 2, 4, 3])
        yield lambda: tt.Framewise(module)(x, mask)
        yield lambda: tt.framewise_loss(module, x, mask=mask)


@pytest.mark.parametrize("name", MIXING)
def test_splitting_frames_that_mix_is_refused_before_anything_changes(name):
    module, x = MIXING[name](), sequence()
    before, random = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    for call in refusals(module, x, name):
        with pytest.raises(ValueError, match="mixes the frames"):
            call()
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random)


@pytest.mark.parametrize("name", MIXING)
@pytest.mark.parametrize("options", [{}, {"chunk_size": TIME * BATCH}], ids=str)
def test_a_loss_that_mixes_gets_all_frames_if_they_fit(name, options):
    def plain(module, x):
        return module(x.flatten(0, 1)).mean()

    assert_same(lambda module, x: tt.framewise_loss(module, x, **options), plain, MIXING[name](), sequence())


def test_a_contrastive_loss_that_does_not_fit_is_refused():
    def losses(frames, keys):
        return F.cross_entropy(frames @ keys.T, torch.arange(len(keys)), reduction="none")

    with pytest.raises(ValueError, match="chunk_size=4000"):
        tt.framewise_loss(losses, sequence(1000), sequence(1000), memory="64KiB")


def test_a_lazy_module_that_mixes_is_refused_at_its_first_call():
    module = nn.Sequential(nn.LazyLinear(SIZE), nn.Softmax(0))
    with pytest.raises(ValueError, match="mixes the frames"):
        tt.Framewise(module, chunk_size=2)(sequence())


@pytest.mark.parametrize("by_flag", [True, False])
def test_a_change_of_the_module_is_followed(by_flag):
    class Switch(nn.Module):
        def __init__(self):
            super().__init__()
            self.by_flag, self.by_tensor = False, torch.tensor(False)

        def forward(self, frames):
            return frames - frames.mean(0) if self.by_flag or self.by_tensor else frames.tanh()

    module, x = Switch(), sequence()
    wrapper = tt.Framewise(module)
    wrapper(x)
    module.by_flag = by_flag
    module.by_tensor.fill_(not by_flag)
    torch.testing.assert_close(wrapper(x), loop(module, x))


def image(*layers):
    return nn.Sequential(nn.Linear(SIZE, 3 * 8 * 8), nn.Unflatten(1, (3, 8, 8)), *layers, nn.Flatten())


def tokens(layer):
    return nn.Sequential(nn.Linear(SIZE, 3 * 8), nn.Unflatten(1, (3, 8)), layer, nn.Flatten())


APART = {
    "cnn": lambda: image(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.MaxPool2d(2), nn.GroupNorm(2, 4)),
    "upsampling": lambda: image(nn.ConvTranspose2d(3, 2, 2), nn.Hardswish(), nn.Upsample(scale_factor=2)),
    "transformer": lambda: tokens(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)),
    "own reshaping": lambda: Around(lambda y: y.view(len(y), 1, -1)[: y.shape[0], 0, 1:].chunk(2, 1)[1]),
    "clip by value": lambda: Around(hooked(lambda g: g.clamp(-0.01, 0.01))),
    "clip each frame": lambda: Around(hooked(lambda g: g / g.norm(dim=1, keepdim=True).clamp(min=1))),
}
UNCLEAR = {
    "instance norm": lambda: image(nn.InstanceNorm2d(3, affine=True)),
    "unknown operation": lambda: Around(lambda y: torch.linalg.matrix_exp(y[:, :4].reshape(-1, 2, 2)).flatten(1)),
    "joined batches": lambda: Around(lambda y: torch.sub(*torch.cat([y, 2 * y]).tanh().chunk(2))),
    "picked": lambda: Around(lambda y: y[torch.arange(len(y)), y.argmax(1)]),
    "loop over frames": lambda: Around(lambda y: torch.stack([y[i].outer(y[i]) for i in range(len(y))])),
    "count of none": lambda: Around(lambda y: y if (y > 100).sum() == 0 and not y.sum().isnan() else None),
    "range check": lambda: Around(lambda y: y if y.min() > -100 else None),
    "constants as long as a trial": lambda: Around(lambda y: y * (torch.ones(3) / 2).sum() * (torch.ones(2) / 2).sum()),
}


@pytest.mark.parametrize("name", APART | UNCLEAR)
def test_frames_that_stay_apart_run_in_any_chunks(name):
    module, x = (APART | UNCLEAR)[name]().eval(), sequence()
    assert_same(lambda own, x: tt.Framewise(own, chunk_size=3)(x), loop, module, x)
    assert_same(lambda own, x: tt.framewise_loss(own, x, chunk_size=3), lambda own, x: loop(own, x).mean(), module, x)


@pytest.mark.parametrize("name", APART)
@pytest.mark.parametrize("wrap", [tt.Framewise, tt.Frozen])
def test_frames_that_stay_apart_run_at_once_and_are_tried_once(name, wrap, capsys):
    module, x = APART[name]().eval(), sequence()
    module.register_forward_pre_hook(lambda _, args: print(len(args[0])))
    wrapper = wrap(module)
    wrapper(x)
    capsys.readouterr()
    wrapper(x)
    assert capsys.readouterr().out.split() == [str(TIME * BATCH)]


def test_plain_torch_modules_need_no_trial(monkeypatch):
    linear, frames = F.linear, []
    monkeypatch.setattr(F, "linear", lambda x, *weights: (frames.append(len(x)), linear(x, *weights))[1])
    tt.unroll([nn.Linear(SIZE, 3), tt.Framewise(nn.Sequential(nn.LayerNorm(3), nn.Linear(3, 1)))], sequence())
    assert frames == [TIME * BATCH] * 2


def test_a_trial_keeps_no_activations(capsys):
    def deep(frames):
        storages = []
        for _ in range(20):
            frames = frames.tanh()
            storages.append(weakref.ref(frames.untyped_storage()))
        print(len(frames), sum(storage() is not None for storage in storages))
        return frames

    tt.Framewise(deep)(sequence())
    first, *_, last = capsys.readouterr().out.splitlines()  # the calls between them have no data
    assert [first, last] == ["2 1", f"{TIME * BATCH} 20"]


@pytest.mark.parametrize("large", [0, 7])
def test_frames_that_mix_only_when_one_of_them_is_large(large):
    def limited(frames):
        return frames / frames.max() if frames.max() > 10 else frames

    def repaired(frames):
        return frames.clamp(max=10) if frames.max() > 10 else frames

    x = torch.rand(2, 6, 3, dtype=torch.float64)
    x.view(12, 3)[large] = 50
    for run in lambda fn: tt.framewise_loss(fn, x, chunk_size=4), lambda fn: tt.Framewise(fn, chunk_size=4)(x).mean():
        with pytest.raises(ValueError, match="mixes the frames"):
            run(limited)
        torch.testing.assert_close(run(repaired), repaired(x).mean())


def when_many(gradient):
    return 2 * gradient if len(gradient) > 8 else gradient


BY_NUMBER = {
    "branch": lambda y: y.tanh() if len(y) > 8 else y,
    "number": lambda y: y * (1 + y.shape[0] // 9),
    "column": lambda y: y[:, 0] if y.size(0) > 8 else y[:, 1],
    "first ones": lambda y: torch.cat([2 * y[:8], y[8:]]),
    "after a test": lambda y: (y.tanh() if len(y) > 8 else y) if y.isfinite().all() else None,
    "in a loop": lambda y: torch.stack([frame.sin() if len(y) > 8 else frame for frame in y]),
    "after a mask": lambda y: y.masked_scatter(y > 0, y[y > 0].sin()) * (1 + (len(y) > 8)),
    "slightly": lambda y: y + 1e-12 * len(y),
    "gradient": hooked(when_many),
}


@pytest.mark.parametrize("name", BY_NUMBER)
def test_a_function_of_the_number_of_frames_gets_as_many_as_in_plain_code(name):
    module, x = Around(BY_NUMBER[name]), sequence()
    for options in {}, {"chunk_size": 10}:
        assert_same(lambda own, x, options=options: tt.Framewise(own, **options)(x), loop, module, x)
    assert_same(tt.framewise_loss, lambda own, x: own(x.flatten(0, 1)).mean(), module, x)
    wide = x.view(2, 12, SIZE)
    for call in lambda: tt.framewise_loss(module, x, chunk_size=4), lambda: tt.Framewise(module, chunk_size=4)(wide):
        with pytest.raises(ValueError, match="mixes the frames"):
            call()


@pytest.mark.parametrize("size", [1, 5])
def test_a_function_that_treats_the_size_of_one_chunk_differently(size):
    module, x = Around(lambda y: 2 * y if len(y) == size else y), sequence()
    assert_same(lambda own, x: tt.Framewise(own, chunk_size=24 - size)(x), loop, module, x)
    assert_same(tt.framewise_loss, lambda own, x: loop(own, x).mean(), module, x)
    with pytest.raises(ValueError, match=f"something else for {size}"):
        tt.framewise_loss(module, x, chunk_size=24 - size)


@pytest.mark.parametrize(
    "fn",
    [
        lambda y: F.dropout(y) / len(y),
        lambda y: F.dropout(y) + torch.arange(len(y))[:, None],
        lambda y: y / 2 if y.abs().sum() > 50 else y,
    ],
    ids=["number behind dropout", "position behind dropout", "total that no chunk reaches"],
)
def test_mixing_that_no_chunk_shows(fn):
    with pytest.raises(ValueError, match="mixes the frames"):
        tt.framewise_loss(fn, sequence(), chunk_size=4)


def test_trying_a_number_of_frames_takes_no_memory_for_them():
    frames = torch.zeros(()).expand(10**6, 10**3, SIZE)

    def losses(y):
        return hooked(lambda g: 2 * g)(y.reshape(len(y), -1) @ weight) * (1 + (len(y) > 10**8))

    weight = torch.ones(SIZE, 10**3, requires_grad=True)
    with pytest.raises(ValueError, match="something else for 1000000000"):
        tt.framewise_loss(losses, frames, chunk_size=4)


class Tallying(Around):
    """Keeps a statistic that its result does not depend on."""

    def __init__(self, update):
        super().__init__(torch.tanh)
        self.register_buffer("tally", torch.zeros(()))
        self.update = update

    def forward(self, frames):
        self.tally = self.update(self.tally, (y := super().forward(frames)).detach())
        return y


@pytest.mark.parametrize(
    "update",
    [
        lambda tally, y: tally.mul_(0.9).add_(y.mean(), alpha=0.1),
        lambda tally, y: 0.9 * tally + 0.1 * y.mean(),
        lambda tally, y: tally.add_(y.mean()),
    ],
    ids=["in place", "replaced", "sum of means"],
)
def test_a_running_mean_that_no_result_reads_is_that_of_the_plain_code(update):
    module, x = Tallying(update), sequence()
    for options in {}, {"chunk_size": 9}:
        assert_same(lambda own, x, options=options: tt.Framewise(own, **options)(x), loop, module, x)
    assert_same(tt.framewise_loss, lambda own, x: own(x.flatten(0, 1)).mean(), module, x)
    with pytest.raises(ValueError, match="running mean"):
        tt.framewise_loss(module, x, chunk_size=9)
    assert module.tally == 0


def test_a_total_over_frames_may_be_kept_in_chunks():
    module, plain = Tallying(lambda tally, y: tally.add_(y.sum())), lambda own, x: own(x.flatten(0, 1)).mean()
    assert_same(lambda own, x: tt.framewise_loss(own, x, chunk_size=9), plain, module, sequence())


def test_a_function_that_squeezes_gets_no_single_frame_that_the_loop_would_not_give_it():
    module = Around(lambda y: y[..., None].squeeze().softmax(1))
    assert_same(lambda own, x: tt.Framewise(own, chunk_size=TIME * BATCH - 1)(x), loop, module, sequence())


def test_a_whole_model_of_transformers_keeps_its_frames_apart():
    """Its code names thousands of other functions, some of which have counters."""
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    resnet, x = transformers.ResNetModel(config).eval(), torch.randn(5, 2, 3, 8, 8, requires_grad=True)

    def losses(frames):
        return resnet(frames.to(next(resnet.parameters()).device)).pooler_output.flatten(1).square()

    found = tt.framewise_loss(losses, x, chunk_size=4), tt.Framewise(losses, chunk_size=1)(x).mean()
    for loss in found:
        torch.testing.assert_close(*([y, torch.autograd.grad(y, x)] for y in (loss, losses(x.flatten(0, 1)).mean())))
