"""Write the files of `--out`: the forecast, a plot, the model, and a baseline's forecast if that did better."""

import csv
import io
import os
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from .errors import InputError, printable
from .pipeline import Evaluation, Forecast
from .plot import plot
from .reading.table import Table
from .saved import FILE_NAME, Trained

FILES = ("forecast.csv", "forecast.png", FILE_NAME, "forecast_baseline.csv")


def prepare_folder(folder: Path, source: Path | None) -> None:
    """Create the folder and check that it can be used, before any time is spent on training."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"--out {folder}: cannot be used as a folder: {error.strerror}") from error
    if source and any((folder / name).exists() and (folder / name).samefile(source) for name in FILES):
        raise InputError(f"--out {folder} would overwrite {source}; choose another folder")


def write(
    folder: Path, trained: Trained, table: Table, forecast: Forecast, evaluation: Evaluation | None
) -> list[Path]:
    """Write each file atomically, and return the paths that were written."""
    names, columns = table.names, forecast.values
    if forecast.band is not None:
        names = [*names, *(f"{name}_{edge}" for name in names for edge in ("lower", "upper"))]
        columns = np.hstack([columns, forecast.band.transpose(1, 2, 0).reshape(len(columns), -1)])
    contents = [
        _csv([table.time_name, *names], forecast.times, columns),
        plot(trained, table, forecast, evaluation),
        trained.to_bytes(),
        None if forecast.baseline is None else _csv([table.time_name, *table.names], forecast.times, forecast.baseline),
    ]
    for name, data in zip(FILES, contents, strict=True):
        partial = folder / f".{name}.{os.getpid()}"
        try:
            if data is None:
                (folder / name).unlink(missing_ok=True)  # a file from an earlier run would look like this run's
                continue
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(folder / name)  # an interrupted run leaves the old file whole
        except OSError as error:
            raise InputError(f"{folder / name}: cannot be written: {error.strerror}") from error
        finally:
            partial.unlink(missing_ok=True)
    return [folder / name for name, data in zip(FILES, contents, strict=True) if data]


def _csv(names: list[str], times: pd.Index, future: np.ndarray) -> bytes:
    # A spreadsheet runs a cell that begins like a formula. Quotes keep a name whole under any separator.
    names = [printable(name) for name in names]
    names = ["'" + name if name.lstrip().startswith(tuple("=+-@＝＋－＠")) else name for name in names]
    quoting = csv.QUOTE_ALL if any(";" in name for name in names) else csv.QUOTE_MINIMAL
    labels = times.astype(str) if isinstance(times, pd.DatetimeIndex) else [f"{time:.15g}" for time in times]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", quoting=quoting).writerow(names)  # type: ignore[arg-type]
    csv.writer(text, lineterminator="\n").writerows(
        [label, *(f"{value:.10g}" for value in row)] for label, row in zip(labels, future, strict=True)
    )
    # Without the byte-order mark, Excel misreads names that are not ASCII.
    return text.getvalue().encode("utf-8" if text.getvalue().isascii() else "utf-8-sig")
