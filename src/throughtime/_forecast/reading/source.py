"""Turn a file into rows of text cells, whether it is text, a workbook or Parquet, and whether or not it is packed."""

import bz2
import datetime
import gzip
import io
import lzma
import re
import tarfile
import zipfile
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow
import pyarrow.parquet
from python_calamine import CalamineWorkbook

from ..errors import InputError, listed, quote
from .text import Row, check_size, decode, split_text

_ZIP, _OLD_EXCEL, _PARQUET = b"PK\3\4", b"\xd0\xcf\x11\xe0", b"PAR1"  # how these files begin
_COMPRESSIONS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda file: pyarrow.CompressedInputStream(file, "zstd"),
}
MAX_BYTES = 50_000_000


def read_rows(path: Path, encoding: str | None, sheet: str | None, notes: list[str]) -> tuple[list[Row], str]:
    """Return the file's non-empty rows, and its separator. The format is recognised from the first bytes."""
    try:
        with path.open("rb") as file:
            data = _read_limited(file)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from error
    try:
        data, sheet = _unpack(data, sheet, notes)
        if data.startswith((_ZIP, _OLD_EXCEL)):
            return _read_workbook(data, sheet, notes), ","
        if data.startswith(_PARQUET):
            return split_text("sep=,\n" + _parquet_as_csv(data))
    except InputError:
        raise
    except Exception as error:  # each format's library has its own errors for a damaged file
        raise InputError(f"the archive, workbook or Parquet file is damaged or locked ({error})") from error
    return split_text(decode(data, encoding))


def _read_limited(file: Any) -> bytes:
    _limit_bytes(len(data := file.read(MAX_BYTES + 1)))  # the size of a pipe or a stream is not known in advance
    return bytes(data)


def _limit_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"the file, unpacked, is over the limit of {MAX_BYTES // 10**6} MB; keep fewer rows")


def _unpack(data: bytes, sheet: str | None, notes: list[str]) -> tuple[bytes, str | None]:
    """Return the file inside any compression or archive, and `sheet` unless that was used to pick the file."""
    for magic, decompress in _COMPRESSIONS.items():
        data = _read_limited(decompress(io.BytesIO(data))) if data.startswith(magic) else data
    if data[257:262] == b"ustar":
        with tarfile.open(fileobj=io.BytesIO(data), mode="r:") as tar:
            name = _pick({member.name: member.size for member in tar if member.size}, sheet, notes)
            data, sheet = _read_limited(tar.extractfile(name)), None
    if data.startswith(_ZIP):
        archive = _open_zip(data)
        if {"[Content_Types].xml", "mimetype"}.isdisjoint(archive.namelist()):  # .xlsx and .ods are zip files too
            name = _pick({one.filename: one.file_size for one in archive.infolist() if one.file_size}, sheet, notes)
            data, sheet = archive.read(name), None
    return data, sheet


def _open_zip(data: bytes) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(io.BytesIO(data))
    _limit_bytes(sum(member.file_size for member in archive.infolist()))
    return archive


def _pick(sizes: dict[str, int], wanted: str | None, notes: list[str]) -> str:
    """Choose the `wanted` sheet or archive member, or else the largest."""
    if wanted is not None and wanted not in sizes:
        raise InputError(f"there is no sheet {quote(wanted)}; there are {listed(list(sizes))}")
    name = wanted or max(sizes, key=sizes.__getitem__)
    if len(sizes) > 1 and not wanted:
        notes.append(f"Read {quote(name)}, the largest of {listed(list(sizes))}; --sheet picks another.")
    return name


def _read_workbook(data: bytes, sheet: str | None, notes: list[str]) -> list[Row]:
    if data.startswith(_ZIP):  # a sheet is loaded as a full rectangle, so one stray cell could use up all memory
        for name in (archive := _open_zip(data)).namelist():
            if cells := re.findall(rb'<c r="([A-Z]+)(\d+)"[^>/]*>', archive.read(name)):
                width = max(26 ** (len(column) - 1) * (column[0] - 64) for column, _ in cells)  # a lower bound
                check_size(cells=width * int(cells[-1][1]))
    book = CalamineWorkbook.from_filelike(io.BytesIO(data))
    sizes = {name: (page := book.get_sheet_by_name(name)).height * page.width for name in book.sheet_names}
    page = book.get_sheet_by_name(_pick({name: size for name, size in sizes.items() if size} or sizes, sheet, notes))
    check_size(page.height, page.height * page.width)
    rows = enumerate(([_as_text(value) for value in row] for row in page.to_python()), (page.start or (0, 0))[0] + 1)
    return [Row(line, cells, cells[0].startswith("# ")) for line, cells in rows if any(cells)]


def _as_text(value: object) -> str:
    if isinstance(value, float):  # write 1.234 as 1.2340, so that it cannot be read as a thousand and more
        return re.sub(r"(\.\d{3})$", r"\g<1>0", repr(value).removesuffix(".0"))
    if isinstance(value, datetime.timedelta):  # how a workbook stores the time 24:00
        return "{}:{:02}".format(*divmod(round(value.total_seconds() / 60), 60))
    return str(value).strip()


def _parquet_as_csv(data: bytes) -> str:
    file = pyarrow.parquet.ParquetFile(io.BytesIO(data))
    check_size(file.metadata.num_rows, file.metadata.num_rows * file.metadata.num_columns)
    _limit_bytes(sum(file.metadata.row_group(n).total_byte_size for n in range(file.num_row_groups)))
    size = 0
    for batch in file.iter_batches(1024):  # repeated text is stored once, so it can exceed the sizes above
        _limit_bytes(size := size + batch.nbytes)
    frame = file.read().to_pandas()
    return str(frame.to_csv(index=not isinstance(frame.index, pd.RangeIndex) or frame.index.name is not None))
