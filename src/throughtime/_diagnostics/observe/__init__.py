"""Records what a PyTorch run does, without changing it or keeping its tensors alive."""
