"""`unroll`, which runs layers over whole sequences and keeps nothing between calls."""

from typing import Any, TypedDict, Unpack, overload

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from .._autograd.eager import eager
from .._interface.layer import moved
from .._layers.all_states import AllStates
from .._layers.build import Layers, build, check_backend, layout_of, listed
from .._memory.bounded import Budget, in_force, run_within
from .._memory.budget import parse_memory
from .._nest import Nest, as_tensors, copy_up_to, tree_map
from .._windows.attributes import with_carried
from .._windows.overlap import Overlap
from .._windows.window import WHOLE, Call, Carry, Window, check_window, tied
from .arguments import BLANK, Backend, context_of, flipped, masks_of, states_of, time_first
from .kept import note_input
from .unbatched import as_one_row, is_unbatched, state_with_batch, state_without_batch, without_axis
from .unstarted import with_marks, with_starts


class _Options(TypedDict, total=False):
    starts: Any
    lengths: Any
    context: Nest
    window: Window | None
    memory: int | str | None
    initial_state: Nest
    all_states: bool
    batch_first: bool | None
    batched: bool | None
    backend: Backend


@overload
def unroll(layers: Layers, x: Tensor, state: Nest = None, **options: Unpack[_Options]) -> tuple[Tensor, Nest]: ...
@overload
def unroll(layers: Layers, x: Nest, state: Nest = None, **options: Unpack[_Options]) -> tuple[Nest, Nest]: ...
@eager
def unroll(
    layers: Layers,
    x: Nest,
    state: Nest = None,
    *,
    starts: Any = None,
    lengths: Any = None,
    context: Nest = None,
    window: Window | None = None,
    memory: int | str | None = None,
    initial_state: Nest = None,
    all_states: bool = False,
    batch_first: bool | None = None,
    batched: bool | None = None,
    backend: Backend = "auto",
) -> tuple[Nest, Nest]:
    """Runs recurrent layers over a batch of sequences, and returns the outputs and the last state.

    Use it in place of a call of ``nn.LSTM``, or of your own loop over a cell. Gradients flow to `x`, `state` and the
    weights through ordinary autograd. For a long series that continues from call to call, use `Stateful`.

    Examples:
        >>> cells = [nn.LSTMCell(1, 8), nn.LSTMCell(8, 8), tt.Framewise(nn.Linear(8, 2))]
        >>> y, state = tt.unroll(cells, torch.randn(100, 3, 1), lengths=[100, 40, 0])
        >>> y.shape, state[1][0].shape, state[2]
        (torch.Size([100, 3, 2]), torch.Size([3, 8]), None)

    Args:
        layers: One layer, or a list of layers that are applied in order at each step. ``nn.LSTM``, ``nn.GRU``,
            ``nn.RNN`` and their cells need no wrapper, nor do ``nn.Linear``, ``nn.Embedding``, ``nn.Dropout``,
            ``nn.LayerNorm`` and activations. Wrap anything else in `Cell`, `Multistep`, `Framewise` or `Frozen`.
            `Residual` adds a skip connection.
        x: The input, ``[time, batch, ...]``. It may be a tensor, a NumPy array, nested tuples, lists or dicts of those,
            or a ``PackedSequence``. It is moved to the layers' device, one chunk at a time if you pass `memory`.
        state: The state before the first step. For a list of layers, it is a list with one entry for each. None starts
            new sequences.
        starts: A ``[time, batch]`` mask that is true where a row of the batch begins a new sequence. The row's state is
            reset before that step. In reinforcement learning, ``starts[t] = done[t - 1]``.
        lengths: For each row, how many steps are real. On the padding after them the output is zero and the state stays
            as it is. The input there has no effect, even if it is NaN.
        context: Tensors of ``[batch, ...]`` that every ``Cell(..., context=True)`` gets at every step, such as an
            encoder's outputs. They may be nested like `x`.
        window: None gives the full gradient. ``tt.Sliding(k)`` limits each output's gradient to `k` steps, and that of
            the returned state too.
        memory: A limit on the memory that the call uses for its backward pass, in bytes or as text such as
            ``"256MiB"``. Steps are recomputed to stay under it. The gradient is the same.
        initial_state: The state that every sequence starts from, with a batch size of 1. It may be learned.
        all_states: Whether to return the state after every step, stacked on a new first axis, instead of the last.
        batch_first: Whether `x`, the output and `starts` are ``[batch, time, ...]``. None uses the layers' own
            ``batch_first``.
        batched: Pass False for a single sequence: `x`, `state`, `starts`, `lengths`, `context` and the results then
            have no batch axis. With None, a built-in first layer also accepts ``[time, features]``, as ``nn.LSTM``
            does.
        backend: Which code computes the layers. ``"auto"`` chooses for you. ``"torch"`` uses PyTorch's own operations,
            ``"fused"`` the library's CPU kernels, and ``"triton"`` its GPU kernels.

    Returns:
        ``(y, state)``: the last layer's output at every step, and the state after the last real step of each row.

    Built-in layers:
        - Their states have PyTorch's layout. Consecutive ones of one kind and size run as one stack.
        - A bidirectional layer takes `lengths`, with the result of a packed sequence. It takes no `starts`, `window` or
          `all_states`, and its whole call must fit in `memory`. A bidirectional ``nn.RNN``, or LSTM with projections,
          has no kernel.
        - A layer with hooks or parametrizations runs through its own ``forward``, as all do while a global module hook
          is registered.
        - Dropout between layers has PyTorch's distribution, but other numbers, which are the same on every backend. On
          the CPU they do not depend on how you split the calls, if nothing else draws random numbers.
        - Under autocast they return the dtypes that the module would, or float32 if they are compiled together with
          other modules. In a kernel, and in steps that a window stores, they compute in the dtype of their weights.
        - Large products may be left to torch, and then follow ``torch.set_float32_matmul_precision``. The process keeps
          one freed block of up to 64 MiB for the next call, because new pages are slow to get.

    Starts and padding:
        - Padding counts toward the length of a window, and `starts` is ignored there.
        - A row that was reset or has had only padding begins at its first real step, also in a later call. If only your
          cell knows its initial state, that row holds a marker of about -1e-36 until then. You can copy, save and
          reorder such a state. If you change the row's values, it goes on from those.
        - BatchNorm in training mode, and an embedding with ``scale_grad_by_freq``, raise an error wherever padding or
          chunks would change their result. Use eval mode, LayerNorm or GroupNorm.

    Under a memory limit:
        - The cost of a step is measured in a trial of two steps: by `unroll` at every call, and by a `Stateful` once
          for each shape. A state that grows, such as an attention cache, can therefore exceed the limit. The allocator
          may also hold on to freed memory.
        - The limit covers one chunk's temporary weight gradients, but not the copy of `context` in a window's history.
          With `Overlap`, a call of one step can need more than a longer call.
        - An array that is larger than the limit, or is mapped read-only, is not copied. Do not change it before
          ``backward()``.
        - Random generators, autocast, modes and a layer's Python state are replayed, and counters and BatchNorm
          statistics are updated once. Other threads should use their own generators, because the global one is rewound.
        - Dropout masks are drawn chunk by chunk. On the CPU they are the same as without a limit if all dropout is in
          one built-in layer, in one cell, or in uncompiled cells that follow each other.
        - You get an error if a recomputed chunk differs from its first run, if a layer reads an iterator, or if you
          change in place a tensor that the steps read. Assigning a new value to a variable is fine.
        - Return an auxiliary loss as an output. Collecting it with a hook raises an error, as does keeping it in an
          attribute, unless it is a `Cell`'s running total.

    Other derivatives:
        Second derivatives and ``is_grads_batched`` work with no `window`, no `memory` and no compiled cell.
        ``torch.func`` and forward-mode derivatives work only in `unroll`, with no `window` and no `memory`.
    """
    # A call of one step takes only microseconds, so an argument that was not given costs no more than a comparison.
    modules, many = listed(layers)
    rule = WHOLE if window is None else _checked(window)
    bound = None if memory is None else parse_memory(memory)
    flip, unbatched, packed = layout_of(modules, batch_first), False, None
    if backend != "auto":
        check_backend(backend)
    if type(x) is not Tensor or x.ndim < 3 or batched is not None:
        packed = x if isinstance(x, PackedSequence) else None
        if unbatched := is_unbatched(modules, x, 2, batched):
            if packed is not None:
                raise ValueError("A PackedSequence is a batch: drop batched=False.")
            (x, starts, lengths), flip = as_one_row(x, starts, lengths, 1, copy_up_to(bound)), False
        elif packed is not None:
            if lengths is not None:
                raise ValueError("A PackedSequence has its own lengths: drop lengths=.")
            x, lengths = pad_packed_sequence(packed, batch_first=flip)
        x = as_tensors(x, copy_up_to(bound))
    x, steps, batch = time_first(x, flip)
    masks = BLANK if starts is lengths is None else masks_of(starts, lengths, steps, batch, flip)
    context = None if context is None else context_of(context, batch, unbatched, copy_up_to(bound), masks)
    initial, states = [None] * len(modules), [None] * len(modules)
    if initial_state is not None:
        initial = states_of(initial_state, modules, many, "initial_state")
    windowed = rule is not WHOLE and torch.is_grad_enabled()
    layer = build(modules, initial, backend, steps, context, windowed)
    if initial_state is not None:
        layer.check_state(initial, 1, "initial_state")
    if state is not None:
        states = states_of(state, modules, many, "state")
        states = state_with_batch(layer, states) if unbatched else states
        layer.check_state(states, batch, "state")
        masks = with_starts(layer, states, masks, steps, batch)
    if layer.bidirectional and (starts is not None or window is not None or all_states):
        raise ValueError(
            "A bidirectional layer needs its whole sequence at once, so it does not work with starts=, window= or "
            "all_states=. Put each sequence in its own row of the batch, and pass lengths=."
        )
    if masks is not BLANK and not masks.blank:
        layer.check_pieces(masks, False)

    note_input(layer, x)
    revealing, given = AllStates(layer) if all_states else None, states
    budget = None if bound is None else Budget(bound)
    if windowed or (budget is not None and torch.is_grad_enabled()):
        call, carry = Call(revealing or layer, x, masks, steps, budget, final=True), Carry(states)
        with in_force(budget):
            y, carry = with_carried(rule, call, carry, backend).run(call, carry)
        states = carry.state
    else:
        states = states if initial_state is None else tied(layer, states)
        y, states = run_within(revealing or layer, x, states, masks, budget)
    if revealing is not None:
        y, states = y[0], revealing.swap_axes(y[1])
    if masks.real is not None and not masks.real[0].all():
        states = with_marks(layer, given, states, ~masks.real[0], all_states)
    if unbatched:
        y, states = without_axis(y, 1), state_without_batch(layer, states, int(all_states))
    elif packed is not None:
        y = tree_map(lambda leaf: _repacked(leaf, lengths, packed), y)
    elif flip:
        y = flipped(y)
    return y, states if many else states[0]


def _checked(window: Window) -> Window:
    if isinstance(window, Overlap):
        raise ValueError(
            "tt.Overlap reaches back into earlier calls, but unroll keeps nothing between calls. Use tt.Stateful, or "
            "pass window=None or tt.Sliding(k)."
        )
    return check_window(window)


def _repacked(y: Tensor, lengths: Tensor, like: PackedSequence) -> PackedSequence:
    order = moved(like.sorted_indices, y.device)
    if order is not None:
        y, lengths = y.index_select(1, order), lengths[order.cpu()]
    data = pack_padded_sequence(y, lengths).data
    return PackedSequence(data, like.batch_sizes, order, moved(like.unsorted_indices, y.device))
