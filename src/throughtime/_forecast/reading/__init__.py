"""Read a table as people and spreadsheets save it. The entry point is `table.read_table`.

The stages, in order:

1. `source` and `text` turn the file into rows of text cells.
2. `layout` finds the header and the data among those rows.
3. `reshape` makes each row one observation, and drops totals.
4. `numeric` and `dates` parse the cells, which `cells` classifies.
5. `timeline` and `time_columns` find the time of each row.
6. `series` and `staggered` separate the series of a long table.
7. `targets` picks the columns to forecast.
"""
