"""What concerns a single turn, such as its tensors' identities, its gradients or its log, is right or is an error."""

import copy
import cProfile
import csv
import dataclasses
import io
import logging

import pytest
import torch
from loop_models import compare, compiled_turns, define, model_with, series

import throughtime as tt

STEP = "h = torch.tanh(self.lin(h) + x[t])\n"
IN_AN_ATTRIBUTE = "self.v = torch.tanh(self.lin(self.v + x[t]))\nouts.append(self.v)"


@pytest.mark.parametrize("memory", [None, "80kB"])
@pytest.mark.parametrize(
    "body, loss",
    [
        (STEP + "outs.append(h)", lambda model, result: result["h"]),
        (STEP + "outs.append(h)", lambda model, result: result["stacked"]),
        (STEP + "outs.append(h)", lambda model, result: result["outs"][20] + result["outs"][21]),
        (STEP + "outs.append(h)\nmore.append(h.sin())", lambda model, result: result["more"][25]),
        (STEP + "outs.append(h)\nslots[t] = h", lambda model, result: result["slots"][25]),
        (IN_AN_ATTRIBUTE, lambda model, result: model.v),
    ],
)
def test_the_gradient_at_the_output_of_one_turn_is_an_error_and_not_half_of_it(body, loss, memory):
    model, x = tt.compile(model_with(body), memory=memory), series(120)
    for others in [], [model.lin.weight]:
        for ask in lambda each: each, torch.autograd.graph.get_gradient_edge:
            result = model(x)
            with pytest.raises(RuntimeError, match="one turn of a compiled loop"):
                torch.autograd.grad(loss(model, result).sum(), [ask(result["outs"][20]), *others], allow_unused=True)
    result = model(x)
    with pytest.raises(RuntimeError, match=r"This hook .* one turn of a compiled loop"):
        result["outs"][21].register_hook(abs)
    result["outs"][20].retain_grad()
    with pytest.raises(RuntimeError, match=r"retain_grad.* one turn of a compiled loop"):
        loss(model, result).sum().backward()


def test_the_gradient_at_a_turn_that_ran_as_written_is_whole():
    plain, x = model_with(STEP + "outs.append(h)"), series(40)

    def gradients():
        result = plain(x)
        return torch.autograd.grad(result["stacked"].sum(), [result["outs"][0], result["outs"][-1]])

    expected = gradients()
    tt.compile(plain)
    torch.testing.assert_close(gradients(), expected)


@pytest.mark.parametrize(
    "body, compiled",
    [
        ("outs.append(y)\nmore.append(y)", True),
        ("outs.append(y)\nmore.append(y.detach())", True),
        ("outs.append(y.detach())\nmore.append(y)", True),
        ("outs.append(y[:, :2])\nmore.append(y[:, 2:])", True),
        ("outs.append(y)\nmore.append(y[:, 1:])", False),
        ("outs.append(y[None])\nmore.append(y)", False),
        ("outs.append(y)\nmore.append(y.view_as(y))", False),
        ("more.append(c)\nc = c + y\nouts.append(c)", False),
        ("more.append(c[None])\nc = c + y\nouts.append(c)", False),
        ("more.append(g)\ng, c = c, c + y\nouts.append(c)", False),
        ("more.append(self.v)\nself.v = self.v + y\nouts.append(self.v)", False),
        ("more.append(c)\nc = c + y\nouts.append(y)", True),
    ],
)
def test_a_write_to_one_output_reaches_those_that_share_its_memory(body, compiled):
    after = "for k in (0, 1, 2, 3, 20, -2, -1):\n    outs[k].mul_(3)"
    x, model = series(40), model_with(STEP + "y = h * 2\n" + body, before="self.v = g * 1", after=after)
    assert (compiled_turns(compare(model, x), x) > 30) is compiled


@pytest.mark.parametrize("header, entry", [("for t in range(T):", "x[t]"), ("for x_t in list(x):", "x_t[0]")])
def test_a_collected_input_stays_a_view_of_the_input(header, entry):
    with torch.no_grad():
        compare(model_with(f"h = h + {entry}\nouts.append({entry})", header, after="x.mul_(2)"), series(40), order=0)


def test_under_a_memory_limit_outputs_that_are_one_only_in_some_turns_are_an_error():
    x = series(60).clamp(max=1)
    x[30] = 2
    model = model_with(STEP + "outs.append(h)\nmore.append(-h if x[t, 0, 0] > 1 else h)")
    compare(model, x)
    with pytest.raises(ValueError, match="change their form"):
        tt.compile(model, memory="80kB")(x)


