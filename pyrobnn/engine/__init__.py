"""From a Pyro program to fast tensor functions. Internal; see docs/explanation/architecture.md."""
