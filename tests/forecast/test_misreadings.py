"""Tables that are easy to misread: odd labels of time, absent rows, markers, flags and misleading names."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest
from babel.dates import format_date
from hypothesis import given, settings
from hypothesis import strategies as st

from throughtime._forecast.errors import InputError
from throughtime._forecast.reading.table import read_table
from throughtime._forecast.time_step import future_times, label

VALUES = np.round(15 + 5 * np.sin(np.arange(120)) + np.arange(120) / 50, 1)
DAYS = pd.date_range("2024-01-01", periods=120)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "table.csv"

    def read(columns, *targets, **options):
        text = columns if isinstance(columns, str) else pd.DataFrame(columns).to_csv(index=False, sep=";")
        path.write_text(text, encoding="utf-8")
        return read_table(path, targets, **options)

    return read


def following(table):
    return label(future_times(table.times, table.step, 1)[0])


def newest_first(labels, name="when"):
    return {name: list(labels)[::-1], "x": VALUES[: len(labels)][::-1]}


ROMAN = ["", "I", "II", "III", "IV"]
PARTS = {
    **dict.fromkeys(["{y}T{p}", "{y}-K{p}", "Q{p} {y}", "{p}Q{y}", "{p}. Quartal {y}", "{y}KW{p:02}", "{y}.{p}"], 4),
    **dict.fromkeys(
        ["{y}{p}", "{y}/{p}", "FY{y} Q{p}", "{y}年第{p}季度", "{y} {r}", "{r} trim. {y}", "Q{p} {yy:02}"], 4
    ),
    **dict.fromkeys(["{y}/{next:02} Q{p}", "{p}º trimestre {y}", "{p}{th} quarter {y}", "{y}Q{p}*"], 4),
    **dict.fromkeys(
        ["{y}M{p:02}", "{y}MM{p:02}", "{y}.{p:02}", "{y},{p:02}", "{p:02}/{y}", "{y},{p}", "{y}{p:02}"], 12
    ),
    **dict.fromkeys(["{y}年{p}月", "{p:02}.{y}", "{y}-P{p}", "Tháng {p} {y}"], 12),
    **dict.fromkeys(["{y}S{p}", "H{p} {y}"], 2),
    "{y}-C{p}": 3,
}


@pytest.mark.parametrize("form", PARTS)
def test_a_year_with_any_numbered_part(read, form):
    per_year = PARTS[form]
    periods = [(1998 + n // per_year, n % per_year + 1) for n in range(48)]
    labels = [
        form.format(y=y, p=p, yy=y % 100, next=(y + 1) % 100, r=ROMAN[p % 5], th=["st", "nd", "rd", "th"][(p - 1) % 4])
        for y, p in periods
    ]
    table = read(newest_first(labels))
    assert (table.names, table.values[:, 0].tolist()) == (["x"], VALUES[:48].tolist())
    assert list(table.times) == list(pd.date_range("1998-01-01", periods=48, freq=f"{12 // per_year}MS"))


@pytest.mark.parametrize(
    ("labels", "after"),
    [
        ([f"FY{year}" for year in range(1980, 2020)], "2020"),
        ([f"FY{year % 100:02}" for year in range(1980, 2020)], "2020"),
        ([f"{year}–{(year + 1) % 100:02}" for year in range(1980, 2020)], "2020"),
        ([*range(1980, 2019), "2019 (p)"], "2020"),
        ([f"Week {n}" for n in range(1, 41)], "41"),
        ([1871 + n // 12 + (n % 12 + 1) / 100 for n in range(48)], "1875-01-01"),
        ([round(1949 + n / 4, 2) for n in range(48)], "1961"),
        (pd.date_range("2020-06-01", periods=60, freq="7D").strftime("%G-KW%V"), "2021-07-26"),
        (pd.date_range("2020-06-01", periods=60, freq="7D").strftime("%G%V"), "2021-07-26"),
        (pd.date_range("2020-11-01", periods=90).strftime("%Y-%j"), "2021-01-30"),
    ],
)
def test_other_labels_of_time(read, labels, after):
    table = read(newest_first(labels))
    assert (table.values[:, 0].tolist(), following(table)) == (VALUES[: len(labels)].tolist(), after)


MONTH_FORMS = ["LLLL y", "MMM-yy", "y LLL", "y;LLLL", "EEEE, d MMMM y"]


@pytest.mark.parametrize(
    ("language", "form"),
    [
        *zip(
            ["en", "de", "de_AT", "fr", "es", "pl", "hr", "cs", "ru", "tr", "fi", "el"], 3 * MONTH_FORMS, strict=False
        ),
        ("cs", "y;LLLL"),
    ],
)
def test_months_in_any_language(read, language, form):
    months = pd.date_range("2016-01-01", periods=36, freq="MS")
    rows = [f"{format_date(month, form, language)};{value}" for month, value in zip(months, VALUES, strict=False)]
    table = read("\n".join(["a;b;x" if ";" in form else "a;x", *rows[::-1]]))
    assert (table.names, list(table.times), table.values[0, 0]) == (["x"], list(months), VALUES[0])


@pytest.mark.parametrize("language", ["en", "de"])
@pytest.mark.parametrize("days", [25, 45])
def test_days_of_mostly_one_month_are_not_parts_of_a_year(read, language, days):
    labels = [format_date(day, "d MMMM y", language) for day in DAYS[:days]]
    assert list(read(newest_first(labels)).times) == list(DAYS[:days])


def test_a_fault_in_a_label_is_not_a_reason_to_drop_the_time(read):
    text = "Jahr;Monat;x\n" + "".join(
        f"{2010 + n // 12};{DAYS[0].replace(month=n % 12 + 1):%b};{n * n}\n" for n in range(36)
    )
    with pytest.raises(InputError, match="line 2, column 'Monat': 'Foo' is not the name of a month"):
        read(text.replace("Jan", "Foo", 1))
    with pytest.raises(InputError, match="line 14, column 'Jahr': 'NA' is not a time"):
        read(text.replace("2011", "NA", 1))
    table = read(newest_first([f"FY{year}" for year in range(1990, 2020)]) | {"x": ["n/a", *VALUES[:29]]})
    assert (table.names, following(table)) == (["x"], "2019")


def test_a_spreadsheets_own_spelling_of_a_month(read):
    names = "Jan Feb Mrz Apr Mai Jun Jul Aug Sep Okt Nov Dez".split()  # noqa: SIM905
    assert following(read(newest_first([f"{name} {year}" for year in (21, 22) for name in names]))) == "2023-01-01"


@pytest.mark.parametrize("extra", [{}, {"No": range(1, 41)}])
def test_labels_that_cannot_be_read_stop_the_run_until_their_order_is_given(read, extra):
    labels = [f"{season} {year}" for year in range(2000, 2010) for season in ("Spring", "Summer", "Fall", "Winter")]
    columns = extra | newest_first(labels, "Season")
    with pytest.raises(InputError, match=r"'Winter 2009' in column 'Season' .* --order newest-first"):
        read(columns)
    assert read(columns, order="newest-first").values[:, 0].tolist() == VALUES[:40].tolist()
    assert read(columns, order="oldest-first").values[:, 0].tolist() == VALUES[:40][::-1].tolist()


def test_a_fiscal_year_beside_months_is_not_sorted_as_a_calendar_year(read):
    months = pd.date_range("2015-07-01", periods=48, freq="MS")
    columns = {"Fiscal year": months.year + (months.month > 6), "Month": months.month_name(), "x": VALUES[:48]}
    with pytest.raises(InputError, match=r"'Fiscal year' does not change in January.*--order"):
        read(columns)
    assert read(columns, order="oldest-first").values[:, 0].tolist() == VALUES[:48].tolist()


@pytest.mark.parametrize("form", ["%y%m%d", "%s"])
def test_packed_times_in_the_last_column(read, form):
    labels = [f"{day.timestamp():.0f}" if form == "%s" else day.strftime(form) for day in DAYS]
    table = read(dict(reversed(newest_first(labels).items())))
    assert (table.names, table.values[:, 0].tolist()) == (["x"], VALUES.tolist())


@pytest.mark.parametrize(
    ("form", "step", "rows"),
    [
        ("%H:%M", "min", 120),
        ("%d/%m", "D", 60),
        ("%b", "MS", 60),
        ("%b %d", "D", 12),
        ("%b-%d", "14D", 26),
        ("%d-%b", "7D", 50),
        ("%b-%y", "YS", 24),
    ],
)
def test_a_time_that_may_lack_its_year_stops_the_run_until_the_order_is_given(read, form, step, rows):
    columns = newest_first(pd.date_range("2001-01-01 23:00", periods=rows, freq=step).strftime(form), "Month")
    with pytest.raises(InputError, match=r"column 'Month'.*--order"):
        read(columns)
    table = read(columns, order="newest-first")
    assert (table.names, table.values[:, 0].tolist()) == (["x"], VALUES[:rows].tolist())


@pytest.mark.parametrize("form", ["%b-%y", "%y-%b", "%b '%y", "%y-%m", "%m/%y", "%d/%m/%y"])
@pytest.mark.parametrize(("start", "step"), [("2018", "MS"), ("1998", "MS"), ("1940", "QS")])
def test_months_with_a_year_of_two_digits(read, form, start, step):
    months = pd.date_range(start, periods=60, freq=step)
    table = read(newest_first(months.strftime(form)))
    assert (list(table.times), table.values[:, 0].tolist()) == (list(months), VALUES[:60].tolist())


@pytest.mark.parametrize("form", ["{}-W{:02}", "{}{:02}", "{};{}"])
@pytest.mark.parametrize("start", ["2013-06-02", "2015-06-07"])
def test_us_weeks_have_a_week_53_in_other_years(read, form, start):
    sundays = pd.date_range(start, periods=120, freq="7D")  # 2014 has 53 of these weeks, and 2015 has 53 ISO weeks
    labels = [form.format(day.year, (day.day_of_year + 6) // 7) for day in sundays + pd.Timedelta(days=3)]
    header = "Year;Week;x" if ";" in form else "Week;x"
    table = read("\n".join([header, *map("{};{}".format, labels, VALUES)]))
    assert (list(table.times), table.values[:, 0].tolist()) == (list(sundays), VALUES.tolist())


@pytest.mark.parametrize("weeks", [range(1, 54), range(53)])
def test_weeks_of_no_known_calendar_stop_the_run_until_the_order_is_given(read, weeks):
    columns = {"Year": np.repeat([2017, 2018], 53), "Week": [*weeks] * 2, "x": VALUES[:106]}
    with pytest.raises(InputError, match=r"'Week' has a week 53.*--order"):
        read(columns)
    two = pd.concat([pd.DataFrame(columns).assign(area=area) for area in "ab"])
    table = read(two, order="oldest-first")
    assert (table.names, table.values.T.tolist()) == (["a", "b"], [VALUES[:106].tolist()] * 2)


@pytest.mark.parametrize("name", ["Age (yr BP)", "age_calBP", "years_ago", "Year (BC)", "Time (Ma)", "Age [ka]"])
@pytest.mark.parametrize("before", [{}, {"Depth (m)": np.arange(120) / 2}])
def test_a_time_that_counts_backwards_stops_the_run_until_the_order_is_given(read, name, before):
    columns = before | {name: 50 * np.arange(120) + np.arange(120) ** 2, "x": VALUES}
    with pytest.raises(InputError, match=f"'{re.escape(name)}' counts backwards.*--order"):
        read(columns)
    table = read(columns, order="newest-first")
    assert name not in table.names
    assert table.values[:, -1].tolist() == VALUES[::-1].tolist()


@pytest.mark.parametrize("name", ["BP", "Average BP", "Leakage (mA)", "Voltage (kA)", "Age"])
def test_names_that_only_resemble_a_time_that_counts_backwards(read, name):
    assert read({"t": range(120), name: VALUES.cumsum().round(1)}).names == [name]


def test_ranges_that_name_series_are_not_short_dates(read):
    with pytest.raises(InputError, match=r"repeat a time in 'Year'.*--series"):
        read({"Year": np.repeat(YEARS, 3), "Size": ["1-3", "4-6", "7-9"] * 40, "x": VALUES})


def test_rising_data_in_the_range_of_years_stays_data(read):
    columns = {"Year": range(2000, 2021), "a": 1600 + 10 * np.arange(21), "b": 1200.1 + 7 * np.arange(21)}
    assert read(columns | {"c": 1200.1 + np.arange(21) % 9 / 10 + 9 * np.arange(21)}).names == ["a", "b", "c"]


@settings(max_examples=20)
@given(step=st.sampled_from(["h", "D", "B", "7D", "MS", "ME", "QS", "YS"]), seed=st.integers(0, 999))
def test_rows_go_where_their_times_say(read, step, seed):
    times, random = pd.date_range("1990-01-01", periods=120, freq=step), np.random.default_rng(seed)
    kept = random.random(120) > 0.15
    kept[[0, -1]] = True
    table = read(pd.DataFrame({"time": times, "x": VALUES})[kept].sample(frac=1, random_state=seed))
    assert list(table.times) == list(times)
    np.testing.assert_array_equal(table.values[:, 0], np.where(kept, VALUES, np.nan))


def test_a_clock_that_drifts_and_readings_between_the_usual_ones(read):
    seconds = 60.4 * np.arange(120) + np.random.default_rng(0).uniform(-5, 5, 120)
    table = read({"time": DAYS[0] + pd.to_timedelta(seconds.round(), "s"), "x": VALUES})
    assert table.values[:, 0].tolist() == VALUES.tolist()
    hours = pd.date_range("2024-01-01 00:53", periods=120, freq="h")
    table = read({"time": [*hours, *hours[5::10] + pd.Timedelta("9min")], "x": [*VALUES, *VALUES[5::10] + 2]})
    np.testing.assert_allclose(table.values[:, 0], VALUES + (np.arange(120) % 10 == 5))


@pytest.mark.parametrize("empty", ["", "-99.99"])
def test_empty_rows_at_the_end_do_not_move_the_forecast(read, empty):
    table = read({"date": DAYS, "x": [*VALUES[:100], *[empty] * 20]})
    assert (len(table.values), following(table)) == (100, "2024-04-10")


def test_repeated_times(read):
    overlapping = pd.DataFrame({"date": DAYS, "x": VALUES}).iloc[[*range(80), *range(40, 120)]]
    assert read(overlapping).values[:, 0].tolist() == VALUES.tolist()
    orders = {"date": DAYS[np.arange(120) // 3], "x": VALUES}
    with pytest.raises(InputError, match=r"rows repeat a time in 'date' \(first: line 3\).*--order"):
        read(orders)
    assert read(orders, order="oldest-first").values[:, 0].tolist() == VALUES.tolist()


def test_times_far_from_the_others(read):
    table = read({"year": [-5000, 1, *range(1980, 2020)], "x": VALUES[:42]})
    assert (list(table.times), table.values[0, 0]) == ([*range(1980, 2020)], VALUES[2])
    for mistyped in ("2042-04-29", "2025-04-29"):
        with pytest.raises(InputError, match=f"'date' jumps from 2024-04-28 to {mistyped}"):
            read({"date": [*DAYS[:-1], pd.Timestamp(mistyped)], "x": VALUES})


def test_a_date_that_means_no_end_is_named(read):
    with pytest.raises(InputError, match="9999-12-31"):
        read({"date": [*pd.date_range("2020", periods=119, freq="MS").strftime("%F"), "9999-12-31"], "x": VALUES})


def with_marker(marker, values=VALUES, where=(5, 50, 51, 90)):
    return np.where(np.isin(np.arange(120), where), marker, values)


@pytest.mark.parametrize("marker", [-99.9, -99, -999, -9999, -9.99, 99.9, 999.9, 9999, -32768, 9.96921e36])
def test_a_plain_marker_is_missing(read, marker):
    where = range(20, 100) if marker % 1 else [7]
    table = read({"date": DAYS, "x": with_marker(marker, where=where)})
    np.testing.assert_array_equal(table.values[:, 0], with_marker(np.nan, where=where))
    assert "was read as missing in 'x'" in table.notes[0]


def test_several_markers_and_a_marker_in_several_columns(read):
    both = with_marker(-99, with_marker(-999), where=(8, 9))
    table = read({"date": DAYS, "a": both, "b": with_marker(-200), "c": with_marker(-200, 100 * VALUES)})
    assert np.isnan(table.values).sum(axis=0).tolist() == [6, 4, 4]


@pytest.mark.parametrize(
    ("marker", "values"), [(-200, VALUES), (-1, VALUES), (-99, 20 * VALUES - 280), (999, 30 * VALUES)]
)
def test_a_marker_that_may_be_a_value_stops_the_run(read, marker, values):
    columns = {"date": DAYS, "x": with_marker(marker, values, range(3, 120, 9))}
    with pytest.raises(InputError, match=f"{marker} in 'x'") as stopped:
        read(columns)
    as_marker, as_value = (shlex.split(found) for found in re.findall(r"--missing=([^\s,]+)", str(stopped.value)))
    assert np.isnan(read(columns, missing=as_marker).values).sum() == 13
    np.testing.assert_allclose(read(columns, missing=as_value).values[:, 0], columns["x"])


@pytest.mark.parametrize(
    "values",
    [
        np.resize([9.99, 19.99, 49.99, 99.99, 79], 120),
        np.minimum(99.9, 5 * VALUES),
        with_marker(0, 100 * VALUES),
        with_marker(99, (6 * VALUES).round()),
        (VALUES - 11.2).round(),
        np.resize([-1, 0, 1], 120),
    ],
)
def test_values_that_resemble_markers_stay(read, values):
    np.testing.assert_allclose(read({"date": DAYS, "x": values}).values[:, 0], values)


@pytest.mark.parametrize("name", ["NO", "Index", "ID", "Flight time", "Sales to date"])
@pytest.mark.parametrize("values", [(3 * VALUES).round(), VALUES.cumsum().round(1)])
def test_data_with_the_name_of_bookkeeping(read, name, values):
    table = read({"date": DAYS, name: values, "NO2": 2 * values + 1})
    assert (table.names, table.values[:, 0].tolist()) == ([name, "NO2"], values.tolist())


@pytest.mark.parametrize("flag", ["*", "#", "†", " (p)", " [e]", "E", " r", "²", " Provisional", ";Provisional", ";ok"])
def test_flags_after_values(read, flag):
    rows = [f"{day:%F};{value}{flag * (n % 9 == 8)}" for n, (day, value) in enumerate(zip(DAYS, VALUES, strict=True))]
    assert read("\n".join(["date;x", *rows])).values[:, 0].tolist() == VALUES.tolist()


def test_flags_and_units_between_spaces(read):
    rows = [f"{2010 + n // 12} {n % 12 + 1} {x}{' *' * (n == 4)} {n % 7}" for n, x in enumerate(VALUES)]
    table = read("\n".join(["Station", "yyyy mm tmax rain", "  degC mm", *rows[:-1], rows[-1] + " Provisional"]))
    assert (table.names, table.values[:, 0].tolist()) == (["tmax", "rain"], VALUES.tolist())
    assert following(table) == "2020-01-01"


YEARS = range(1980, 2020)


@pytest.mark.parametrize(
    "labels",
    [
        [f"{year:,}" for year in YEARS],
        [f"{year:,}".replace(",", ".") for year in YEARS],
        [f"{year:,}" if year == 2016 else year for year in YEARS],
        [f"{year} 1)" if year == 2016 else year for year in YEARS],
        [f"{year % 100:02}" for year in YEARS],
    ],
)
@pytest.mark.parametrize(("separator", "decimal"), [(",", "."), (";", ","), ("\t", "."), ("\t", ",")])
def test_other_spellings_of_a_year(read, labels, separator, decimal):
    table = read(pd.DataFrame(newest_first(labels, "Year")).to_csv(index=False, sep=separator, decimal=decimal))
    assert (list(table.times), table.values[:, 0].tolist()) == ([*YEARS], VALUES[:40].tolist())


def test_years_with_a_thousands_mark_in_the_header(read):
    table = read({"Name": ["x"]} | {f"{year:,}": [value] for year, value in zip(YEARS, VALUES, strict=False)})
    assert (list(table.times), table.values[:, 0].tolist()) == ([*YEARS], VALUES[:40].tolist())


@pytest.mark.parametrize("last", ["1980-2019", "2020 YTD"])
def test_an_odd_label_among_years_is_named(read, last):
    with pytest.raises(InputError, match=f"line 42, column 'Period': '{last}' is not a year"):
        read({"Period": [*YEARS, last], "x": VALUES[:41]})


@pytest.mark.parametrize("name", ["Period", "Rok"])
@pytest.mark.parametrize("labels", [[f"{year:,}" for year in YEARS], [*YEARS[:-1], "2,019"]])
def test_a_year_with_a_comma_is_not_a_fraction_in_a_column_of_any_name(read, name, labels):
    table = read(pd.DataFrame(newest_first(labels, name)).to_csv(index=False, sep=";", decimal=","))
    assert (list(table.times), table.values[:, 0].tolist()) == ([*YEARS], VALUES[:40].tolist())


def test_prices_in_the_range_of_years_stay_fractions(read):
    prices = (1.9 + VALUES / 1000).round(3)
    frame = pd.DataFrame({"date": DAYS, "price": prices, "x": VALUES})
    assert read(frame.to_csv(index=False, sep=";", decimal=",")).values[:, 0].tolist() == prices.tolist()


def test_a_subtotal_with_no_month_is_named(read):
    with pytest.raises(InputError, match="line 14, column 'Month': '' is not a time"):
        read({"Year": np.repeat(YEARS[:4], 13), "Month": [*range(1, 13), ""] * 4, "x": VALUES[:52]})


@pytest.mark.parametrize(
    ("form", "start", "step"),
    [
        ("%Y%j", "2022-12-01", "D"),
        ("%Y-%j", "2023-01-01", "D"),
        ("%Y0%m", "2016-01-01", "MS"),
        ("%m%Y", "2016-01-01", "MS"),
        ("%Y%m%d:%H%M", "2023-01-01 00:10", "h"),
    ],
)
def test_times_packed_into_digits(read, form, start, step):
    times = pd.date_range(start, periods=48, freq=step)
    table = read(newest_first(times.strftime(form), "Date"))
    assert (list(table.times), table.values[:, 0].tolist()) == (list(times), VALUES[:48].tolist())


def test_the_name_of_a_column_says_that_four_parts_are_months(read):
    labels = [f"{year}-{month:02}" for year in YEARS[:10] for month in (1, 2, 3, 4)]
    assert following(read(newest_first(labels, "Month"))) == "1989-05-01"


@pytest.mark.parametrize("form", ["{}{:02}", "{}M{:02}"])
def test_month_13_is_a_total(read, form):
    table = read({"YYYYMM": [form.format(year, n) for year in YEARS[:4] for n in range(1, 14)], "x": VALUES[:52]})
    assert table.values[:, 0].tolist() == VALUES[:52].reshape(4, 13)[:, :12].ravel().tolist()


@pytest.mark.parametrize(("order", "way"), [("oldest-first", 1), ("newest-first", -1)])
def test_columns_of_months_that_begin_in_october(read, order, way):
    months = pd.date_range("2020-10", periods=12, freq="MS").strftime("%b")
    frame = pd.DataFrame(VALUES.reshape(10, 12), pd.Index(YEARS[:10], name="Year"), months).reset_index()[::way]
    with pytest.raises(InputError, match="'Year' does not change in January"):
        read(frame)
    assert read(frame, order=order).values[:, 0].tolist() == VALUES.tolist()


def test_tables_side_by_side_do_not_share_the_first_dates(read):
    rows = [f"{DAYS[n]:%F},{VALUES[n]},{DAYS[n + 10]:%F},{VALUES[n]}" for n in range(100)]
    text = "\n".join(["Date,a,Date,b", *rows])
    with pytest.raises(InputError, match=r"any of 'Date', 'Date \(2\)'; name it with --time"):
        read(text)
    assert read(text, "b", time=["Date (2)"]).times[0] == DAYS[10]


@pytest.mark.parametrize("marker", [-888, -666666666])
def test_one_negative_number_far_from_all_values_stops_the_run(read, marker):
    columns = {"date": DAYS, "x": with_marker(marker, where=[7])}
    with pytest.raises(InputError, match=f"--missing={marker}"):
        read(columns)
    assert np.isnan(read(columns, missing=[str(marker)]).values).sum() == 1


def test_the_largest_reading_of_a_sensor_in_tenths_is_missing(read):
    assert np.isnan(read({"date": DAYS, "x": with_marker(6553.5)}).values).sum() == 4


@pytest.mark.parametrize("cell", ["(1)", "15.2B", "15.2T"])
def test_a_footnote_mark_is_not_a_sign_or_a_multiple(read, cell):
    columns = {"date": DAYS, "x": with_marker(cell, VALUES.astype(str), [7])}
    with pytest.raises(InputError, match=r"line 9.*footnote"):
        read(columns)
    assert np.isnan(read(columns, missing=[cell]).values).sum() == 1


@pytest.mark.parametrize(("cells", "value"), [(["(1)", "(25)"], -1), (["(1)", "3"], -1), (["1.2K", "950"], 1200)])
def test_signs_and_multiples_that_fit_the_other_values(read, cells, value):
    assert read({"date": DAYS, "x": [*cells, *VALUES[2:]]}).values[0, 0] == value


def test_a_change_of_currency_is_named(read):
    with pytest.raises(InputError, match=r"line 102.*another currency"):
        read({"date": DAYS, "x": [f"{'$€'[n >= 100]}{value}" for n, value in enumerate(VALUES)]})


def test_a_short_series_is_not_averaged_into_a_long_one(read):
    table = read({"date": [*DAYS[:116], *DAYS[112:116]], "Store": ["A"] * 116 + ["B"] * 4, "x": VALUES})
    assert (table.names, table.values[:, 0].tolist()) == (["A", "B"], VALUES[:116].tolist())


def test_am_and_pm_in_a_column_of_their_own(read):
    hours = pd.date_range("2024-01-01", periods=120, freq="h")
    table = read({"date": hours.date, "time": hours.strftime("%I:%M"), "AM/PM": hours.strftime("%p"), "x": VALUES})
    assert (list(table.times), table.values[:, 0].tolist()) == (list(hours), VALUES.tolist())


def test_quarters_labelled_by_their_last_month(read):
    labels = [f"{year}-{month:02}" for year in YEARS[:10] for month in (3, 6, 9, 12)]
    assert following(read(newest_first(labels, "Quarter"))) == "1990-03-01"


def test_a_meter_reading_of_seven_digits_is_not_a_day_of_the_year(read):
    assert read({"date": DAYS, "meter": 1_234_010 + (VALUES / 9).cumsum().round(), "x": VALUES}).names == ["meter", "x"]


def test_a_number_that_is_no_date_does_not_turn_the_dates_into_counts(read):
    labels = DAYS.strftime("%Y%m%d").str.replace("20240229", "20240230")
    with pytest.raises(InputError, match="column 'Datum': '20240230' is not a date like the others"):
        read(newest_first(labels, "Datum"))


def test_yearly_rows_under_months_that_are_written_as_numbers_are_named(read):
    labels = [*pd.date_range("2019", periods=60, freq="MS").strftime("%Y%m"), *range(2019, 2024)]
    with pytest.raises(InputError, match=r"line 62, .*'2019' is not a date like the others"):
        read({"": labels, "x": VALUES[:65]})


def lines(*rows):
    return "".join(";".join(map(str, row)) + "\n" for row in rows)


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize(("step", "form"), [("Q", "Q%q"), ("M", "%B"), ("M", "M%m")])
def test_columns_with_the_year_above_its_quarters_or_months(read, step, form, merged):
    periods = pd.period_range("2010", periods=60, freq=step)
    years = ["" if merged and period.start_time.month > 1 else period.year for period in periods]
    table = read(lines(["", *years], ["", *periods.strftime(form)], ["A", *VALUES[:60]], ["B", *VALUES[60:]]))
    assert (table.names, list(table.times)) == (["A", "B"], list(periods.start_time))
    assert table.values.T.ravel().tolist() == VALUES.tolist()


def test_a_year_above_columns_that_are_no_periods_is_named(read):
    years = [cell for year in range(2000, 2030) for cell in (year, "")]
    with pytest.raises(InputError, match="the year '2000' spans several columns"):
        read(lines(["", *years], ["", *["Male", "Female"] * 30], ["A", *VALUES[:60]], ["B", *VALUES[60:]]))


@pytest.mark.parametrize("form", ["%Y%m", "%Y%m%d"])
def test_columns_named_by_dates_that_are_written_as_numbers(read, form):
    months = pd.date_range("2019", periods=60, freq="MS")
    table = read(lines(["region", *months.strftime(form)], ["A", *VALUES[:60]], ["B", *VALUES[60:]]))
    assert (table.names, list(table.times)) == (["A", "B"], list(months))


def test_columns_named_by_the_numbers_of_the_months(read):
    table = read(lines(["Year", *range(1, 13)], *([2010 + n, *row] for n, row in enumerate(VALUES.reshape(10, 12)))))
    assert (table.values[:, 0].tolist(), following(table)) == (VALUES.tolist(), "2020-01-01")


def test_columns_named_by_other_numbers_beside_a_year_are_targets(read):
    table = read({"Year": range(1980, 2020), "10": VALUES[:40], "20": VALUES[40:80], "30": VALUES[80:]})
    assert (table.names, following(table)) == (["10", "20", "30"], "2020")


@pytest.mark.parametrize(("step", "form"), [("YS", "%Y"), ("MS", "%Y %b")])
def test_metadata_with_dates_between_the_header_and_the_values(read, step, form):
    labels = pd.date_range("1980", periods=40, freq=step).strftime(form)
    details = [["Release date", "17-01-2024"], ["Next release", "14 February 2024"], ["Important notes", ""]]
    table = read(lines(["Title", "CPI"], *details, *zip(labels, VALUES[:40], strict=True)))
    assert (table.names, table.values[:, 0].tolist()) == (["CPI"], VALUES[:40].tolist())


def test_a_row_of_column_formats_is_not_data(read):
    rows = (["USGS", 1646500, day.date(), value] for day, value in zip(DAYS, VALUES, strict=True))
    table = read(lines(["agency_cd", "site_no", "datetime", "flow"], ["5s", "15s", "20d", "14n"], *rows))
    assert (table.names, table.values[:, 0].tolist()) == (["flow"], VALUES.tolist())


@pytest.mark.parametrize("name", ["Time", "<TIME>"])
@pytest.mark.parametrize("step", ["h", "90s"])
def test_a_time_of_day_of_six_digits(read, name, step):
    times = pd.date_range("2024-01-01 23:00", periods=120, freq=step)
    table = read({"Date": times.strftime("%Y%m%d"), name: times.strftime("%H%M%S"), "x": VALUES})
    assert (table.names, list(table.times)) == (["x"], list(times))


def across(names, values=VALUES):
    """A table with a row for each year from 2000, and these columns."""
    return lines(["Year", *names], *([2000 + n, *row] for n, row in enumerate(values.reshape(-1, len(names)))))


@pytest.mark.parametrize(
    "names",
    [["Q1", "Q2", "Q3", "Q4"], ["1st Qtr", "2nd Qtr", "3rd Qtr", "4th Qtr"], [f"M{n:02}" for n in range(1, 13)]],
)
def test_columns_of_the_parts_of_a_year_are_one_series(read, names):
    table = read(across(names))
    assert table.values.ravel().tolist() == VALUES.tolist()
    assert list(table.times) == list(pd.date_range("2000", periods=120, freq=f"{12 // len(names)}MS"))


@pytest.mark.parametrize(
    ("names", "values"),
    [
        (["Q1", "Q2", "Q3", "Q4"], np.sort(VALUES.reshape(-1, 4))),
        (["T1", "T2", "T3", "T4"], VALUES),
        (["H1", "H2"], VALUES),
    ],
)
def test_numbered_columns_that_may_be_series_stop_the_run(read, names, values):
    with pytest.raises(InputError, match=f"'{names[0]}' to '{names[-1]}'.*--series=none.*--target"):
        read(across(names, values))
    table = read(across(names, values), series=["none"])
    assert (table.values.ravel().tolist(), following(table)[4:]) == (values.ravel().tolist(), "-01-01")
    assert read(across(names, values), *names).values.tolist() == values.reshape(-1, len(names)).tolist()


def test_columns_of_the_days_of_a_month(read):
    grid = pd.Series(VALUES, [DAYS.year.rename("Year"), DAYS.month.rename("Month"), DAYS.day]).unstack()
    table = read(grid.to_csv())
    assert (table.values.ravel().tolist(), list(table.times)) == (VALUES.tolist(), list(DAYS))


@pytest.mark.parametrize(("winter", "summer"), [("EST", "EDT"), ("CET", "CEST"), ("GMT", "BST"), ("MEZ", "MESZ")])
@pytest.mark.parametrize("spring", [False, True])
def test_the_name_of_a_zone_says_when_the_clocks_changed(read, winter, summer, spring):
    hours, ahead = pd.date_range("2024-03-08", periods=120, freq="h"), (np.arange(120) >= 50) == spring
    clocks = hours + pd.to_timedelta(ahead.astype(int), "h")
    table = read(newest_first([f"{t:%F %R} {summer if on else winter}" for t, on in zip(clocks, ahead, strict=True)]))
    assert (table.values[:, 0].tolist(), table.times[-1]) == (VALUES.tolist(), clocks[-1])


def test_times_in_several_zones_stop_the_run_until_the_order_is_given(read):
    hours = pd.date_range("2024-01-08", periods=120, freq="h")
    columns = {"when": [f"{t:%F %R} {'PST' if n < 60 else 'EST'}" for n, t in enumerate(hours)], "x": VALUES}
    with pytest.raises(InputError, match=r"line 62, column 'when'.*another time zone.*--order"):
        read(columns)
    assert read(columns, order="oldest-first").values[:, 0].tolist() == VALUES.tolist()


@pytest.mark.parametrize("cooling", [np.arange(200, 80, -1), (200 - VALUES.cumsum() / 10).round(1)])
def test_a_column_named_t_may_be_a_temperature(read, cooling):
    columns = {"T": cooling, "x": VALUES}
    with pytest.raises(InputError, match=r"'T' may be the time.*--time.*--order"):
        read(columns)
    assert read(columns, time=["T"]).time_name == "T"
    for table in (
        read(columns, order="oldest-first"),
        read(columns | {"date": DAYS}),
        read(columns | {"t": range(120)}),
    ):
        assert (table.names, table.values[:, 0].tolist()) == (["T", "x"], cooling.tolist())
    assert read({"T": range(5, 605, 5), "x": VALUES}).time_name == "T"


@pytest.mark.parametrize("name", ["T_air", "co2_t", "AT&T"])
def test_a_name_with_the_letter_t_in_it_is_no_time(read, name):
    assert read({"x": VALUES, name: VALUES.cumsum().round(1)}).names == ["x", name]


def test_a_temperature_in_kelvin_is_not_in_thousands(read):
    assert read({"date": DAYS, "Temp": [f"{x}K" for x in VALUES]}).values[:, 0].tolist() == VALUES.tolist()
