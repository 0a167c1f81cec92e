"""The kernel that carries the derivative of `RealTime` in the online loop. It is compiled on its first use."""
