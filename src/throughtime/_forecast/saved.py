"""A trained model with what it needs to forecast again, and its file."""

import io
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .errors import InputError
from .model import Model
from .protocol import Scaling, Split

FILE_NAME = "model.pt"
FORMAT = "throughtime forecast model"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Trained:
    model: Model
    names: list[str]
    scaling: Scaling
    season: int
    split: Split
    rows: int  # of the table that it was trained on
    missing: list[str]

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
        }
        torch.save(contents, buffer)
        return buffer.getvalue()


def load(path: Path) -> Trained:
    """Read a model file, or the one in a folder that `--out` filled."""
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
        raise InputError(f"{path}: damaged, or no model from `throughtime forecast --out`; train it again") from error
    raise InputError(
        f"{path}: the model has format version {contents['version']}, and this throughtime reads up to "
        f"{FORMAT_VERSION}; upgrade throughtime"
    )


def _build(contents: dict[str, Any]) -> Trained:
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
    return Trained(model, names, scaling, contents["season"], split, contents["rows"], contents["missing"])


def _weights(model: Model) -> dict[str, torch.Tensor]:
    """Named so that the file does not depend on how `Stateful` holds its layers."""
    return {re.sub(r"^rnn\..*\.", "lstm.", name): weight for name, weight in model.named_parameters()}


def _require(condition: object) -> None:
    if not condition:
        raise ValueError("The contents are not those of a model.")
