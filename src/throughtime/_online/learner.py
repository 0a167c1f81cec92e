"""`OnlineLearner`: it checks the arguments of each call, and chooses between the compiled and the ordinary loop."""

import math
import threading
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._api.arguments import BLANK, Backend, masks_of, time_first
from .._api.generate import Feedback, Request
from .._api.plan import Plan
from .._api.unbatched import as_one_row, is_unbatched
from .._autograd.eager import eager
from .._interface.layer import moved
from .._interface.masks import Masks
from .._layers.build import Layers, check_backend, layout_of, listed
from .._layers.realtime.layer import still_frozen
from .._memory.budget import parse_count, parse_memory
from .._modules.framewise import Framewise
from .._modules.wrappers import Cell
from .._nest import Nest, as_tensors, copied, describe, detached, tree_map
from .._scan.attributes import write
from .._scan.layer import ProgramLayer
from .._windows.realtime import RealTime
from .._windows.sliding import Sliding
from . import saved
from .adapter import example_in
from .eligibility import compiled_parts, may_compile
from .interrupts import uninterrupted
from .losses import Loss, check_labels, check_loss
from .optimizers import update_settings
from .ordinary import OrdinaryLoop
from .recipe import DEFAULT_LR, LABELLED, OVERFLOWS, SKIPPED, STEPS, UPDATES, Loop, Recipe, Stream, make_optimizer

# The arguments that cannot be set later, each with the advice for a user who tries.
_FIXED = {
    "lr": 'Set learner.optimizer.param_groups[0]["lr"], or use a scheduler.',
    **dict.fromkeys(
        ("loss", "clip", "backend", "memory"), "Make another learner, and load this one's state_dict() into it."
    ),
    **dict.fromkeys(("layers", "head", "window"), "Make another learner, with optimizer=learner.optimizer if it fits."),
}


