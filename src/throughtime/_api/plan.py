"""`Plan`: all that follows from the user's modules alone, worked out once for as long as they stay as they are."""

from collections.abc import Iterable, Iterator
from operator import attrgetter, call
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from .._autograd.attach import unique
from .._autograd.parts import Parts, parts_of
from .._interface.layer import Layer
from .._layers.build import Layers, build, listed, with_context
from .._modules.builtin.catalog import Module, weights_of
from .._modules.feature_axes import ALONG_AN_AXIS
from .._modules.framewise import Framewise, Frozen
from .._modules.kinds import Residual
from .._modules.wrappers import Cell, Multistep
from .._nest import Nest
from .._torch_private import MODULE_CHILDREN, MODULE_HOOKS, buffers_of, global_module_hooks, has_address, parameters_of
from .start import Start

_MOST_LAYERS = 32  # one for each length of call
_NO_PARTS = Parts([], [])
_data_ptr, _nbytes, _is_contiguous = Tensor.data_ptr, attrgetter("nbytes"), Tensor.is_contiguous
# What `build` and the layers that it makes keep of each kind of module, beyond what `_reader` lists for all.
_SETTINGS: dict[Any, tuple[str, ...]] = {
    Module: ("input_size", "hidden_size", "bias"),
    nn.RNNBase: ("mode", "num_layers", "proj_size", "dropout", "bidirectional", "batch_first"),
    nn.RNNCell: ("nonlinearity",),
    Cell: ("batch_dim", "compiled", "takes_context"),
    Multistep: ("batch_dim", "batch_first"),
    Framewise: ("module", "batched", "batch_first"),
    ALONG_AN_AXIS: ("dim",),
    nn.LayerNorm | nn.RMSNorm: ("normalized_shape",),
}


class Plan:
    """The user's modules as built layers, with the check that tells whether those are still right.

    The layers keep what they learn in a call, such as a kernel's argument block. So use a plan only right after making
    it, or right after `holds` has returned True. A plan is never pickled or copied.

    Args:
        layers: What the user passed.
        backend: The user's choice.
        start: The initial state, if there is one.
        others: More modules and weights that `holds` must answer for.
    """

    def __init__(self, layers: Layers, backend: str, start: Start | None = None, others: Parts = _NO_PARTS) -> None:
        self.layers, self.backend, self.start = layers, backend, start
        self.modules = listed(layers)[0]
        self.initial = [None] * len(self.modules) if start is None else start.states()
        self._built: dict[tuple[int, bool, bool], Layer] = {}
        self._borrowed: dict[int, Tensor | None] = {}
        self._all_hooked = any(global_module_hooks())

        read = list(_read_by_build([layers] if isinstance(layers, nn.Module) else layers))
        self._frozen = [module for module in read if isinstance(module, Frozen)]
        for module in self._frozen:
            module._freeze()
        watched = dict.fromkeys([*read, *others.modules, *([] if start is None else [start])])
        self._watched = [module for module in watched if not isinstance(module, torch.jit.ScriptModule)]
        self._readers = [*map(_reader, self._watched)]
        self._settings = [tuple(map(_copied, each)) for each in map(call, self._readers, self._watched)]

        in_kernels = [module for module in read if isinstance(module, Module) or type(module) is nn.Linear]
        stock = [weights_of(module) if isinstance(module, Module) else [*module.parameters()] for module in in_kernels]
        self.weights = unique(each for own in (*stock, others.weights()) for each in own or ())
        owners = {*in_kernels, *others.modules}
        self._tables = [(parameters_of, module) for module in self._watched if module in owners]
        self._tables += [] if start is None else [(parameters_of, start), (buffers_of, start)]
        self._alive = [[*table(module).values()] for table, module in self._tables]  # so that their ids stay theirs
        # Weights and initial states that are computed from others are new tensors in every call.
        derived = None in stock or (start is not None and is_parametrized(start))
        self._tensors = None if derived or not all(map(has_address, self.weights)) else self._read_tensors()

    def holds(self) -> bool:
        """Whether a new plan would be the same as this one.

        This is a large part of a call of one step, so it reads a fixed list of attributes and follows no references.
        The values of tensors are left out, because every call reads them in place.
        """
        for module in self._frozen:
            module._freeze()
        settings = [*map(call, self._readers, self._watched)]
        same = settings == self._settings and any(global_module_hooks()) is self._all_hooked
        return same and self._tensors is not None and self._read_tensors() == self._tensors

    def _read_tensors(self) -> list[Any]:
        """Which tensors the modules have, and where those lie that a kernel may read."""
        found = [*map(_data_ptr, self.weights), *map(_nbytes, self.weights), *map(_is_contiguous, self.weights)]
        for table, module in self._tables:
            found += map(id, table(module).values())
        return found

    def layer(self, steps: int, windowed: bool = False, context: Nest = None) -> Layer:
        """The layers for a call of `steps` steps. `windowed` says that a window records them."""
        layer = self._built.get(key := (steps, windowed, torch.is_grad_enabled()))
        if layer is None:
            if len(self._built) >= _MOST_LAYERS:
                self._built.clear()
            layer = build(self.modules, self.initial, self.backend, steps, windowed=windowed)
            self._built[key] = layer
        return layer if context is None else with_context(layer, context)

    def first_weights(self) -> list[Tensor | None]:
        """For each layer, the weight whose dtype and device its state follows, if it has one."""
        found = [_first_float(module.parameters()) for module in self.modules]
        for index, module in enumerate(self.modules):
            if found[index] is None and index not in self._borrowed:  # this walks over Python objects, so it is kept
                self._borrowed[index] = _first_float(parts_of([module]).weights())
        return [self._borrowed[index] if weight is None else weight for index, weight in enumerate(found)]


def _read_by_build(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
    """The modules that decide which layers are built. What is inside a `Cell` or a `Multistep` does not."""
    for module in modules:
        yield module
        if isinstance(module, nn.ModuleList | nn.Sequential | Residual | Framewise):
            yield from _read_by_build(module.children())


def _reader(module: nn.Module) -> "attrgetter[Any]":
    own = [name for kind, names in _SETTINGS.items() if isinstance(module, kind) for name in names]
    return attrgetter("__class__", "forward", "training", MODULE_CHILDREN, *MODULE_HOOKS, *own)


def _copied(setting: Any) -> Any:
    return dict(setting) if isinstance(setting, dict) else setting


def _first_float(weights: Iterable[Tensor]) -> Tensor | None:
    return next((weight for weight in weights if weight.is_floating_point()), None)
