"""What `--out` gets: the forecast as CSV, a plot, and the model."""

import csv
import io
import os
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from .errors import InputError, printable
from .pipeline import Evaluation, forecast_after
from .reading.table import Table
from .saved import FILE_NAME, Trained
from .spacing import future_times

FILES = ("forecast.csv", "forecast.png", FILE_NAME)
MAX_PANELS = 8


def prepare_folder(folder: Path, source: Path | None) -> None:
    """Refuse a folder that cannot be written, before any time goes into training."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"--out {folder}: cannot be used as a folder: {error.strerror}") from error
    if source and any((folder / name).exists() and (folder / name).samefile(source) for name in FILES):
        raise InputError(f"--out {folder} would overwrite {source}; choose another folder")


def write(folder: Path, trained: Trained, table: Table, horizon: int, evaluation: Evaluation | None) -> list[Path]:
    rows = len(table.values)
    future = forecast_after(trained, table, rows - 1, horizon)
    times = future_times(table.times, rows, horizon)
    contents = (_csv(table, times, future), _plot(trained, table, times, future, evaluation), trained.to_bytes())
    for name, data in zip(FILES, contents, strict=True):
        partial = folder / f".{name}.{os.getpid()}"
        try:
            with partial.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(folder / name)  # an interrupted run leaves the old file whole
        except OSError as error:
            raise InputError(f"{folder / name}: cannot be written: {error.strerror}") from error
        finally:
            partial.unlink(missing_ok=True)
    return [folder / name for name in FILES]


def _csv(table: Table, times: pd.Index, future: np.ndarray) -> bytes:
    # A spreadsheet runs a cell that begins like a formula. Quotes keep a name whole under any separator.
    names = [printable(name) for name in (table.time_name, *table.names)]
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


def _plot(trained: Trained, table: Table, times: pd.Index, future: np.ndarray, evaluation: Evaluation | None) -> bytes:
    import matplotlib
    from matplotlib.figure import Figure

    rows, horizon = len(table.values), len(future)
    first = max(0, rows - max(5 * horizon, 100))
    past = pd.Index(np.arange(1, rows + 1)) if table.times is None or table.times[0] == table.times[-1] else table.times
    # Earlier forecasts show how far to trust this one, but only those of rows that the model has not learnt from.
    unseen = evaluation.split.test_rows.start if evaluation else rows
    begins = range(rows - horizon, max(first, unseen) - 1, -horizon)[:12]
    earlier = [(begin, forecast_after(trained, table, begin - 1, horizon)) for begin in begins]
    names, marker = table.names[:MAX_PANELS], "." if horizon < 10 else None
    settings = {"text.parse_math": False, "text.usetex": False}
    with matplotlib.rc_context(settings), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = Figure(figsize=(10, 2 + 1.5 * len(names)), layout="constrained")
        panels = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0]
        for column, (name, panel) in enumerate(zip(names, panels, strict=True)):
            panel.plot(past[first:], table.values[first:, column], color="0.35", linewidth=1, label="observed")
            for begin, values in earlier:
                label = "earlier forecasts, on held-out rows" if begin == begins[0] else None
                panel.plot(past[begin : begin + horizon], values[:, column], "C0", marker=marker, label=label)
            panel.plot(times, future[:, column], "C1", linewidth=2, marker=marker, label="forecast")
            panel.axvspan(past[-1], times[-1], color="C1", alpha=0.08, linewidth=0)
            panel.set_title(printable(name)[:100], loc="left", fontsize="medium")
            panel.spines[["top", "right"]].set_visible(False)
        panels[-1].set_xlabel(printable(table.time_name)[:100])
        shown = f"The first {len(names)} of {len(table.names)} columns" if len(table.names) > len(names) else None
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper right", ncols=3, title=shown)
        image = io.BytesIO()
        figure.savefig(image, format="png", dpi=110)
    return image.getvalue()
