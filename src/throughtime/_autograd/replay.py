"""What must be saved and restored so that steps give the same result when they are run again."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._nest import nbytes
from .._torch_private import buffers_of, parameters_of, parametrize_cache, set_parametrize_cache
from .parts import parts_of

Slot = tuple[dict[str, Any], str]  # a module's table of attributes, parameters or buffers, and a name in it


def random_state(device: torch.device) -> list[Tensor]:
    """The state of the CPU's generator, then that of the device's."""
    if device.type in ("cpu", "meta"):
        return [torch.get_rng_state()]
    return [torch.get_rng_state(), torch.get_device_module(device).get_rng_state(device)]


def set_random_state(state: Sequence[Tensor], device: torch.device) -> None:
    torch.set_rng_state(state[0].cpu())
    if len(state) > 1 and device.type != "cpu":
        torch.get_device_module(device).set_rng_state(state[1].cpu(), device)


def reseed(device: torch.device) -> None:
    """Make all later draws follow from the generators' state, so that steps can be replayed from here.

    cuDNN's dropout has a state of its own, which it seeds from the device's generator only after that has been set.
    """
    if device.type not in ("cpu", "meta"):
        module = torch.get_device_module(device)
        module.set_rng_state(module.get_rng_state(device), device)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    kind = _autocast_type(device)
    return torch.get_autocast_dtype(kind) if kind and torch.is_autocast_enabled(kind) else None


@functools.cache
def _autocast_type(device: torch.device) -> str | None:
    return device.type if torch.amp.is_autocast_available(device.type) else None


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return nullcontext() if autocast_dtype(device) is None else torch.autocast(device.type, enabled=False)


@dataclass(frozen=True, slots=True)
class RngAndBuffers:
    """A copy of what running steps changes: the random generators, and the buffers of modules in training mode."""

    random: list[Tensor]
    buffers: list[tuple[Slot, Tensor]]

    def tensors(self) -> list[Tensor]:
        return [*self.random, *(value for _, value in self.buffers)]

    def bytes_beyond(self, earlier: "RngAndBuffers") -> int:
        """The bytes that this copy does not share with an `earlier` one."""
        shared = {id(tensor) for tensor in earlier.tensors()}
        return nbytes([tensor for tensor in self.tensors() if id(tensor) not in shared])


class ModuleContext:
    """A record of what steps read but do not change: autocast, and the modules' modes and tensor attributes."""

    def __init__(self, modules: Iterable[nn.Module], device: torch.device) -> None:
        self.roots = list(modules)
        self.modules = parts_of(self.roots).modules
        self.device = device
        self.autocast = autocast_dtype(device)
        self.cached = parametrize_cache()  # a `parametrize.cached()` block may end before the backward pass
        self.modes = [module.training for module in self.modules]
        self.bindings: list[tuple[Slot, Tensor | None]] = [
            ((table, name), value)
            for module in self.modules
            for table in (module.__dict__, parameters_of(module), buffers_of(module))
            if isinstance(table, dict)
            for name, value in table.items()
            if value is None or isinstance(value, Tensor)
        ]

    def _moving_buffers(self) -> list[Slot]:
        return [
            (buffers_of(module), name)
            for module in self.modules
            if module.training and isinstance(buffers_of(module), dict)
            for name, value in buffers_of(module).items()
            if value is not None and not value.requires_grad and not nn.parameter.is_lazy(value)
        ]

    def moment(self, earlier: RngAndBuffers | None = None) -> RngAndBuffers:
        """A copy of the generators and buffers as they are now. It shares whatever is unchanged with `earlier`."""
        slots = self._moving_buffers()
        old = {} if earlier is None else {(id(table), name): value for (table, name), value in earlier.buffers}
        buffers = [((table, name), _copy(table[name], old.get((id(table), name)))) for table, name in slots]
        reseed(self.device)
        random = random_state(self.device)
        if earlier is not None and all(map(torch.equal, random, earlier.random)):
            random = earlier.random
        return RngAndBuffers(random, buffers)

    def not_rewound(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """`tensors` without the buffers that `rewind` restores from copies, which are therefore free to change."""
        copied = {id(table[name]) for table, name in self._moving_buffers()}
        return [tensor for tensor in tensors if id(tensor) not in copied]

    def rewind(self, moment: RngAndBuffers) -> None:
        """Go back to `moment`. Use this only inside `again`, because it replaces the buffers with copies."""
        set_random_state(moment.random, self.device)
        for (table, name), value in moment.buffers:
            table[name] = value.clone()

    @contextmanager
    def again(self, moment: RngAndBuffers | None = None) -> Iterator[None]:
        """A block that runs with the recorded settings, starting from `moment` or else from now.

        Afterwards the generators and modules are as they were before the block.
        """
        present, random = ModuleContext(self.roots, self.device), random_state(self.device)
        try:
            self._install()
            self.rewind(moment or self.moment())
            with ExitStack() as stack:
                if self.autocast != present.autocast:
                    stack.enter_context(torch.autocast(self.device.type, self.autocast, self.autocast is not None))
                yield
        finally:
            present._install()
            set_random_state(random, self.device)

    def _install(self) -> None:
        set_parametrize_cache(*self.cached)
        for module, mode in zip(self.modules, self.modes, strict=True):
            if module.training != mode:
                module.training = mode
        for (table, name), value in self.bindings:
            table[name] = value


def _copy(tensor: Tensor, earlier: Tensor | None) -> Tensor:
    comparable = earlier is not None and tensor.layout is torch.strided and earlier.device == tensor.device
    return earlier if earlier is not None and comparable and torch.equal(tensor, earlier) else tensor.clone()
