"""From a Pyro program to fast tensor functions. Internal; see docs/architecture.md."""
