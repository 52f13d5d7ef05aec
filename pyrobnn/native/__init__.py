"""A compiler from a recorded graph to fused C. See docs/explanation/architecture.md."""
