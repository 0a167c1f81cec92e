"""Torch's private names: each does what we take it to do, one file spells them, and none is needed for the import."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, parametrize

import throughtime as tt
from throughtime import _torch_private as private

ROOT = Path(tt.__file__).parent
HOME = ROOT / "_torch_private.py"
TREE = ast.parse(HOME.read_text("utf-8"))
NAMES = [node.name for node in TREE.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
NAMES += [getattr(node.targets[0], "id", "_") for node in TREE.body if isinstance(node, ast.Assign)]
NAMES = [name for name in NAMES if not name.startswith("_")]


def leaf():
    return torch.ones(2, requires_grad=True)


@pytest.mark.parametrize("name", NAMES)
def test_this_torch_has_the_name(name):
    assert getattr(getattr(private, name), "__name__", None) != "Missing"


def test_tensors():
    x = torch.ones(4)
    view, before = x[1:], private.version_of(x)
    view.add_(1)
    assert private.version_of(x) == before + 1
    assert private.base_of(view) is x and private.base_of(x) is None
    ids = [private.storage_id(each.untyped_storage()) for each in (x, view, x.clone())]
    assert ids[0] == ids[1] != ids[2]
    weight = leaf()
    weight.register_hook(abs)
    assert list(private.tensor_hooks_of(weight).values()) == [abs]
    assert private.pytree.tree_flatten({"a": (1, x)})[0] == [1, x]


def test_nodes():
    x, first = leaf(), private.sequence_nr()
    y = x.sin()
    assert first == private.sequence_nr_of(y.grad_fn) == private.sequence_nr() - 1
    assert type(y.grad_fn.next_functions[0][0]) is private.AccumulateGrad
    guarded = private.DelayedError("stop here", 1)(x)
    assert type(guarded.grad_fn) is private.ErrorNode
    with pytest.raises(RuntimeError, match="stop here"):
        guarded.sum().backward()
    for run in private.run_backward, private._grad:
        assert torch.equal(run((y,), (torch.ones(2),), True, False, (x,), True, False)[0], x.cos())
    norm = nn.BatchNorm1d(2)
    assert isinstance(norm, private.BatchNorm)


def test_the_running_backward_pass():
    x, seen = leaf(), []
    x.register_hook(lambda _: seen.append((private.backward_pass_id() != -1, private.keeps_graph())))
    for retain in True, False:
        x.sum().backward(retain_graph=retain)
    assert seen == [(True, True), (True, False)] and private.backward_pass_id() == -1
    assert private.saved_tensors_hooks_on_top(False) is None
    with torch.autograd.graph.saved_tensors_hooks(abs, id):
        assert private.saved_tensors_hooks_on_top(False) == (abs, id)


def test_what_is_asked_of_a_node():
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda _, x: (x + 1, x + 2))
        backward = staticmethod(lambda _, a, b: a + b)

    (a, b), seen = Twice.apply(leaf()), []
    private.before_tensor_hooks(a.grad_fn, lambda tensor: seen.append(tensor.output_nr))
    a.register_hook(lambda _: seen.append(private.asked_edges()))
    torch.autograd.grad(b.sum(), b)
    b.sum().backward()
    assert seen == [0, [(a.grad_fn, 1)], []] and private.asked_edges() == []


def test_transforms_and_tracing():
    seen = []

    def look(x):
        flags = private.functorch_active(), private.transformed(), private.is_batched(x)
        seen.append((*flags, private.is_functorch_wrapped(x), private.is_tracing()))
        return x + 1

    look(torch.ones(2))
    torch.vmap(look)(torch.ones(2))
    with forward_ad.dual_level():
        look(torch.ones(2))
    assert seen == [(0, 0, 0, 0, 0), (1, 1, 1, 1, 0), (0, 1, 0, 0, 0)]
    if hasattr(torch.jit, "trace"):  # torch 2.16 has no TorchScript
        torch.jit.trace(look, torch.ones(2), check_trace=False)
        assert seen.pop() == (0, 0, 0, 0, 1)
    x = leaf()
    x.register_hook(lambda g: seen.append(private.is_batched(g)))
    torch.autograd.grad(x * 2, x, torch.eye(2), is_grads_batched=True)
    torch.func.functionalize(lambda x: seen.append(private.is_functional_tensor(x)) or x)(torch.ones(2))
    assert seen[3:] == [True, True]


def test_switches():
    class Seeing(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    x, seen = torch.ones(2, 2), []
    with Seeing():
        with private.DisableTorchFunction():
            x.sin()
        assert not seen
        with torch.profiler.record_function("phase"):
            assert seen == [private.profiler_announcement]
    with Seeing(), torch.autocast("cpu"):
        assert private.mode_count() == 1 and private.any_autocast()


def test_what_a_listing_uses():
    x = torch.ones(2, 3, requires_grad=True)
    assert torch.equal(private.kernel_of(torch.ops.aten.neg.default)(x), -x)
    assert private.cotangent_forms(x.sum(0).grad_fn) == [([3], x.dtype, x.device)]
    with torch.enable_grad():
        private.set_grad_enabled(False)
        assert not torch.is_grad_enabled()


def test_the_compiler():
    seen = []
    hidden = private.disable_dynamo(lambda: seen.append(torch.compiler.is_dynamo_compiling()))
    torch.compile(lambda x: (hidden(), x + 1), backend="eager")(torch.ones(1))
    assert seen == [False] and private.dynamo_callback() is None
    module = torch.compile(nn.Tanh(), backend="eager")
    assert (type(module).__name__, *dict(module.named_children())) == private.COMPILED_WRAPPER
    base, partition = private.partitioning()
    assert hasattr(base, "uuid") and callable(partition)
    autograd, inductor = private.compiler_settings()
    assert hasattr(autograd, "donated_buffer") and hasattr(inductor, "custom_partitioner_fn")


def test_modules():
    norm, gru = nn.BatchNorm1d(2), nn.GRU(1, 1)
    assert private.parameters_of(norm)["weight"] is norm.weight
    assert private.buffers_of(norm)["running_mean"] is norm.running_mean
    assert private.children_of(nn.Sequential(norm)) == {"0": norm}
    assert private.weight_names_of(gru) == list(dict(gru.named_parameters()))
    for table, register in [
        (private.forward_hooks_of, norm.register_forward_hook),
        (private.forward_pre_hooks_of, norm.register_forward_pre_hook),
        (private.backward_hooks_of, norm.register_full_backward_hook),
        (private.backward_pre_hooks_of, norm.register_full_backward_pre_hook),
    ]:
        register(print)
        assert list(table(norm).values()) == [print]
    linear = parametrizations.weight_norm(nn.Linear(2, 2))
    with parametrize.cached():
        weight, inside = linear.weight, private.parametrize_cache()
    private.set_parametrize_cache(*inside)
    cached = linear.weight
    private.set_parametrize_cache(0, {})
    assert cached is weight and linear.weight is not weight
    transform = torch.distributions.ExpTransform()
    inverse = transform.inv
    assert vars(inverse)[private.INVERSE_OF_TRANSFORM] is transform


def test_conversions():
    class Holder(private.FollowsConversions):
        def _convert(self, fn, weights):
            weights()
            self.held = fn(torch.ones(1))

    holder = Holder()
    holder.inner = nn.Linear(1, 1)
    nn.Sequential(holder).double()
    assert holder.held.dtype is holder.inner.weight.dtype is torch.float64


@pytest.mark.filterwarnings("error")
def test_optimizers():
    optimizer = torch.optim.SGD([leaf()])
    everywhere = sys.modules["torch.optim.optimizer"]
    for register in (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        everywhere.register_optimizer_step_pre_hook,
        everywhere.register_optimizer_step_post_hook,
    ):
        with register(print):
            assert private.has_step_hooks(optimizer)
    assert not private.has_step_hooks(optimizer)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    private.mark_stepped(optimizer)
    scheduler.step()


def test_node_hooking():
    node, seen = (torch.ones(1, requires_grad=True) * 2).grad_fn, []
    sys.setprofile(lambda frame, event, _: event == "call" and seen.append(frame.f_code))
    try:
        node.register_hook(print)
        node.register_prehook(print)
    finally:
        sys.setprofile(None)
    assert seen.count(private.NODE_HOOKING) == 2


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_no_other_file_spells_a_private_name():
    """An attribute with an underscore must be one that our own source defines, or that Python's named tuples have."""
    paths = [path for path in ROOT.rglob("*.py") if path != HOME]
    nodes = [(path, node) for path in paths for node in ast.walk(ast.parse(path.read_text("utf-8")))]
    ours = {"_fields", "_replace", "_asdict", "_make", "_getframe", "_exit", "_SubParsersAction"}
    for _, node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            ours.add(node.name)
        elif isinstance(getattr(node, "ctx", None), ast.Store) and isinstance(node, ast.Name):
            ours.add(node.id)
        elif isinstance(getattr(node, "ctx", None), ast.Store) and ast.unparse(node).startswith("self."):
            ours.add(getattr(node, "attr", None))
    ours -= {"_apply", "_parameters", "_modules", "_version", "_base"}
    torchs = {name for kind in (torch.Tensor, nn.LSTM(1, 1), torch) for name in dir(kind) if is_private(name)}
    found = []
    for path, node in nodes:
        if isinstance(node, ast.Attribute):
            triton = is_private(node.attr) and ast.unparse(node).startswith("tl.")
            spelled = (
                is_private(node.attr)
                and not triton
                and (node.attr not in ours or ast.unparse(node).startswith("torch."))
            )
        elif isinstance(node, ast.Import | ast.ImportFrom):
            words = ast.unparse(node).replace(".", " ").split()
            spelled = words[1] == "torch" and not getattr(node, "level", 0) and any(map(is_private, words))
        else:
            text = node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""
            spelled = text.startswith("torch._") or text in torchs - ours
        if spelled:
            found.append(f"{path.relative_to(ROOT)}:{node.lineno}: {ast.unparse(node)}")
    assert not found, "\n".join(found)


