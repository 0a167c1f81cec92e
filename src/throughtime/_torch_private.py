"""Every private name of torch that we use. No other file mentions one, and each has a test.

If a version of torch lacks one of these names, ``import throughtime`` still works. Where a slower public function does
the same job, that function is used. Otherwise the name becomes a stand-in, and calling it raises an error that says
which feature needs it. Private attributes of tensors and modules are read through `_attribute`.
"""

import operator
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize


def _gone(name: str, feature: str) -> RuntimeError:
    return RuntimeError(
        f"throughtime needs {name} for {feature}, but torch {torch.__version__} does not have it. Upgrade "
        "throughtime, or install an earlier torch."
    )


def _find(name: str, feature: str) -> Any:
    """The function, class or module called `name`. If it is missing, a class that raises an error when used."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):

        class Refusing(type):
            def __getattr__(cls, attribute: str) -> Any:
                if attribute.startswith("__"):
                    raise AttributeError(attribute)
                raise _gone(name, feature)

            def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
                raise _gone(name, feature)

        return Refusing("Missing", (), {})


def _find_or(name: str, public: Any) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return public


def _attribute(name: str, feature: str, sample: Any = None) -> Callable[[Any], Any]:
    """A function that reads the attribute `name`. It skips the check, and is faster, if `sample` has the attribute."""
    if hasattr(sample, name):
        return operator.attrgetter(name)

    def read(owner: Any) -> Any:
        try:
            return getattr(owner, name)
        except AttributeError:
            raise _gone(f"{type(owner).__name__}.{name}", feature) from None

    return read


# ---- Autograd, modules and optimizers ----

_GRAPHS, _STREAMS = "windows, memory limits and framewise_loss", "carried states, windows and memory limits"
_LAYERS, _FUNC, _ONLINE = "inspecting modules", "detecting torch.func transforms", "OnlineLearner"
_MODULE = nn.Module()

pytree = _find("torch.utils._pytree", "containers other than tuples, lists and dicts")

sequence_nr = _find("torch.autograd:_get_sequence_nr", _STREAMS)
version_of = _attribute("_version", _STREAMS, Tensor)
base_of = _attribute("_base", _STREAMS, Tensor)
tensor_hooks_of = _attribute("_backward_hooks", _STREAMS, Tensor)
has_storage = _find("torch._C:_has_storage", _STREAMS)
storage_id = _attribute("_cdata", _GRAPHS, torch.UntypedStorage)
is_functional_tensor = _find("torch:_is_functional_tensor", _GRAPHS)
forbid_data_pointer = _find("torch._C:_set_throw_on_mutable_data_ptr", "Framewise and framewise_loss")
DisableTorchFunction = _find("torch._C:DisableTorchFunction", _GRAPHS)

AccumulateGrad = _find("torch._C:_functions.AccumulateGrad", _GRAPHS)
DelayedError = _find("torch._C:_functions.DelayedError", _GRAPHS)
ErrorNode = _find("torch._C:_functions.Error", _GRAPHS)
_sequence_nr_method = _attribute("_sequence_nr", _STREAMS, torch.autograd.function.BackwardCFunction)
saved_tensors_hooks_on_top = _find("torch._C._autograd:_top_saved_tensors_default_hooks", _GRAPHS)
backward_pass_id = _find("torch._C:_current_graph_task_id", "Stateful")  # -1 outside a backward pass
running_node = _find("torch._C:_current_autograd_node", "custom autograd Functions inside a window")
keeps_graph = _find("torch._C._autograd:_get_current_graph_task_keep_graph", _STREAMS)  # retain_graph=True
profiler_announcement = _find("torch:ops.profiler._record_function_enter_new", "noticing FSDP inside a window")


_refuse_hooks = _find("torch._C._autograd:_saved_tensors_hooks_disable", "torch.func inside a cell")


class OwnSavedTensorHooks(torch.autograd.graph.saved_tensors_hooks):
    """Hooks that also work inside ``torch.func.grad`` and its kin, which refuse to run under any others.

    They must keep what `without_node` gives. Torch has no way to say so, so while such a block is open, the function
    with which it refuses is replaced.
    """

    _lock, _open = threading.Lock(), list[Any]()  # the `pack_hook` of each block, on any thread

    def __enter__(self) -> None:
        super().__enter__()
        with self._lock:
            self._open.append(self.pack_hook)
            torch._C._autograd._saved_tensors_hooks_disable = _refuse_other_hooks

    def __exit__(self, *error: Any) -> None:
        with self._lock:
            self._open.remove(self.pack_hook)
            if not self._open:
                torch._C._autograd._saved_tensors_hooks_disable = _refuse_hooks
        super().__exit__(*error)


def _refuse_other_hooks(message: str, *args: Any, **kwargs: Any) -> None:
    hooks = saved_tensors_hooks_on_top(False)
    if not (hooks and hooks[0] in OwnSavedTensorHooks._open and message.startswith("torch.func")):
        _refuse_hooks(message, *args, **kwargs)


def sequence_nr_of(node: Any) -> int:
    return _sequence_nr_method(node)()


_ENGINE_CALL = _find("torch.autograd.graph:_engine_run_backward", "tt.compile")


def asked_edges() -> list[tuple[Any, int]]:
    """The node and the output number of each of the `inputs` of the running ``autograd.grad`` or ``backward``.

    An accelerator's backward pass has a thread of its own, so the others are searched if this one has made no call.
    """
    call = _engine_call(sys._getframe()) or next(filter(None, map(_engine_call, sys._current_frames().values())), None)
    inputs = () if call is None else call.f_locals["args"][3]
    return [(each.grad_fn if isinstance(each, Tensor) else each.node, each.output_nr) for each in inputs]


def _engine_call(frame: Any) -> Any:
    while frame is not None and frame.f_code is not _ENGINE_CALL.__code__:
        frame = frame.f_back
    return frame


# Runs whenever a hook is put on a node, as a module's backward hook is in each call of the module.
NODE_HOOKING = _find("torch.autograd.function:Function._register_hook.__code__", "compiled cells")


def before_tensor_hooks(node: Any, check: Callable[[Tensor], None]) -> None:
    """Call `check` with each output of a custom Function's node that is about to get its first hook."""
    register = _attribute("_register_hook_dict", "tt.compile")(type(node))

    def checked(tensor: Tensor) -> None:
        check(tensor)
        register(tensor.grad_fn, tensor)

    node._register_hook_dict = checked


