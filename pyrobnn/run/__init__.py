"""The training loop that runs every inference method, and the interface that a method gives it."""
