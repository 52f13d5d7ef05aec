"""A compiler from a recorded graph to fused C. docs/explanation/architecture.md describes its stages."""