class OnlineLearner:
    """Trains a recurrent model on a stream, with one prediction and one update of the weights at every step.

    Examples:
        >>> learner = tt.OnlineLearner(nn.LSTM(1, 16), nn.Linear(16, 1), window=10, lr=0.01)
        >>> x = torch.randn(3000, 1, 1)  # [time, batch, features]
        >>> y = x.roll(2, 0)
        >>> errors = (learner.learn(x, y) - y).square()
        >>> bool(errors[-500:].mean() < 0.2)
        True
        >>> prediction = learner.predict(x[:3])  # when the labels come later
        >>> learner.update(y[:1])
        >>> learner.pending
        2

    Each step is predicted before its label is used, and its gradient goes back through the last `window` steps. The
    result is that of a training loop over ``Stateful(layers, window=Sliding(window))`` with the same torch optimizer.
    The modules that you pass are updated in place, and you may change them between calls. Their ``.grad`` is not used.

    The whole loop runs in compiled code if the layers are built-in ones (``nn.LSTM``, ``nn.GRU``, ``nn.RNN``) or cells
    with ``compile=True``, in float32 on the CPU, the head is an ``nn.Linear``, and the loss and the optimizer are among
    those named below. Anything else runs in an ordinary PyTorch loop. `compiled` tells you which was used.

    If the input of a row of the batch contains NaN or inf, that row skips the step: it predicts NaN, keeps its state,
    and is counted in `skipped`. A label that is NaN or inf is left out of the loss. You may call the methods from
    several threads. Ctrl-C or an error never leaves a step half done, and `steps` says how many were completed.

    Args:
        layers: One recurrent layer or a list of layers, as for `Stateful`.
        head: A module that turns the layers' output for one step, ``[batch, ...]``, into the prediction.
        window: How many steps each gradient goes back through, counting its own step. A longer window makes each update
            slower. With `RealTime` the gradient goes back to the sequence start, at a cost that does not grow.
        lr: The learning rate. To change it later, set it on the `optimizer` attribute.
        optimizer: ``"adam"``, ``"adamw"``, ``"rmsprop"`` or ``"sgd"``, or the class of a torch optimizer. To set other
            options, or to train only some weights, pass an optimizer that you have built.
        loss: ``"mse"``, ``"l1"``, ``"huber"``, ``"bce"`` (on logits) or ``"cross_entropy"`` (on logits and class
            indices), which is averaged over the labels of a step. It may also be a function, which gets one step's
            predictions and labels for the rows that have a label.
        clip: The largest norm that the gradient of an update may have, as in ``clip_grad_norm_``.
        max_delay: How many predicted steps may wait for their labels. Each of them keeps its activations in memory.
        batch_first: Whether tensors are ``[batch, time, ...]``. By default this follows the layers' own flag.
        batched: Whether inputs have a batch axis, as for `Stateful`. Labels have one if the last input had one.
        backend: As for `Stateful`. ``"torch"`` also turns off the compiled loop.
        memory: Only for `RealTime`: a memory limit for its derivative and for the working memory that updates it. It
            replaces the default limit of 1 GiB for the derivative.

    The compiled loop also needs:
        - A last layer that has a state, and one float tensor each as the input and the output.
        - Cells whose operations are all fused, and that use their weights directly: no ``self.decay.sigmoid()``, no
          embedding and no state in an attribute.
        - An optimizer without ``amsgrad``, ``nesterov``, ``dampening``, ``centered``, ``maximize`` or RMSprop's
          ``momentum``, whose ``step`` only a scheduler has wrapped.
        - No hooks, parametrizations, tied weights or autocast.
        - With `RealTime`, no dropout between built-in layers, and no weight of an element-wise layer that affects many
          units.

    Notes:
        - A step at which every row is skipped takes no place in the window, but still needs a label. With
          ``"cross_entropy"``, a label of -100 is missing too. A wrong shape or class index raises an error before any
          weight changes.
        - `learn` raises an error while a step waits for its label. So does `predict` beyond `max_delay` steps, because
          dropping one would pair later labels with the wrong steps.
        - With `predict` and `update`, the head and any stateless layers before it run twice. A dropout there draws two
          masks, and a BatchNorm updates its statistics only in `predict`. Under `RealTime`, a step joins the derivative
          when its label arrives.
        - A ``Parameter`` that you replace takes the old one's place in the optimizer, with a fresh optimizer state. Of
          the arguments above, you can change only `max_delay` and `batch_first` later.
        - `state_dict` holds the learning rate, but not `loss`, `clip`, `max_delay` or torch's random generator.
        - Hooks on the accumulation of ``.grad`` never fire, and gradients are not averaged over distributed ranks.
    """

    batched: bool | None = None
    _unbatched = False  # whether the last input had no batch axis, so that late labels have none either
    _frozen: Sequence[Tensor] = ()  # under RealTime: the weights whose derivative lacks some of the steps
    # What the loop was chosen for: a plan, autocast, and the `update_settings` if they could make a difference.
    _chosen: tuple[Plan, bool, list[Any] | None] | None = None

    def __init__(
        self,
        layers: Layers,
        head: nn.Module,
        *,
        window: int | Sliding | RealTime,
        lr: float = DEFAULT_LR,
        optimizer: str | type[Optimizer] | Optimizer = "adam",
        loss: Loss = "mse",
        clip: float | None = None,
        max_delay: int = 10_000,
        batch_first: bool | None = None,
        batched: bool | None = None,
        backend: Backend = "auto",
        memory: int | str | None = None,
    ) -> None:
        modules = listed(layers)[0]
        if not isinstance(head, nn.Module):
            raise TypeError(f"head must be an nn.Module, such as nn.Linear or nn.Identity, not {type(head).__name__}.")
        check_backend(backend)
        check_loss(loss)
        if not 0 <= lr < math.inf or (clip is not None and not clip > 0):
            raise ValueError(f"lr must be finite and at least 0, and clip above 0 or None, but got {lr} and {clip}.")
        window = window.steps if isinstance(window, Sliding) else window
        window = window if isinstance(window, RealTime) else parse_count("window", window)
        self.max_delay, bound = parse_count("max_delay", max_delay), parse_memory(memory)
        if bound is not None and not isinstance(window, RealTime):
            raise ValueError(
                f"memory= limits the derivative of tt.RealTime(), but window={window} carries no derivative. "
                "Remove memory=."
            )
        self.layers, self.head, self.batch_first = layers, head, layout_of(modules, batch_first)
        self.batched = batched
        made = make_optimizer(optimizer, list(nn.ModuleList([*modules, head]).parameters()), float(lr))
        clip = None if clip is None else float(clip)
        self._recipe = Recipe(modules, head, window, made, loss, clip, backend, memory=bound)
        self._recipe.follow_weights()
        layer = self._recipe.layer()
        if layer.bidirectional or not layer.stateful:
            raise ValueError(
                "OnlineLearner needs a recurrent layer, and no layer may be bidirectional, because such a layer reads "
                "steps that have not come yet."
            )
        self._loop: Loop | Stream = Stream([0] * 5)
        self._chosen = None
        self._lock = threading.RLock()

    @property
    def optimizer(self) -> Optimizer:
        """The torch optimizer. Between calls you may change its learning rate, or give it to a scheduler."""
        return self._recipe.optimizer

    @property
    def steps(self) -> int:
        """How many steps have been predicted in all."""
        return self._loop.counts[STEPS]

    @property
    def pending(self) -> int:
        """How many predicted steps are waiting for their labels."""
        with self._lock:
            return self._loop.counts[STEPS] - self._loop.counts[LABELLED]

    @property
    def updates(self) -> int:
        """How many times the weights have been updated."""
        return self._loop.counts[UPDATES]

    @property
    def skipped(self) -> int:
        """How many times a row of the batch has skipped a step, because its input or its new state was not finite."""
        return self._loop.counts[SKIPPED]

    @property
    def overflows(self) -> int:
        """How many updates were dropped because the squared norm of their gradient was not finite.

        Under `RealTime` it also counts each time that a row's carried derivative overflowed and was set to zero.
        """
        return self._loop.counts[OVERFLOWS]

    @property
    def compiled(self) -> bool:
        """Whether the last call ran in the compiled loop."""
        return self._loop.compiled

    @eager
    def learn(self, x: Nest, y: Tensor, starts: Any = None) -> Tensor:
        """Predicts each step of `x`, and updates the weights from its label before the next. Returns the predictions.

        Args:
            x: The input, ``[time, batch, ...]``. The rows of the batch are separate streams that share the weights.
            y: The labels, shaped like the predictions. For ``"cross_entropy"`` they lack the last axis.
            starts: A ``[time, batch]`` mask that is true where a row starts a new sequence.
        """
        x, starts, steps, batch, unbatched = self._inputs(x, starts)
        labels = self._labels(y, unbatched)
        if labels.shape[:2] != (steps, batch):
            raise ValueError(f"x has {steps} steps of {batch} rows, but y has {len(labels)} of {labels.shape[1]}.")
        with self._lock:
            if self.pending:
                raise RuntimeError(
                    f"{self.pending} predicted steps still wait for their labels. Give those to update first (NaN for "
                    "a label that will never come), or call reset()."
                )
            return self._predictions(x, starts, labels, steps, batch, unbatched)

    @eager
    def predict(self, x: Nest, starts: Any = None) -> Tensor:
        """Predicts the next steps, whose labels you will give to `update` later. The arguments are as for `learn`."""
        x, starts, steps, batch, unbatched = self._inputs(x, starts)
        with self._lock:
            counts = self._loop.counts
            if counts[STEPS] - counts[LABELLED] + steps > self.max_delay:
                raise RuntimeError(
                    f"{self.pending} steps wait for their labels, and {steps} more would pass max_delay="
                    f"{self.max_delay}. Call update (with NaN for a label that will never come), or raise max_delay."
                )
            return self._predictions(x, starts, None, steps, batch, unbatched)

    @eager
    def update(self, y: Tensor) -> None:
        """Gives labels to the oldest predicted steps that have none yet, and updates the weights once for each step.

        The loss compares a label with the current head's prediction from the layers' stored output for that step. The
        gradient then goes back through that step's window, using the stored activations and the current weights.

        Stored activations go out of date as the weights change. If labels come hundreds of steps late, predict with a
        `Stateful` over the same modules instead, and pass the old inputs to `learn` when their labels arrive.
        """
        labels = self._labels(y, self._unbatched or self.batched is False)
        shape = labels.shape
        steps, batch = shape[0], shape[1]
        with self._lock:
            counts = self._loop.counts
            if steps > counts[STEPS] - counts[LABELLED]:
                raise ValueError(
                    f"Got labels for {steps} steps, but {self.pending} wait for one. Call predict first; if time and "
                    "batch are swapped, see batch_first."
                )
            if steps:
                self._ready(batch, None, True).run(None, None, labels, steps)

    @eager
    def generate(self, x_t: Nest, steps: int, feedback: Feedback | None = None) -> Tensor:
        """Predicts `steps` steps ahead, as `Stateful.generate` does, with each prediction as the next input.

        It starts from the state after the last predicted step. Nothing is learned, and the learner's state is kept.
        """
        recipe = self._recipe
        request = Request(x_t, steps, feedback, is_unbatched(recipe.modules, x_t, 1, self.batched), self.batch_first)
        modules = [*recipe.modules, Framewise(self.head)]
        with self._lock:
            self._check_batch(request.batch)
            stream, plan = self._loop.export(), Plan(modules, recipe.backend)
            own = stream.state and moved(stream.state[-len(recipe.modules) :], plan.layer(1).device)
            state = [*own, None] if own else plan.initial
            masks = BLANK if stream.fresh is None else Masks(stream.fresh[None])[0:1]
            try:
                return request.run(plan, None, state, masks)
            finally:
                write(recipe.places, stream.state or [])

    def reset(self) -> None:
        """Starts a new sequence in every row, and allows another batch size.

        It forgets the layers' state, the stored activations and the steps that wait for a label. The weights and the
        optimizer's state are kept.
        """
        with self._lock:
            self._loop = Stream([self.steps, self.steps, self.updates, self.skipped, self.overflows])

    def state_dict(self) -> dict[str, Tensor]:
        """Returns a copy of everything that a learner needs in order to go on from here.

        That is the weights, the optimizer's state, the layers' state, the stored activations and the steps that wait
        for a label. It is a flat dict of CPU tensors with a format version and a checksum, and
        ``torch.load(weights_only=True)`` can read it.
        """
        with self._lock:
            return saved.save(self._recipe, self._loop.export(), self._unbatched)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restores a `state_dict`.

        If it is damaged, has a newer format or belongs to another model, this raises an error and changes nothing.
        """
        with self._lock, torch.inference_mode(False):
            content = saved.read(self._recipe, state)
            with uninterrupted():
                self._loop = saved.load(self._recipe, content)
                vars(self).update(_unbatched="unbatched" in content, _frozen=())
            self._find_saved_places()

    def _find_saved_places(self) -> None:
        """After loading: put the state that cells keep in attributes back there."""
        self._recipe.places.clear()
        if (stream := self._loop.export()).example is not None:
            self._recipe.find_places(stream.example)
            write(self._recipe.places, copied(stream.state))

    def _inputs(self, x: Nest, starts: Any) -> tuple[Nest, Tensor | None, int, int, bool]:
        """`x` and `starts` as ``[time, batch, ...]``, the two sizes, and whether a batch axis had to be added."""
        usual = type(x) is Tensor and x.ndim > 2 and self.batched is not False
        if unbatched := not usual and is_unbatched(self._recipe.modules, x, 2, self.batched, self._unbatched):
            x, starts, _ = as_one_row(x, starts, None, 1 - self.batch_first, 0)
        x, steps, batch = time_first(x, self.batch_first)
        starts = None if starts is None else masks_of(starts, None, steps, batch, self.batch_first).starts
        return x, starts, steps, batch, unbatched

    def _labels(self, y: Any, unbatched: bool) -> Tensor:
        """`y` as a tensor of ``[time, batch, ...]``."""
        labels = y if type(y) is Tensor else as_tensors(y)
        if unbatched and isinstance(labels, Tensor) and labels.ndim:
            return labels.unsqueeze(1)
        if not isinstance(labels, Tensor) or labels.ndim < 2:
            layout = "[batch, time, ...]" if self.batch_first else "[time, batch, ...]"
            layout = "[time, ...]" if unbatched else layout
            raise ValueError(f"y must be one tensor or array of {layout}, but got {describe(labels)}.")
        return labels.transpose(0, 1) if self.batch_first else labels

    def _predictions(
        self, x: Nest, starts: Tensor | None, labels: Tensor | None, steps: int, batch: int, unbatched: bool
    ) -> Tensor:
        """Run the steps, and return their predictions in the layout of the user's input."""
        before = self._loop
        try:
            if self._has_cells and before.batch is None:
                self._recipe.find_places(detached(x))
            if self._has_cells and (layer := self._watched_layer(x, batch)) is not None:
                predictions = self._watched_runs(layer, x, starts, labels, batch)
            else:
                predictions = self._ready(batch, x, labels is not None).run(x, starts, labels, steps)
        except Exception:
            if before.batch is None and self.steps == before.counts[STEPS]:
                self._loop = before  # a first call that fails does not fix the batch size
            raise
        assert predictions is not None
        if unbatched is not self._unbatched:
            self._unbatched = unbatched
        return predictions.squeeze(1) if unbatched else predictions.transpose(0, 1) if self.batch_first else predictions

    @property
    def _has_cells(self) -> bool:
        return any(isinstance(module, Cell) for module in self._recipe.modules)

    def _watched_layer(self, x: Nest, batch: int) -> ProgramLayer | None:
        """The layer to watch, if the compiled loop might run its cells on `x`."""
        self._check_batch(batch)
        if self._loop.compiled:
            self._loop.adapter.checked(x)  # type: ignore[union-attr]
        fits = type(x) is Tensor and x.dtype is torch.float32 and x.is_cpu and not torch.is_autocast_enabled("cpu")
        if fits and may_compile(self._recipe):
            return self._recipe.watched_layer()
        self._recipe.watcher.seen.ready = None
        return None

    def _watched_runs(
        self, layer: ProgramLayer, x: Tensor, starts: Tensor | None, labels: Tensor | None, batch: int
    ) -> Tensor | None:
        """Cut a call of compiled cells into runs. A run of the compiled loop begins with a step that is watched."""
        recipe, watcher, runs, t = self._recipe, self._recipe.watcher, list[Any](), 0
        if labels is not None:
            check_labels(recipe.loss, labels, (len(recipe.head.weight),))  # type: ignore[arg-type]
        while t < len(x):
            if not isinstance(self._loop, OrdinaryLoop) or self.steps >= watcher.retry_at:
                state, fresh = self._loop.entering()
                fresh = torch.ones(batch, dtype=torch.bool, device="cpu") if fresh is None else fresh
                count = watcher.watch(layer, x[t:], None if starts is None else starts[t:], state, fresh)
                self._chosen = self._chosen if self._loop.compiled else None
                loop = self._ready(batch, x, labels is not None)
                watcher.settle(loop.compiled, self.steps, recipe.stored_steps + self.pending)
            else:
                loop = self._ready(batch, x, labels is not None)
            count = count if loop.compiled else min(len(x) - t, watcher.retry_at - self.steps)
            part = tree_map(itemgetter(slice(t, t + count)), (x, starts, labels))
            try:
                runs.append(loop.run(part[0], part[1], part[2], count))
            finally:
                watcher.seen.ahead = None
            t += count
        return runs[0] if len(runs) == 1 else torch.cat(runs)

    def _check_batch(self, batch: int) -> None:
        if self._loop.batch not in (None, batch):
            raise ValueError(
                f"Got a batch of {batch}, but the stream has {self._loop.batch} rows. Call reset() first, or fill the "
                "rows that are absent with NaN. If time and batch are swapped, see batch_first."
            )

    def _ready(self, batch: int, x: Nest, learns: bool) -> Loop:
        """The loop that fits the modules and, if the call `learns`, the optimizer, as they are now."""
        loop: Any = self._loop
        recipe = self._recipe
        if loop.batch != batch:
            self._check_batch(batch)
        if loop.compiled and self._unchanged(learns) and loop.adapter.current():
            return loop
        # If the ordinary loop was chosen for just these modules and settings, it would be chosen again.
        settled = isinstance(loop, OrdinaryLoop) and self._unchanged(True)
        if isinstance(recipe.window, RealTime):
            self._frozen = still_frozen(recipe.modules, () if loop.batch is None else self._frozen)
        chosen, self._chosen = self._chosen, None
        recipe.follow_weights()
        with torch.inference_mode(False):
            plan = recipe.plan(anew=not settled)
            if x is None:
                x = loop.adapter.example if loop.compiled else example_in(getattr(loop, "history", None))
                stale = x is not None and may_compile(recipe) and (chosen is None or not chosen[0].holds())
                if stale and (layer := recipe.watched_layer()) is not None:
                    recipe.watcher.rehearse(layer, x)
            parts, ready = None if settled else compiled_parts(recipe, x), None
            if parts is not None and loop.compiled and parts[0].continues(loop.adapter):
                loop.lay_out(*parts)
                ready = loop
            elif parts is not None:
                from .compiled import CompiledLoop

                ready = CompiledLoop.of(recipe, *parts, loop.export(), batch)
            if ready is None:
                keeps = isinstance(loop, OrdinaryLoop) and loop.refresh()
                ready = loop if keeps else OrdinaryLoop(recipe, loop.export(), batch)
            self._loop = loop = ready
        if parts is not None and not loop.compiled and recipe.watched_layer() is None:
            return loop  # until a history of an old format has left the window
        if not settled:  # only now, as the optimizer's state may just have been made
            settings = update_settings(recipe.optimizer, plan.weights) if may_compile(recipe) else None
            chosen = plan, torch.is_autocast_enabled("cpu"), settings
        self._chosen = chosen
        return loop

    def _unchanged(self, learns: bool) -> bool:
        """Whether all that the loop was chosen for is as it was. The optimizer matters only to a call that `learns`."""
        if self._chosen is None:
            return False
        plan, autocast, settings = self._chosen
        if not plan.holds() or torch.is_autocast_enabled("cpu") is not autocast:
            return False
        return not learns or settings is None or update_settings(self._recipe.optimizer, plan.weights) == settings

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and "_lock" in vars(self):
            raise AttributeError(f"{name} is fixed when an OnlineLearner is made. {_FIXED[name]}")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            return {**vars(self), "_loop": self._loop.export(), "_chosen": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())
        self._find_saved_places()

    def __repr__(self) -> str:
        return f"OnlineLearner(window={self._recipe.window}, steps={self.steps}, pending={self.pending})"
