"""`split` and `StreamLoader`: feeding long sequences to a model in consecutive chunks."""