@pytest.mark.parametrize("memory", [None, "80kB"])
@pytest.mark.parametrize(
    "body, header, before",
    [
        ("c = c + (1 if h is self.last else 2)\n" + STEP + "self.last = h", "for t in range(T):", ""),
        ("c = c + (1 if h is y else 2)\n" + STEP + "y = h", "for t in range(T):", ""),
        ("c = c + (1 if id(h) == id(y) else 2)\n" + STEP + "y = h", "for t in range(T):", ""),
        ("c = c + same(h, y)\n" + STEP + "y = h", "for t in range(T):", "same = lambda a, b: float(a is b)"),
        ("h = h * (0.5 if x_t is y[20] else 0.9) + x_t", "for x_t in y:", "y = x.unbind()"),
        ("h = h * 0.9 + x_t + same(x_t, y[20])", "for x_t in y:", "y = x.unbind()\nsame = lambda a, b: a is b"),
    ],
)
def test_a_test_of_identity_sees_the_real_tensors(body, header, before, memory):
    model, x = model_with(body, header, before), series(40).requires_grad_()
    if memory is None:
        compare(model, x)
    else:
        with pytest.raises(ValueError, match="identities"):
            tt.compile(model, memory=memory)(x)


@pytest.mark.parametrize(
    "body, after",
    [
        ("c = c + hasattr(h, 'warm')\n" + STEP + "h.warm = True", ""),
        ("self.v = self.v + x[t] * (1 + hasattr(self.v, 'warm'))\nself.v.warm = True", ""),
        (STEP + "y = 2 * h\ny.before = h\nouts.append(y)", "more = [each.before for each in outs]"),
        ("outs.append(torch.zeros_like(h, requires_grad=True))\n" + STEP, "n = sum(each.is_leaf for each in outs)"),
    ],
)
def test_a_tensor_keeps_what_it_has_besides_its_values(body, after):
    compare(model_with(body, after=after), series(40))


GAP = "y = x.clone()\ny[20] = math.nan"
ERROR = STEP + "error = (h - y[t]).square()\n"


def finite_ones(result):
    return sum(each for each in result["outs"] if each.isfinite().all()).sum()


