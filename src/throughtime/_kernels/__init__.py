"""Fused float32 LSTM and GRU kernels for the CPU, in Numba. They work on addresses and know nothing of torch."""
