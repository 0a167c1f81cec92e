"""Private autograd graphs, and what it takes to run them again. Nothing here knows about time steps."""