def unhooked_values(node: Any) -> list[Any]:
    """What one of torch's own nodes holds beside the tensors that went through a saved-tensor hook."""
    names = [name for name in dir(node) if name.startswith("_saved_")]
    raw = [getattr(node, f"_raw{name}", None) for name in names]
    plain = [name for name, each in zip(names, raw, strict=True) if getattr(each, "unpack_hook", None) is None]
    return [getattr(node, name) for name in plain if not isinstance(getattr(node, f"_raw{name}", None), tuple)]


def _grad(outputs: Any, cotangents: Any, retain: bool, create: bool, inputs: Any, unused: bool, _: bool) -> Any:
    return torch.autograd.grad(outputs, inputs, cotangents, retain, create, allow_unused=unused)


# The checks of `autograd.grad` cost as much as a small step.
run_backward = _find_or("torch.autograd:Variable._execution_engine.run_backward", _grad)

functorch_active = _find("torch._C:_are_functorch_transforms_active", _FUNC)
_dual_level = _attribute("_current_level", _FUNC, torch.autograd.forward_ad)
outside_transforms = _find("torch._C:_DisableFuncTorch", "torch.func inside a cell")
is_functorch_wrapped = _find("torch._C._functorch:is_functorch_wrapped_tensor", _GRAPHS)
_is_legacy_batched = _find("torch._C._functorch:is_legacy_batchedtensor", _FUNC)
_is_batched = _find("torch._C._functorch:is_batchedtensor", _FUNC)


_wrap_for_grad, _unwrap_for_grad, _level_of = (
    _find(f"torch._C._functorch:{name}", "torch.func inside a cell")
    for name in ("_wrap_for_grad", "_unwrap_for_grad", "maybe_get_level")
)


