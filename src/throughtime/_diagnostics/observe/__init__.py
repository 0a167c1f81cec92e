"""Records what a PyTorch run does, without changing it or keeping its tensors alive.

`Watcher` intercepts every torch call and tells the checks about it. The whole doctor uses these terms:

- A `Line` is one line of the user's code. A `Site` is a whole call stack of such lines.
- An `Op` is one torch call, with its real tensors. It exists only while the checks look at it.
- An `Origin` records which operation made a tensor, and which weights its gradient reaches. It lives as long as the
  tensor or its graph node.
- A `Mark` is a fact about a tensor that passes on to everything computed from it, such as "this was detached" (a
`Cut`).
- The `Tape` lists the recent calls. A `Call` is like an `Op`, but has a `Value` (shape, dtype, maker) for each tensor.
- A set of weights is an integer, in which each weight has one bit.
- A tick is a count of operations, which tells what happened first. An iteration ends with each backward pass.
"""
