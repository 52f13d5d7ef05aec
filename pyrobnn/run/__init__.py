"""The step contract, and the one driver that runs every method. See docs/explanation/architecture.md."""
