"""`unroll`, `Stateful`, their windows and their history."""
