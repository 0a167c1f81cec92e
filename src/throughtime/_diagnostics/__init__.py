"""`doctor`, which finds faults in a training loop, and `gradient_flow`, which measures how far back gradients reach.

The doctor has four parts:

- `observe/` records the run. Its `__init__.py` defines the terms that all the parts use.
- `findings/` has the checks, which listen to the run and report what they find.
- `trace/` follows a crash or a NaN back through the record to its cause.
- `experiments/` replays a recorded forward pass with changed inputs.
"""
