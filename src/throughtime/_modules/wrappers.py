"""`Cell` and `Multistep`, the wrappers that tell the library how to call a user's recurrent module."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, Literal
from weakref import WeakSet

import torch
from torch import Tensor, nn

from .._autograd.capture_mode import address
from .._autograd.parts import parts_of
from .._memory.budget import parse_count
from .._nest import Dims, Nest, constants, describe, leaves, tree_map
from .._record.purity import outside_read
from .._record.trial import unnoticed
from .._torch_private import buffers_of, children_of, traced, transformed
from .borrowing import Wrapper

_GOT_NONE = (
    "The cell was called with state=None, because a sequence starts here. If it cannot take None, give tt.Cell an "
    "init=, such as init=lambda x_t: x_t.new_zeros(len(x_t), size)."
)
_start_afresh: WeakSet[Any] = WeakSet()  # for wrappers that are made anew in each call: what `code_of` gives


class Recurrent(Wrapper):
    """The base class of `Cell` and `Multistep`."""

    _checked = False  # whether `_check_start` has passed
    declares_batch = True  # false if `batch_dim` is only the default
    init_reads_input: bool | None = None  # None until a sequence has begun with padding

    def __init__(self, module: Callable[..., Any], init: Callable[[Nest], Nest] | None, batch_dim: Dims) -> None:
        super().__init__()
        for name, value in (("module", module), ("init", init or len)):
            if not callable(value):
                raise TypeError(f"{name} must be callable, but got {type(value).__name__}.")
        self.module = module
        self.init = init
        self._checked = False
        axes = constants(batch_dim)
        if len(axes) == 1 and axes[0] is batch_dim is not None:
            batch_dim = parse_count("batch_dim", batch_dim, 0)
        elif leaves(batch_dim) or not all(axis is None or (type(axis) is int and axis >= 0) for axis in axes):
            raise ValueError(
                f"batch_dim must hold an axis (0 or more) or None for each tensor of the state, but got {batch_dim}."
            )
        self.batch_dim = batch_dim

    def _check_start(self, x: Nest, context: tuple[Nest, ...], result: Any, state: Nest) -> None:
        """Raise an error if the module, which returned `result` for a state of None, does not really start afresh.

        This walks over Python objects and may run a trial, so it is done once and not at every sequence start.
        """
        if torch.compiler.is_compiling() or transformed() or traced():
            return
        if (code := code_of(self)) not in _start_afresh:
            returned = set(map(id, leaves(result)))
            tables = [table for part in parts_of([self]).modules for table in (vars(part), buffers_of(part))]
            kept = {address(value) for table in tables for _, value in table.items() if id(value) in returned}
            stale = kept and kept & self._read(x, None, *context)
            # What it reads beside a state that it is given, as a spiking neuron does, is the user's to clear.
            if stale and stale - self._read(x, state, *context):
                raise ValueError(
                    f"{type(self.module).__name__} keeps its state in an attribute, and continues from it when it is "
                    "given a state of None, so a new sequence would start where the last one ended. Pass init=, such "
                    "as init=torch.zeros_like."
                )
            _start_afresh.add(code)
        self._checked = True

    def _read(self, *args: Nest) -> set[int]:
        """The storages outside its arguments that the module would read in its next call."""
        with torch.no_grad(), unnoticed(self.module) as (recorder, _):
            recorder.call(self.module, tree_map(torch.clone, args))
        return outside_read(recorder.recording)

    def _pair(self, result: Any, advice: str) -> tuple[Nest, Nest]:
        if not isinstance(result, tuple | list) or len(result) != 2:
            got = f"one tensor of shape {describe(result)}" if isinstance(result, Tensor) else describe(result)
            raise TypeError(
                f"{type(self).__name__} expects {type(self.module).__name__} to return (output, state), "
                f"but got {got}. {advice}"
            )
        return result[0], result[1]


def code_of(wrapper: Recurrent) -> Any:
    """What stays the same when a module, a method or a closure is wrapped anew."""
    owner = getattr(wrapper.module, "__self__", wrapper.module)
    return owner if isinstance(owner, nn.Module) else owner.__code__ if isinstance(owner, FunctionType) else wrapper


class Cell(Recurrent):
    """Makes a layer from your own module or function that computes one time step.

    Use it for any hand-written cell. PyTorch's own cells, such as ``nn.LSTMCell``, need no wrapper and are fast without
    a flag.

    Examples:
        >>> class Leaky(nn.Module):
        ...     def forward(self, x_t, h):
        ...         return 0.5 * h + x_t
        >>> cell = tt.Cell(Leaky(), output=lambda h: h, init=torch.zeros_like)
        >>> tt.unroll(cell, torch.ones(3, 1, 1))[0].flatten()
        tensor([1.0000, 1.5000, 1.7500])

    Args:
        module: Called as ``module(x_t, state)``, where `x_t` is ``[batch, ...]``. It returns ``(y_t, state)``, or only
            the new state if you pass `output`. It may be a method or any other callable, but then its weights are not
            in the layer's ``parameters()``.
        output: A function from the new state to ``y_t``, for a module that returns only its state.
        init: A function from a sequence's first ``x_t`` to its initial state. Without it, `module` gets a state of None
            at a sequence start. A step at which only some rows of the batch start then calls `module` twice.
        batch_dim: The axis of the batch in the state's tensors. If they differ, pass the same tuples, lists or dicts as
            the state has, with an axis for each tensor, and None for a tensor that all rows share. It is needed only
            where rows must be told apart: with `starts`, `lengths` or `rows`. The default is axis 0, with an error if
            the sizes leave that in doubt.
        context: Whether to call ``module(x_t, state, context)``. The third argument is what you pass as ``context=`` to
            `unroll` or a `Stateful`: tensors of ``[batch, ...]`` that are the same at every step, such as an encoder's
            outputs.
        compile: Whether to run the steps as one kernel, instead of calling `module` from Python at every step. The
            results stay the same. Each call runs a step or two as written, to see what the others would do. A cell that
            no kernel can stand for runs as written, and warns once.

    The state:
        - Beside tensors, it may hold plain values such as numbers. Other objects raise an error.
        - A tensor that all rows share returns to its initial value only when all rows start at once. It is updated at
          every step that has a real row.
        - A cell that writes to its state in place and returns it as its output must do so at every step, or return a
          copy.
        - A cell that mixes the rows of the batch raises an error at padding, and if only some rows start and it has no
          `init`.

    A state in an attribute:
        - It is not in ``rnn.state``, and `reset` leaves it alone, so clear and detach it yourself. If it has a batch
          axis, `fresh`, `branch`, ``generate`` and `restore` put it back. ``rows=`` and `select_state` then raise an
          error, as does a row that goes on after padding.
        - It is found in a trial of three steps at the cell's first use, which is undone. Under a window or a memory
          limit, you get an error if only a rare branch stores a tensor that needs a gradient. Return that tensor in the
          state.

    When it is compiled:
        - Random numbers come from torch's generator with the same distribution, but are other numbers.
        - Second derivatives through the kernel raise an error. Under ``torch.func`` and ``torch.export``, the cell runs
          as written.
        - A step that mixes rows runs on one thread, or as written if the call has `starts` or `lengths`.
        - A step runs as written if it uses sparse tensors or tensor subclasses, or assigns to ``.data``. So does one
          that adds a gradient of its own, if that ignores the incoming gradient or the first step differs from the
          others.
        - In dtypes other than float32 and float64, the program runs as torch operations, at about the speed of the
          plain loop. Under autocast on a processor with bfloat16 products, a very wide cell can be faster uncompiled.
        - A step that writes to its input in place may leave your input tensor unchanged.
        - You get an error if a hook or a custom Function reads a Python value in the backward pass, and you change that
          value between the call and ``backward()``.
        - A process keeps the kernels of the last 128 programs.
    """

    compiled = takes_context = False

    def __init__(
        self,
        module: Callable[..., Any],
        output: Callable[[Nest], Nest] | None = None,
        *,
        init: Callable[[Nest], Nest] | None = None,
        batch_dim: Dims | Literal["first"] = "first",
        context: bool = False,
        compile: bool = False,
    ) -> None:
        super().__init__(module, init, 0 if batch_dim == "first" else batch_dim)
        self.declares_batch = batch_dim != "first"
        if output is not None and not callable(output):
            raise TypeError(f"output must be a function of the state, but got {type(output).__name__}.")
        if output is None and getattr(type(module), "forward", None) is nn.LSTMCell.forward:
            raise TypeError(
                "nn.LSTMCell returns (h, c), which Cell would read as (output, state). "
                "Use the cell as a layer without tt.Cell, or pass output=lambda state: state[0]."
            )
        if not isinstance(context, bool):
            raise TypeError("A Cell's context= is True or False. Pass the tensors with each call: rnn(x, context=...).")
        self.output, self.compiled, self.takes_context = output, bool(compile), context

    def forward(self, x_t: Nest, state: Nest = None, context: Nest = None) -> tuple[Nest, Nest]:
        """Runs one step, and returns ``(y_t, state)``. A state of None starts a new sequence."""
        if (context is None) is self.takes_context:
            raise ValueError(
                f"The Cell of {type(self.module).__name__} has context={self.takes_context}, but the call has "
                + ("no context. Pass context= with every call." if context is None else "a context.")
            )
        if state is None and self.init is not None:
            state = self.init(x_t)
        module = children_of(self).get("module")  # `self.module` takes ten times as long to find a child
        module = self.module if module is None else module
        try:
            result = module(x_t, state) if context is None else module(x_t, state, context)
        except (TypeError, AttributeError) as error:
            if state is None:
                error.add_note(_GOT_NONE)
            raise
        if self.output is not None:
            pair = self.output(result), result
        elif type(result) is tuple and len(result) == 2:
            pair = result
        else:
            pair = self._pair(result, "If it returns the state alone, pass output=, a function from the state to y_t.")
        if state is None and not self._checked:
            self._check_start(x_t, () if context is None else (context,), result, pair[1])
        return pair


class Multistep(Recurrent):
    """Makes a layer from your own module that computes many time steps in one call.

    Use it for a module with its own time loop or parallel scan.

    Examples:
        >>> class Total(nn.Module):
        ...     def forward(self, x, total):
        ...         y = x.cumsum(0) + total
        ...         return y, y[-1]
        >>> layer = tt.Multistep(Total(), init=torch.zeros_like)
        >>> tt.unroll(layer, torch.ones(4, 1), starts=torch.tensor([[0], [0], [1], [0]]))[0].flatten()
        tensor([1., 2., 1., 2.])

    Args:
        module: Called as ``module(x, state)``, where `x` is ``[time, batch, ...]``. It returns ``(y, state)``, with an
            output for every step and the state after the last.
        init: A function from a sequence's first ``x_t`` to its initial state. Without it, `module` gets a state of None
            at a sequence start.
        batch_dim: The axis of the batch in the state's tensors. The default is 0, or 1 for a subclass of ``nn.LSTM``,
            ``nn.GRU`` or ``nn.RNN``. If the tensors differ, pass the same tuples, lists or dicts as the state has, with
            an axis for each tensor, and None for a tensor that all rows share.
        batch_first: Whether `module` takes and returns ``[batch, time, ...]``. As with ``nn.LSTM``, `unroll` and
            `Stateful` then use that layout too, unless you pass ``batch_first=False`` to them.

    The module must be causal, and it must give the same result however its input is split in time. The library calls it
    on the steps between two sequence starts, on chunks under ``memory=``, and on single steps inside a window. Before
    it does, it tries the module on three steps, and raises an error if splitting them changes the result.

    A convolution over time must therefore keep its past in the state, and a dropout mask for a whole call must be drawn
    before that call. Spectral norm would iterate once for each part, so make such a call inside
    ``torch.nn.utils.parametrize.cached()``.
    """

    batch_first = False

    def __init__(
        self,
        module: Callable[..., Any],
        *,
        init: Callable[[Nest], Nest] | None = None,
        batch_dim: Dims = None,
        batch_first: bool = False,
    ) -> None:
        super().__init__(module, init, int(isinstance(module, nn.RNNBase)) if batch_dim is None else batch_dim)
        self.declares_batch = batch_dim is not None or isinstance(module, nn.RNNBase)
        if getattr(module, "bidirectional", False):
            raise ValueError("Multistep carries its module's state forward in time, but this one is bidirectional.")
        if (own := bool(getattr(module, "batch_first", batch_first))) != bool(batch_first):
            raise ValueError(f"{type(module).__name__} has batch_first={own}. Give Multistep batch_first={own} too.")
        self.batch_first = own

    def forward(self, x: Nest, state: Nest = None) -> tuple[Nest, Nest]:
        """Runs the steps of `x`, and returns ``(y, state)``. A state of None starts a new sequence."""
        if state is None and self.init is not None:
            state = self.init(tree_map(lambda leaf: leaf.select(int(self.batch_first), 0), x))
        pair = self._pair(self.module(x, state), "A module with no state goes in tt.Framewise.")
        if state is None and not self._checked:
            self._check_start(x, (), pair, pair[1])
        return pair
