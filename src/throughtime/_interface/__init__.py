"""What windows, memory limits and engines share: `Layer`, `Trace`, the masks, and checks of the user's input."""
