"""The losses of `OnlineLearner`: checks of their labels, and their mean over the labels that are not missing."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from .._autograd.devices import upload
from .._interface.masks import masked

Loss = Literal["mse", "l1", "huber", "bce", "cross_entropy"] | Callable[[Tensor, Tensor], Tensor]

NAMED: dict[str, Callable[[Tensor, Tensor], Tensor]] = {  # in the order of the kernels' codes
    "mse": F.mse_loss,
    "l1": F.l1_loss,
    "huber": F.huber_loss,
    "bce": F.binary_cross_entropy_with_logits,
    "cross_entropy": F.cross_entropy,
}
RESTRICTED = ("bce", "cross_entropy")  # the losses whose labels must lie in a range
_NO_CLASS = -100  # torch's ignore_index


def check_loss(loss: Loss) -> None:
    if not callable(loss) and loss not in tuple(NAMED):
        raise ValueError(f"loss must be one of {tuple(NAMED)} or a function of predictions and labels, not {loss!r}.")


def check_labels(loss: Loss, labels: Tensor, outputs: Sequence[int]) -> None:
    """Check the labels for a named loss. `outputs` is the shape of one row's prediction."""
    if not isinstance(loss, str):
        return
    wanted = tuple(outputs[:-1] if loss == "cross_entropy" else outputs)
    if labels.shape[2:] != wanted or labels.is_complex():
        raise ValueError(
            f"The head predicts {list(outputs)} for each step and row, so loss={loss!r} needs real labels of "
            f"{list(wanted)} after the time and batch axes, but got {labels.dtype} of {list(labels.shape[2:])}. "
            "Labels are not broadcast."
        )
    if loss not in RESTRICTED:
        return
    if loss == "bce":
        wrong, rule = (labels < 0) | (labels > 1), "from 0 to 1"
    else:
        values, rule = labels.cpu().double(), f"whole numbers from 0 to {outputs[-1] - 1}, or {_NO_CLASS}"
        wrong = ((values < 0) | (values >= outputs[-1]) | (values != values.round())) & (values != _NO_CLASS)
    if wrong.any() and len(found := labels[wrong.to(labels.device) & labels.isfinite()]):
        raise ValueError(f"Labels for loss={loss!r} must be {rule}, or NaN for none, but one is {found[0].item()}.")


class Labels:
    """The labels of one call of the ordinary loop, ``[steps, batch, ...]``.

    They are moved to the device and searched for missing values once, so that no single step waits for the device.
    """

    def __init__(self, loss: Loss, given: Tensor) -> None:
        self.loss, self.given = loss, given.detach()
        self._target: tuple[torch.dtype, torch.device] | None = None

    def _prepare(self, dtype: torch.dtype, device: torch.device) -> None:
        labels = self.given
        if self.loss == "cross_entropy":
            present = labels.isfinite() & (labels.long() != _NO_CLASS)
            labels = labels.long()
        elif isinstance(self.loss, str):
            labels = labels.to(dtype)  # before they move, as not every device has float64
            present = labels.isfinite()
        else:
            present = labels.isfinite().reshape(*labels.shape[:2], -1).all(2)
        self._values, self._present, self._target = upload(labels, device), present.cpu(), (dtype, device)

    def mean_loss(self, step: int, rows: Tensor, predictions: Tensor) -> Tensor | None:
        """The mean loss of one step, whose `predictions` are for the mask `rows`. None if all labels are missing."""
        target = torch.promote_types(predictions.dtype, torch.float32), predictions.device
        if target != self._target:
            self._prepare(*target)
        present = self._present[step][rows]
        if not present.any():
            return None
        labels, predictions = masked(masked(self._values[step], rows), present), masked(predictions, present)
        if isinstance(self.loss, str):
            return NAMED[self.loss](predictions if self.loss == "cross_entropy" else predictions.to(target[0]), labels)
        return self.loss(predictions, labels).mean()
