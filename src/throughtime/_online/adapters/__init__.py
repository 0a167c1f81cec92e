"""Adapters that present each kind of recurrent layer to the compiled online loop in the same way."""
