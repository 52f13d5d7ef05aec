"""Small parts that know nothing of inference: checks, data, calls, seeds and processes."""