def without_node(tensor: Tensor) -> Tensor:
    """What a saved-tensor hook may keep. Inside ``torch.func.grad``, ``detach`` would cut the outer graphs too."""
    if not is_functorch_wrapped(tensor):
        return tensor.detach()
    return _wrap_for_grad(_unwrap_for_grad(tensor, level := _level_of(tensor)), level)


def transformed() -> bool:
    """Whether a ``torch.func`` transform or forward-mode differentiation is active."""
    return functorch_active() or _dual_level(torch.autograd.forward_ad) >= 0


def has_address(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor with memory of its own, and not a sparse, sharded, lazy or transformed one."""
    return type(tensor) in (Tensor, nn.Parameter) and has_storage(tensor) and not is_functorch_wrapped(tensor)


def is_batched(tensor: Tensor | None) -> bool:
    """Whether a gradient is a whole batch of gradients, as under ``vmap`` or ``is_grads_batched=True``."""
    return tensor is not None and (_is_legacy_batched(tensor) or _is_batched(tensor))


is_tracing = _find_or("torch._C:_is_tracing", _find_or("torch.jit:is_tracing", lambda: False))
_dispatch_mode = _find_or("torch._C:_get_dispatch_mode", lambda _: None)
_PROXY = _find_or("torch._C:_TorchDispatchModeKey.PROXY", None)
disable_dynamo = _find_or("torch:_disable_dynamo", torch.compiler.disable)  # this one imports the compiler
dynamo_callback = _find_or("torch._C._dynamo.eval_frame:get_eval_frame_callback", object)  # None if it is off
COMPILED_WRAPPER = "OptimizedModule", "_orig_mod"  # the class that `torch.compile` wraps a module in, and its child


def traced() -> bool:
    """Whether ``torch.jit.trace``, ``torch.export`` or ``make_fx`` is turning the running code into a program."""
    return is_tracing() or torch.compiler.is_exporting() or (_PROXY is not None and _dispatch_mode(_PROXY) is not None)


_forward_mode_on = _find("torch._C:_is_fwd_grad_enabled", "tt.compile")
OWN_CALL = "_compiled_call_impl"  # what a module's call runs in place of its hooks and `forward`, if it is not None
own_call_of = _attribute(OWN_CALL, "tt.compile", nn.Module)


def inside_function() -> bool:
    """Whether the ``forward`` of a custom autograd Function is running, as that of a reentrant checkpoint."""
    return not _forward_mode_on() and not torch.is_inference_mode_enabled()


def compiler_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def compiler_settings() -> tuple[Any, Any]:
    """The config modules of AOTAutograd and of Inductor. Each is None until something has imported it."""
    return sys.modules.get("torch._functorch.config"), sys.modules.get("torch._inductor.config")


def partitioning() -> tuple[Any, Any]:
    """The base class of a partitioner, and the partition that keeps all activations. This imports the compiler."""
    feature = "compiled modules inside a window"
    base = _find("torch._inductor.custom_graph_pass:CustomPartitionerFn", feature)
    return base, _find("torch._functorch.partitioners:default_partition", feature)


parameters_of = _attribute("_parameters", _LAYERS, _MODULE)
buffers_of = _attribute("_buffers", _LAYERS, _MODULE)
children_of = _attribute("_modules", _LAYERS, _MODULE)
forward_hooks_of = _attribute("_forward_hooks", _LAYERS, _MODULE)
forward_pre_hooks_of = _attribute("_forward_pre_hooks", _LAYERS, _MODULE)
backward_hooks_of = _attribute("_backward_hooks", _LAYERS, _MODULE)
backward_pre_hooks_of = _attribute("_backward_pre_hooks", _LAYERS, _MODULE)


def rewrite_loading_metadata(rewrite: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """Swap the modules' saved versions for the rest of the ``load_state_dict`` that is running, if one is.

    Torch keeps them in a closure, and shows a module only its own. The checkpoint itself stays as it is.
    """
    frame: Any = sys._getframe()
    wanted = "load", nn.Module.__module__
    while frame is not None and (frame.f_code.co_name, frame.f_globals.get("__name__")) != wanted:
        frame = frame.f_back
    if frame is not None and (load := frame.f_locals.get("load")) is not None:
        cell = dict(zip(load.__code__.co_freevars, load.__closure__, strict=True)).get("metadata")
        if cell is not None and cell.cell_contents is not None:
            cell.cell_contents = rewrite(cell.cell_contents)


weight_names_of = _attribute("_flat_weights_names", "nn.LSTM, nn.GRU and nn.RNN as layers")
BatchNorm = _find_or("torch.nn.modules.batchnorm:_BatchNorm", nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d)
INVERSE_OF_TRANSFORM = "_inv"  # the attribute by which a distribution's transform points to its inverse


class FollowsConversions(nn.Module):
    """A module whose `_convert` is called by ``.to()``, ``.double()`` and the like."""

    def _convert(self, fn: Callable[[Tensor], Tensor], weights: Callable[[], Any]) -> None:
        """Apply `fn` to what the module holds. Calling `weights` does that for parameters and buffers."""
        raise NotImplementedError

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        apply = super()._apply
        self._convert(fn, lambda: apply(fn, recurse))
        return self


def parametrize_cache() -> tuple[int, dict[Any, Any]]:
    """How many ``parametrize.cached()`` blocks are open, and a copy of what they hold."""
    depth, cache = (_attribute(name, _GRAPHS)(parametrize) for name in ("_cache_enabled", "_cache"))
    return depth, dict(cache)


def set_parametrize_cache(depth: int, cache: dict[Any, Any]) -> None:
    parametrize._cache_enabled, parametrize._cache = depth, dict(cache)


_step_hooks = [_attribute(f"_optimizer_step_{when}_hooks", _ONLINE) for when in ("pre", "post")]
_OPTIMIZERS = sys.modules["torch.optim.optimizer"]
_global_step_hooks = [_attribute(f"_global_optimizer_{when}_hooks", _ONLINE, _OPTIMIZERS) for when in ("pre", "post")]


def has_step_hooks(optimizer: Any) -> bool:
    (pre, post), (all_pre, all_post) = _step_hooks, _global_step_hooks
    return bool(pre(optimizer) or post(optimizer) or all_pre(_OPTIMIZERS) or all_post(_OPTIMIZERS))


def mark_stepped(optimizer: Any) -> None:
    """Keep a scheduler from warning that the optimizer never steps."""
    optimizer._opt_called = True


# ---- Recording a step ----

TorchDispatchMode = _find("torch.utils._python_dispatch:TorchDispatchMode", "recording a cell's step")
schema_of = _attribute("_schema", "recording a cell's step")
READING_OP = "local_scalar_dense"  # the operation that `item` and `bool` dispatch to
DISTRIBUTION_CHECKS = "__init__", "_validate_sample"  # the methods in which a distribution checks its arguments
MODULE_CHILDREN = "_modules"
MODULE_PARTS = MODULE_CHILDREN, "_parameters", "_buffers"
MODULE_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
mode_count = _find("torch._C:_len_torch_function_stack", "compiling a cell, and the doctor")
_function_modes = _find("torch.overrides:_get_current_function_mode_stack", "compiling a cell")
_without_top_mode = _find("torch.overrides:_pop_mode_temporarily", "compiling a cell")
_DeviceMode = _find_or("torch.utils._device:DeviceContext", type(None))
without_dispatch_modes = _find("torch.utils._python_dispatch:_disable_current_modes", "compiling a cell")
any_autocast = _find_or("torch._C:_is_any_autocast_enabled", lambda: True)
set_grad_enabled = _find_or("torch._C:_set_grad_enabled", torch.set_grad_enabled)
dispatch_modes = _find("torch._C:_len_torch_dispatch_stack", "compiled cells")  # how many are active


_input_metadata = _attribute("_input_metadata", "compiling a cell")


# A block in which operations skip autograd, and with it the tracking of views and versions.
below_autograd = _find_or("torch._C:_AutoDispatchBelowADInplaceOrView", torch.no_grad)
_set_onednn = _find("torch._C:_set_mkldnn_enabled", "compiling a cell that calls nn.LSTM")
_set_cudnn = _find("torch._C:_set_cudnn_enabled", "compiling a cell that calls nn.LSTM")
_libraries = threading.RLock()


@contextmanager
def without_rnn_libraries() -> Iterator[None]:
    """A block without oneDNN and cuDNN. The public switches also reset the precision, and can be frozen."""
    with _libraries:
        before = torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled
        try:
            _set_onednn(False), _set_cudnn(False)
            yield
        finally:
            _set_onednn(before[0]), _set_cudnn(before[1])


def kernel_of(operation: Any) -> Any:
    """What calling an ATen operation calls, without its wrapper in Python."""
    return getattr(operation, "_op", operation)


def cotangent_forms(node: Any) -> list[tuple[list[int], torch.dtype, torch.device]]:
    """The shape, dtype and device of each gradient that an autograd node takes."""
    return [(each.shape, each.dtype, each.device) for each in _input_metadata(node)]


_GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}", None) for name in MODULE_HOOKS]


def global_module_hooks() -> list[Any]:
    return _GLOBAL_HOOKS


class OperationMode(TorchDispatchMode):  # type: ignore[misc, valid-type]
    """A dispatch mode for which torch does not import its compiler, which would take seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def has_function_modes() -> bool:
    """Whether a torch function mode is active, other than one that sets the default device."""
    return bool(mode_count()) and not all(isinstance(mode, _DeviceMode) for mode in _function_modes())


@contextmanager
def without_function_modes() -> Iterator[None]:
    """Turns off the active torch function modes, except one that sets the default device. New ones still work."""
    with ExitStack() as stack:
        while (modes := _function_modes()) and not isinstance(modes[-1], _DeviceMode):
            stack.enter_context(_without_top_mode())
        yield


# ---- The doctor ----

_DOCTOR = "the doctor"
foreach_norm = _find("torch:_foreach_norm", _DOCTOR)
current_mode = _find("torch.overrides:_get_current_function_mode", _DOCTOR)
without_mode = _find("torch.overrides:_pop_mode_temporarily", _DOCTOR)
_pop_mode = _find("torch._C:_pop_torch_function_stack", _DOCTOR)
_push_mode = _find("torch._C:_push_on_torch_function_stack", _DOCTOR)
LoaderIterator = _find("torch.utils.data.dataloader:_BaseDataLoaderIter", _DOCTOR)
MODULE_CALL = "_call_impl"  # the function whose frame is on the stack while a module is called
WEIGHT_COPIES = "_flat_weight"  # the prefix of the attributes in which nn.LSTM and its kin list their weights again
# The names under which a torch function mode sees these calls.
PACK = "_pack_padded_sequence"
UNPACK = "_pad_packed_sequence"
SET_GRAD_ENABLED = "_set_grad_enabled"
FOREACH = "_foreach_"  # the prefix of those that work on lists of tensors
BOOKKEEPING = "_is_view", "_has_compatible_shallow_copy_type", "_parse_to", "_record_function"  # prefixes too


@contextmanager
def mode_stack() -> Iterator[list[Any]]:
    """The active torch function modes, lowest first. What the list holds when the block ends is the new stack."""
    modes = [_pop_mode() for _ in range(mode_count())][::-1]
    try:
        yield modes
    finally:
        for mode in modes:
            _push_mode(mode)


def sets_device(mode: Any) -> bool:
    """Whether a mode sets the default device. torch needs that one at the bottom of the stack."""
    return isinstance(mode, _DeviceMode)


def raw_saved(node: Any) -> dict[str, str]:
    """The attributes in which a graph node keeps tensors, each with the attribute that unpacks them."""
    names = [name for name in dir(node) if name.startswith("_raw_saved_")]
    return {name: "saved_tensors" if name == "_raw_saved_tensors" else name.removeprefix("_raw") for name in names}


def function_of(node: Any) -> type | None:
    """The custom autograd Function that made a graph node, if one did."""
    return getattr(node, "_forward_cls", None)
