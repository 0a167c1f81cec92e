"""The `forecast` command: reading a table, the model, and scoring. It uses only the public API."""
