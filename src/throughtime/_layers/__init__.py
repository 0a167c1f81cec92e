"""One interface over stock, wrapped and fused layers: run some steps, pull a cotangent back through them."""
