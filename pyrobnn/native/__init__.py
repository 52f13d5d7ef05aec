"""A compiler from a recorded graph to fused C. docs/native.md describes its stages."""