class Shifted(torch.autograd.Function):
    """Its backward pass gives a gradient even for zeros."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient + 1


@pytest.mark.parametrize("memory", [None, "80kB"])
@pytest.mark.parametrize(
    "body, loss",
    [
        ("outs.append(error)", finite_ones),
        ("outs.append(error)", lambda result: result["h"].sum()),
        ("total = total + error", lambda result: result["h"].sum()),
        ("h = h + error\nouts.append(h)", lambda result: result["outs"][12].sum()),
        ("outs.append((h.square() * (t != 20)).sqrt())", lambda result: sum(result["outs"][:20]).sum()),
        ("self.v = self.v + h\nouts.append(error * self.v)", finite_ones),
        ("error.register_hook(lambda g: 2 * g)\nouts.append(error)", finite_ones),
        ("outs.append(self.shifted(error))", finite_ones),
        ("outs.append(self.shifted(h))", lambda result: result["outs"][12].sum()),
    ],
)
def test_results_that_the_loss_leaves_out_give_no_gradient_even_if_they_are_nan(body, loss, memory):
    model, x = model_with(ERROR + body, before=GAP), series(40).requires_grad_()
    model.shifted = Shifted.apply
    expected = torch.autograd.grad(loss(model(x)), [x, model.lin.weight])
    found = torch.autograd.grad(loss(tt.compile(model, memory=memory)(x)), [x, model.lin.weight])
    torch.testing.assert_close(found, expected)
    assert compiled_turns(model, x) > 30


@pytest.mark.parametrize("memory", [None, "80kB", "1GB"])
def test_a_nan_is_left_out_of_turns_that_draw(memory):
    body = "k = nn.functional.dropout(torch.ones_like(h))\nmore.append(k)\nouts.append((k * self.gain - y[t]).square())"
    model, x = tt.compile(model_with(body, before=GAP), memory=memory), series(40)
    result = model(x)
    expected = sum((result["more"][t + 1] * model.gain - x[t]).square().sum() for t in range(40) if t != 20)
    torch.testing.assert_close(*(torch.autograd.grad(each, model.gain) for each in (finite_ones(result), expected)))


@pytest.mark.parametrize("memory", [None, "80kB"])
@pytest.mark.parametrize(
    "body, kept",
    [
        ("y = h\n" + STEP + "total = total + h.sum()", lambda model, result: result["y"]),
        ("self.last = h\n" + STEP + "total = total + h.sum()", lambda model, result: model.last),
        (
            "y = self.v\nself.v = self.lin(self.v + x[t]).sin()\ntotal += self.v.sum()",
            lambda model, result: result["y"],
        ),
    ],
)
def test_the_gradient_at_the_state_before_the_last_turn_is_whole(body, kept, memory):
    model, x = model_with(body), series(40)

    def gradient():
        result = model(x)
        return torch.autograd.grad(result["total"], kept(model, result))

    expected = gradient()
    tt.compile(model, memory=memory)
    torch.testing.assert_close(gradient(), expected)
    assert compiled_turns(model, x) > 30


def test_the_gradient_at_an_earlier_state_is_an_error():
    result = tt.compile(model_with("g = c\nc = h\n" + STEP + "total = total + h.sum()"))(series(40))
    with pytest.raises(RuntimeError, match="one turn of a compiled loop"):
        torch.autograd.grad(result["total"], result["g"])
    with pytest.raises(RuntimeError, match="one turn of a compiled loop"):
        result["g"].register_hook(abs)


@pytest.mark.parametrize("memory", [None, "200kB"])
def test_a_turn_may_use_torch_func(memory):
    model = model_with("h = h + x[t] - 0.1 * torch.func.grad(lambda z: self.lin(z).sin().sum())(h)")
    compare(model, series(30), order=1 if memory else 2, calls=2, memory=memory)


@pytest.mark.parametrize("follows", [False, True])
def test_a_turn_may_take_the_gradient_at_its_state(follows):
    body = "outs.append(torch.autograd.grad((h * c).sum(), h, create_graph=True)[0])\n" + STEP
    model = model_with(body + f"c = {'h' if follows else 'c'}.sin()", before="h, c = h + self.gain, c + self.gain")
    x = series(40)
    assert (compiled_turns(compare(model, x), x) > 30) is not follows


@pytest.mark.parametrize("memory", [None, "80kB"])
@pytest.mark.parametrize(
    "body, before",
    [
        (STEP + "outs.append((self.lin.weight @ h.T).T)", ""),
        (STEP + "outs.append(y[t] * 2)", "y = x.mT.contiguous().mT"),
        ("h = 0.5 * h + x[t] * self.gain\nouts.append(h)\nself.last = h * 2", "h = h.T.contiguous().T"),
        ("h = y[t] + 0.5 * h\nouts.append(h.detach())", "y = x.mT.contiguous().mT.unbind()"),
        ("self.v = self.v * 0.5 + x[t]\nouts.append(self.v)", "self.v = h.T.contiguous().T"),
    ],
)
def test_results_have_the_strides_of_the_plain_loop(body, before, memory):
    model, x = model_with(body, before=before, after="more = [each.T.view(-1) for each in outs]"), series(40)
    fast = compare(model, x, memory=memory)
    ours, theirs = (
        [each.stride() for each in (m(x)["h"], m.v, m.last) if torch.is_tensor(each)] for m in (fast, model)
    )
    assert ours == theirs and compiled_turns(fast, x) > 30


@pytest.mark.parametrize("memory", [None, "80kB"])
def test_the_last_turn_is_compiled_too_if_nothing_can_see_what_it_leaves(memory):
    run = define("""
def run(x):
    h, outs = x[0], []
    for x_t in x:
        h = torch.tanh(h + x_t)
        outs.append(h)
    return torch.stack(outs)
