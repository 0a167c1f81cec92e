"""A trained model with everything that it needs to forecast again, and its file `model.pt`."""

import io
import re
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .errors import InputError
from .interval import Spread
from .model import Model
from .protocol import Scaling, Split

FILE_NAME = "model.pt"
FORMAT = "throughtime forecast model"
FORMAT_VERSION = 2


@dataclass(frozen=True)
class Trained:
    model: Model
    names: list[str]
    scaling: Scaling
    season: int
    split: Split
    rows: int  # of the table that it was trained on
    missing: list[str]  # --missing
    negative: np.ndarray  # for each column, whether it has a negative value before the test part
    # Version 1 has none of the following.
    step: tuple[str, float] | None = None  # the time step in words and in seconds, if the rows had dates
    time: tuple[str, ...] = ()  # --time
    series: tuple[str, ...] = ()  # --series
    spread: Spread | None = None

    def select(self, names: list[str]) -> "Trained":
        """Return this model restricted to some of its columns."""
        kept = [self.names.index(name) for name in names]
        scaling = Scaling(self.scaling.mean[kept], self.scaling.std[kept])
        spread = self.spread and self.spread._replace(sizes=self.spread.sizes[kept])
        return replace(self, names=names, scaling=scaling, negative=self.negative[kept], spread=spread)

    def to_bytes(self) -> bytes:
        model, buffer = self.model, io.BytesIO()
        contents = {
            "format": FORMAT,
            "version": FORMAT_VERSION,
            "shape": model.shape,
            "weights": {name: weight.detach() for name, weight in _weights(model).items()},
            "names": self.names,
            "mean": self.scaling.mean.tolist(),
            "std": self.scaling.std.tolist(),
            "season": self.season,
            "split": list(self.split),
            "rows": self.rows,
            "missing": self.missing,
            "negative": self.negative.tolist(),
            "step": self.step,
            "time": list(self.time),
            "series": list(self.series),
            "spread": self.spread and [*map(torch.tensor, self.spread[:2]), self.spread.rows],
        }
        torch.save(contents, buffer)
        return buffer.getvalue()


def load(path: Path) -> Trained:
    """Read a model file, or the `model.pt` in a folder that `--out` wrote."""
    path = path / FILE_NAME if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"{path}: there is no such model file; --out DIR saves one as DIR/{FILE_NAME}")
    try:
        with zipfile.ZipFile(path) as archive:
            _require(archive.testzip() is None)  # torch.load does not look at the checksums
        contents = torch.load(path, map_location="cpu", weights_only=True)
        _require(contents["format"] == FORMAT)
        if contents["version"] <= FORMAT_VERSION:
            return _build(contents)
    except PermissionError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error
    except Exception as error:  # the zip and pickle readers raise nearly anything on a damaged file
        raise InputError(
            f"{path}: damaged, or not a model from `throughtime forecast --out`; train it again"
        ) from error
    raise InputError(
        f"{path}: the model has format version {contents['version']}, and this throughtime reads up to "
        f"{FORMAT_VERSION}; upgrade throughtime"
    )


def _build(contents: dict[str, Any]) -> Trained:
    """Check the contents of a model file of any version, and rebuild the model from them."""
    shape, weights, names = contents["shape"], contents["weights"], contents["names"]
    scaling = Scaling(np.array(contents["mean"], float), np.array(contents["std"], float))
    split = Split(*contents["split"])
    _require(all(type(n) is int and n > 0 for n in (*shape.values(), *split, contents["season"], contents["rows"])))
    _require(all(isinstance(text, str) for text in (*names, *contents["missing"])))
    _require(scaling.mean.shape == scaling.std.shape == (len(names),) and np.isfinite(scaling).all())
    _require(weights["head.weight"].shape == (shape["horizon"], shape["units"]))
    with torch.random.fork_rng(devices=[]):
        model = Model(**shape)
    for name, weight in _weights(model).items():
        _require(weights[name].shape == weight.shape and weights[name].isfinite().all())
        weight.detach().copy_(weights[name])
    negative = np.array(contents.get("negative", scaling.mean < 0), bool)
    step, time, series = contents.get("step"), tuple(contents.get("time", ())), tuple(contents.get("series", ()))
    _require(negative.shape == (len(names),) and all(isinstance(name, str) for name in time + series))
    _require(step is None or (isinstance(step[0], str) and step[1] > 0))
    if spread := contents.get("spread"):
        spread = Spread(spread[0].numpy(), spread[1].numpy(), spread[2])
        _require(spread.sizes.shape == (len(names), model.horizon) and np.isfinite(spread.half_width(0.5, 1)).all())
    season, rows, missing = contents["season"], contents["rows"], contents["missing"]
    return Trained(model, names, scaling, season, split, rows, missing, negative, step, time, series, spread)


def _weights(model: Model) -> dict[str, torch.Tensor]:
    """Return the weights under names that do not depend on how `Stateful` stores its layers."""
    return {re.sub(r"^rnn\..*\.", "lstm.", name): weight for name, weight in model.named_parameters()}


def _require(condition: object) -> None:
    if not condition:
        raise ValueError("The contents are not those of a model.")
