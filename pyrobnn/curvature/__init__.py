"""Per-example gradients, Kronecker factors and the curvature of output layers."""
