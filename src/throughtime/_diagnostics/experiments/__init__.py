"""Experiments that replay a recorded forward pass with changed inputs, to test rules that sequence models must obey.

`replay.py` runs a pass again, and `batch.py` finds its batch and time axes. Each other file is one experiment.
"""
