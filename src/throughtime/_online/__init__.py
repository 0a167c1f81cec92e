"""`OnlineLearner`, and the two loops that can run it: a compiled one, and an ordinary one written in PyTorch."""
