"""Encodings, archives, workbooks and Parquet, and the limits on what they unpack to."""

import bz2
import datetime
import gzip
import io
import lzma
import tarfile
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow
import pytest

from throughtime._forecast.errors import InputError
from throughtime._forecast.reading import source, text
from throughtime._forecast.reading.table import read_table

HOURS = pd.date_range("2024-03-01", periods=40, freq="h", name="time")
TABLE = pd.DataFrame({"T (°C)": np.resize([1.234, 987, 850, 910, np.nan, 2.5], 40), "PM µg": np.arange(40) ** 2}, HOURS)
CSV = TABLE.to_csv().encode()


def zipped(**members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


ROWS = [["time", *TABLE.columns], *([None if pd.isna(cell) else cell for cell in row] for row in TABLE.itertuples())]
PACKED = {
    "gzip": gzip.compress(CSV),
    "bzip2": bz2.compress(CSV),
    "xz": lzma.compress(CSV),
    "zstd": pyarrow.compress(CSV, "zstd", asbytes=True),
    "zip": zipped(readme=b"About the data", data=CSV),
    "parquet": TABLE.to_parquet(),
    "parquet with no index": TABLE.reset_index().to_parquet(),
    "workbook": workbook(About=[["Station 7"]], Data=[["Air quality"], [], *ROWS, ["Total", 1, 2]]),
    "zipped workbook": zipped(book=workbook(Data=ROWS)),
}
ENCODED = {name: CSV.decode().encode(name) for name in ("cp1252", "utf-8-sig", "utf-16", "utf-16-le", "utf-32")}


@pytest.fixture
def read(tmp_path):
    def read(data, **options):
        (tmp_path / "table").write_bytes(data)
        return read_table(tmp_path / "table", **options)

    return read


@pytest.mark.parametrize("form", PACKED | ENCODED)
def test_every_form_gives_the_same_table(read, form):
    table = read((PACKED | ENCODED)[form])
    assert (table.names, list(table.times)) == (list(TABLE.columns), list(HOURS))
    np.testing.assert_array_equal(table.values, TABLE)


def test_a_tar_archive(read, tmp_path):
    (tmp_path / "data.csv").write_bytes(CSV)
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as archive:
        archive.add(tmp_path / "data.csv", "folder/data.csv")
    np.testing.assert_array_equal(read(file.getvalue()).values, TABLE)


def test_euro_signs_in_utf_8(read):
    table = read("Jahr,Preis €\n2001,3 €\n2002,1 €\n2003,7 €\n".encode())
    assert (table.names, table.values[:, 0].tolist()) == (["Preis €"], [3, 1, 7])


def test_another_encoding_is_named(read):
    data = CSV.decode().replace("T (°C)", "Температура").encode("cp1251")
    assert read(data, encoding="cp1251").names[0] == "Температура"
    for wrong in ("utf-8", "nonsense"):
        with pytest.raises(InputError, match=f"--encoding {wrong} does not fit"):
            read(data, encoding=wrong)


@pytest.mark.parametrize(("encoding", "name"), [("shift_jis", "気温（度）"), ("cp437", "Müll"), ("cp1251", "Ђак")])
def test_an_encoding_that_is_not_named_still_gives_the_numbers(read, encoding, name):
    table = read(f"year,{name}\n2001,3\n2002,1\n2003,7\n".encode(encoding))
    assert table.values[:, 0].tolist() == [3, 1, 7]


def test_a_sheet_is_picked_by_name(read):
    data = workbook(Long=ROWS, Short=ROWS[:21])
    assert "Read 'Long', the largest" in read(data).notes[0]
    assert len(read(data, sheet="Short").values) == 20
    with pytest.raises(InputError, match="no sheet 'Other'"):
        read(data, sheet="Other")


def test_a_workbooks_dates_times_and_merged_cells(read):
    rows = [["Site", "Date", "Time", "kW"]]
    for site in "AB":
        rows += [[None if n else site, time.date(), datetime.time(time.hour), n * n] for n, time in enumerate(HOURS)]
    table = read(workbook(Data=rows))
    assert (table.names, list(table.times)) == (["A", "B"], list(HOURS))


def test_parquet_with_a_time_zone_and_two_levels_of_names(read):
    frame = TABLE.tz_localize("Asia/Tokyo").set_axis(pd.MultiIndex.from_product([["Close"], ["A", "B"]]), axis=1)
    table = read(frame.to_parquet())
    assert (table.names, table.time_name, str(table.times[0])) == (["A", "B"], "time", "2024-03-01 00:00:00+09:00")


@pytest.mark.parametrize("form", PACKED)
def test_a_damaged_file_is_refused(read, form):
    with pytest.raises(InputError, match="damaged"):
        read(PACKED[form][:-30])


@pytest.mark.parametrize(
    ("module", "limit", "size"), [(source, "MAX_BYTES", len(CSV)), (text, "MAX_LINES", 41), (text, "MAX_CELLS", 123)]
)
def test_size_limits(read, monkeypatch, module, limit, size):
    monkeypatch.setattr(module, limit, size)
    assert len(read(CSV).values) == 40
    monkeypatch.setattr(module, limit, size - 1)
    with pytest.raises(InputError, match="over the limit"):
        read(CSV)


def test_the_limits_apply_to_what_a_file_unpacks_to(read, monkeypatch):
    long = b"x\n" + b"1.5\n" * 30_000
    repeated = pd.DataFrame({"note": ["a" * 1000] * 200, "x": 1.5}).to_parquet()
    monkeypatch.setattr(source, "MAX_BYTES", 100_000)
    for data in (gzip.compress(long), lzma.compress(long), zipped(a=long), workbook(A=[[1.5]] * 4000), repeated):
        assert len(data) < 50_000
        with pytest.raises(InputError, match="unpacked, is over the limit"):
            read(data)


def test_a_stray_cell_far_from_the_table_is_refused_before_the_sheet_is_loaded(read):
    book = openpyxl.load_workbook(io.BytesIO(workbook(Data=ROWS)))
    book["Data"]["ZZ20000"] = "x"
    book.save(file := io.BytesIO())
    with pytest.raises(InputError, match="cells are over the limit"):
        read(file.getvalue())


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("name", ["€", "°C", "µ", "Preis (€) µS/cm"])
@pytest.mark.parametrize("cell", ["{}", "€{}", "{} °C"])
def test_signs_survive_in_short_files(read, encoding, name, cell):
    content = "\n".join([f"{name};x", *(f"{cell.format(n)};{n}" for n in (3, 1, 7))])
    for end in ("", "\n"):  # an even number of bytes could be UTF-16 too
        table = read((content + end).encode(encoding))
        assert (table.names, table.values[:, 0].tolist()) == ([name, "x"], [3, 1, 7])


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("name", ["Цена", "上午气温"])  # one byte of 上 is a line feed
def test_utf_16_needs_no_byte_order_mark_in_any_script(read, encoding, name):
    table = read(f"{name},x\n3,1\n1,2\n7,4\n".encode(encoding))
    assert (table.names, table.values[:, 0].tolist()) == ([name, "x"], [3, 1, 7])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "UTF8", "latin-1", "utf-16", "utf-16-le", "mac_roman", "cp437"])
def test_an_encoding_by_any_of_its_names(read, encoding):
    assert read(CSV.decode().encode(encoding), encoding=encoding).names == list(TABLE.columns)