""")["run"]
    fast, x = tt.compile(run, memory=memory), series(40).requires_grad_()
    torch.testing.assert_close(*((y := f(x), torch.autograd.grad(y.square().sum(), x)) for f in (fast, run)))
    assert compiled_turns(fast, x) == 39


def test_other_tests_of_identity_do_not_matter():
    x, body = series(40), "if y is not None and type(h) is not tuple:\n    c = c + y\n" + STEP + "y = h"
    assert compiled_turns(compare(model_with(body), x), x) > 30


@pytest.mark.parametrize(
    "statement",
    [
        "self.file.write('turn\\n')",
        "self.write('turn\\n')",
        "self.table.writerow(['turn'])",
        "self.logger.warning('turn')",
        "self.say('turn', file=self.file)",
    ],
)
def test_a_turn_that_logs_or_writes_does_so_once(statement):
    model, file, logger = model_with(STEP + statement), io.StringIO(), logging.Logger("turns")
    logger.addHandler(logging.StreamHandler(file))
    vars(model).update(file=file, write=file.write, table=csv.writer(file), logger=logger, say=print)
    with pytest.warns(UserWarning, match="it (logs|prints or writes to a file) at <loop"), cProfile.Profile():
        tt.compile(model)(series(40))
    model(series(40))
    assert file.getvalue().split() == ["turn"] * 80


@pytest.mark.filterwarnings("ignore:tt.compile has compiled no loop")
def test_a_log_counts_only_while_its_level_is_enabled(caplog):
    model, x = tt.compile(model_with(STEP + "self.logger.info('turn')")), series(40)
    model.logger = logging.getLogger("turns")
    assert compiled_turns(model, x) == 38
    with caplog.at_level(logging.INFO, "turns"):
        model(x)
    assert caplog.messages == ["turn"] * 40


@pytest.mark.parametrize("memory", [None, "80kB"])
@pytest.mark.parametrize("use", ["z = h * y[t]", "more.append(h * y[t])", "more.append((h * y[t]).detach())"])
def test_an_input_that_does_not_reach_the_loss_has_no_gradient(use, memory):
    model, x = model_with(f"{STEP}{use}\nouts.append(h)", before="y = x * self.unused"), series(40)
    tt.compile(model, memory=memory)(x)["stacked"].sum().backward()
    assert model.unused.grad is None and compiled_turns(model, x) > 30


def test_an_input_whose_gradient_is_zero_has_one():
    compare(model_with(STEP + "h = h * y[t].round()", before="y = x * self.unused"), series(40))


@pytest.mark.parametrize("memory", [None, "80kB"])
@pytest.mark.parametrize("kind", ["full_backward_hook", "full_backward_pre_hook", "backward_hook"])
@pytest.mark.filterwarnings("ignore")
def test_a_backward_hook_of_a_module_runs_at_every_turn_as_it_is_then(kind, memory):
    plain, x, found = model_with(STEP), series(40).requires_grad_(), []
    for model in copy.deepcopy(plain), tt.compile(plain, memory=memory):
        model(x)  # a program exists before the hook does
        calls = []

        def hook(_, gradients, *rest, model=model, calls=calls):
            calls.append(None)
            return tuple(each if each is None else each * model.scale for each in gradients)

        getattr(model.lin, f"register_{kind}")(hook)
        model.lin.register_forward_pre_hook(lambda _, args, model=model: args[0] + 0 * model.unused)
        try:
            for model.scale in 2.0, 0.5:
                found.append([*torch.autograd.grad(model(x)["h"].sum(), [x, model.lin.weight]), len(calls)])
        except ValueError as error:
            assert memory and "backward hook" in str(error)
            return
    torch.testing.assert_close(found[2:], found[:2])


def test_variables_that_nothing_reads_after_the_loop_keep_no_early_values():
    run = define("""
import sys
def run(x):
    h = x[0]
    for t in range(len(x)):
        y = h + x[t]
        h = torch.tanh(y)
        outs.append(h)
    return peek()
def peek():
    return dict(sys._getframe(1).f_locals)
outs = []
""")["run"]
    expected, found = run(x := series(40)), tt.compile(run)(x)
    names = found.keys() & expected.keys()
    torch.testing.assert_close(*({name: each[name] for name in names} for each in (found, expected)))
    assert "h" in names


@pytest.mark.parametrize(
    "term",
    [
        "x[t, rows, tags[t]][:, None]",
        "y[rows, t, tags[t]][:, None]",
        "y[:, t, [0, 2]].sum()",
        "x[t, tags[0] > 1].sum()",
        "x[t - 1, :, tags[t, :1]]",
        "y.narrow(1, t, 1)[:, 0]",
        "torch.narrow(x, 0, t, 3).mean(0)",
        "step(t, h)",
    ],
)
@pytest.mark.filterwarnings("ignore:tt.compile has compiled no loop")
def test_more_ways_to_read_an_input(term):
    before = "y, rows = x.transpose(0, 1), torch.arange(BATCH)\ntags = x.argmax(2)"
    before += "\ndef step(t, h):\n    return h * x[t]"
    model, x = model_with(f"h = torch.tanh(self.lin(h) + {term})", "for t in range(T - 2):", before), series(40)
    assert (compiled_turns(compare(model, x), x) > 30) is (">" not in term)


def test_a_nested_function_may_still_name_a_variable_of_the_loop_in_a_default_or_as_nonlocal():
    for inner in "def f(c=0):\n    nonlocal h\n    h = h * 0.5\n    return h", "def f(c=0):\n    return h + c":
        compare(model_with(STEP + "total = total + f()", before=inner), series(40))


def test_a_dataclass_nearby_is_no_test_of_identity():
    before = "self.kind = kind\nslots[0] = 1"
    model, x = model_with("slots[t + 1] = self.lin(slots[t]).tanh() * self.kind.gain", before=before), series(40)
    type(model).forward.__globals__["kind"] = dataclasses.make_dataclass("Settings", ["gain"])(0.5)
    assert compiled_turns(compare(model, x), x) > 30
