"""Sample actions from a `torch.distributions` object, and get log-probabilities whose gradient `reinforce` can use."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import (
    AffineTransform,
    ComposeTransform,
    Distribution,
    Independent,
    TanhTransform,
    Transform,
    TransformedDistribution,
)

from .._torch_private import INVERSE_OF_TRANSFORM


def draw(policy: Distribution, samples: int, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Sample actions, and return them with their log-probabilities.

    The log-probabilities are `[samples, time, batch]`, or `[samples, batch, time]` if the policy has batch first. They
    are summed over any further axes.
    """
    _refuse_learned_range(policy)
    devices = set()

    def prepare(parameter: Tensor) -> Tensor:
        devices.add(parameter.device.type)
        if not parameter.is_floating_point():
            return parameter
        # In half precision, small noise around a large mean would be rounded away.
        parameter = parameter.to(torch.promote_types(parameter.dtype, torch.float32))
        return parameter if mask is None else _fill_padding(parameter, mask.to(parameter.device))

    policy = _map_parameters(prepare, policy)
    with torch.autocast(max(devices - {"cpu"}, default="cpu"), enabled=False):
        with torch.no_grad():
            actions = policy.sample(torch.Size([samples]))
        # A caching transform would recognise this tensor and return the cached inverse, which has no gradient with
        # respect to the transform's parameters. A clone avoids the cache. tanh is exempt: it has no parameters, and
        # it needs the cache, as it cannot be inverted where it saturates.
        log_prob = policy.log_prob(actions if _is_tanh_squashed(policy) else actions.clone())
    return actions, log_prob.flatten(3).sum(3) if log_prob.ndim > 3 else log_prob


def _fill_padding(parameter: Tensor, mask: Tensor) -> Tensor:
    """If a parameter of the policy is not finite at padded steps, give those steps the values of a real step.

    A NaN there would make sampling fail, and would reach the gradient as 0 × NaN.
    """
    if parameter.shape[:2] != mask.shape or parameter[~mask].isfinite().all():
        return parameter
    filler = parameter.detach()[mask][0] if mask.any() else 0.5
    return torch.where(mask.reshape(*mask.shape, *[1] * (parameter.ndim - 2)), parameter, filler)


def _map_parameters(fn: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Return `value` with `fn` applied to every tensor inside it. Objects are copied before they are changed."""
    if isinstance(value, Tensor):
        return fn(value)
    if type(value) is list:
        items = [_map_parameters(fn, item) for item in value]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    if not isinstance(value, Distribution | Transform) or isinstance(value, nn.Module):
        return value
    fields = {name: _map_parameters(fn, field) for name, field in vars(value).items() if name != INVERSE_OF_TRANSFORM}
    if all(field is vars(value)[name] for name, field in fields.items()):
        return value
    value = copy.copy(value)
    vars(value).update(fields)
    return value


def _is_tanh_squashed(policy: Distribution) -> bool:
    """Whether the policy is a plain distribution followed by tanh and no other transform."""
    if isinstance(policy, Independent):
        return _is_tanh_squashed(policy.base_dist)
    return (
        isinstance(policy, TransformedDistribution)
        and not isinstance(policy.base_dist, TransformedDistribution)
        and all(type(transform) is TanhTransform for transform in policy.transforms)
    )


def _refuse_learned_range(policy: Distribution) -> None:
    """Raise an error if the range of the actions is learned, as in `Uniform(0, learned)`.

    The score-function gradient misses the probability that crosses a moving end of the range, so it would be biased.
    """
    for name, edge in _range_ends(policy).items():
        if getattr(edge, "requires_grad", False):
            raise ValueError(
                f"The {name.replace('_', ' ')} of this {type(policy).__name__} policy is learned, which makes the "
                "score-function gradient wrong. Use a policy with a fixed range, such as Normal or Beta."
            )
    if isinstance(base := getattr(policy, "base_dist", None), Distribution):
        _refuse_learned_range(base)


def _range_ends(policy: Distribution) -> dict[str, Any]:
    """Return the finite ends of the actions' range, under the keys "lower_bound" and "upper_bound"."""
    if type(policy) is not TransformedDistribution:
        try:
            return _bounds(policy.support)
        except NotImplementedError:
            return {}
    edges = _range_ends(policy.base_dist)
    for transform in _flatten_transforms(policy.transforms):
        if isinstance(transform, AffineTransform):  # its codomain is always the real line, so map the ends by hand
            loc, scale = transform.loc, transform.scale
            edges = {name: loc + scale * edge if torch.as_tensor(edge).any() else loc for name, edge in edges.items()}
        else:
            edges = _bounds(transform.codomain)
    return edges


def _flatten_transforms(transforms: list[Transform]) -> Iterator[Transform]:
    for transform in transforms:
        yield from _flatten_transforms(transform.parts) if isinstance(transform, ComposeTransform) else [transform]


def _bounds(constraint: Any) -> dict[str, Any]:
    while hasattr(constraint, "base_constraint"):  # Independent and mixtures wrap their parts' constraint
        constraint = constraint.base_constraint
    return {name: getattr(constraint, name) for name in ("lower_bound", "upper_bound") if hasattr(constraint, name)}
