"""The compiled loop of `OnlineLearner`. It is compiled on first use, separately from the kernels that it calls."""
