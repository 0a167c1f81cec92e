"""A compiled model is still the user's model, wherever it goes."""

import copy
import inspect
import io
import threading
import traceback
import weakref

import pytest
import torch
from loop_models import compare, compiled_turns, define, model_with, series
from torch import nn
from torch.utils.checkpoint import checkpoint

import throughtime as tt
from throughtime._loops.rewriting import obstacle_at


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head, self.leak = nn.GRUCell(2, 6), nn.Linear(6, 1), 0.9

    def forward(self, x, h=None):
        ys = []
        for x_t in x:
            h = self.leak * self.cell(x_t, h)
            ys.append(self.head(h))
        return torch.stack(ys)


class Derived(Net):
    def __scaled(self, x):
        return 2 * x

    def forward(self, x):
        total = 0
        for t in range(len(x) - 1):
            total = total + super().forward(self.__scaled(x[t : t + 2]))
        return total


class Copying(Net):
    def __copy__(self):
        other = object.__new__(Copying)
        vars(other).update(vars(self))
        return other


@pytest.fixture
def x():
    return torch.randn(40, 3, 2)


def results(model, *args, call=None):
    y = (call or model)(*args)
    return y, torch.autograd.grad(y.float().square().sum(), list(model.parameters()))


def twins(kind=Net):
    plain = kind()
    return tt.compile(copy.deepcopy(plain)), plain


def test_it_is_the_same_object_of_the_same_class(x):
    model, code = Net(), Net.forward.__code__
    keys, signature = list(model.state_dict()), inspect.signature(model.forward)
    assert tt.compile(model) is model and tt.compile(model) is model and compiled_turns(model, x) == 39
    assert type(model) is Net and Net.forward.__code__ is code
    assert list(model.state_dict()) == keys and inspect.signature(model.forward) == signature


def test_super_private_names_and_an_inner_loop_in_another_method(x):
    fast, plain = twins(Derived)
    torch.testing.assert_close(results(fast, x), results(plain, x), rtol=1e-4, atol=1e-3)
    assert compiled_turns(fast, x) == 37


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, copy.copy, reloaded])
@pytest.mark.parametrize("kind", [Net, Copying])
def test_a_copy_is_compiled_and_uses_its_own_attributes(kind, duplicate, x):
    fast, plain = twins(kind)
    fast(x)
    other = duplicate(fast)
    other.leak = plain.leak = 0.5
    torch.testing.assert_close(results(other, x), results(plain, x), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close((other.forward(x), duplicate(other).forward(x)), (plain(x),) * 2)
    assert compiled_turns(other, x) == 39 and fast.leak == 0.9


def test_functions_methods_and_decorators(x):
    class Decorated(Net):
        @tt.compile(memory="1GiB")
        def run(self, x):
            return self.forward(x)

    model = Decorated()
    for call in model.run, tt.compile(model.forward), tt.compile(tt.compile(lambda x: model(x))):
        torch.testing.assert_close(results(model, x, call=call), results(model, x), rtol=1e-4, atol=1e-4)
        assert compiled_turns(call, x) == 39


@pytest.mark.parametrize(
    "wrong", [None, 3, Net, torch.ones(1), [nn.Linear(1, 1)]], ids=lambda each: type(each).__name__
)
def test_anything_else_is_an_error(wrong):
    with pytest.raises(TypeError, match="takes a module, a function or a method"):
        tt.compile(wrong)


def test_a_model_without_a_loop_is_left_as_it_is():
    model = tt.compile(nn.Sequential(nn.Linear(2, 2), nn.Tanh()))
    assert not any("forward" in vars(module) for module in model.modules())
    assert tt.explain(model, torch.ones(1, 2)).layers == []


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_modes(mode, x):
    fast, plain = twins()
    with mode():
        torch.testing.assert_close(fast(x), plain(x), rtol=0.02, atol=0.02)
        assert compiled_turns(fast, x) >= 37


@pytest.mark.parametrize("body", ["c += x[t]\nouts.append(c)", "c += x[t]\nh = h + alias", "c.mul_(0.5).add_(x[t])"])
def test_writes_in_place_in_inference_mode(body):
    with torch.inference_mode():
        compare(model_with(body, before="alias = c" if "alias" in body else ""), series(30), order=0)


def test_hooks_run_as_in_the_loop(x):
    (fast, plain), seen = twins(), []
    for model in fast, plain:
        model.register_forward_hook(lambda module, args, y: y + 1)
        model.head.register_forward_hook(lambda module, args, y: 2 * y)
    torch.testing.assert_close(results(fast, x), results(plain, x), rtol=1e-4, atol=1e-3)
    fast.cell.register_forward_hook(lambda module, args, y: seen.append(y))
    fast(x)
    assert len(seen) == 40


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_a_checkpoint_both_passes_draw_the_same_numbers(reentrant):
    model = tt.compile(model_with("outs.append(nn.functional.dropout(x[t]))"))
    x = torch.ones(40, 3, 4, dtype=torch.float64, requires_grad=True)
    y = checkpoint(lambda x: model(x)["stacked"], x, use_reentrant=reentrant)
    y.sum().backward()
    torch.testing.assert_close(x.grad, y.transpose(0, 1))


def test_export_tracing_and_transforms_see_the_plain_loop(x):
    (fast, plain), x = twins(), x[:17]
    torch.testing.assert_close(torch.export.export(fast, (x,)).module()(x), plain(x))
    torch.testing.assert_close(torch.compile(fast, backend="eager", fullgraph=True)(x), plain(x))
    torch.testing.assert_close(*(torch.func.grad(lambda x, m=m: m(x).sum())(x) for m in (fast, plain)))
    weights = {name: 2 * each for name, each in plain.named_parameters()}
    torch.testing.assert_close(*(torch.func.functional_call(model, weights, (x,)) for model in (fast, plain)))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_scripting(x):
    class Scriptable(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.GRU(2, 2)

        def forward(self, x):
            h = torch.zeros_like(x[0])
            for x_t in self.first(x)[0]:
                h = torch.tanh(h + x_t)
            return h

    fast, plain = twins(Scriptable)
    torch.testing.assert_close((torch.jit.script(fast)(x), fast(x)), (plain(x),) * 2)


def test_ddp(tmp_path, x):
    fast, plain = twins()
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(fast)
        for model in wrapped, wrapped, plain, plain:
            model(x).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(*([each.grad for each in m.parameters()] for m in (fast, plain)), rtol=1e-4, atol=1e-3)


def test_threads(x):
    (fast, plain), code, found = twins(), Net.forward.__code__, []
    expected = fast(x)
    threads = [threading.Thread(target=lambda m=m: found.extend(m(x) for _ in range(5))) for m in (fast, plain, fast)]
    for each in threads:
        each.start()
    for each in threads:
        each.join()
    torch.testing.assert_close(found, [expected] * 15)
    assert Net.forward.__code__ is code


@pytest.mark.parametrize("turn", [0, 1, 30])
def test_a_traceback_ends_at_the_users_line(turn):
    model = tt.compile(model_with(f"h = h + x[t]\nif t == {turn}:\n    raise KeyError('here')"))
    with pytest.raises(KeyError) as caught:
        model(series(40))
    frame = traceback.extract_tb(caught.tb)[-1]
    assert (frame.name, frame.line) == ("forward", "raise KeyError('here')")


def test_it_warns_once_and_only_if_no_loop_is_compiled(recwarn):
    some = tt.compile(model_with("n += 1", after="for t in range(T):\n    h = h + x[t]"))
    some(series(30))
    assert not recwarn.list
    none = tt.compile(model_with("self.calls += 1\nh = h + x[t]"))
    none(series(30)), none(series(30))
    (warning,) = recwarn.list
    assert "changes 'calls'" in str(warning.message) and "self.calls += 1" in str(warning.message)


def test_source_that_is_missing_or_has_changed_runs_as_written(tmp_path):
    source = "def run(x):\n    h = 0\n    for x_t in x:\n        h = 0.5 * h + x_t\n    return h\n"
    (tmp_path / "edited.py").write_text(source.replace("0.5", "0.7"))
    for file in "<string>", str(tmp_path / "edited.py"):
        exec(compile(source, file, "exec"), names := {"__name__": "user"})
        with pytest.warns(UserWarning, match="source of its function cannot be found"):
            assert tt.compile(names["run"])(torch.ones(50)).item() == 2


def test_explain_changes_nothing():
    model, x = tt.compile(model_with("h = self.norm(h + x[t]) + torch.rand(1)\nself.trace += h.detach()")), series(30)
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    table = str(tt.explain(model, x))
    assert "30 turns" in table and "fused kernel" in table
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), (before, random))