WITHOUT = """
import importlib, pkgutil, sys, pytest, torch

def load(gone):
    for name in [name for name in sys.modules if name.startswith("throughtime")]:
        del sys.modules[name]
    pkgutil.resolve_name = lambda name: resolve("torch:gone" if gone(name) else name)
    return importlib.import_module("throughtime")

resolve, gru, x = pkgutil.resolve_name, torch.nn.GRUCell(2, 3), torch.ones(4, 1, 2)
gradient = lambda tt, **options: torch.autograd.grad(
    tt.unroll(tt.Cell(gru, lambda h: h), x, **options)[0].sum(), gru.weight_hh
)[0]
load(lambda name: name.startswith("torch"))

tt = load(lambda name: name.endswith("DelayedError"))
expected = gradient(tt)
with pytest.raises(RuntimeError, match="needs torch._C:_functions.DelayedError for windows, memory limits"):
    gradient(tt, window=tt.Sliding(4))

tt = load(lambda name: name.endswith(("run_backward", "get_eval_frame_callback", "_is_tracing", "_BatchNorm")))
torch.testing.assert_close(gradient(tt, window=tt.Sliding(4)), expected)
"""


def test_a_missing_name_costs_a_feature_or_some_speed_and_not_the_import():
    done = subprocess.run([sys.executable, "-c", WITHOUT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_missing_attribute_names_its_feature():
    with pytest.raises(RuntimeError, match=r"needs Tensor\._gone for windows"):
        private._attribute("_gone", "windows", torch.Tensor)(torch.ones(1))


def test_modes_and_recording():
    class Seeing(private.OperationMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(private.schema_of(func).name)
            return func(*args, **(kwargs or {}))

    x, seen = torch.ones(()), []
    with Seeing():
        x.item()
        assert private.dispatch_modes() == 1 and issubclass(Seeing, private.TorchDispatchMode)
        with private.without_dispatch_modes():
            x.sin()
    assert seen == [f"aten::_{private.READING_OP}"]
    with torch.device("meta"), torch.overrides.BaseTorchFunctionMode(), private.without_function_modes():
        assert len(private._function_modes()) == 1 and torch.ones(1).is_meta
    assert {*private.MODULE_PARTS, *private.MODULE_HOOKS} < vars(nn.Module()).keys()
    with nn.modules.module.register_module_forward_hook(print):
        assert [list(table.values()) for table in private.global_module_hooks()] == [[print], [], [], []]
    assert set(private.DISTRIBUTION_CHECKS) < vars(torch.distributions.Distribution).keys()
