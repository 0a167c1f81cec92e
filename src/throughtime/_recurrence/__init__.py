"""`unroll` and `Stateful`: their arguments, their windows, and the state that a `Stateful` keeps between calls."""