@pytest.mark.parametrize("backward", [False, True])
def test_a_call_leaves_nothing_behind(backward):
    model = tt.compile(model_with("c += x[t]\npair[0] = pair[0] * self.gain + c\nouts.append(h := pair[0].sin())"))
    for _ in range(2):
        result = model(series(30).requires_grad_())
        if backward:
            result["stacked"].sum().backward()
        alive = [weakref.ref(each) for each in (result["outs"][9], result["c"], result["pair"][0])]
        del result
    assert [each() for each in alive] == [None] * 3


@pytest.mark.parametrize("options", [{}, {"batch_first": True, "num_layers": 2}, {"bidirectional": True}])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_torchs_recurrent_layers(kind, options):
    plain = kind(2, 8, **options)
    fast, x = tt.compile(copy.deepcopy(plain)), torch.randn(40, 40, 2)[:, :3]
    x = x.transpose(0, 1) if options.get("batch_first") else x
    state = plain(x)[1]
    for args in (x,), (x, state), (x[0],), (nn.utils.rnn.pack_sequence([x[0]]),):
        torch.testing.assert_close(fast(*args)[1], plain(*args)[1])
    ours, theirs = (results(model, call=lambda model=model: model(x)[0]) for model in (fast, plain))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-3)
    assert ours[0].stride() == theirs[0].stride() and compiled_turns(fast, x) == 40
    with pytest.raises(RuntimeError):
        fast(torch.randn(40, 40, 5))
    if not options:
        assert tt.explain(fast, x).layers[0].engine == "fused kernel"
        torch.testing.assert_close(tt.unroll(fast, x), plain(x))


def test_a_notebook_cell():
    shell = pytest.importorskip("IPython.core.interactiveshell").InteractiveShell()
    cell = """
import torch, throughtime as tt

@tt.compile
def run(x):
    h = 0
    for x_t in x:
        h = torch.tanh(h + x_t)
    return h

rows = tt.explain(run, torch.ones(30, 2)).layers
"""
    shell.run_cell(cell, store_history=False).raise_error()
    assert shell.user_ns["rows"][0].compiled == 28


def test_the_text_of_a_loop_can_be_asked_about():
    names = define("def run(x):\n    for a in x:\n        pass\n    for b in x:\n        break\n")
    file = names["run"].__code__.co_filename
    assert [obstacle_at(file, line) for line in (2, 4)] == [None, "it has a break statement"]
